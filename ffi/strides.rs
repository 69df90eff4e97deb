//! Strides, which are all in bytes.

/// In place of a stride: that of a packed array, for the sizes that the descriptor has at the call. The inits use
/// it, so any size may be set after them. It steps over the padding that an inner stride states.
pub const GGML_TOPK_PACKED: i64 = i64::MAX;

/// Works out the packed strides among those of an array with rows of `row_bytes`. The innermost axis comes first.
#[inline(always)]
pub(super) fn resolve<const AXES: usize>(
    row_bytes: i64,
    counts: [i64; AXES],
    mut strides: [i64; AXES],
) -> [i64; AXES] {
    let mut covered = row_bytes;
    for (stride, count) in strides.iter_mut().zip(counts) {
        if *stride == GGML_TOPK_PACKED {
            *stride = covered;
        }
        // What overflows stays aligned, so that it is refused for its size.
        covered = covered.max(stride.saturating_abs().saturating_mul(count).min(i64::MAX - 255));
    }
    strides
}

/// The same for the one stride of a matrix.
#[inline(always)]
pub(super) fn resolve_row(row_bytes: i64, stride: i64) -> i64 {
    resolve(row_bytes, [1], [stride])[0]
}

/// For checking strides alone: an aligned address, if a buffer may be `present`.
pub(super) fn somewhere<T>(present: bool) -> *const T {
    std::ptr::without_provenance(usize::from(present) << (usize::BITS - 2))
}
