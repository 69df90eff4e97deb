//! HIP and MUSA: finds each toolkit as ggml's CMake does, and compiles the kernels with its clang.

use crate::{Compiler, Result, Toolchain, entries, flags, is_msvc, setting, switched_on};
use std::env::{self, consts::EXE_EXTENSION};
use std::path::{Path, PathBuf};

/// MUSA's first architecture with warps of 32 lanes. Earlier ones have 128.
const FIRST_MUSA: u32 = 31;

/// `hip-sys` links its runtime.
pub fn hip() -> Result<Compiler> {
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
    Ok(clang(toolchain, compiler, &architectures, flags))
}

pub fn musa() -> Result<Compiler> {
    let roots = setting("MUSA_PATH").into_iter().chain(["/opt/musa".into()]);
    let root = roots.map(PathBuf::from).find(|root| root.exists()).unwrap_or("/usr/local/musa".into());
    let compiler = root.join("bin/clang++");
    if !compiler.is_file() {
        return Err(format!("the feature `musa` needs {}: set MUSA_PATH", compiler.display()).into());
    }

    let list = setting("GGML_TOPK_MUSA_ARCHITECTURES").unwrap_or(FIRST_MUSA.to_string());
    let mut architectures = entries(&list);
    architectures.retain(|name| !name.parse().is_ok_and(|number: u32| number < FIRST_MUSA));
    if architectures.is_empty() {
        let reason = format!("architectures before {FIRST_MUSA} have warps of 128 lanes");
        return Err(format!("no MUSA architecture of `{list}` can be served: {reason}").into());
    }

    let mut flags = entries("-x musa -mtgpu -fsigned-char");
    flags.extend(architectures.iter().map(|name| format!("--cuda-gpu-arch=mp_{name}")));
    println!("cargo::rustc-link-search=native={}", root.join("lib").display());
    println!("cargo::rustc-link-lib=musart");
    Ok(clang(Toolchain::Musa, compiler, &architectures, flags))
}

/// `own_flags` name the language, the toolkit and the architectures.
fn clang(toolchain: Toolchain, compiler: PathBuf, targets: &[String], own_flags: Vec<String>) -> Compiler {
    let vendor = if toolchain == Toolchain::Musa { "MUSA" } else { "HIP" };
    let description = format!("{vendor}, {}\narchitectures: {}", compiler.display(), targets.join(";"));
    let compile = Box::new(move |mut build: cc::Build| {
        build.compiler(&compiler).std("c++17").opt_level(3).flags(&own_flags);
        if is_msvc() && !env::var("CARGO_CFG_TARGET_FEATURE").is_ok_and(|list| list.contains("crt-static")) {
            // Rust's C runtime. `cc` asks for it only from compilers that take MSVC's options.
            build.flag("-fms-runtime-lib=dll");
        }
        build.flags(flags::take(&format!("{vendor}FLAGS"))?);
        // These come last, and so override the user's. Every product rounds as it does on the other backends.
        build.flags(["-fno-fast-math", "-fno-cuda-flush-denormals-to-zero", "-ffp-contract=off"]);
        build.flags(["-fno-strict-aliasing", "-fno-lto"]);
        build.define(&format!("TOPK_{vendor}"), None);
        build.warnings_into_errors(switched_on("GGML_TOPK_WERROR"));
        let name = format!("ggml_topk_{}", vendor.to_lowercase());
        Ok(build.file("kernels/launch.cu").try_compile(&name)?)
    });
    Compiler { toolchain, description, compile }
}
