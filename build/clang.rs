//! Compiles the kernels with a vendor's clang, as HIP and MUSA both do.

use crate::{Result, switched_on};
use std::path::PathBuf;

pub struct Clang {
    /// `HIP` or `MUSA`.
    pub vendor: &'static str,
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
        // No fast math, and every product rounds as it does on the other backends.
        build.flag("-ffp-contract=off").flag("-fno-strict-aliasing");
        build.define(&format!("TOPK_{}", self.vendor), None);
        build.warnings_into_errors(switched_on("GGML_TOPK_WERROR"));
        let name = format!("ggml_topk_{}", self.vendor.to_lowercase());
        Ok(build.file("kernels/launch.cu").try_compile(&name)?)
    }
}
