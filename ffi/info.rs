//! The version, what was built, and for which instructions.

use super::boundary::{read, write};
use super::status::guard;
use super::{ggml_topk_exec, ggml_topk_status};
use crate::gpu::Gpu;
use crate::{Backend, MmaKind, built};
use libc::c_char;

/// The library's version, as "major.minor.patch".
#[unsafe(no_mangle)]
pub extern "C" fn ggml_topk_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// The version, the gates and the toolchain, as static "name: value" lines.
#[unsafe(no_mangle)]
pub extern "C" fn ggml_topk_build_info() -> *const c_char {
    built::BUILD_INFO.as_ptr().cast()
}

/// Whether `algo` was compiled for `backend`. With `GGML_TOPK_ALGO_AUTO`, whether the backend was.
#[unsafe(no_mangle)]
pub extern "C" fn ggml_topk_is_built(backend: u32, algo: u32) -> bool {
    matches!((backend.try_into(), algo.try_into()), (Ok(backend), Ok(algo)) if built::is_built(backend, algo))
}

/// Packed dot products or plain FMA: the CPU, Pascal, Volta, Vega, RDNA2 and MUSA.
pub const GGML_TOPK_MMA_NONE: u32 = 0;
/// Turing's tensor cores.
pub const GGML_TOPK_MMA_TURING: u32 = 1;
/// Those of any NVIDIA card from sm_80.
pub const GGML_TOPK_MMA_AMPERE: u32 = 2;
/// The same, and Hopper's warpgroup MMA.
pub const GGML_TOPK_MMA_HOPPER: u32 = 3;
/// RDNA3's WMMA.
pub const GGML_TOPK_MMA_RDNA3: u32 = 4;
/// RDNA4's WMMA.
pub const GGML_TOPK_MMA_RDNA4: u32 = 5;
/// CDNA's MFMA.
pub const GGML_TOPK_MMA_CDNA: u32 = 6;

/// Stores the `GGML_TOPK_MMA_*` with which the indexer and attention multiply on this device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ggml_topk_mma(exec: *const ggml_topk_exec, mma: *mut u32) -> ggml_topk_status {
    // SAFETY: the caller's promise.
    guard(|| unsafe {
        let exec = read(exec)?.parse()?;
        let kind = if exec.backend == Backend::Cpu { MmaKind::None } else { Gpu::open(&exec)?.device.mma };
        write("mma", mma, kind as u32)
    })
}
