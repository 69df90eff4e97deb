# shellcheck shell=bash disable=SC2154  # scripts/test sets the folders
# The glue in llama.cpp, on the CPU.

# configure_llama VERSION: tests/llama, in the folder that it sets as `build`.
configure_llama() {
    patched "$1"
    build=llama-$1
    cmake -S tests/llama -B "$work/$build" -G Ninja --log-level=ERROR -DLLAMA_DIR="$work/$1" -DGGML_TOPK=ON \
        -DCMAKE_BUILD_TYPE=None -DLLAMA_FATAL_WARNINGS=ON >/dev/null
}

# run_llama VERSION ARCHITECTURE...: builds that tree, checks its samplers, and has it generate those sparse models.
run_llama() {
    use_upstream 1
    configure_llama "$1"
    # Older releases generate an indexer of one small head, which no real model has.
    [[ $1 == "$NEWEST" ]] || sed -i -E 's/(INDEXER_HEAD_COUNT,).*/\1 32u);/; s/(INDEXER_KEY_LENGTH,).*/\1 128u);/' \
        "$work/$1/tests/test-llama-archs.cpp"
    ninja -C "$work/$build" --quiet all test-llama-archs
    PATH=$work/$build/bin:$PATH models=$work/$build/models
    mkdir -p "$models"
    topk-tiny "$LLAMA/models/ggml-vocab-qwen2.gguf" "$models/tiny.gguf"
    topk-sampling CPU "$models/tiny.gguf" same
    for name in "${@:2}"; do
        # Later releases take the name as a pattern.
        [[ $1 != "$NEWEST" ]] || name="^$name\$"
        test-llama-archs -a "$name" -s 1 -o "$models" &>"$models/log"
    done
}

# sparse_check ARCHITECTURE CHECK WORD...: see tests/llama/sparse.cpp.
sparse_check() { topk-sparse CPU "$models/$1-moe.gguf" "$1" "${TOP_K:-8}" "${CONTEXT:-56}" "${@:2}"; }

llama() {
    local name architectures=(deepseek32 deepseek4 deepseek41 dots3note glm-dsa glm5-next hy_v4 kimi-k31 mistral-large4 qwen4exp)
    run_llama "$NEWEST" "${architectures[@]}"
    for name in "${architectures[@]}"; do
        sparse_check "$name" attention
        sparse_check "$name" plans
    done
    # The cache outgrows top-k on the way.
    for name in mistral-large4 qwen4exp; do TOP_K=256 CONTEXT=200 sparse_check "$name" attention slots spared; done
    # One of each way to read the scores: by top-k alone, and to drop masked picks.
    sparse_check deepseek32 picks
    sparse_check qwen4exp picks
    sparse_check dots3note picks slots
    sparse_check dots3note attention slots
    CONTEXT=200000 sparse_check deepseek32 buffer bits q8_0
    GGML_NO_BACKTRACE=1 expect_failure "scale is 0.0, not a normal number" sparse_check dots3note failure
    sparse_check qwen4exp attention streams q8_0
    # Pools that follow the order of cells, and pools that follow positions. So little memory has them pooled in slices.
    for name in qwen4exp glm5-next; do
        GGML_TOPK_INDEXER_MB=1 CONTEXT=400 sparse_check "$name" attention slots
        GGML_TOPK_INDEXER_MB=1 CONTEXT=1024 sparse_check "$name" plans restored
        CONTEXT=200000 sparse_check "$name" buffer bits
    done
    LLAMA_SOURCE=$work/$NEWEST OUT_DIR=$models bench/context "$work/$build/bin" --device CPU --threads 1 --narrowing 8 \
        --models qwen4exp --caches f16 --depths 0 --tokens 1 --rounds 1
    # That model has eight heads to a key. Of nine batches, ggml attends for the prompt if it is short and the cache is f16.
    few_heads() { GGML_TOPK_ATTENTION=auto topk-sparse CPU "$models/qwen4exp-8.gguf" qwen4exp 8 "$@"; }
    few_heads 100 plans
    few_heads 100 attention | grep ": 8 attend"
    few_heads 100 attention q8_0 | grep ": 9 attend"
    few_heads 300 attention | grep ": 9 attend"
    GGML_TOPK_INDEXER_MB=1 CONTEXT=300 sparse_check deepseek41 attention sliced
    # Deep enough for the layers without an indexer to see their compressed cache.
    CONTEXT=300 sparse_check deepseek4 attention
    sparse_check kimi-k31 attention plain
    GGML_TOPK_ATTENTION=never sparse_check dots3note attention dense
    GGML_TOPK_ATTENTION=gather GGML_TOPK_INDEXER=never sparse_check qwen4exp attention gathered streams
    GGML_TOPK_ATTENTION=gather GGML_TOPK_INDEXER=never GGML_TOPK_INDEXER_MB=1 CONTEXT=520 \
        sparse_check dots3note attention gathered sliced
    GGML_TOPK_ATTENTION=gather sparse_check hy_v4 attention gathered plain
    compile "$build" server-context.cpp:llama_topk_probabilities
    topk-report 2>&1 | tee "$work/report"
    grep -q "ggml-topk [0-9.]*: runs on CPU" "$work/report"
    ! grep hidden "$work/report" || fail "the tools show more than ggml-topk's lines"
}

# It has no indexer op, so only its top-k is the library's.
llama_oldest() {
    run_llama "$OLDEST" deepseek32
    sparse_check deepseek32 picks
}

llama_middle() {
    run_llama "$MIDDLE" deepseek32
    sparse_check deepseek32 picks
    sparse_check deepseek32 attention
}

# In every tree, the hooked files and the glue compile.
llama_hooks() {
    use_upstream
    local version hooks
    for version in "${!TREES[@]}"; do
        echo "$version"
        configure_llama "$version"
        hooks=(ggml-cpu/traits.cpp:ggml_backend_topk ggml-cpu/ggml-cpu.cpp:ggml_topk_scratch_size
            ggml-rpc.cpp:ggml_topk_must_stay_local llama.dir/llama.cpp:llama_topk_report_start
            llama-sampler.cpp:llama_topk_read_chain llama-context.cpp:llama_topk_replace_padding
            topk-{llama,sampling-host,sampling-backend,chain}.cpp:llama_topk_
            llama-common.dir/{sampling,log}.cpp:llama_topk_)
        ! grep -q sparse-attention "$work/$version/ggml/src/ggml-topk/features.cmake" ||
            hooks+=({llama-model,topk-graph}.cpp:llama_topk_rewrite_graph llama-context.cpp:llama_topk_extra_nodes
                topk-graph-{candidates,indexer,attention}.cpp:graph_pass topk-graph-match.cpp:match_attention)
        ! grep -q mask-bits "$work/$version/ggml/src/ggml-topk/features.cmake" ||
            hooks+=({llama-kv-cache,llama-graph,topk-bits}.cpp:llama_topk_fill_ topk-graph-masks.cpp:pack_masks)
        ! grep -q pools "$work/$version/ggml/src/ggml-topk/features.cmake" ||
            hooks+=(llama-memory-hybrid-idx.cpp:llama_topk_fill_range topk-graph-pools.cpp:rewrite_pooling
                llama-context.cpp:llama_topk_lost_plan)
        ! grep -q uploads "$work/$version/ggml/src/ggml-topk/features.cmake" || hooks+=(ggml-backend.cpp:ggml_topk_queue_input)
        [[ ! -e $tree/tools/server/server-context.cpp ]] || hooks+=(server-context.cpp:llama_topk_probabilities)
        compile "$build" "${hooks[@]}"
    done
}

# The recipe of docs/llama-cpp.md, unoptimised and without the libraries that Python does not call here.
pip_recipe() {
    use_upstream
    rm -rf "$work/pip" && mkdir "$work/pip"
    cd "$work/pip" || exit
    python3 -m venv .
    bin/pip download -q --no-deps --no-binary llama-cpp-python "llama-cpp-python==$NEWEST"
    tar -xzf llama_cpp_python-*.tar.gz
    "$root/ggml-patches/apply" --strict llama_cpp_python-*/vendor/llama.cpp
    sed -i 's/LLAMA_BUILD_COMMON ON/LLAMA_BUILD_COMMON OFF/' llama_cpp_python-*/CMakeLists.txt
    CMAKE_ARGS="-DGGML_TOPK=ON -DLLAVA_BUILD=OFF -DCMAKE_C_FLAGS_RELEASE=-O0 -DCMAKE_CXX_FLAGS_RELEASE=-O0" bin/pip install -q ./llama_cpp_python-*/
    bin/python -c 'import llama_cpp; print(llama_cpp.llama_print_system_info())' | grep -o 'GGML_TOPK : .*BACKENDS = CPU'
}

# A whole patched llama.cpp, with real models. It downloads GPT-2, distilgpt2 and SmolLM2.
whole_llama() {
    need_llama
    VENV=$CACHE/models
    need_python torch==2.13.0 transformers==5.27.1 sentencepiece==0.2.3
    cargo build --release
    export PYTHON=$VENV/bin/python PATH=$VENV/bin:$CARGO_TARGET_DIR/release:$PATH
    copy "$LLAMA" whole
    ggml-patches/apply "$work/whole"
    cmake -S "$work/whole" -B "$work/whole-build" -G Ninja --log-level=WARNING -DCMAKE_BUILD_TYPE=Release \
        -DGGML_TOPK=ON -DGGML_RPC=ON -DLLAMA_{OPENSSL,BUILD_UI,USE_PREBUILT_UI}=OFF
    tests/llama/prepare "$work/whole" "$work/whole-build" "$work/kit"
    STEP_SECONDS=600 scripts/test --kit "$work/kit" CPU
}
