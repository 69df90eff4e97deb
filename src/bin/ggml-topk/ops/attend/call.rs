//! A call of attention, held to double precision, and one of gather, held to the bit.

use super::cells::{Cells, share_of};
use crate::call::{Buffers, Call, Settings};
use crate::device::Device;
use crate::input::{self, cache, decode, encode, store};
use anyhow::{Context, Result, ensure};
use ggml_topk::ffi::{self, ggml_topk_attend_desc, ggml_topk_gather_desc};
use ggml_topk::reference::{self, Attended};
use ggml_topk::{Backend, Format, f16};
use itertools::{Itertools, izip};
use rayon::prelude::*;

/// About how many products the reference computes. Past that, each query has only some of its heads compared.
const VERIFIED_PRODUCTS: usize = 1 << 31;

#[derive(Clone, Copy, Debug)]
pub struct HeadsSpec {
    pub heads: usize,
    /// Of q, and of the result.
    pub formats: [Format; 2],
    pub sinks: bool,
    /// The standard deviation of a logit, for keys of unit variance.
    pub spread: f32,
}

/// Seeded heads for some cells.
pub struct Heads<'a> {
    cells: &'a Cells,
    spec: HeadsSpec,
    q: Vec<u8>,
    sinks: Vec<f32>,
    scale: f32,
}

impl<'a> Heads<'a> {
    pub fn new(cells: &'a Cells, spec: HeadsSpec) -> Self {
        let (size, format) = (cells.spec.sizes[0], spec.formats[0]);
        let q = input::rows(cells.spec.rows() * spec.heads, size * format.size(), 0, 0, |_, head, rng| {
            store(format, head, std::iter::repeat_with(|| encode(format, cache::number(false, rng))))
        });
        let sinks =
            (0..if spec.sinks { spec.heads } else { 0 }).map(|head| (head % 7) as f32 * spec.spread - 1.0);
        Self { cells, spec, q, sinks: sinks.collect(), scale: spec.spread / (size as f32).sqrt() }
    }

    /// Each of the settings' sets of outputs gets its own share of the queries.
    pub fn call<'d>(&self, device: &'d Device, settings: Settings) -> Result<Call<'d>> {
        let (Self { cells, spec, .. }, sets) = (self, settings.sets);
        let mut desc =
            ggml_topk_attend_desc::packed(share_of(cells.describe(), 0, sets), spec.heads as i64, self.scale);
        [desc.q_type, desc.result_type] = spec.formats.map(|format| format as u32);
        let mut buffers = Buffers::new(device, settings, ffi::ggml_topk_attend_scratch_size, &desc)?;
        ensure!(buffers.exec.scratch_size <= 32_000_000, "the scratch is over 32 MB");

        let (all, q_bytes) = (cells.upload(&mut buffers)?, self.q.len() / sets);
        (desc.q, desc.sinks) = (buffers.input("q", &self.q)?, buffers.input("sinks", &self.sinks)?);
        let (heads, row_bytes) =
            (cells.spec.rows() / sets * spec.heads, cells.spec.sizes[1] * spec.formats[1].size());
        let result = buffers.output::<u8>("result", heads, row_bytes)?;
        desc.result_strides[0] = result.stride;
        let describe = move |turn| {
            let (cells, q) = (share_of(all, turn, sets), desc.q.wrapping_byte_add(turn * q_bytes));
            ggml_topk_attend_desc { cells, q, result: result.start(turn), ..desc }
        };
        // SAFETY: every buffer is one of `buffers`.
        Ok(unsafe { buffers.calling(ffi::ggml_topk_attend, describe) })
    }

    pub fn verify(&self, call: &Call) -> Result<()> {
        let (Self { cells, spec: HeadsSpec { heads, formats, .. }, .. }, bytes) =
            (self, call.results::<u8>()?.remove(0));
        let (spec, [key_size, value_size]) = (cells.spec, cells.spec.sizes);
        let group_heads = heads / spec.kv_heads;
        let products = spec.rows() * heads * spec.slots() * (key_size + value_size);
        let step = products.div_ceil(VERIFIED_PRODUCTS).clamp(1, group_heads);
        // A GPU takes q and the cache in half precision.
        let in_halves = call.buffers.device.backend != Backend::Cpu;
        let rounded = |number: f32| if in_halves { f16::from_f32(number).into() } else { number };

        let groups = bytes.par_chunks(group_heads * value_size * formats[1].size()).enumerate();
        groups.try_for_each(|(group, bytes)| {
            let (row, kv_head) = (group / spec.kv_heads, group % spec.kv_heads);
            let live = cells.slots(row, kv_head).into_iter().flatten();
            let mut rows = live.map(|cell| (cells.decode(cell), cell.term.to_f32())).collect_vec();
            let numbers = rows.iter_mut().flat_map(|row| row.0.iter_mut().flatten());
            numbers.for_each(|number| *number = rounded(*number));
            let attended = rows.iter().map(|(sides, term)| Attended {
                key: &sides[0],
                value: &sides[sides.len() - 1][..value_size],
                term: *term,
            });
            let attended = attended.collect_vec();
            for head in 0..group_heads {
                let given =
                    (0..value_size).map(|at| decode(formats[1], bytes, head * value_size + at)).collect_vec();
                let place = || format!("row {row}, head {}", kv_head * group_heads + head);
                // The poison is tiny, but not zero.
                let written = given.iter().all(|number| number.is_finite())
                    && given.iter().any(|&number| number != given[0] || number == 0.0);
                ensure!(written, "{} is unwritten or not finite", place());
                if head % step == group % step {
                    let q = &self.q[(group * group_heads + head) * key_size * formats[0].size()..];
                    let q = (0..key_size).map(|at| rounded(decode(formats[0], q, at))).collect_vec();
                    let sink = *self.sinks.get(kv_head * group_heads + head).unwrap_or(&f32::NEG_INFINITY);
                    self.hold(&q, &attended, sink, &given, in_halves).with_context(place)?;
                }
            }
            Ok(())
        })
    }

    /// Holds a head's result to the bound of docs/attention.md.
    fn hold(&self, q: &[f32], cells: &[Attended], sink: f32, given: &[f32], in_halves: bool) -> Result<()> {
        let exact = reference::attend(q, cells, given.len(), self.scale, sink);
        let magnitude = |cell: &Attended| izip!(q, cell.key).map(|(q, key)| (q * key).abs()).sum::<f32>();
        let logit = self.scale * cells.iter().map(magnitude).fold(0.0, f32::max);
        let value = cells.iter().flat_map(|cell| cell.value).fold(0.0, |most, value| value.abs().max(most));
        let weights = if in_halves { 5e-4 } else { 2e-5 };
        let last_place = match self.spec.formats[1] {
            Format::F16 => 2f64.powi(-11),
            Format::Bf16 => 2f64.powi(-8),
            _ => 0.0,
        };
        for (at, (&given, exact)) in given.iter().zip(exact).enumerate() {
            let bound = f64::from(value * (weights + 1e-6 * logit)) + last_place * exact.abs();
            ensure!((f64::from(given) - exact).abs() <= bound, "number {at} is {given}, not {exact}");
        }
        Ok(())
    }
}

/// Its results are the mask, the keys and perhaps the values. Sets of outputs are as for attention.
pub fn gather<'d>(
    device: &'d Device,
    cells: &Cells,
    slots: usize,
    format: Format,
    settings: Settings,
) -> Result<Call<'d>> {
    let (spec, sets) = (cells.spec, settings.sets);
    let desc = ggml_topk_gather_desc::packed(cells.describe(), slots as i64).of_type(format);
    let mut buffers =
        Buffers::new(device, Settings { gap: 0, ..settings }, ffi::ggml_topk_gather_scratch_size, &desc)?;
    let (all, rows) = (cells.upload(&mut buffers)?, spec.rows() / sets * spec.kv_heads * slots);
    let [key_bytes, value_bytes] = spec.sizes.map(|size| size * format.size());
    let mask = buffers.output::<f16>("mask", rows, 1)?;
    let keys = buffers.output::<u8>("keys", rows, key_bytes)?;
    let values = spec.value_type.map(|_| buffers.output::<u8>("values", rows, value_bytes)).transpose()?;
    let describe = move |turn| ggml_topk_gather_desc {
        gathered_keys: keys.start(turn),
        gathered_values: values.unwrap_or_default().start(turn),
        gathered_mask: mask.start(turn),
        cells: share_of(all, turn, sets),
        ..desc
    };
    // SAFETY: every buffer is one of `buffers`.
    Ok(unsafe { buffers.calling(ffi::ggml_topk_gather, describe) })
}

pub fn verify_gathered(call: &Call, cells: &Cells, slots: usize, format: Format) -> Result<()> {
    let (spec, given) = (cells.spec, call.results::<u8>()?);
    (0..spec.rows() * spec.kv_heads).into_par_iter().try_for_each(|group| {
        let named = cells.slots(group / spec.kv_heads, group % spec.kv_heads);
        for (slot, cell) in named.into_iter().pad_using(slots, |_| None).enumerate() {
            let term = vec![cell.map_or(f32::NEG_INFINITY, |cell| cell.term.into())];
            let zeros = || spec.sides().map(|side| vec![0.0; side.1]).collect();
            let rows = cell.map_or_else(zeros, |cell| cells.decode(cell));
            let rows = [term].into_iter().chain(rows);
            for (given, right, format) in izip!(&given, rows, [Format::F16, format, format]) {
                let given = ((group * slots + slot) * right.len()..).map(|at| decode(format, given, at));
                let rounded = |number| decode(format, &encode(format, number).to_le_bytes(), 0);
                let same = izip!(right, given).all(|(right, given)| rounded(right) == given);
                ensure!(same, "list {group}, slot {slot} is wrong");
            }
        }
        Ok(())
    })
}
