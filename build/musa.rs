//! Finds the MUSA toolkit as ggml's CMake does.

use crate::clang::Clang;
use crate::{Result, Toolchain, entries, setting};
use std::path::PathBuf;

/// The first architecture with warps of 32 lanes. Earlier ones have 128.
const FIRST_SERVED: u32 = 31;

pub fn find() -> Result<Clang> {
    let roots = setting("MUSA_PATH").into_iter().chain(["/opt/musa".into()]);
    let root = roots.map(PathBuf::from).find(|root| root.exists()).unwrap_or("/usr/local/musa".into());
    let compiler = root.join("bin/clang++");
    if !compiler.is_file() {
        return Err(format!("the feature `musa` needs {}: set MUSA_PATH", compiler.display()).into());
    }

    let list = setting("GGML_TOPK_MUSA_ARCHITECTURES").unwrap_or(FIRST_SERVED.to_string());
    let mut architectures = entries(&list);
    architectures.retain(|name| !name.parse().is_ok_and(|number: u32| number < FIRST_SERVED));
    if architectures.is_empty() {
        let reason = format!("architectures before {FIRST_SERVED} have warps of 128 lanes");
        return Err(format!("no MUSA architecture of `{list}` can be served: {reason}").into());
    }

    let mut flags = entries("-x musa -mtgpu -fsigned-char");
    flags.extend(architectures.iter().map(|name| format!("--cuda-gpu-arch=mp_{name}")));
    println!("cargo::rustc-link-search=native={}", root.join("lib").display());
    println!("cargo::rustc-link-lib=musart");
    Ok(Clang { vendor: "MUSA", toolchain: Toolchain::Musa, compiler, architectures, flags })
}
