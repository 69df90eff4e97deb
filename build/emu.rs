//! Compiles the kernels for the host, once for each warp width.

use crate::{Result, switched_on};

pub fn compile(mut build: cc::Build) -> Result<()> {
    // Kernels read one buffer as several types, as GPU compilers allow.
    build.std("c++20").opt_level(2).flag("-fno-strict-aliasing");
    // MSVC has none of GNU's extensions, and this is the one build that every kernel is in.
    build.flag("-Wpedantic").warnings_into_errors(switched_on("GGML_TOPK_WERROR"));
    let sanitize = switched_on("GGML_TOPK_SANITIZE");
    if sanitize {
        build.flag("-fsanitize=address").flag("-g1").opt_level(1);
    }
    for width in ["32", "64"] {
        let launch = format!("ggml_topk_emu{width}_launch");
        let mut build = build.clone();
        build.define("TOPK_EMULATED_WARP", width).define("TOPK_EMULATED_LAUNCH", launch.as_str());
        build.file("kernels/emu/launch.cpp").try_compile(&format!("ggml_topk_emu{width}"))?;
    }
    build.file("kernels/emu/machine.cpp").try_compile("ggml_topk_machine")?;
    if sanitize {
        println!("cargo::rustc-link-lib=asan");
    }
    Ok(())
}
