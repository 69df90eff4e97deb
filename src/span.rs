//! Strided buffers: where a row lies, and the bytes that they cover, for checking pointers without following them.

use crate::error::{Result, ensure};
use std::ops::Range;

#[derive(Clone, Debug)]
pub(crate) struct Span {
    name: &'static str,
    pub bytes: Range<usize>,
}

/// Some spans: an array where a call must not allocate, or else a vector.
pub(crate) trait Spans: AsRef<[Span]> {}
impl<T: AsRef<[Span]>> Spans for T {}

impl Span {
    /// Rows of `row_bytes` from `start`, repeated along each of `axes`: a count and a stride in bytes.
    #[inline(always)]
    pub fn new(
        name: &'static str,
        start: *const u8,
        alignment: usize,
        row_bytes: i128,
        axes: &[(u64, i64)],
    ) -> Result<Self> {
        if row_bytes == 0 || axes.iter().any(|&(count, _)| count == 0) {
            return Ok(Self { name, bytes: 0..0 });
        }
        ensure!(!start.is_null(), NullPointer, "{name} is null");
        // The emulator's sandbox finds the outputs by their addresses.
        let address = start.expose_provenance();
        ensure!(address.is_multiple_of(alignment), Misaligned, "{name} is not aligned to {alignment} bytes");

        let mut bytes = address as i128..address as i128 + row_bytes;
        for &(count, stride) in axes.iter().filter(|&&(count, _)| count > 1) {
            let aligned = stride % alignment as i64 == 0;
            ensure!(
                aligned,
                Misaligned,
                "the stride of {name}, {stride} bytes, is not a multiple of {alignment}"
            );
            let reach = i128::from(count - 1) * i128::from(stride);
            bytes = bytes.start.saturating_add(reach.min(0))..bytes.end.saturating_add(reach.max(0));
        }
        let fits = bytes.start > 0 && bytes.end <= usize::MAX as i128;
        let fits = fits && bytes.end - bytes.start <= isize::MAX as i128;
        ensure!(fits, Overflow, "the sizes and strides of {name} overflow the address space");
        Ok(Self { name, bytes: bytes.start as usize..bytes.end as usize })
    }

    /// The same for rows of `width` items of one type.
    #[inline(always)]
    pub fn of<T>(name: &'static str, start: *const T, width: u32, axes: &[(u64, i64)]) -> Result<Self> {
        Self::new(name, start.cast(), align_of::<T>(), i128::from(width) * size_of::<T>() as i128, axes)
    }

    /// Packed rows, or nothing if `start` is null.
    #[inline(always)]
    pub fn optional<T>(name: &'static str, start: *const T, width: u32, rows: u64) -> Result<Self> {
        let rows = if start.is_null() { 0 } else { rows };
        Self::of(name, start, width, &[(rows, i64::from(width) * size_of::<T>() as i64)])
    }

    /// Rows that are written, and so must not meet each other.
    #[inline(always)]
    pub fn output<T>(name: &'static str, start: *mut T, width: u32, rows: u64, stride: i64) -> Result<Self> {
        let row_bytes = i128::from(width) * size_of::<T>() as i128;
        let apart = rows < 2 || i128::from(stride).abs() >= row_bytes;
        ensure!(apart, Overlap, "the stride of {name} is {stride} bytes, but a row has {row_bytes}");
        Self::of(name, start, width, &[(rows, stride)])
    }

    /// Refuses an output whose rows might meet: each axis must step over all that the shorter strides cover.
    pub fn ensure_distinct_rows(name: &str, row_bytes: i128, mut axes: [(u64, i64); 3]) -> Result<()> {
        axes.sort_unstable_by_key(|axis| axis.1.unsigned_abs());
        let mut covered = if axes.iter().any(|axis| axis.0 == 0) { 0 } else { row_bytes };
        for (count, stride) in axes.into_iter().filter(move |axis| axis.0 > 1 && covered > 0) {
            let step = i128::from(stride).abs();
            ensure!(
                step >= covered,
                Overlap,
                "a stride of {name} is {stride} bytes, but what it repeats has {covered}"
            );
            covered += i128::from(count - 1) * step;
        }
        Ok(())
    }

    /// Refuses an output or a scratch that meets any other span.
    #[inline(always)]
    pub fn ensure_apart(outputs: &[Span], scratch: &Span, inputs: &[Span]) -> Result<()> {
        let apart = |a: &Span, b: &Span| {
            let apart = a.bytes.end <= b.bytes.start || b.bytes.end <= a.bytes.start;
            ensure!(apart, Overlap, "{} and {} overlap", a.name, b.name);
            Ok(())
        };
        for (i, output) in outputs.iter().enumerate() {
            let mut others = outputs[i + 1..].iter().chain([scratch]).chain(inputs);
            others.try_for_each(|other| apart(output, other))?;
        }
        inputs.iter().try_for_each(|input| apart(scratch, input))
    }
}

/// `count` strides further on. An absent buffer stays null.
#[inline(always)]
pub(crate) fn advance<T>(start: *const T, count: impl Into<u64>, stride: i64) -> *const T {
    let bytes = if start.is_null() { 0 } else { (count.into() as i64).wrapping_mul(stride) };
    start.wrapping_byte_offset(bytes as isize)
}

/// Asks for `bytes` of memory from `start` on, at any address. AArch64 has no stable way to.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
pub(crate) fn prefetch(start: *const u8, bytes: usize) {
    #[cfg(target_arch = "x86_64")]
    for line in (0..bytes).step_by(64) {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        // SAFETY: a prefetch is only a hint, and reads nothing.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(start.wrapping_add(line).cast()) };
    }
}
