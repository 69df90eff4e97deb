//! One call of `draft` or `sample`: its shape, which is all that planning needs, and its buffers.

use crate::error::{Result, ensure};
use crate::problem::Shape;
use crate::span::Span;
use crate::{Algo, Bias, Format, Generator, MAX_COLS, Normalize, Order, Penalty, SampleParams, SamplePath};

/// The longest list of biases or of penalties.
const MAX_PAIRS: i128 = 1 << 30;

fn by_value(format: Format, rows: i128, cols: i128, k: i128) -> Result<Shape> {
    ensure!(rows >= 0, InvalidArgument, "rows is {rows}, and cannot be negative");
    Shape::new(format, [rows, 1, 1], cols, k, Order::Value, Algo::Auto)
}

/// Its buffers are those of top-k, with the log-probabilities as the values.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DraftShape {
    pub top: Shape,
    pub temperature: f32,
    pub normalize: Normalize,
}

impl DraftShape {
    pub fn new(
        format: Format,
        [rows, cols, k]: [i128; 3],
        temperature: f32,
        normalize: Normalize,
    ) -> Result<Self> {
        let usable = temperature > 0.0 && temperature.is_normal();
        ensure!(usable, InvalidArgument, "the temperature is {temperature:?}, not a positive, normal number");
        Ok(Self { top: by_value(format, rows, cols, k)?, temperature, normalize })
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct SampleShape {
    /// The logits. Each row has a k of its own, so this one is 1.
    pub top: Shape,
    pub biases: u32,
    pub penalties: u32,
    pub listed: u32,
    pub path: SamplePath,
}

impl SampleShape {
    pub fn new(format: Format, sizes: [i128; 5], path: SamplePath) -> Result<Self> {
        let [rows, cols, biases, penalties, listed] = sizes;
        let count = |name: &str, count: i128, most: i128| {
            ensure!((0..=most).contains(&count), InvalidArgument, "{name} is {count}, not from 0 to {most}");
            Ok(count as u32)
        };
        Ok(Self {
            top: by_value(format, rows, cols, 1)?,
            biases: count("bias_count", biases, MAX_PAIRS)?,
            penalties: count("penalty_count", penalties, MAX_PAIRS)?,
            listed: count("listed", listed, MAX_COLS as i128)?,
            path,
        })
    }

    /// The most tokens of a row whose logits change.
    pub fn pairs(&self) -> u32 {
        self.biases + self.penalties
    }
}

/// The caller's memory, as `ggml_topk_sample_desc` explains it.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(crate) struct SampleBuffers {
    pub input: *const u8,
    pub input_stride: i64,
    pub params: *const SampleParams,
    pub params_stride: i64,
    pub biases: *const Bias,
    pub biases_stride: i64,
    pub penalties: *const Penalty,
    pub penalties_stride: i64,
    pub uniforms: *const f32,
    pub generators: *mut Generator,
    pub tokens: *mut i32,
    pub counts: *mut i32,
    pub ids: *mut i32,
    pub logits: *mut f32,
    pub probs: *mut f32,
}

impl SampleBuffers {
    /// Refuses null, misaligned, overflowing and overlapping buffers.
    pub fn check(&self, shape: &SampleShape, scratch: Span) -> Result<()> {
        fn span<T>(name: &'static str, start: *const T, width: u32, axis: (u64, i64)) -> Result<Span> {
            Span::new(
                name,
                start.cast(),
                align_of::<T>(),
                i128::from(width) * size_of::<T>() as i128,
                &[axis],
            )
        }
        fn optional<T>(name: &'static str, start: *const T, width: u32, rows: u64) -> Result<Span> {
            let stride = i64::from(width) * size_of::<T>() as i64;
            span(name, start, width, (if start.is_null() { 0 } else { rows }, stride))
        }

        let Shape { rows, cols, format, .. } = shape.top;
        let (given, generated) = (!self.uniforms.is_null(), !self.generators.is_null());
        ensure!(given || generated || rows == 0, NullPointer, "uniforms and generators are both null");
        ensure!(!(given && generated), InvalidArgument, "uniforms and generators are both set");
        let row_bytes = i128::from(cols) * format.size() as i128;
        let read = [
            Span::new("input", self.input.cast(), format.size(), row_bytes, &[(rows, self.input_stride)])?,
            span("params", self.params, 1, (rows, self.params_stride))?,
            span("biases", self.biases, shape.biases, (rows, self.biases_stride))?,
            span("penalties", self.penalties, shape.penalties, (rows, self.penalties_stride))?,
            optional("uniforms", self.uniforms, 1, rows)?,
        ];
        let written = [
            span("tokens", self.tokens, 1, (rows, 4))?,
            optional("generators", self.generators, 1, rows)?,
            optional("counts", self.counts, 1, rows)?,
            optional("ids", self.ids, shape.listed, rows)?,
            optional("logits", self.logits, shape.listed, rows)?,
            optional("probs", self.probs, shape.listed, rows)?,
            scratch,
        ];
        Span::ensure_apart(&written, &read)
    }
}
