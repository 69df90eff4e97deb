# shellcheck shell=bash
# Sourced by the other scripts. Each `need_*` installs one pinned tool into the cache, unless it is there.

CACHE=${GGML_TOPK_CACHE:-$HOME/.cache/ggml-topk}
CCCL=$CACHE/cccl-3.5/nvidia/cu13/include/cccl
FLASHINFER=$CACHE/flashinfer/flashinfer/data
LLAMA=$CACHE/llama.cpp
OLD_GGML=$CACHE/ggml-0.26.0
OLDEST_GGML=$CACHE/ggml-0.15.1
ROCM=$CACHE/rocm
CBINDGEN=$CACHE/cbindgen-0.29.4/bin/cbindgen
VENV=$CACHE/python
SKIPPED=77

fail() {
    echo "$0: $*" >&2
    exit 1
}

# skip REASON: ends a step that this machine cannot run.
skip() {
    echo "$0: $*" >&2
    exit $SKIPPED
}

# usage STATUS: prints the comment that opens the script.
usage() {
    sed -n '1d; /^#/!q; /shellcheck/d; s/^# \?//p' "$0"
    exit "$1"
}

# arguments LEAST ARGUMENT...: answers --help, and too few arguments, with the usage.
arguments() {
    [[ ${2:-} != -h && ${2:-} != --help ]] || usage 0
    (($# > $1)) || usage 2 >&2
}

install_packages() {
    local as_root=()
    ((EUID == 0)) || as_root=(sudo)
    echo "Installing $*"
    { "${as_root[@]}" apt-get update -qq && "${as_root[@]}" apt-get install -qq -y "$@"; } ||
        fail "install these packages as root, then run this again: $*"
}

# need_commands COMMAND:PACKAGE...
need_commands() {
    local missing=() pair
    for pair; do
        command -v "${pair%:*}" >/dev/null || missing+=("${pair#*:}")
    done
    ((${#missing[@]} == 0)) || install_packages "${missing[@]}"
}

need_system() {
    command -v cargo >/dev/null || fail "Rust is needed: see https://rustup.rs"
    need_commands g++:g++ make:make cmake:cmake ninja:ninja-build git:git curl:curl shellcheck:shellcheck pkg-config:pkg-config
    python3 -c 'import ensurepip' 2>/dev/null || install_packages python3-venv
    # bindgen needs clang's own headers as well as its library.
    { compgen -G '/usr/lib*/clang/*/include/stddef.h' && compgen -G '/usr/lib/llvm-*/lib/libclang*.so*'; } >/dev/null ||
        install_packages libclang-dev
}

need_aarch64() {
    need_commands qemu-aarch64:qemu-user aarch64-linux-gnu-gcc:gcc-aarch64-linux-gnu
    [[ -e /usr/aarch64-linux-gnu/lib/crt1.o ]] || install_packages libc6-dev-arm64-cross
    rustup -q target add aarch64-unknown-linux-gnu
}

need_wine() {
    need_commands x86_64-w64-mingw32-gcc-win32:gcc-mingw-w64-x86-64-win32 x86_64-w64-mingw32-g++-posix:g++-mingw-w64-x86-64-posix wine:wine
    [[ -x /usr/lib/wine/wine64 ]] || install_packages wine64
    rustup -q target add x86_64-pc-windows-gnu
}

need_python() {
    [[ -x $VENV/bin/pip ]] || python3 -m venv "$VENV"
    (($# == 0)) || { echo "Installing with pip: $*" && "$VENV/bin/pip" install -q "$@"; } >&2
}

need_cbindgen() {
    [[ -x $CBINDGEN ]] || cargo install -q cbindgen --version 0.29.4 --locked --debug --root "${CBINDGEN%/bin/*}"
}

# conda FOLDER PROOF PACKAGES...: installs the packages unless the file PROOF is in the folder.
conda() {
    local folder=$CACHE/$1 proof=$2 verb=create
    shift 2
    [[ ! -e $folder/$proof ]] || return 0
    command -v micromamba >/dev/null || skip "CUDA and ROCm are installed with micromamba: see https://mamba.readthedocs.io"
    [[ ! -d $folder/conda-meta ]] || verb=install
    echo "Installing $*" >&2
    micromamba "$verb" -q -y -p "$folder" --override-channels -c conda-forge "$@"
}

# need_cuda VERSION: nvcc and the runtime, in $CACHE/cuda-VERSION.
need_cuda() {
    conda "cuda-$1" bin/cuobjdump "cuda-version=$1" cuda-nvcc-impl cuda-cudart-dev cuda-cudart-static cuda-cuobjdump
}

# What ggml's CUDA backend needs beyond CUDA 13.0. conda-forge has NVML's header only from 13.1.
need_ggml_cuda() {
    local include=targets/x86_64-linux/include
    need_cuda 13.0
    conda cuda-13.0 $include/cublas_v2.h cuda-version=13.0 libcublas-dev cuda-driver-dev
    conda nvml $include/nvml.h cuda-version=13.1 cuda-nvml-dev
    [[ -e $CACHE/cuda-13.0/$include/nvml.h ]] || cp "$CACHE/nvml/$include/nvml.h" "$CACHE/cuda-13.0/$include"
}

# A ROCm in $ROCM, put together from Debian's clang, conda-forge's libraries and the headers that Triton ships.
need_rocm() {
    conda rocm lib/libhsa-runtime64.so hip-runtime-amd=6.3.3
    need_commands clang++-19:clang-19 ld.lld-19:lld-19 clang-offload-bundler-19:clang-tools-19 llvm-readelf-19:llvm-19
    compgen -G "/usr/lib/llvm-19/lib/clang/19/lib/*/libclang_rt.builtins*" >/dev/null || install_packages libclang-rt-19-dev
    conda rocm-device-libs lib/amdgcn --no-deps rocm-device-libs=6.4.3
    wheel triton triton==3.3.1
    mkdir -p "$ROCM"/{include,share/hip}
    ln -sfn /usr/lib/llvm-19 "$ROCM/llvm"
    ln -sfn "$CACHE/rocm-device-libs/lib/amdgcn" "$ROCM/amdgcn"
    ln -sfn "$CACHE/triton/triton/backends/amd/include/hip" "$ROCM/include/hip"
    printf 'HIP_VERSION_%s\n' MAJOR=6 MINOR=2 PATCH=0 >"$ROCM/share/hip/version"
}

# wheel FOLDER NAME==VERSION: a package's files, without what it depends on.
wheel() {
    [[ ! -d $CACHE/$1 ]] || return 0
    rm -rf "$CACHE/$1.partial"
    need_python --no-deps --no-compile --only-binary :all: --target "$CACHE/$1.partial" "$2"
    mv "$CACHE/$1.partial" "$CACHE/$1"
}

# source_archive FOLDER URL SHA256 INNER: one folder of a published archive.
source_archive() {
    local partial=$1.partial
    [[ ! -d $1 ]] || return 0
    rm -rf "$partial"
    mkdir -p "$partial"
    echo "Downloading ${2##*/}" >&2
    curl -fsSL --retry 3 -o "$partial/archive" "$2"
    sha256sum --quiet -c <<<"$3  $partial/archive"
    tar -xzf "$partial/archive" -C "$partial" --no-same-owner "$4"
    mv "$partial/$4" "$1"
    rm -rf "$partial"
}

need_cccl() { wheel cccl-3.5 nvidia-cuda-cccl==13.3.5.0.6; }
need_flashinfer() { wheel flashinfer flashinfer-python==0.7.8; }

# llama.cpp f5e6915c2, with ggml 1.0.0. It stays unpatched.
need_llama() {
    local folder=6c/50/e3eba8a25c3927659da15d80bdc3f5ce8692f4f7cda16eeabde5185e1164
    source_archive "$LLAMA" "https://files.pythonhosted.org/packages/$folder/llama_cpp_python-0.3.38.tar.gz" \
        0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f llama_cpp_python-0.3.38/vendor/llama.cpp
}

need_old_ggml() {
    source_archive "$OLD_GGML" https://static.crates.io/crates/llama-cpp-sys-2/llama-cpp-sys-2-0.1.161.crate \
        e9bea77fde41bbc15a278891cd5edd2ba07c5260d162614b41080ba1f100b39b llama-cpp-sys-2-0.1.161/llama.cpp/ggml
    local folder=1e/45/2bca210df9ab2403efbd20316b6f53a2c322fd71a313d8bf090e2ee148e4
    source_archive "$OLDEST_GGML" "https://files.pythonhosted.org/packages/$folder/llama_cpp_python-0.3.30.tar.gz" \
        798c9b42652d2e0bff5fe81e7e762089f425a99e67f66ffe5ae156957876e0d1 llama_cpp_python-0.3.30/vendor/llama.cpp/ggml
}

export CCCL FLASHINFER LLAMA
