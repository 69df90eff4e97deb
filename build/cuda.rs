//! Finds the CUDA toolchain and compiles the kernels with it.

use crate::{Compiler, Result, Toolchain, entries, flags, is_msvc, setting, switched_on};
use std::env;
use std::path::{Path, PathBuf};

pub fn find(required: bool) -> Result<Option<Compiler>> {
    let roots = ["CUDA_PATH", "CUDA_HOME"].map(|name| setting(name).map(|root| Path::new(&root).join("bin")));
    let path = env::var_os("PATH").unwrap_or_default();
    let folders =
        roots.into_iter().flatten().chain(env::split_paths(&path)).chain(["/usr/local/cuda/bin".into()]);
    let mut candidates = folders.map(|folder| folder.join("nvcc").with_extension(env::consts::EXE_EXTENSION));
    let Some(nvcc) = setting("CUDACXX").map(PathBuf::from).or_else(|| candidates.find(|nvcc| nvcc.is_file()))
    else {
        let advice = "the feature `cuda` needs nvcc: put it on PATH, or set CUDACXX or CUDA_PATH";
        return if required { Err(advice.into()) } else { Ok(None) };
    };

    // SAFETY: no other thread runs yet. The variable is the only way to name nvcc to `cc`.
    unsafe { env::set_var("NVCC", &nvcc) };
    let flags = common_flags()?;
    let (version @ [major, minor], cccl @ [a, b, c]) = versions(&nvcc, &flags)?;
    let architectures =
        setting("GGML_TOPK_CUDA_ARCHITECTURES").unwrap_or(default_architectures(version).into());
    Ok(Some(Compiler {
        toolchain: Toolchain::Cuda { cccl },
        description: format!("CUDA {major}.{minor}, CCCL {a}.{b}.{c}\narchitectures: {architectures}"),
        compile: Box::new(move |build| compile(build, &flags, version, &architectures)),
    }))
}

fn compile(mut build: cc::Build, flags: &[String], version: [u32; 2], architectures: &str) -> Result<()> {
    use_nvcc(&mut build, flags);
    build.flag("-Wno-deprecated-gpu-targets").flag("--threads=0");
    // As in CMake, OFF leaves the choice to the flags.
    for architecture in entries(architectures).into_iter().filter(|name| name != "OFF") {
        build.flags(entries_for(&architecture, version).into_iter().map(architecture_flag));
    }
    if switched_on("GGML_TOPK_WERROR") {
        build.flag("-Werror=all-warnings").warnings_into_errors(true);
    }
    // A dry run shows the toolkit's layout, and what a wrapper or nvcc's profile adds to our flags.
    let output =
        build.try_get_compiler()?.to_command().args(["--dryrun", "-c", "kernels/launch.cu"]).output()?;
    let dry_run = String::from_utf8_lossy(&output.stderr) + String::from_utf8_lossy(&output.stdout);
    // nvcc defines no macro for fast math.
    if let Some(option) =
        ["-ftz=1", "-prec_div=0", "-prec_sqrt=0"].iter().find(|&option| dry_run.contains(option))
    {
        return Err(format!("the kernels must not be compiled with fast math, and nvcc adds {option}").into());
    }
    link_runtime(&dry_run);
    Ok(build.file("kernels/launch.cu").try_compile("ggml_topk_cuda")?)
}

/// The indexer's warpgroup products need sm_90a. It runs on the same cards as sm_90, but its PTX on no others.
fn entries_for(architecture: &str, version: [u32; 2]) -> Vec<&str> {
    match architecture {
        "90-real" if version >= [12, 0] => vec!["90a-real"],
        "90" | "90-virtual" if version >= [12, 0] => vec!["90a-real", "90-virtual"],
        _ => vec![architecture],
    }
}

/// Rust programs get the static runtime. The staticlib does not bundle it, so that a host keeps its own.
fn link_runtime(dry_run: &str) {
    let libraries = dry_run.lines().filter(|line| line.contains("LIBRARIES="));
    for flag in libraries.flat_map(|line| line.split('"')).map(str::trim) {
        let folder = flag.strip_prefix("-L").or(flag.strip_prefix("/LIBPATH:"));
        if let Some(folder) = folder.filter(|folder| !folder.ends_with("stubs")) {
            println!("cargo::rustc-link-search=native={folder}");
        }
    }
    println!("cargo::rustc-link-lib=static:-bundle=cudart_static");
}

/// The user's flags, the host compiler and CCCL's folders, for both the kernels and the probe of versions.
fn common_flags() -> Result<Vec<String>> {
    // Our CCCL comes first, as it does for ggml.
    let includes = setting("GGML_TOPK_CCCL_INCLUDE");
    let folders = includes.iter().flat_map(|list| list.split(';')).flat_map(env::split_paths);
    let mut flags: Vec<_> = folders.map(|folder| format!("-I{}", folder.display())).collect();

    flags.extend(flags::take("NVCC_PREPEND_FLAGS")?);
    flags.extend(setting("CUDAHOSTCXX").map(|compiler| format!("-ccbin={compiler}")));
    flags.extend(flags::take("CUDAFLAGS")?);
    flags.extend(flags::take("NVCC_APPEND_FLAGS")?);
    if is_msvc() {
        // CCCL needs the standard preprocessor from CUDA 13.2.
        flags.push("-Xcompiler=/Zc:preprocessor".into());
    }
    Ok(flags)
}

fn use_nvcc(build: &mut cc::Build, flags: &[String]) {
    // nvcc's choice of a host compiler holds, unless it was told none and `cc` knows better.
    let names_host = |flag: &String| flag.starts_with("-ccbin") || flag.starts_with("--compiler-bindir");
    let nvcc_was_told = setting("NVCC_CCBIN").is_some() || flags.iter().any(names_host);
    let cc_knows = setting("CXX").is_some() || env::var("HOST") != env::var("TARGET") || is_msvc();
    build.cuda(true).cudart("none").ccbin(cc_knows && !nvcc_was_told);
    build.opt_level(3).flag("-std=c++17").flags(flags);
}

/// CUDA's version and CCCL's, from the headers that the kernels will really see.
fn versions(nvcc: &Path, flags: &[String]) -> Result<([u32; 2], [u32; 3])> {
    let mut build = cc::Build::new();
    use_nvcc(build.warnings(false).debug(false), flags);
    let mut command = build.try_get_compiler()?.to_command();
    command.args(["-E", "kernels/versions.cu"]);
    let output = command.output().map_err(|error| format!("cannot run {}: {error}", nvcc.display()))?;
    let text = String::from_utf8_lossy(&output.stdout);
    let lines = text.lines().filter(|line| !line.starts_with('#'));
    let words = lines.flat_map(str::split_whitespace).skip_while(|&word| word != "topk_versions");
    match words.filter_map(|word| word.parse::<u32>().ok()).collect::<Vec<_>>()[..] {
        [major, minor, cub] => Ok(([major, minor], [cub / 100_000, cub / 100 % 1000, cub % 100])),
        _ => Err(format!(
            "{} cannot preprocess a file that includes CUB:\n{}",
            nvcc.display(),
            String::from_utf8_lossy(&output.stderr)
        )
        .into()),
    }
}

/// PTX for each generation whose instructions the kernels use, from the oldest that the toolkit has.
fn default_architectures(version: [u32; 2]) -> &'static str {
    match version {
        _ if version >= [13, 0] => "75;80;90",
        _ if version >= [11, 8] => "50;80;90",
        _ => "50;80",
    }
}

/// One entry of a list in the form of CMake's `CUDA_ARCHITECTURES`.
fn architecture_flag(name: &str) -> String {
    match name.split_once('-') {
        Some((number, "real")) => format!("-gencode=arch=compute_{number},code=sm_{number}"),
        Some((number, "virtual")) => format!("-gencode=arch=compute_{number},code=compute_{number}"),
        None if name != "native" && name != "all" => {
            format!("-gencode=arch=compute_{name},code=[sm_{name},compute_{name}]")
        }
        _ => format!("-arch={name}"),
    }
}
