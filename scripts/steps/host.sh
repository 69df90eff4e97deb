# shellcheck shell=bash disable=SC2154  # scripts/test sets the folders
# What needs no GPU toolchain.

# The scan must find the planted lines, and nothing in what is compiled on Windows.
fits_msvc() {
    diff <(grep -n '// refused$' tests/msvc/lines.h | cut -d: -f1) <(scripts/msvc tests/msvc/lines.h 2>/dev/null | cut -d: -f2)
    expect_failure "MSVC would refuse" scripts/msvc tests/msvc/lines.h
    git ls-files kernels include ggml-patches | grep -E '\.(h|hpp|c|cpp|cu|cuh|inc)$' | grep -v '/emu' | xargs scripts/msvc
}

lint() {
    need_python ruff==0.17.8 mypy==2.5.0 numpy==2.4.6
    cargo fmt --check
    scripts/header --check
    fits_msvc
    git grep -l -E '^#!/.*sh$' | xargs shellcheck -x scripts/tools.sh scripts/steps/*
    "$VENV/bin/ruff" check bench tests
    "$VENV/bin/ruff" format --check bench tests
    for program in bench/*.py bench/{cpu,gpu}; do
        "$VENV/bin/mypy" --strict --ignore-missing-imports --cache-dir "$work/mypy" "$program"
    done
    # Clippy reads only the Rust, so it gets the kernels that compile fastest.
    GGML_TOPK_SELECT=argsort cargo clippy --all-targets --no-default-features --features cli,emu -- -D warnings
}

rust() { cargo test --features emu; }

# The sanitizer's runtime must be the first library that a test loads.
sanitizer() {
    local runner
    runner="target.'cfg(unix)'.runner = ['env', 'LD_PRELOAD=$(c++ -print-file-name=libasan.so)']"
    GGML_TOPK_SANITIZE=1 cargo --config "$runner" test --features emu --test emulator --test sampling \
        --test indexer --test attend --test fuzz -- --skip removing_any_barrier
}

long_fuzz() {
    GGML_TOPK_TEST_CALLS=2000000 cargo test --features emu --lib plan
    GGML_TOPK_TEST_CALLS=200000 cargo test --features emu --test fuzz -- --nocapture
}

# The unsafe Rust behind the C API: the checks, and the CPU backend.
miri() {
    rustup -q +nightly component add miri rust-src || fail "Miri needs Rust's nightly: rustup toolchain install nightly"
    GGML_TOPK_TEST_CALLS=40 MIRIFLAGS="-Zmiri-strict-provenance -Zmiri-env-forward=GGML_TOPK_TEST_CALLS" \
        cargo +nightly miri test --no-default-features --test fuzz --test safe_api
}

oldest_rust() {
    unoptimised
    local version
    version=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
    conda "rust-$version" bin/cargo --no-deps {rust,rust-std-x86_64-unknown-linux-gnu}="$version"
    PATH=$CACHE/rust-$version/bin:$PATH CARGO_TARGET_DIR=$work/oldest-rust cargo check --locked
}

faults() {
    copy_checkout "$work/faults"
    CARGO_TARGET_DIR=$work/faults/target GGML_TOPK_WERROR=0 python3 tests/faults.py "$work/faults"
}

# like CARD...: the conformance suite, through the plans that these cards get.
like() {
    cargo build --features emu
    for card; do "$CARGO_TARGET_DIR/debug/ggml-topk" check --like "$card"; done
}

cards() { like gfx906; }
other_cards() { like gfx90a gfx942 gfx1030 gfx1100 gfx1151 gfx1201 sm61 sm75 musa; }

c_api() {
    unoptimised
    local dependencies
    dependencies=$(cargo tree --no-default-features --features cuda --edges normal --depth 1 --prefix none |
        tail -n +2 | cut -d' ' -f1 | xargs)
    [[ $dependencies == "bitflags cudarc fearless_simd fearless_simd_macros half libc once_cell" ]] ||
        fail "the staticlib depends on: $dependencies"

    cargo build --lib --no-default-features
    local link=("$CARGO_TARGET_DIR/debug/libggml_topk.a" -lpthread -ldl -lm)
    cc -std=c99 "${strict[@]}" tests/c/select.c "${link[@]}" -o "$work/select-c"
    c++ -std=c++11 "${strict[@]}" -x c++ tests/c/select.c -x none "${link[@]}" -o "$work/select-c++"
    cc -std=c99 "${strict[@]}" -fsyntax-only tests/c/scratch.c
    "$work/select-c"
    "$work/select-c++"
    for program in tests/c/{attend,draft,sample}.c; do
        cc -std=c99 "${strict[@]}" "$program" "${link[@]}" -o "$work/program"
        "$work/program"
    done
}

without_radix() {
    unoptimised
    GGML_TOPK_SELECT=argsort cargo test --no-default-features --features emu --test sampling without_radix | grep "1 passed"
}

docs() {
    need_python numpy==2.4.6
    need_cuda 13.0
    cargo build --features emu
    local copy=$work/docs
    export PATH=$CARGO_TARGET_DIR/debug:$VENV/bin:$PATH CUDA_INCLUDE=$CACHE/cuda-13.0/targets/x86_64-linux/include
    export CARGO_PROFILE_RELEASE_OPT_LEVEL=0
    unset CARGO_TARGET_DIR
    copy_checkout "$copy"
    python tests/docs.py "$copy"
}

ggml_tensors() {
    unoptimised
    need_llama
    cargo build --lib --no-default-features
    local build=$work/plain-ggml
    cmake -S tests/ggml -B "$build" -G Ninja --log-level=WARNING -DGGML_DIR="$LLAMA/ggml" -DCMAKE_BUILD_TYPE=None
    ninja -C "$build" --quiet ggml-cpu
    c++ -std=c++11 "${strict[@]}" -isystem "$LLAMA/ggml/include" -fsyntax-only -x c++ include/ggml-topk-tensor.h
    cc -std=c99 "${strict[@]}" -isystem "$LLAMA/ggml/include" tests/c/tensor.c "$CARGO_TARGET_DIR/debug/libggml_topk.a" \
        "$build"/ggml/src/libggml-{cpu,base}.a -lstdc++ -lpthread -ldl -lm -o "$work/tensor"
    "$work/tensor"
}
