//! Compiles the kernels with a vendor's clang, as HIP and MUSA both do.

use crate::{Result, Toolchain, flags, is_msvc, switched_on};
use std::{env, path::PathBuf};

pub struct Clang {
    /// `HIP` or `MUSA`.
    pub vendor: &'static str,
    pub toolchain: Toolchain,
    pub compiler: PathBuf,
    pub architectures: Vec<String>,
    /// The language, the toolkit and the architectures.
    pub flags: Vec<String>,
}

impl Clang {
    pub fn describe(&self) -> String {
        let Self { vendor, compiler, architectures, .. } = self;
        format!("toolchain: {vendor}, {}\narchitectures: {}\n", compiler.display(), architectures.join(";"))
    }

    pub fn compile(&self, mut build: cc::Build) -> Result<()> {
        build.compiler(&self.compiler).std("c++17").opt_level(3).flags(&self.flags);
        if is_msvc() && !env::var("CARGO_CFG_TARGET_FEATURE").is_ok_and(|list| list.contains("crt-static")) {
            // Rust's C runtime. `cc` asks for it only from compilers that take MSVC's options.
            build.flag("-fms-runtime-lib=dll");
        }
        build.flags(flags::take(&format!("{}FLAGS", self.vendor))?);
        // These come last, and so override the user's. Every product rounds as it does on the other backends.
        build.flags(["-fno-fast-math", "-fno-cuda-flush-denormals-to-zero", "-ffp-contract=off"]);
        build.flags(["-fno-strict-aliasing", "-fno-lto"]);
        build.define(&format!("TOPK_{}", self.vendor), None);
        build.warnings_into_errors(switched_on("GGML_TOPK_WERROR"));
        let name = format!("ggml_topk_{}", self.vendor.to_lowercase());
        Ok(build.file("kernels/launch.cu").try_compile(&name)?)
    }
}
