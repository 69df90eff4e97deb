//! Finds the CUDA toolchain and compiles the kernels with it.

use crate::{Result, entries, setting, switched_on};
use std::path::{Path, PathBuf};
use std::{env, process::Command};

pub struct Cuda {
    nvcc: PathBuf,
    cccl_includes: Vec<PathBuf>,
    version: [u32; 2],
    pub cccl: [u32; 3],
    architectures: String,
}

impl Cuda {
    pub fn find(required: bool) -> Result<Option<Self>> {
        let roots =
            ["CUDA_PATH", "CUDA_HOME"].map(|name| setting(name).map(|root| Path::new(&root).join("bin")));
        let path = env::var_os("PATH").unwrap_or_default();
        let folders =
            roots.into_iter().flatten().chain(env::split_paths(&path)).chain(["/usr/local/cuda/bin".into()]);
        let mut candidates =
            folders.map(|folder| folder.join("nvcc").with_extension(env::consts::EXE_EXTENSION));
        let Some(nvcc) =
            setting("CUDACXX").map(PathBuf::from).or_else(|| candidates.find(|nvcc| nvcc.is_file()))
        else {
            let advice = "the feature `cuda` needs nvcc: put it on PATH, or set CUDACXX or CUDA_PATH";
            return if required { Err(advice.into()) } else { Ok(None) };
        };

        let includes = setting("GGML_TOPK_CCCL_INCLUDE");
        let cccl_includes: Vec<_> =
            includes.iter().flat_map(|list| list.split(';')).flat_map(env::split_paths).collect();
        let (version, cccl) = versions(&nvcc, &cccl_includes)?;
        let architectures =
            setting("GGML_TOPK_CUDA_ARCHITECTURES").unwrap_or(default_architectures(version).into());
        Ok(Some(Self { nvcc, cccl_includes, version, cccl, architectures }))
    }

    pub fn describe(&self) -> String {
        let Self { version: [major, minor], cccl: [a, b, c], architectures, .. } = self;
        format!("toolchain: CUDA {major}.{minor}, CCCL {a}.{b}.{c}\narchitectures: {architectures}\n")
    }

    pub fn compile(&self, mut build: cc::Build) -> Result<()> {
        // SAFETY: no other thread runs yet. The variable is the only way to name nvcc to `cc`.
        unsafe { env::set_var("NVCC", &self.nvcc) };
        // No fast math: it would flush subnormals and lose the test for NaN.
        build.cuda(true).cudart("none").opt_level(3).flag("-std=c++17").flag("-Wno-deprecated-gpu-targets");
        build.flag("--threads=0").includes(&self.cccl_includes);
        for architecture in entries(&self.architectures) {
            build.flags(self.entries_for(&architecture).into_iter().map(architecture_flag));
        }
        if switched_on("GGML_TOPK_WERROR") {
            build.flag("-Werror=all-warnings").warnings_into_errors(true);
        }
        build.file("kernels/launch.cu").try_compile("ggml_topk_cuda")?;
        self.link_runtime()
    }

    /// The indexer's warpgroup products need sm_90a. It runs on the same cards as sm_90, but its PTX on no others.
    fn entries_for<'a>(&self, architecture: &'a str) -> Vec<&'a str> {
        match architecture {
            "90-real" if self.version >= [12, 0] => vec!["90a-real"],
            "90" | "90-virtual" if self.version >= [12, 0] => vec!["90a-real", "90-virtual"],
            _ => vec![architecture],
        }
    }

    /// Rust programs get the static runtime. The staticlib does not bundle it, so that a host keeps its own.
    fn link_runtime(&self) -> Result<()> {
        // nvcc knows its toolkit's layout, and shows it in a dry run.
        let dry_run = Command::new(&self.nvcc).args(["--dryrun", "none.o"]).output()?;
        let text = String::from_utf8_lossy(&dry_run.stderr) + String::from_utf8_lossy(&dry_run.stdout);
        let libraries = text.lines().filter(|line| line.contains("LIBRARIES="));
        for flag in libraries.flat_map(|line| line.split('"')).map(str::trim) {
            let folder = flag.strip_prefix("-L").or(flag.strip_prefix("/LIBPATH:"));
            if let Some(folder) = folder.filter(|folder| !folder.ends_with("stubs")) {
                println!("cargo::rustc-link-search=native={folder}");
            }
        }
        println!("cargo::rustc-link-lib=static:-bundle=cudart_static");
        Ok(())
    }
}

/// CUDA's version and CCCL's, from the headers that the kernels will really see.
fn versions(nvcc: &Path, includes: &[PathBuf]) -> Result<([u32; 2], [u32; 3])> {
    let mut command = Command::new(nvcc);
    command.args(["-E", "-std=c++17", "kernels/versions.cu"]);
    command.args(includes.iter().flat_map(|folder| ["-I".as_ref(), folder.as_os_str()]));
    let output = command.output().map_err(|error| format!("cannot run {}: {error}", nvcc.display()))?;
    let text = String::from_utf8_lossy(&output.stdout);
    let lines = text.lines().filter(|line| !line.starts_with('#'));
    let words = lines.flat_map(str::split_whitespace).skip_while(|&word| word != "topk_versions");
    match words.filter_map(|word| word.parse::<u32>().ok()).collect::<Vec<_>>()[..] {
        [major, minor, cub] => Ok(([major, minor], [cub / 100_000, cub / 100 % 1000, cub % 100])),
        _ => Err(format!("{} cannot find CUB:\n{}", nvcc.display(), String::from_utf8_lossy(&output.stderr))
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
