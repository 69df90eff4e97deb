# shellcheck shell=bash disable=SC2016,SC2154  # scripts/test sets the folders, and `script` takes shell text
# Build machines that are set up unlike ours.

# script NAME LINE: a program in $work/odd that runs that line of shell.
script() {
    mkdir -p "$work/odd"
    printf '#!/bin/sh\n%s\n' "$2" >"$work/odd/$1"
    chmod +x "$work/odd/$1"
}

rust_is_checked() {
    local configure=("$(command -v cmake)" -S . -B "$work/odd/build" --fresh)
    expect_failure "sh.rustup.rs" env -u CARGO_HOME HOME="$work/odd" "${configure[@]}" -DCMAKE_C_COMPILER="$(command -v cc)" \
        -DCMAKE_IGNORE_PATH="$(type -aP cargo | xargs dirname | paste -sd ';')"
    script cargo "echo cargo 1.75.0"
    script rustup ""
    expect_failure "rustup update stable" "${configure[@]}" -DGGML_TOPK_CARGO="$work/odd/cargo"
}

# Through ggml's CMake, with a C++ compiler that nvcc must not be given, a distribution's flags, and fast math by
# every route. The host compiler acts as one that is too new for nvcc.
follows_ggml() {
    need_ggml_cuda
    patched "$NEWEST"
    export CXX=$work/odd/c++ CXXFLAGS="-Wp,-D_FORTIFY_SOURCE=3 -O2 -ffast-math" NVCC_APPEND_FLAGS="--ftz true"
    configure "$work/$NEWEST/ggml" odd-cuda "${CUDA[@]}" -DGGML_TOPK_SELECT=argsort \
        -DCMAKE_CUDA_HOST_COMPILER="$work/odd/new-g++" -DCMAKE_CUDA_ARCHITECTURES=OFF \
        -DCMAKE_CUDA_FLAGS="-allow-unsupported-compiler --use_fast_math -Xcompiler=-g0,-ffast-math -gencode arch=compute_80,code=compute_80 -gencode=arch=compute_86,code=compute_86"
    ninja -C "$work/odd-cuda" --quiet ggml-topk-cuda-cargo
    "$CACHE/cuda-13.0/bin/cuobjdump" --dump-ptx "$work"/odd-cuda/ggml/src/ggml-topk-cuda/release/libggml_topk.a >"$work/odd/ptx"
    grep -q '^.target sm_86' "$work/odd/ptx"
}

# The same compilers for cargo alone. Only the probe and a dry run are needed to see each outcome.
fast_math_is_refused() {
    work=$logs use_cuda 13.0
    script nvcc "exec '$CUDACXX' --use_fast_math \"\$@\""
    export GGML_TOPK_SELECT=argsort GGML_TOPK_CUDA_ARCHITECTURES=80-virtual
    local check=(cargo check --lib --no-default-features --features cuda)
    CUDACXX=$work/odd/nvcc CXX=$work/odd/c++ NVCC_CCBIN=g++ expect_failure "nvcc adds -ftz=1" "${check[@]}"
    NVCC_CCBIN=$work/odd/new-g++ expect_failure "unsupported GNU version" "${check[@]}"
    expect_failure "must not be compiled with fast math" c++ -E -ffinite-math-only kernels/platform/platform.h -o /dev/null
}

odd_machines() {
    use_upstream
    script c++ 'case "$*" in *__CUDACC__*) exit 1 ;; esac; exec g++ "$@"'
    script new-g++ 'case "$*" in *NO_HOST_COMPILER_CHECK*) ;; *__CUDACC__*) echo unsupported GNU version >&2; exit 1 ;; esac; exec g++ "$@"'
    (rust_is_checked)
    (follows_ggml)
    (fast_math_is_refused)
}

# The recipe of docs/llama-cpp.md: with vendored crates, a build needs no network and nothing in cargo's home.
offline() {
    use_upstream
    copy "$LLAMA/ggml" offline
    ggml-patches/apply "$work/offline" >/dev/null
    (cd "$work/offline/src/ggml-topk" && mkdir -p .cargo && cargo vendor --locked >.cargo/config.toml)
    ggml-patches/apply "$work/offline" >/dev/null
    rm -rf "$work"/offline-{build,home}
    configure "$work/offline" offline-build
    CARGO_HOME=$work/offline-home CARGO_NET_OFFLINE=true ninja -C "$work/offline-build" --quiet ggml-topk-cpu-cargo
}
