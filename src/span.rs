//! Strided buffers: where a row lies, and the bytes that they cover, for checking pointers without following them.

use crate::error::{Result, ensure};
use libc::c_void;
use std::ops::Range;

#[derive(Clone, Debug)]
pub(crate) struct Span {
    name: &'static str,
    bytes: Range<usize>,
}

impl Span {
    /// Rows of `row_bytes` from `start`, repeated along each of `axes`: a count and a stride in bytes.
    #[inline(always)]
    pub fn new(
        name: &'static str,
        start: *const c_void,
        alignment: usize,
        row_bytes: i128,
        axes: &[(u64, i64)],
    ) -> Result<Self> {
        if row_bytes == 0 || axes.iter().any(|&(count, _)| count == 0) {
            return Ok(Self { name, bytes: 0..0 });
        }
        ensure!(!start.is_null(), NullPointer, "{name} is null");
        let address = start.addr();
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

    /// Rows of four-byte slots, which must not meet each other.
    #[inline(always)]
    pub fn output(
        name: &'static str,
        start: *const c_void,
        slots: u32,
        rows: u64,
        stride: i64,
    ) -> Result<Self> {
        let row_bytes = 4 * i128::from(slots);
        let apart = rows < 2 || i128::from(stride).abs() >= row_bytes;
        ensure!(apart, Overlap, "the stride of {name} is {stride} bytes, but a row has {row_bytes}");
        Self::new(name, start, 4, row_bytes, &[(rows, stride)])
    }

    /// Refuses a written span that meets any other.
    #[inline(always)]
    pub fn ensure_apart(written: &[Span], read: &[Span]) -> Result<()> {
        for (i, a) in written.iter().enumerate() {
            for b in written[i + 1..].iter().chain(read) {
                let apart = a.bytes.end <= b.bytes.start || b.bytes.end <= a.bytes.start;
                ensure!(apart, Overlap, "{} and {} overlap", a.name, b.name);
            }
        }
        Ok(())
    }
}

/// `count` strides further on. An absent buffer stays null.
#[inline(always)]
pub(crate) fn advance<T>(start: *const T, count: impl Into<u64>, stride: i64) -> *const T {
    let bytes = if start.is_null() { 0 } else { (count.into() as i64).wrapping_mul(stride) };
    start.wrapping_byte_offset(bytes as isize)
}
