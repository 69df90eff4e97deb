//! Finds the toolchain, applies the gates, and compiles `kernels/`.

#[path = "build/clang.rs"]
mod clang;
#[path = "build/cuda.rs"]
mod cuda;
#[path = "build/emu.rs"]
mod emu;
#[path = "build/flags.rs"]
mod flags;
#[path = "src/gate.rs"]
mod gate;
#[path = "src/switch.rs"]
mod switch;

use gate::Toolchain;
use std::{env, fs, path::PathBuf};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// What compiles the kernels for a GPU.
struct Compiler {
    toolchain: Toolchain,
    /// Its version or its path, and a line of architectures.
    description: String,
    compile: Box<dyn FnOnce(cc::Build) -> Result<()>>,
}

fn main() {
    if let Err(error) = build() {
        error.to_string().lines().for_each(|line| println!("cargo::error={line}"));
    }
}

fn build() -> Result<()> {
    println!("cargo::rerun-if-changed=kernels");
    flags::hide_host_flags();
    let compiler = match ["CUDA", "HIP", "MUSA"].map(feature) {
        [required, false, false] if feature("DETECT_CUDA") => cuda::find(required)?,
        [false, true, false] => Some(clang::hip()?),
        [false, false, true] => Some(clang::musa()?),
        [false, false, false] => None,
        _ => return Err("a build serves one vendor: choose one of the features cuda, hip and musa".into()),
    };
    let toolchain = compiler.as_ref().map_or(Toolchain::None, |compiler| compiler.toolchain);
    let select = setting("GGML_TOPK_SELECT").unwrap_or("auto".into());
    let gates = gate::gates(&select, toolchain)?;

    let algorithms = [("radix", gates.radix), ("argsort", gates.argsort), ("cub", gates.cub)];
    let is_cuda = matches!(toolchain, Toolchain::Cuda { .. });
    let backends = [("cuda", is_cuda), ("hip", feature("HIP")), ("musa", feature("MUSA"))];
    let facts = [("gpu", toolchain != Toolchain::None), ("ggml_uses_radix", gates.ggml_uses_radix)];
    for (name, on) in algorithms.into_iter().chain(backends).chain(facts) {
        println!("cargo::rustc-check-cfg=cfg(topk_{name})");
        if on {
            println!("cargo::rustc-cfg=topk_{name}");
        }
    }
    let selected = format!("the build had GGML_TOPK_SELECT={select}");
    println!("cargo::rustc-env=GGML_TOPK_WHY_ABSENT={selected}");
    println!("cargo::rustc-env=GGML_TOPK_WHY_NO_CUB={}", toolchain.why_no_cub().unwrap_or(selected));

    let hosts = [("cpu", true), ("emu32 emu64", feature("EMU"))];
    let info = format!(
        "version: {}\nbackends: {}\nGGML_TOPK_SELECT: {select}\nalgorithms: {}\n\
         GGML_CUDA_USE_TOP_K_RADIX: {}\ntoolchain: {}\n",
        env::var("CARGO_PKG_VERSION")?,
        names(hosts.into_iter().chain(backends)),
        names(algorithms),
        u8::from(gates.ggml_uses_radix),
        compiler.as_ref().map_or("none", |compiler| &compiler.description),
    );
    fs::write(PathBuf::from(env::var("OUT_DIR")?).join("build-info.txt"), info)?;

    let mut build = kernel_build();
    for (name, _) in algorithms.iter().filter(|algorithm| algorithm.1) {
        build.define(&format!("TOPK_{}", name.to_uppercase()), None);
    }
    if let Some(compiler) = compiler {
        (compiler.compile)(build.clone())?;
    }
    if feature("EMU") {
        emu::compile(build)?;
    }
    Ok(())
}

/// What every compiler of the kernels is told.
fn kernel_build() -> cc::Build {
    let mut build = cc::Build::new();
    build.cpp(true).warnings(true).extra_warnings(true).debug(false);
    if is_msvc() {
        // No object of the C++ library crosses into the kernels' code, so it may link into a debug build too.
        build
            .define("_ALLOW_RUNTIME_LIBRARY_MISMATCH", None)
            .define("_ALLOW_ITERATOR_DEBUG_LEVEL_MISMATCH", None);
    }
    build
}

fn is_msvc() -> bool {
    env::var("CARGO_CFG_TARGET_ENV").is_ok_and(|name| name == "msvc")
}

fn names<'a>(switches: impl IntoIterator<Item = (&'a str, bool)>) -> String {
    switches.into_iter().filter(|switch| switch.1).map(|switch| switch.0).collect::<Vec<_>>().join(" ")
}

fn feature(name: &str) -> bool {
    env::var_os(format!("CARGO_FEATURE_{name}")).is_some()
}

/// An environment variable that the build depends on. Empty means unset.
fn setting(name: &str) -> Option<String> {
    println!("cargo::rerun-if-env-changed={name}");
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn switched_on(name: &str) -> bool {
    setting(name).is_some_and(|value| switch::is_on(&value))
}

/// The entries of a list in CMake's form.
fn entries(list: &str) -> Vec<String> {
    list.split([';', ',', ' ']).filter(|entry| !entry.is_empty()).map(String::from).collect()
}
