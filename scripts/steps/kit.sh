# shellcheck shell=bash disable=SC2034,SC2154  # scripts/test sets `root` and `log`, and reads `logs`
# Checks and timings of a patched llama.cpp on one device. They run from a kit, and install and build nothing.
# They need `ggml-topk` in the kit or on the PATH, and python3 with NumPy.

# use_kit KIT CUDA0|CPU
use_kit() {
    kit=$(realpath "$1") device=$2 here=$root/tests/llama
    logs=${LOGS:-$kit/logs}
    [[ -x $kit/topk-graph ]] || fail "$1 is not a kit: make one with tests/llama/prepare"
    kind=gpu backend=cuda offload=$device
    [[ $device != CPU ]] || kind=cpu backend=cpu offload=none
    export PATH=$kit:$PATH LD_LIBRARY_PATH=$kit:${LD_LIBRARY_PATH:-}
    # Upstream is expected to abort on a full card, and need not start a debugger for that.
    export GGML_NO_BACKTRACE=1
    ulimit -c 0
}

need_in_kit() { [[ -e $kit/$1 ]] || skip "the kit has no $1"; }
limited() { timeout "${STEP_SECONDS:-60}" "$@"; }

# quietly COMMAND...: its stderr goes to $log.stderr, whose end is shown if it fails.
quietly() {
    limited "$@" 2>"$log.stderr" || fail "$1 failed: $(grep -v -E "^ggml-topk: ($backend|cpu) " "$log.stderr" | tail -n 8)"
}

# counted PATTERN COMMAND...: the command passes, and makes calls that match on our backend. None is declined.
counted() {
    GGML_TOPK_LOG=1 quietly "${@:2}"
    ! grep -E "ggml-topk declined|failed its test" "$log.stderr" || fail "a call was declined"
    echo -n "calls that reached ggml-topk on $backend: "
    grep -c "ggml-topk: $backend .*$1" "$log.stderr"
}

# generated ARCHITECTURE: prints the path of a model with random weights. Its top-k exceeds any context.
generated() {
    [[ -e $kit/$1-moe.gguf ]] || CUDA_VISIBLE_DEVICES='' quietly test-llama-archs -a "^$1\$" -s 1 -o "$kit" >&2
    echo "$kit/$1-moe.gguf"
}

backend_ops() {
    counted "$1" test-backend-ops -b "$device" -o "${@:2}" | grep -E "FAIL|tests passed|ggml-topk"
}

ops() { backend_ops order=index TOP_K,TOPK_QSA; }
scoring() {
    local few=()
    [[ $device != CPU ]] || few=(-p 'nb=[0-9]{1,2},')
    backend_ops "scores(" LIGHTNING_INDEXER "${few[@]}"
}
fusion() { backend_ops order=value ARGSORT,TOPK_MOE; }
repeat() { limited topk-graph "$device" repeat <"$kit/shapes.txt"; }
timing() { limited topk-graph "$device" time <"$kit/shapes.txt"; }
scratch() { limited topk-scratch <"$kit/shapes.txt"; }
logits() { counted "" python3 "$here/agree.py" ggml-topk "$backend" "$kit/logits.npy"; }
chain() { GGML_TOPK_DISABLE=1 limited topk-chain "$kit/logits.npy"; }
indexer() { counted "indexer(" topk-indexer "$device" exact <"$here/../ggml/indexer-shapes.txt"; }

# Every architecture with a lightning indexer, by the route that the device takes, and by that of other GPUs.
# On a GPU, also DeepSeek V3.2 with its real top-k.
sparse() {
    local name status=0
    for name in deepseek32 deepseek4 deepseek41 dots3note glm-dsa glm5-next hy_v4 kimi-k31 mistral-large4 qwen4exp; do
        limited topk-sparse "$device" "$(generated "$name")" "$name" 32 600 picks || status=1
        limited topk-sparse "$device" "$(generated "$name")" "$name" 32 600 attention fused gathered dense || status=1
        GGML_TOPK_ATTENTION=gather GGML_TOPK_INDEXER=never \
            limited topk-sparse "$device" "$(generated "$name")" "$name" 32 600 attention gathered slots || status=1
    done
    limited topk-sparse "$device" "$(generated minimax-m3)" minimax-m3 32 600 attention fused gathered streams || status=1
    for name in deepseek32 glm5-next qwen4exp; do
        limited topk-sparse "$device" "$(generated "$name")" "$name" 256 200 attention slots spared || status=1
    done
    # Its mixed batches change which inputs a graph reads.
    quietly test-llama-archs -a '^qwen4exp$' -s 1
    [[ $device == CPU ]] || limited topk-sparse "$device" "$(generated deepseek32)" deepseek32 2048 20000 picks || status=1
    return "$status"
}

# Random operations in random settings. MODELS replaces the generated ones, and SEEDS sets the scripts of each.
operations() {
    local name seed=1 count=${SEEDS:-6} status=0 paths=()
    for name in deepseek32 deepseek4 deepseek41 glm5-next minimax-m3 mistral-large4 qwen4exp; do paths+=("$(generated "$name")"); done
    [[ ! ${MODELS:-} ]] || read -r -a paths <<<"$MODELS"
    for name in "${paths[@]}"; do
        GGML_CUDA_DEVICES=2 limited topk-operations "$device" "$name" $seed "$count" || status=1
        ((seed += count))
    done
    return "$status"
}

# A model that does not lie whole on one card.
placements() {
    local name status=0
    export GGML_CUDA_DEVICES=2
    for name in deepseek32 deepseek4 qwen4exp; do
        for place in layers experts partial; do
            limited topk-sparse "$device" "$(generated "$name")" "$name" 32 600 attention fused gathered slots "$place" || status=1
        done
    done
    # llama.cpp splits the tensors of only these.
    for name in deepseek4 qwen4exp; do
        GGML_TOPK_INDEXER_MB=1 limited topk-sparse "$device" "$(generated "$name")" "$name" 32 600 attention tensors || status=1
    done
    return "$status"
}

# llama-server with four slots in one quantised cache, a draft model and --fit, patched and not.
sparse_server() {
    need_in_kit llama-server
    local disable model addresses=()
    model=$(generated deepseek32)
    for disable in 0 1; do
        GGML_TOPK_DISABLE=$disable GGML_TOPK_ATTENTION=always serve "$log.$disable" llama-server -v -m "$model" -dev "$offload" -t 1 \
            -md "$model" --spec-type draft-simple -devd "$offload" -td 1 -c 4096 -np 4 -kvu -ctk q8_0 -ctv q8_0 --fit on \
            --override-kv deepseek32.context_length=int:4096,deepseek32.attention.indexer.top_k=int:32
        addresses+=("$address")
    done
    limited python3 "$here/slots.py" "${addresses[@]}"
    grep -m 1 "sparse attention: [0-9]* fused" "$log.0"
    # The model and its draft, each as --fit tried it and as it then ran.
    local sizes
    mapfile -t sizes < <(grep -o " $device compute buffer size =.*" "$log.0")
    [[ ${#sizes[@]} == 4 && ${sizes[*]:0:2} == "${sizes[*]:2}" ]] || fail "--fit expected another compute buffer"
}

# With none but a model's own flags, llama-server answers, and its log says once what was fused. MODELS is as above.
default_server() {
    need_in_kit llama-server
    local path paths=("$(generated deepseek4)" "$(generated qwen4exp)")
    [[ ! ${MODELS:-} ]] || read -r -a paths <<<"$MODELS"
    for path in "${paths[@]}"; do
        serve "$log.server" llama-server -m "$path"
        PYTHONPATH=$here limited python3 -c 'import server, sys
answer = server.complete(sys.argv[1], {"prompt": list(range(100)), "n_predict": 8, "ignore_eos": True})
assert answer["tokens_predicted"] == 8, answer' "$address"
        kill "${servers[-1]}"
        [[ $(grep "ggml-topk: .*indexers: [0-9]* fused" "$log.server" | tee /dev/stderr | wc -l) == 1 ]] || fail "the log does not say it once"
    done
}

buffer() { limited topk-sparse "$device" "$(generated deepseek32)" deepseek32 2048 200000 buffer; }

# Experts, groups of experts, and the edge of the rule that sends an argsort to the library.
argsort() {
    printf '%s\n' "1 160 6" "512 160 6" "4096 256 8" "8 32 2" "4096 32 2" "1 8 4" "512 8 4" "1 16 1" \
        "1 1024 512" "512 1024 512" "8 16384 8192" | limited topk-graph "$device" time-argsort
}

full() {
    limited topk-graph "$device" full <<<$'128 200000 2048\n2048 32768 2048'
    echo -n "upstream: "
    GGML_TOPK_DISABLE=1 expect_failure "out of memory" limited topk-graph "$device" full <<<"2048 32768 2048"
    echo "out of memory"
}

generate() {
    counted "" llama-completion -m "$kit/gpt2.gguf" -dev "$offload" -bs -s 1 -n 32 -no-cnv \
        -p "The lighthouse keeper"
}

# MODEL and DRAFT replace the generated model, which has Qwen2's 151,936 tokens and drafts for itself.
sampling_model() {
    model=${MODEL:-$kit/tiny.gguf} draft=${DRAFT:-$model}
    [[ -e $model ]] || limited topk-tiny "$kit/ggml-vocab-qwen2.gguf" "$kit/tiny.gguf"
}

# llama.cpp's own tests. One of them expects a trained model.
samplers() {
    quietly test-sampling >/dev/null
    counted "" test-backend-sampler --model "$kit/gpt2.gguf" --device "$kind" | tail -n 1
}

different_text() { need_in_kit SmolLM2-135M-Instruct.gguf; STEP_SECONDS=900 quietly topk-sampling "$device" "$kit/SmolLM2-135M-Instruct.gguf" differ; }
same_text() { sampling_model; counted sample topk-sampling "$device" "$model" same; }
grammar_speed() { sampling_model; STEP_SECONDS=300 quietly topk-grammar "$model" "$kit/grammars" time; }
sampling_speed() { sampling_model; quietly topk-sampling "$device" "$model" time; }

# Speculative decoding in ABBA order: every run writes the same text, and accepts as many drafted tokens.
drafting() {
    local disable names=(ours upstream) outcome first="" DRAFTED="^ggml-topk: cpu .* k=10 "
    sampling_model
    local command=(llama-speculative-simple -m "$model" -md "$draft" --spec-type draft-simple -dev "$offload"
        -devd "$offload" -t 1 -td 1 -c 512 -s 1 -n 96 -p "The lighthouse keeper")
    for disable in 0 1 1 0; do
        GGML_TOPK_DISABLE=$disable GGML_TOPK_LOG=1 quietly "${command[@]}" >"$log.text"
        outcome=$(grep -o -E 'n_(drafted|accept) .*' "$log.stderr" | xargs)
        echo "${names[disable]}: $outcome, $(grep -o 'decoded.*' "$log.stderr"), $(grep -c -E "$DRAFTED" "$log.stderr") calls for drafts"
        ((disable)) || grep -q -E "$DRAFTED" "$log.stderr" || fail "no draft reached the library"
        outcome+=$(<"$log.text")
        [[ $outcome == *n_accept* && $outcome == "${first:=$outcome}" ]] || fail "the runs differ"
    done
}

# llama-server's n_probs, patched and not.
server() {
    need_in_kit llama-server
    local disable addresses=()
    for disable in 0 1; do
        GGML_TOPK_DISABLE=$disable GGML_TOPK_LOG=1 serve "$log.$disable" llama-server -m "$kit/gpt2.gguf" -dev "$offload" -t 1
        addresses+=("$address")
    done
    limited python3 "$here/probs.py" "${addresses[@]}"
    echo -n "draft calls: "
    grep -c ' draft$' "$log.0"
}

# Microseconds a token in llama-server, for each kind of request, with CPU and with backend sampling.
server_speed() {
    need_in_kit llama-server
    sampling_model
    local disable addresses=()
    for disable in 0 1; do
        GGML_TOPK_DISABLE=$disable serve "$log.$disable" llama-server -m "$model" -dev "$offload" -t 1 -c 16384 -np 1
        addresses+=("$address")
    done
    python3 "$here/speed.py" "${addresses[@]}"
}

# A model on a patched server keeps llama.cpp's graph, whose top-k nodes reach the library there. No fused node does.
rpc() {
    need_in_kit ggml-rpc-server
    sampling_model
    GGML_TOPK_LOG=1 serve "$log.server" ggml-rpc-server -d "$device" -t 1
    limited topk-sparse "$address" "$(generated deepseek32)" deepseek32 32 300 picks
    quietly topk-sampling "$address" "$model" same
    quietly topk-sampling "$address" "$model" misplaced
    grep -q "^ggml-topk: $backend .* order=index" "$log.server" || fail "no top-k reached the server's library"
    ! grep -m 1 -E '^ggml-topk: .*(indexer\(|sample|draft)' "$log.server" || fail "a fused node reached the server"
}
