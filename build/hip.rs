//! Finds ROCm as ggml's CMake does. `hip-sys` links its runtime.

use crate::clang::Clang;
use crate::{Result, Toolchain, entries, setting};
use std::env::consts::EXE_EXTENSION;
use std::path::{Path, PathBuf};

pub fn find() -> Result<Clang> {
    // AMD's installer for Windows sets only HIP_PATH, and puts clang++ in bin.
    let roots = ["ROCM_PATH", "HIP_PATH"].map(setting).into_iter().flatten().chain(["/opt/rocm".into()]);
    let root = roots.map(PathBuf::from).find(|root| root.exists()).unwrap_or("/usr".into());
    let compilers =
        ["llvm/bin/clang++", "lib/llvm/bin/clang++", if cfg!(windows) { "bin/clang++" } else { "bin/hipcc" }];
    let mut candidates = compilers.iter().map(|compiler| root.join(compiler).with_extension(EXE_EXTENSION));
    let compiler =
        setting("HIPCXX").map(PathBuf::from).or_else(|| candidates.find(|compiler| compiler.is_file()));
    let compiler = compiler.ok_or(format!(
        "the feature `hip` needs ROCm's clang++, and {} has none: set ROCM_PATH, HIP_PATH or HIPCXX",
        root.display()
    ))?;

    let mut architectures = entries(&setting("GGML_TOPK_HIP_ARCHITECTURES").unwrap_or("native".into()));
    // As in CMake, that leaves the choice to the flags.
    architectures.retain(|name| name != "OFF");
    // They inline everything: a lambda that is left as a call moves its captures from registers to memory.
    let mut flags = entries(include_str!("hip.flags").trim());
    if root != Path::new("/usr") {
        flags.push(format!("--rocm-path={}", root.display()));
    }
    flags.extend(architectures.iter().map(|name| format!("--offload-arch={name}")));
    let toolchain = Toolchain::Hip { has_cub: root.join("include/hipcub").is_dir() };
    Ok(Clang { vendor: "HIP", toolchain, compiler, architectures, flags })
}
