# shellcheck shell=bash disable=SC2154  # scripts/test sets the folders
# HIP and MUSA, with no card. The stand-ins are in tests/vendors.

use_rocm() {
    unoptimised
    need_rocm
    need_llama
    export ROCM_PATH=$ROCM MUSA_PATH=$work/musa HIP_VISIBLE_DEVICES=-1
    tests/vendors/install-musa "$LLAMA/ggml"
    vendor=(--no-default-features --features cli)
}

# imitating WARP COMMAND...: runs it with tests/vendors/card.cpp for a card.
imitating() { CARD_WARP=$1 LD_LIBRARY_PATH=$ROCM/lib:$MUSA_PATH/lib LD_PRELOAD=$work/card-$1.so "${@:2}"; }

# without_card BACKEND LIBRARY...: the command and a C program get a status, and work on an imitated card.
without_card() {
    local run=(env "LD_LIBRARY_PATH=$ROCM/lib:$MUSA_PATH/lib") command=$CARGO_TARGET_DIR/debug/ggml-topk warp warps=(32)
    [[ $1 == musa ]] || warps+=(64)
    cc -std=c99 "${strict[@]}" tests/c/gpu.c "$CARGO_TARGET_DIR/debug/libggml_topk.a" -L"$ROCM/lib" "${@:2}" \
        -lstdc++ -lpthread -ldl -lm -o "$work/gpu"
    expect_failure "status 9: there is no usable GPU" "${run[@]}" "$work/gpu" "$1" 1 200000 2048
    "${run[@]}" "$command" info | grep "backend $1: there is no usable GPU"
    expect_failure "there is no usable GPU" "${run[@]}" "$command" check --backend "$1"

    for warp in "${warps[@]}"; do
        c++ -std=c++20 -O1 -fno-strict-aliasing -shared -fPIC -Wall -Wextra -Werror -D__HIP_PLATFORM_AMD__ \
            -isystem "$ROCM/include" -DTOPK_ARGSORT -DTOPK_EMULATED_WARP="$warp" -DTOPK_EMULATED_LAUNCH=emulate \
            tests/vendors/card.cpp kernels/emu/{launch,machine}.cpp -o "$work/card-$warp.so"
        imitating "$warp" "$command" info | grep "backend $1: imitated"
        imitating "$warp" "$command" check --backend "$1" --filter argsort
        imitating "$warp" "$command" bench --backend "$1" --algo argsort --shape 2x300x8 --type f32,f16,bf16
    done
    expect_failure "status 8: this GPU has warps of 128 lanes" imitating 32 env CARD_WARP=128 "$work/gpu" "$1" 1 200000 2048
}

# The library gets a target of each wave. The others are compiled alone, which needs no host code.
hip() {
    use_rocm
    local archive=$CARGO_TARGET_DIR/debug/libggml_topk.a name
    GGML_TOPK_HIP_ARCHITECTURES="gfx906;gfx1100" cargo build "${vendor[@]}" --features hip
    without_card hip -lamdhip64
    imitating 32 "$work/gpu" hip 1 200000 2048 | grep launched
    imitating 64 "$work/gpu" hip 1 200000 2048 | grep launched
    # More threads than one grid can have.
    imitating 64 "$work/gpu" hip 70000000 1 1 | grep -c launched

    ar p "$archive" "$(ar t "$archive" | grep launch.o)" >"$work/launch.o"
    scripts/amd-kernels "$work/launch.o" | tee "$work/amd-kernels"
    for name in gfx906 gfx1100; do
        grep -q "^$name topk_rows" "$work/amd-kernels" || fail "there is no code for $name"
    done
    (plans_fit_lds 64 gfx906)
    (plans_fit_lds 32 gfx1100)
    # ROCm is found by HIP_PATH alone, as on Windows.
    unset ROCM_PATH
    HIP_PATH=$ROCM GGML_TOPK_SELECT=argsort GGML_TOPK_HIP_ARCHITECTURES=gfx906 cargo clippy "${vendor[@]}" --features hip -- -D warnings
}

# plans_fit_lds WARP TARGET: with the static LDS of the target's code, the sampler fills the LDS and no more. That is
# the limit which `--like` gives the emulator, where every launch of the conformance suite is held to it.
plans_fit_lds() {
    export CARD_LDS=$work/lds
    awk -v target="$2" '$1 == target { sub(/<.*/, "", $2); print $2, $6 }' "$work/amd-kernels" >"$CARD_LDS"
    for rows in 1 8 300; do imitating "$1" "$work/gpu" hip $rows 248320 0; done | tee "$work/launches"
    grep -q "with 65536 bytes" "$work/launches" || fail "no launch was at the limit"
    grep -qF "(64 << 10) - $(sed -n 's/^topk_probe //p' "$CARD_LDS")]" src/bin/ggml-topk/device/card.rs ||
        fail "the emulator's AMD cards have another limit"
    sed -i /topk_probe/d "$CARD_LDS"
    for rows in 1 8 300; do imitating "$1" "$work/gpu" hip $rows 248320 0 || return 0; done
    fail "the card took a plan that left no room for static LDS"
}

# quieted FUNCTION: how many of the three operands of a chain of it are quieted in AMD's code.
quieted() {
    "$ROCM/llvm/bin/clang++" @build/hip.flags -std=c++17 -O3 --rocm-path="$ROCM" -DTOPK_HIP -DCHOOSE="$1" \
        --offload-arch=gfx90a --cuda-device-only -S tests/vendors/max3.cu -o "$work/max3.s"
    grep -cE 'v_max_f32\w* v[0-9]+, (v[0-9]+), \1$' "$work/max3.s" || true
}

amd_targets() {
    need_rocm
    [[ $(quieted ::fmaxf) == 0 ]] || fail "clang now quiets signalling NaNs: kernels/platform/min-max.h can go"
    [[ $(quieted fmaxf)$(quieted fminf) == 33 ]] || fail "a signalling NaN can reach v_max3 or v_min3"
    for name in gfx90a gfx1151 gfx1201; do scripts/amd-kernels $name; done
}

musa() {
    use_rocm
    vendor+=(--features musa)
    export GGML_TOPK_SELECT=argsort GGML_TOPK_MUSA_ARCHITECTURES="22;31"
    GGML_TOPK_MUSA_ARCHITECTURES="21;22" expect_failure "warps of 128 lanes" cargo build "${vendor[@]}"
    MUSA_PATH=$work expect_failure "set MUSA_PATH" cargo build "${vendor[@]}"
    # The kernels would refuse to compile if fast math reached them.
    export CXXFLAGS=-ffast-math MUSAFLAGS=-Ofast
    LIBRARY_PATH=$ROCM/lib cargo build "${vendor[@]}"
    without_card musa -L"$MUSA_PATH/lib" -lmusart
    cargo clippy "${vendor[@]}" -- -D warnings
}

vendor_patches() {
    use_rocm
    rm -rf "$work/ggml-vendors"
    cp -a "$LLAMA/ggml" "$work/ggml-vendors"
    ggml-patches/apply "$work/ggml-vendors"
    local build=$work/vendors-build name
    cmake -S tests/vendors -B "$build" -G Ninja --log-level=WARNING -DGGML_DIR="$work/ggml-vendors" -DGGML_TOPK=ON \
        -DGGML_HIP=ON -DGPU_TARGETS="gfx906;gfx1201" -DCMAKE_HIP_COMPILER="$ROCM/llvm/bin/clang++" -DGGML_MUSA=ON \
        -DCMAKE_PREFIX_PATH="$ROCM" -DCMAKE_BUILD_TYPE=None -DBUILD_SHARED_LIBS=ON -DGGML_OPENMP=OFF \
        -DCMAKE_HIP_FLAGS="-O1 -ffast-math -Wno-nan-infinity-disabled -Qunused-arguments -L$ROCM/lib" \
        -DGGML_CPU=OFF -DGGML_CCACHE=OFF -DGGML_TOPK_SELECT=argsort
    ninja -C "$build" ggml-hip ggml-musa
    for name in hip musa; do
        nm "$(find "$build" -name "libggml-$name.so")" | grep ' t ggml_backend_topk$' ||
            fail "ggml-$name has no private copy of the library"
    done
    grep -aq "architectures: gfx906;gfx1201" "$build"/ggml/src/ggml-topk-hip/release/libggml_topk.a ||
        fail "the kernels did not get ggml's targets"
}
