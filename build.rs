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
#[path = "build/hip.rs"]
mod hip;
#[path = "build/musa.rs"]
mod musa;
#[path = "src/switch.rs"]
mod switch;

use gate::{Gates, Toolchain};
use std::{env, fs, path::PathBuf};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

fn main() {
    if let Err(error) = build() {
        error.to_string().lines().for_each(|line| println!("cargo::error={line}"));
    }
}

fn build() -> Result<()> {
    println!("cargo::rerun-if-changed=kernels");
    flags::hide_host_flags();
    let (cuda, clang) = match ["CUDA", "HIP", "MUSA"].map(feature) {
        [required, false, false] if feature("DETECT_CUDA") => (cuda::Cuda::find(required)?, None),
        [false, true, false] => (None, Some(hip::find()?)),
        [false, false, true] => (None, Some(musa::find()?)),
        [false, false, false] => (None, None),
        _ => return Err("a build serves one vendor: choose one of the features cuda, hip and musa".into()),
    };
    let (vendor, toolchain, description) = match (&cuda, &clang) {
        (Some(cuda), _) => ("CUDA", Toolchain::Cuda { cccl: cuda.cccl }, cuda.describe()),
        (_, Some(clang)) => (clang.vendor, clang.toolchain, clang.describe()),
        _ => ("", Toolchain::None, "toolchain: none\n".into()),
    };
    let select = setting("GGML_TOPK_SELECT").unwrap_or("auto".into());
    let gates = gate::gates(&select, toolchain)?;

    let algorithms = [("radix", gates.radix), ("argsort", gates.argsort), ("cub", gates.cub)];
    let backends = ["cuda", "hip", "musa"].map(|name| (name, name.eq_ignore_ascii_case(vendor)));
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
         GGML_CUDA_USE_TOP_K_RADIX: {}\n{description}",
        env::var("CARGO_PKG_VERSION")?,
        names(hosts.into_iter().chain(backends)),
        names(algorithms),
        u8::from(gates.ggml_uses_radix),
    );
    fs::write(PathBuf::from(env::var("OUT_DIR")?).join("build-info.txt"), info)?;

    if let Some(cuda) = cuda {
        cuda.compile(kernel_build(gates))?;
    } else if let Some(clang) = clang {
        clang.compile(kernel_build(gates))?;
    }
    if feature("EMU") {
        emu::compile(kernel_build(gates))?;
    }
    Ok(())
}

/// What every compiler of the kernels is told.
fn kernel_build(gates: Gates) -> cc::Build {
    let mut build = cc::Build::new();
    build.cpp(true).warnings(true).extra_warnings(true).debug(false);
    for (name, on) in [("TOPK_RADIX", gates.radix), ("TOPK_ARGSORT", gates.argsort), ("TOPK_CUB", gates.cub)]
    {
        if on {
            build.define(name, None);
        }
    }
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
