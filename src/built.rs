//! What `build.rs` compiled in.

use crate::error::{Result, ensure};
use crate::{Algo, Backend};

pub(crate) const BUILD_INFO: &str = concat!(include_str!(concat!(env!("OUT_DIR"), "/build-info.txt")), "\0");

/// The version, the gates and the toolchain, as `name: value` lines.
pub fn build_info() -> &'static str {
    BUILD_INFO.trim_end_matches('\0')
}

/// Whether `algo` was compiled for `backend`. With `Algo::Auto`, whether the backend was.
pub fn is_built(backend: Backend, algo: Algo) -> bool {
    resolve(backend, algo).is_ok()
}

/// The algorithm that serves a request for `algo`, or why none does.
pub(crate) fn resolve(backend: Backend, algo: Algo) -> Result<Algo> {
    let (built, feature) = match backend {
        Backend::Cpu => {
            ensure!(algo == Algo::Auto, NotBuilt, "the cpu backend has no `{algo}` algorithm: use `auto`");
            return Ok(algo);
        }
        Backend::Cuda => (cfg!(topk_cuda), "cuda"),
        Backend::Hip => (cfg!(topk_hip), "hip"),
        Backend::Musa => (cfg!(topk_musa), "musa"),
        Backend::Emu32 | Backend::Emu64 => (cfg!(feature = "emu"), "emu"),
    };
    ensure!(built, NotBuilt, "the {backend} backend was not built: it needs the cargo feature `{feature}`");

    let fastest_first = [
        (Algo::Radix, cfg!(topk_radix)),
        (Algo::Cub, cfg!(topk_cub) && backend == Backend::Cuda),
        (Algo::Argsort, cfg!(topk_argsort)),
    ];
    let serves = |&(candidate, built): &(Algo, bool)| built && (algo == Algo::Auto || algo == candidate);
    let reason = match algo {
        Algo::Cub if backend != Backend::Cuda => "CUB runs on CUDA only",
        Algo::Cub => env!("GGML_TOPK_WHY_NO_CUB"),
        _ => env!("GGML_TOPK_WHY_ABSENT"),
    };
    fastest_first.into_iter().find(serves).map(|(algo, _)| algo).ok_or_else(|| {
        let message = format!("the `{algo}` algorithm was not built for {backend}: {reason}");
        crate::Error::new(crate::Status::NotBuilt, message)
    })
}
