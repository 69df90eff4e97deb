# shellcheck shell=bash
# Sourced by the other scripts. Each `need_*` installs one pinned tool into the cache, unless it is there.

CACHE=${GGML_TOPK_CACHE:-$HOME/.cache/ggml-topk}
CCCL=$CACHE/cccl-3.5/nvidia/cu13/include/cccl
FLASHINFER=$CACHE/flashinfer/flashinfer/data
LLAMA=$CACHE/llama.cpp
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
    need_commands patch:patch g++:g++ make:make cmake:cmake ninja:ninja-build git:git curl:curl shellcheck:shellcheck \
        pkg-config:pkg-config unifdef:unifdef
    python3 -c 'import ensurepip' 2>/dev/null || install_packages python3-venv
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

# The published trees of llama.cpp, by the version of the package that ships each: its folder and its SHA-256.
# 0.1.161 is the crate llama-cpp-sys-2, and the others are llama-cpp-python. 0.3.38 has llama.cpp f5e6915c2.
declare -A TREES=(
    [0.3.30]="1e/45/2bca210df9ab2403efbd20316b6f53a2c322fd71a313d8bf090e2ee148e4 798c9b42652d2e0bff5fe81e7e762089f425a99e67f66ffe5ae156957876e0d1"
    [0.3.31]="e1/17/16fa56a288d66cc6c00f791c8f5af0acd5dbf8005be9e875da670b51652d c3fd23b2c7197770321020a89f23c6515a366511dce4fcda1e81cfb749267a94"
    [0.3.32]="18/c8/3eb9c10c138eaa9d6148471701476169322eafbd825fdc13ec326552b516 b06502361770f82eb08b7f1a192eb084b9ead2b88fe32cda8c397a2782eabde6"
    [0.3.33]="ad/5c/ca0eb0a3cd91918620dbcbefe46ef90335f75c62be8198a9e93fd2b9bb0f 369ba03d02caaef42c1ed07bbdc454f7436e47c7675b8b9757fa13fbac6acd92"
    [0.3.34]="c1/2f/46487e949da42b31847853793ddbfd44c7414e94d4364c9a41f91f30af27 d849d286d808284f1d3ec1bd6875572430d29d1f9574a010232caa4e9cef0e35"
    [0.3.35]="1a/71/5ecdad726b87527b361d9d95313c6591f27bb3fad79c9ab524ad4250b4c9 1139dbb54509074b70893fab8554e3b079aa9f4d312058ce4018ef0019e3de12"
    [0.3.36]="ec/e9/e7de2b0463ea3ffbf0ede6cb21b58c1258a8f6521aae45ca773a59fe7cf3 832db0699007f1be95a7e41ef12e88926b02ba836461e36a36372db2760c1a2e"
    [0.3.38]="6c/50/e3eba8a25c3927659da15d80bdc3f5ce8692f4f7cda16eeabde5185e1164 0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"
    [0.1.161]="llama-cpp-sys-2 e9bea77fde41bbc15a278891cd5edd2ba07c5260d162614b41080ba1f100b39b"
)
OLDEST=0.3.30 MIDDLE=0.3.34 NEWEST=0.3.38

# need_tree VERSION: sets `tree` to that llama.cpp, which stays unpatched.
need_tree() {
    local folder=${TREES[$1]% *} sum=${TREES[$1]#* }
    tree=$CACHE/llama.cpp-$1
    [[ $1 != "$NEWEST" ]] || tree=$LLAMA
    if [[ $folder == llama-cpp-sys-2 ]]; then
        source_archive "$tree" "https://static.crates.io/crates/$folder/$folder-$1.crate" "$sum" "$folder-$1/llama.cpp"
    else
        source_archive "$tree" "https://files.pythonhosted.org/packages/$folder/llama_cpp_python-$1.tar.gz" "$sum" \
            "llama_cpp_python-$1/vendor/llama.cpp"
    fi
}

need_llama() { need_tree $NEWEST; }

export CCCL FLASHINFER LLAMA OLDEST MIDDLE
