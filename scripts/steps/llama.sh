# shellcheck shell=bash disable=SC2154  # scripts/test sets the folders
# The glue in llama.cpp, on the CPU.

# configure_llama VERSION: tests/llama, in the folder that it sets as `build`. It is not built for this CPU, because
# GCC 12 warns in its own AVX-512 header where ggml uses VNNI.
configure_llama() {
    patched "$1"
    build=llama-$1
    cmake -S tests/llama -B "$work/$build" -G Ninja --log-level=ERROR -DLLAMA_DIR="$work/$1" -DGGML_TOPK=ON \
        -DCMAKE_BUILD_TYPE=None -DGGML_NATIVE=OFF -DLLAMA_FATAL_WARNINGS=ON \
        -DNEWEST="$([[ $1 != "$NEWEST" ]] || echo ON)" >/dev/null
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
    local name architectures=(deepseek32 deepseek4 deepseek41 dots3note glm-dsa glm5-next hy_v4 kimi-k31 minimax-m3 mistral-large4 qwen4exp)
    run_llama "$NEWEST" "${architectures[@]}"
    topk-pass
    topk-grammar "$models/tiny.gguf" "$LLAMA/grammars" same
    GGML_TOPK_COMPARE=1 topk-sampling CPU "$models/tiny.gguf" follows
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
    LLAMA_SOURCE=$work/$NEWEST OUT_DIR=$models MODELS="deepseek4 qwen4exp" NARROWING=8 CACHES=f16 bench/context "$work/$build/bin" \
        -t 1 -ub 32 --rounds 1 --interleave --override-kv deepseek4.attention.indexer.top_k=int:32,qwen4exp.attention.indexer.top_k=int:32
    [[ $(wc -l <"$models/context.csv") == 5 ]] || fail "a model or a side was not timed"
    # That model has eight heads to a key, which is enough for the CPU to fuse unasked.
    GGML_TOPK_ATTENTION=auto topk-sparse CPU "$models/qwen4exp-8-4.gguf" qwen4exp 8 100 attention
    GGML_TOPK_INDEXER_MB=1 CONTEXT=300 GGML_TOPK_LOG=1 sparse_check deepseek41 attention sliced 2>"$log.stderr"
    grep -q " candidates(" "$log.stderr"
    GGML_TOPK_INDEXER_MB=1 CONTEXT=700 sparse_check deepseek41 attention sliced streams q8_0
    GGML_TOPK_INDEXER_MB=1 CONTEXT=1100 sparse_check minimax-m3 attention sliced
    CONTEXT=300 sparse_check minimax-m3 attention streams q8_0 2>&1 | tee "$work/streams"
    ! grep "does not match expectation" "$work/streams" || fail "the compute buffer grew"
    for name in deepseek41 minimax-m3; do
        for type in f16 q8_0; do CONTEXT=200000 sparse_check $name buffer small $type; done
    done
    # Deep enough for the layers without an indexer to see their compressed cache.
    CONTEXT=300 sparse_check deepseek4 attention
    sparse_check kimi-k31 attention plain
    GGML_TOPK_ATTENTION=never sparse_check dots3note attention dense
    GGML_TOPK_ATTENTION=gather GGML_TOPK_INDEXER=never sparse_check qwen4exp attention gathered streams
    GGML_TOPK_ATTENTION=gather GGML_TOPK_INDEXER=never GGML_TOPK_INDEXER_MB=1 CONTEXT=520 \
        sparse_check dots3note attention gathered sliced
    GGML_TOPK_ATTENTION=gather sparse_check hy_v4 attention gathered plain
    compile "$build" server-context.cpp:llama_topk_probabilities llama-bench.cpp:llama_topk_print_report
    topk-report "$models/glm5-next-moe.gguf" 2>&1 | tee "$work/report"
    grep -q "ggml-topk [0-9.]*: runs on CPU" "$work/report"
    ! grep hidden "$work/report" || fail "the tools show more than ggml-topk's lines"
}

# use_llama_build: the programs and the models of the step `llama`, which must have run.
use_llama_build() {
    use_upstream 1
    build=llama-$NEWEST
    PATH=$work/$build/bin:$PATH models=$work/$build/models
    [[ -e $models/qwen4exp-8-4.gguf ]] || fail "run the step llama first"
}

# GGML_TOPK_TEST_CALLS sets the scripts of each model.
llama_operations() {
    use_llama_build
    ninja -C "$work/$build" --quiet
    local name seed=1 count=${GGML_TOPK_TEST_CALLS:-4}
    for name in deepseek32 deepseek4 deepseek41 dots3note glm-dsa glm5-next hy_v4 kimi-k31 minimax-m3 mistral-large4 qwen4exp qwen4exp; do
        topk-operations StandIn0 "$models/$name-moe.gguf" $seed "$count"
        ((seed += count))
    done
    # One of each kind of cache under -nkvo.
    for name in deepseek32 deepseek4 deepseek41 glm5-next qwen4exp; do
        for setting in mapped:fuses mapped:gathers pageable:fuses; do
            topk-operations StandIn0 "$models/$name-moe.gguf" $((seed++)) 1 nkvo="${setting%:*}" stand-in="${setting#*:}" place=layers mtp=0
        done
    done
    topk-operations StandIn0 "$models/qwen4exp-moe.gguf" 4000 1 nkvo=mapped place=moe-cache mtp=0
    # deepseek41's own gather reads a second working set, which its stores must keep fresh too.
    GGML_TOPK_LOG=1 topk-operations StandIn0 "$models/deepseek41-moe.gguf" 902 1 nkvo=mapped stand-in=fuses flash=1 cache=f16 place=device 2>"$log.stderr"
    grep -q "keys=64 values=64 fetch" "$log.stderr"
    # MiniMax M3 is sparse only with flash attention, and with a cache for each sequence.
    for setting in 0:fuses 0:gathers mapped:fuses pageable:fuses; do
        topk-operations StandIn0 "$models/minimax-m3-moe.gguf" $((seed++)) 1 nkvo="${setting%:*}" stand-in="${setting#*:}" flash=1 unified=0 route=always
    done
    # So does its own gather of keys and values, a KV head at a time.
    GGML_TOPK_LOG=1 topk-operations StandIn0 "$models/minimax-m3-moe.gguf" 903 1 nkvo=mapped stand-in=fuses flash=1 unified=0 place=device 2>"$log.stderr"
    grep -q " fetch(" "$log.stderr"
    # A restore writes the dense layers' caches on the card and the mapped ones in one batch.
    topk-operations StandIn0 "$models/minimax-m3-moe.gguf" 912 1 nkvo=mapped flash=1 unified=0 route=always
    # A shift of quantised keys, whose whole graph would be several times as large as ours.
    topk-operations StandIn0 "$models/minimax-m3-moe.gguf" 565 1 flash=1 unified=0 nkvo=mapped
    # A shallow prompt of several streams, from a cache that has to be uploaded.
    topk-operations StandIn0 "$models/dots3note-moe.gguf" 7459 1
    # Its last layer reads the cache of the one before, which lies on the other GPU.
    topk-operations StandIn0 "$models/mistral-large4-moe.gguf" 1002 1 place=layers nkvo=0
    # On cards that nobody has timed, the reserved graph has another route than these shallow ones.
    for card in rdna3 fma; do
        topk-operations StandIn0 "$models/deepseek32-moe.gguf" $((seed++)) 1 stand-in=$card context=8192 place=device route=auto flash=1 nkvo=0
    done
    # Images of more tokens than a window has cells, fused and gathered.
    for name in deepseek4 deepseek41; do
        for route in fuses gathers; do
            topk-operations StandIn0 "$models/$name-moe.gguf" 2 1 stand-in=$route place=device route=always cache=f16 flash=1 batch=64 swa-full=0 \
                compare=0
        done
    done
}

# check_says STATUS TEXT OPTION...: llama-topk-check on the stand-in devices, with the fault that FAULT names.
check_says() {
    local status=0
    LD_PRELOAD=$work/$build/libtopk-faults.so llama-topk-check -m "$models/qwen4exp-8-4.gguf" -t 1 -c 2048 -ub 64 --rounds 1 \
        --override-kv qwen4exp.attention.indexer.top_k=int:64 "${@:3}" >"$work/report.md" 2>&1 || status=$?
    if [[ $status != "$1" ]] || ! grep -q -F -e "$2" "$work/report.md"; then
        fail "${FAULT:-} ${*:3} should give $1 and \"$2\", and gave $status: $(<"$work/report.md")"
    fi
}

llama_check() {
    local name fault
    use_llama_build
    ninja -C "$work/$build" --quiet
    check_says 0 "of KV cache are mapped from host memory" -nkvo -ctk q8_0 -ctv q8_0 --api-key a-secret --port 1
    ! grep a-secret "$work/report.md" || fail "the report holds the key"
    # With four slots, MiniMax M3 attends densely.
    check_says 0 "and 0 MiB stay on the GPU" -m "$models/minimax-m3-moe.gguf" -nkvo -c 65536 --override-kv minimax-m3.attention.indexer.top_k=int:8
    check_says 0 "-nkvo: " -m "$models/deepseek41-moe.gguf" -nkvo -c 65536 --override-kv deepseek41.attention.indexer.top_k=int:8
    ! grep -E "nkvo: 0 MiB|read whole" "$work/report.md" || fail "deepseek41's cache is not mapped"
    # Its candidate blocks hold fewer cells than it picks, so ties among the others decide.
    check_says 0 "indexers: 2 fused, 1 left alone" -m "$models/deepseek41-moe.gguf" --depths 128 --patched-only \
        --override-kv deepseek41.attention.indexer.top_k=int:32,deepseek41.attention.indexer.candidate_top_k_blocks=int:4
    check_says 0 "-nkvo would free about" -c 600000 --depths 0
    for fault in scale picks draw; do FAULT=$fault check_says 1 "**failed**"; done
    FAULT=full check_says 0 "| 1024 | upstream | did not fit" --depths 128,1024
    FAULT=abort check_says 0 "Upstream aborted" -ub 256 --depths 128
    # The rows of its output repeat, so its logits tie.
    LD_LIBRARY_PATH=$work/$build/bin "$models/model" qwen3.8 8 4 "$models/tied.gguf"
    check_says 0 "timed, but not compared" -m "$models/tied.gguf" --patched-only
    check_says 0 "do not apply" -m "$models/tiny.gguf"
    check_says 2 "--depths takes whole numbers" --depths 4k
    check_says 2 "cannot be read" --text "$work/absent"
    GGML_TOPK_STAGING_MB=4 topk-memory "$models/qwen4exp-8-4.gguf" 204800 1048576 | tee "$work/memory.csv"
    awk -F, '{ growth[$3] += $2 == 204800 ? -$4 : $4 } END { exit !(10 * growth["nkvo"] < growth["ours"]) }' "$work/memory.csv" ||
        fail "with -nkvo, the GPU's memory grows with the context"
}

# change FILE SCRIPT: edits the newest tree by sed, until the step ends.
change() {
    trap 'for file in "${edited[@]}"; do cp "$LLAMA/$file" "$work/$NEWEST/$file"; done; ggml-patches/apply "$work/$NEWEST" >/dev/null' EXIT
    edited+=("$1")
    sed -i "$2" "$work/$NEWEST/$1"
}

# gives_way FEATURE COMMAND...: the command passes, and the log says that llama.cpp's own code took over.
gives_way() {
    "${@:2}" 2>&1 | tee "$work/changed.log"
    grep -q "ggml-topk: $1 differs" "$work/changed.log" || fail "$1 was trusted"
}

# A tree whose functions have changed their meaning gives that tree's results.
llama_changed() {
    use_llama_build
    local each file script setting=(changed=1 compare=0 cache=f16 flash=1 mtp=0 route=always unified=0)
    for each in "${CHANGES[@]}"; do
        IFS='|' read -r file script _ <<<"$each"
        change "$file" "$script"
    done
    ggml-patches/apply "$work/$NEWEST"
    ninja -C "$work/$build" --quiet
    for each in deepseek32:quick-masks deepseek4:quick-masks qwen4exp:pools minimax-m3:blocks; do
        gives_way "${each#*:}" topk-operations StandIn0 "$models/${each%:*}-moe.gguf" 1 1 "${setting[@]}"
    done
    gives_way tools-sampler topk-sampling CPU "$models/tiny.gguf" follows
}

# So does one whose indexer has.
llama_changed_op() {
    use_llama_build
    change ggml/src/ggml-cpu/ops.cpp 's/score += MAX(qk, 0.0f)/score += MIN(qk, 0.0f)/'
    ggml-patches/apply "$work/$NEWEST"
    ninja -C "$work/$build" --quiet
    gives_way sparse-attention topk-operations StandIn0 "$models/deepseek32-moe.gguf" 1 1 changed=1 compare=0
}

# It has no indexer op, so only its top-k is the library's.
llama_oldest() {
    run_llama "$OLDEST" deepseek32
    sparse_check deepseek32 picks
}

llama_middle() {
    run_llama "$MIDDLE" deepseek32
    sparse_check deepseek32 picks
    GGML_TOPK_COMPARE=1 sparse_check deepseek32 attention
}

# In every tree, the hooked files and the glue compile.
llama_hooks() {
    use_upstream
    local version hooks features
    for version in "${!TREES[@]}"; do
        echo "$version"
        configure_llama "$version"
        hooks=(ggml-cpu/traits.cpp:ggml_backend_topk ggml-cpu/ggml-cpu.cpp:ggml_topk_scratch_size
            ggml-rpc.cpp:ggml_topk_must_stay_local llama.dir/llama.cpp:llama_topk_report_start
            llama-sampler.cpp:llama_topk_read_chain llama-context.cpp:llama_topk_replace_padding
            {glue/report,sampling/{host,backend,chain,grammar,probs},private/comparison}.cpp:llama_topk_
            llama-common.dir/{sampling,log}.cpp:llama_topk_)
        features=$work/$version/ggml/src/ggml-topk/features.cmake
        ! grep -q sparse-attention "$features" ||
            hooks+=({llama-model,private/graph}.cpp:llama_topk_rewrite_graph llama-context.cpp:llama_topk_add_nodes
                graph/{pass,candidates,indexer,blocks,attention,pooling,masks,working-sets}.cpp:graph_pass {graph/reads,cache/buffers}.cpp:sparse_cache graph/match.cpp:match_attention
                graph/editor.cpp:graph_editor graph/example.cpp:example_agrees private/inputs.cpp:llama_topk_next_turn)
        ! grep -q quick-masks "$features" || hooks+=({llama-kv-cache,llama-graph,private/masks}.cpp:llama_topk_fill_)
        ! grep -q pools "$features" || hooks+=(llama-memory-hybrid-idx.cpp:llama_topk_fill_pools llama-context.cpp:llama_topk_restore_plan)
        ! grep -q shift "$features" || hooks+=(llama-kv-cache.cpp:llama_topk_shift_in_slices)
        ! grep -q blocks "$features" || hooks+=({llama-kv-cache-msa,private/blocks}.cpp:llama_topk_fill_position_mask)
        ! grep -q grammar-prefixes "$features" || hooks+=({llama-model,private/prefixes}.cpp:llama_topk_forget_vocabulary)
        ! grep -q host-cache "$features" || hooks+=({llama-memory,private/nkvo}.cpp:llama_topk_deferred_buffer ggml-backend.cpp:ggml_topk_set_in_runs)
        ! grep -q bench-log "$features" || hooks+=(llama-bench.cpp:llama_topk_print_report)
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
