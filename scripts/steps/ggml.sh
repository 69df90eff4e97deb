# shellcheck shell=bash disable=SC2154  # scripts/test sets the folders
# The glue in ggml, and its CMake, on copies of upstream. These steps share those copies, so they share a lane.

SHAPES=$'1 200000 2048\n5 4097 512\n300 128 8\n2 64 64'
CUDA=(-DGGML_CUDA=ON -DBUILD_SHARED_LIBS=ON -DCMAKE_CUDA_ARCHITECTURES=90-virtual
    -DCMAKE_CUDA_COMPILER="$CACHE/cuda-13.0/bin/nvcc" -DCUDAToolkit_ROOT="$CACHE/cuda-13.0/targets/x86_64-linux")
ON_CARD=(-DGGML_CUDA=ON -DCMAKE_CUDA_ARCHITECTURES=native -DGGML_CUDA_FA=OFF -DGGML_CUDA_NCCL=OFF
    -DGGML_FATAL_WARNINGS=OFF)

# use_upstream [OPT_LEVEL]: the level is the library's. Few steps do enough work to need it optimised.
use_upstream() {
    need_llama
    work=$logs/patches
    mkdir -p "$work"
    export CARGO_PROFILE_RELEASE_OPT_LEVEL=${1:-0}
}

# copy FROM NAME: a copy in $work/NAME.
copy() { rm -rf "${work:?}/$2" && cp -a "$1" "$work/$2"; }

# patched VERSION: that tree in $work/VERSION, with every feature in.
patched() {
    need_tree "$1"
    [[ -d $work/$1 ]] || copy "$tree" "$1"
    ggml-patches/apply --strict "$work/$1" >/dev/null
}

# configure GGML FOLDER OPTIONS...: tests/ggml, in $work/FOLDER.
configure() {
    cmake -S tests/ggml -B "$work/$2" -G Ninja --log-level=WARNING -DGGML_DIR="$1" -DGGML_TOPK=ON -DGGML_CCACHE=OFF \
        -DCMAKE_BUILD_TYPE=None -DGGML_FATAL_WARNINGS=ON "${@:3}" >/dev/null
}

# compile FOLDER SOURCE:SYMBOL...: each source compiles, with hooks that refer to the symbol, which upstream lacks.
compile() {
    local pair objects=()
    for pair in "${@:2}"; do
        objects+=("$(ninja -C "$work/$1" -t targets all | grep -o "^[^:]*/${pair%:*}\.o")")
    done
    ninja -C "$work/$1" --quiet -j "$(nproc)" "${objects[@]}"
    for pair in "${@:2}"; do
        ! grep -r -l "${pair#*:}" "$LLAMA"/{ggml,src,common,tools/server} || fail "${pair#*:} is upstream's, and proves no hook"
        nm "$work/$1/${objects[0]}" | grep "${pair#*:}" >/dev/null || fail "${pair%:*} does not refer to ${pair#*:}"
        objects=("${objects[@]:1}")
    done
}

# keeps_contract COMMAND...: a topk-graph and its device.
keeps_contract() { "$@" repeat <<<"$SHAPES"; }

ggml_cpu() {
    use_upstream 3
    patched "$NEWEST"
    configure "$work/$NEWEST/ggml" cpu -DGGML_RPC=ON
    ninja -C "$work/cpu" --quiet topk-graph topk-indexer topk-attention ggml-rpc-server
    keeps_contract "$work/cpu/bin/topk-graph" CPU
    # ggml's own op has no order, so this shows both that the switch works and that the check can fail.
    GGML_TOPK_DISABLE=1 expect_failure "keeps the contract" keeps_contract "$work/cpu/bin/topk-graph" CPU
    "$work/cpu/bin/topk-graph" CPU declined <<<"$SHAPES"
    awk '$2 < 10000' tests/ggml/indexer-shapes.txt | "$work/cpu/bin/topk-indexer" CPU exact
    printf '%s\n' {deepseek32,deepseek4,glm5-next,qwen4,minimax}" 2 4096 16 "{"f16 1","q8_0 30"} | "$work/cpu/bin/topk-attention" CPU
    serve "$work/rpc.log" "$work/cpu/bin/ggml-rpc-server"
    "$work/cpu/bin/topk-graph" "$address" local <<<"1 8 1"
}

# cuda_hooks VERSION...
cuda_hooks() {
    use_upstream
    need_ggml_cuda
    for version; do
        patched "$version"
        configure "$work/$version/ggml" "cuda-$version" "${CUDA[@]}"
        compile "cuda-$version" ggml-cuda.cu:ggml_backend_topk
    done
}

ggml_cuda() { cuda_hooks "$OLDEST" "$NEWEST"; }
ggml_cuda_between() { cuda_hooks "$MIDDLE" 0.3.35 0.1.161; }

# installed_ggml DEVICE OPTION...: a static install, which is moved before an outside project links it.
installed_ggml() {
    use_upstream
    patched "$NEWEST"
    local build=static-$1
    rm -rf "$work"/{prefix,moved,user}
    configure "$work/$NEWEST/ggml" "$build" -DCMAKE_INSTALL_PREFIX="$work/prefix" "${@:2}"
    ninja -C "$work/$build" --quiet install >/dev/null
    mv "$work/prefix" "$work/moved"
    ! grep -r -F -e "$work/$build" -e "$work/prefix" "$work"/moved/lib*/cmake || fail "the installed package refers to its build"
    cmake -S tests/ggml/installed -B "$work/user" -G Ninja --log-level=WARNING -DCMAKE_PREFIX_PATH="$work/moved" >/dev/null
    ninja -C "$work/user" --quiet
    keeps_contract "$work/user/topk-graph" CPU
    [[ $1 == CPU ]] || keeps_contract "$work/user/topk-graph" "$1"
}

need_card() { nvidia-smi -L || skip "this step needs an NVIDIA card"; }

ggml_install() { installed_ggml CPU; }

cuda_install() {
    need_card
    installed_ggml CUDA0 "${ON_CARD[@]}"
}

cuda_module() {
    need_card
    use_upstream
    patched "$NEWEST"
    configure "$work/$NEWEST/ggml" cuda-module "${ON_CARD[@]}" -DBUILD_SHARED_LIBS=ON -DGGML_BACKEND_DL=ON
    ninja -C "$work/cuda-module" --quiet topk-graph
    keeps_contract "$work/cuda-module/bin/topk-graph" CUDA0
    keeps_contract "$work/cuda-module/bin/topk-graph" CPU
}

# A GGML_BACKEND_DL build with CUDA, of which only the CPU's modules are built.
ggml_modules() {
    use_upstream
    need_ggml_cuda
    patched "$NEWEST"
    configure "$work/$NEWEST/ggml" modules "${CUDA[@]}" -DGGML_BACKEND_DL=ON -DGGML_CPU_ALL_VARIANTS=ON
    # ggml waits for all of its modules, so the program is linked by hand.
    ninja -C "$work/modules" --quiet ggml-cpu-x64 ggml-cpu-sse42
    c++ -std=c++17 -DGGML_BACKEND_DL -I"$work/$NEWEST"/ggml/{include,src} tests/ggml/graph.cpp "$work/$NEWEST"/ggml/src/ggml-backend-{reg,dl}.cpp \
        "$(find "$work/modules" -name libggml-base.so)" -Wl,-rpath,"$work/modules/ggml/src" -o "$work/modules/bin/topk-graph"
    for module in "$work"/modules/bin/libggml-cpu-*.so; do
        ! readelf -d "$module" | grep -i 'NEEDED.*cu' || fail "$module needs a GPU runtime"
        ! nm -D "$module" | grep -E 'cuda| ggml_backend_topk|rust_' || fail "$module needs CUDA, or exports the library"
    done
    keeps_contract "$work/modules/bin/topk-graph" CPU
}

ggml_rpc() {
    ggml_cpu >/dev/null
    configure "$LLAMA/ggml" unpatched -DGGML_RPC=ON -DGGML_TOPK=OFF --no-warn-unused-cli
    ninja -C "$work/unpatched" --quiet topk-graph ggml-rpc-server
    local ours=$work/cpu/bin theirs=$work/unpatched/bin here
    here=$(keeps_contract "$ours/topk-graph" CPU)

    expect_failure "refuses a custom node" "$theirs/topk-graph" "$address" local <<<"1 8 1"
    for client in "$ours" "$theirs"; do
        [[ $(keeps_contract "$client/topk-graph" "$address") == "$here" ]] || fail "the server's bytes are not the local ones"
    done
    expect_failure "the device takes the fused node" "$ours/topk-indexer" "$address" exact <<<"8 700 4 50 f16 none 1"

    serve "$work/rpc.log" "$theirs/ggml-rpc-server"
    "$ours/topk-graph" "$address" values <<<"$SHAPES"
    expect_failure "keeps the contract" keeps_contract "$ours/topk-graph" "$address"
}

# MinGW's static and shared builds, run under Wine.
ggml_windows() {
    use_upstream
    need_wine
    patched "$NEWEST"
    local mingw=x86_64-w64-mingw32 shared
    local cross=(-DCMAKE_SYSTEM_NAME=Windows -DCMAKE_SYSTEM_PROCESSOR=AMD64 -DCMAKE_{C_COMPILER=$mingw-gcc,CXX_COMPILER=$mingw-g++}-posix
        -DGGML_FATAL_WARNINGS=OFF -DCMAKE_C_FLAGS=-D_WIN32_WINNT=0x0601) # MinGW 10 lacks what ggml uses of later Windows
    rm -rf "$work/no-target"
    expect_failure "needs GGML_TOPK_RUST_TARGET" configure "$work/$NEWEST/ggml" no-target "${cross[@]}"
    WINEPATH=$(dirname "$($mingw-g++-posix -print-file-name=libstdc++-6.dll)")\;/usr/$mingw/lib\;$work
    $mingw-gcc-posix -shared tests/install/bcryptprimitives.c -o "$work/bcryptprimitives.dll"
    export WINEPATH WINEPREFIX=$work/wine WINEDEBUG=-all
    for shared in OFF ON; do
        configure "$work/$NEWEST/ggml" windows-$shared "${cross[@]}" -DGGML_TOPK_RUST_TARGET=x86_64-pc-windows-gnu -DBUILD_SHARED_LIBS=$shared
        ninja -C "$work/windows-$shared" --quiet topk-graph
        keeps_contract wine "$work/windows-$shared/bin/topk-graph.exe" CPU
    done
}
