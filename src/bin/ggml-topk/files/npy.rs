//! NumPy files, in any byte order and either memory order.

use crate::input::matrix::{Layout, Matrix};
use anyhow::{Context, Result, bail, ensure};
use ggml_topk::{Format, MAX_COLS, f16};
use itertools::Itertools;
use npyz::{AutoSerialize, DType, Deserialize, NpyFile, NpyHeader, TypeChar, WriteOptions, WriterBuilder};
use std::path::Path;

/// A file whose data is all there.
struct Array<'a> {
    header: NpyHeader,
    data: &'a [u8],
    kind: (TypeChar, u64),
}

impl<'a> Array<'a> {
    fn parse(mut data: &'a [u8]) -> Result<Self> {
        let header =
            NpyHeader::from_reader(&mut data).context("it is not a .npy file, or its header is damaged")?;
        let DType::Plain(cell) = header.dtype() else { bail!("it holds records: save one field of them") };
        let size = cell.num_bytes().context("it holds Python objects: save an array of numbers")?;
        let needed = header.shape().iter().fold(size as u128, |bytes, &n| bytes.saturating_mul(n.into()));
        let (shape, given) = (header.shape(), data.len());
        ensure!(
            needed <= given as u128,
            "it is truncated: the shape {shape:?} needs {needed} bytes, not {given}"
        );
        Ok(Self { kind: (cell.type_char(), cell.size_field()), header, data })
    }

    /// The elements in C order.
    fn elements<T: Deserialize + Copy>(&self) -> Result<Vec<T>> {
        let stored: Vec<T> = NpyFile::with_header(self.header.clone(), self.data).into_vec()?;
        if self.header.order() == npyz::Order::C {
            return Ok(stored);
        }
        let place = |mut n: u64| {
            let axes = self.header.shape().iter().zip(self.header.strides()).rev();
            axes.map(|(extent, stride)| (n % extent * stride, n /= extent).0).sum::<u64>()
        };
        Ok((0..stored.len() as u64).map(|n| stored[place(n) as usize]).collect())
    }
}

fn read<T>(path: &Path, convert: impl FnOnce(Array) -> Result<T>) -> Result<T> {
    let attempt = || convert(Array::parse(&std::fs::read(path)?)?);
    attempt().with_context(|| format!("cannot read {}", path.display()))
}

/// The rows of an array along its last axis, and the extents of its other axes.
pub fn read_scores(path: &Path) -> Result<(Matrix, Vec<u64>)> {
    read(path, |array| {
        let (&cols, outer) = array.header.shape().split_last().context("it holds a scalar, and no row")?;
        ensure!((1..=MAX_COLS as u64).contains(&cols), "its rows have {cols} columns, not 1 to {MAX_COLS}");
        let (format, bytes) = match array.kind {
            (TypeChar::Float, 2) => {
                (Format::F16, array.elements()?.into_iter().flat_map(f16::to_le_bytes).collect())
            }
            (TypeChar::Float, 4) => {
                (Format::F32, array.elements()?.into_iter().flat_map(f32::to_le_bytes).collect())
            }
            (TypeChar::Float, 8) => {
                let wide: Vec<f64> = array.elements()?;
                ensure!(
                    wide.iter().all(|&value| value.is_nan() || f64::from(value as f32) == value),
                    "it holds float64 values that float32 would round, which can make ties: \
                     if that is acceptable, save it with .astype(numpy.float32)"
                );
                (
                    Format::F32,
                    wide.into_iter().flat_map(|value| (value as f32).to_le_bytes()).collect::<Vec<_>>(),
                )
            }
            _ => bail!("it holds {}: save it with .astype(numpy.float32)", array.header.dtype().descr()),
        };
        let layout = Layout::packed(bytes.len() / format.size() / cols as usize, cols as usize);
        Ok((Matrix { format, layout, bytes }, outer.to_vec()))
    })
}

/// Integers of any width. Those past `i32` saturate, which the clamp to the columns makes harmless.
pub fn read_lengths(path: &Path) -> Result<Vec<i32>> {
    fn saturated<T: Deserialize + Copy + Into<i128>>(array: &Array) -> Result<Vec<i32>> {
        let narrow = |length: T| length.into().clamp(i32::MIN.into(), i32::MAX.into()) as i32;
        Ok(array.elements()?.into_iter().map(narrow).collect_vec())
    }
    read(path, |array| match array.kind {
        (TypeChar::Int, 1) => saturated::<i8>(&array),
        (TypeChar::Int, 2) => saturated::<i16>(&array),
        (TypeChar::Int, 4) => saturated::<i32>(&array),
        (TypeChar::Int, 8) => saturated::<i64>(&array),
        (TypeChar::Uint, 1) => saturated::<u8>(&array),
        (TypeChar::Uint, 2) => saturated::<u16>(&array),
        (TypeChar::Uint, 4) => saturated::<u32>(&array),
        (TypeChar::Uint, 8) => saturated::<u64>(&array),
        _ => bail!("it holds {}: save lengths with .astype(numpy.int32)", array.header.dtype().descr()),
    })
}

pub fn to_bytes<T: AutoSerialize>(shape: &[u64], elements: Vec<T>) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let mut writer = WriteOptions::new().default_dtype().shape(shape).writer(&mut bytes).begin_nd()?;
    writer.extend(elements)?;
    writer.finish()?;
    Ok(bytes)
}
