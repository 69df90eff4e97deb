//! Top-k from ggml's own tensors.

use super::boundary::{Descriptor, Growable, answer, guard};
use super::{GGML_TOPK_ORDER_INDEX, ggml_topk_desc, ggml_topk_exec, ggml_topk_status};
use crate::Format;
use crate::error::{Error, Result, Status, ensure};
use crate::ops::Op;
use libc::size_t;

/// cbindgen:ignore
#[allow(dead_code, missing_docs)]
mod sys {
    include!(concat!(env!("OUT_DIR"), "/ggml.rs"));
}
pub use sys::ggml_tensor;

/// # Safety
/// `pointer` is null, misaligned or a tensor.
unsafe fn tensor<'a>(name: &str, pointer: *const ggml_tensor) -> Result<&'a ggml_tensor> {
    ensure!(!pointer.is_null(), NullPointer, "{name} is null");
    ensure!(pointer.is_aligned(), Misaligned, "{name} is not aligned as a ggml_tensor");
    // SAFETY: what is left of the caller's promise is that it is a tensor.
    Ok(unsafe { &*pointer })
}

/// `dst.op` is not looked at: ggml renumbers its ops between versions.
///
/// # Safety
/// `dst` and its first source are null, misaligned or tensors.
unsafe fn describe(dst: *const ggml_tensor) -> Result<ggml_topk_desc> {
    // SAFETY: the caller's promise.
    let dst = unsafe { tensor("dst", dst) }?;
    // SAFETY: the caller's promise.
    let src = unsafe { tensor("dst->src[0]", dst.src[0]) }?;

    let format = match src.type_ {
        sys::GGML_TYPE_F32 => Format::F32,
        sys::GGML_TYPE_F16 => Format::F16,
        sys::GGML_TYPE_BF16 => Format::Bf16,
        other => {
            let message = format!("dst->src[0] has ggml type {other}: use f32, f16 or bf16");
            return Err(Error::new(Status::Unsupported, message));
        }
    };
    let ([cols, rows @ ..], [cell_bytes, input_strides @ ..]) = (src.ne, src.nb);
    ensure!(dst.type_ == sys::GGML_TYPE_I32, InvalidArgument, "dst has ggml type {}, not i32", dst.type_);
    ensure!(dst.ne[1..] == rows, InvalidArgument, "dst has {:?} rows, and its source {rows:?}", &dst.ne[1..]);
    ensure!(cell_bytes == format.size(), Unsupported, "the cells of dst->src[0] are not adjacent");
    let follows = |axis: usize| dst.nb[axis] as i128 == dst.nb[axis - 1] as i128 * dst.ne[axis - 1] as i128;
    let regular = dst.nb[0] == size_of::<i32>() && follows(2) && follows(3);
    ensure!(regular, Unsupported, "dst has strides {:?}: its rows must be packed and evenly spaced", dst.nb);

    Ok(ggml_topk_desc {
        input_type: format as u32,
        order: GGML_TOPK_ORDER_INDEX,
        k: dst.ne[0],
        cols,
        rows,
        input: src.data,
        input_strides: input_strides.map(|stride| stride as i64),
        indices: dst.data.cast(),
        indices_stride: dst.nb[1] as i64,
        ..ggml_topk_desc::default()
    })
}

/// `ggml_topk_scratch_size` for `ggml_backend_topk_tensor`. The tensors need no data yet.
///
/// # Safety
/// Each pointer is null or valid.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ggml_topk_tensor_scratch_size(
    dst: *const ggml_tensor,
    exec: *const ggml_topk_exec,
    bytes: *mut size_t,
) -> ggml_topk_status {
    // SAFETY: the caller's promise.
    guard(|| unsafe {
        let (shape, exec) = (describe(dst)?.shape()?, ggml_topk_exec::read(exec)?.parse()?);
        answer("bytes", bytes, shape.scratch_size(&exec)?)
    })
}

/// `ggml_backend_topk` for `dst` as `ggml_top_k` made it, in index order. It needs the cargo feature `ggml`.
///
/// # Safety
/// The tensors' data and the scratch are the backend's memory until the work is done.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ggml_backend_topk_tensor(
    dst: *mut ggml_tensor,
    exec: *const ggml_topk_exec,
) -> ggml_topk_status {
    // SAFETY: the caller's promise.
    guard(|| unsafe {
        let (desc, exec) = (describe(dst)?, ggml_topk_exec::read(exec)?.parse()?);
        desc.shape()?.call(&desc.buffers(), &exec)
    })
}
