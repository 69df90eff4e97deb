// A generated sparse-attention model, with its top-k set to TOP_K, at a CONTEXT well above that.
//
//   topk-sparse DEVICE MODEL ARCHITECTURE TOP_K CONTEXT CHECK [WORD...]
//
// CHECK  picks       the fused indexer against ggml's scores
//        attention   the rewritten graph against upstream's and an f32 reference, all with the same picks
//        buffer      llama.cpp's compute buffer, patched and not
//        plans       no more batches outgrow the reserved plan of memory than upstream's do
//        failure     spoils an attend node, which must abort with the cause
// WORD   plain       without flash attention
//        q8_0        with a quantised cache
//        slots       as a server runs: three sequences in one cache, which are cut, shifted, saved and restored
//        streams     the same, with a cache for each
//        layers      with the layers split over all GPUs. GGML_CUDA_DEVICES=2 makes two of one card
//        tensors     with each tensor split over them
//        experts     with the experts on the CPU
//        partial     with the first layers on the CPU
//        fused, gathered, dense    the routes that attention may take. The default is fused
//        sliced      ggml must score in slices
//        spared      some batches must pick every cell, and compute no queries for the indexer
//        restored    the cache is restored, and one batch, which pools it in slices, needs a plan of its own
//        bits        the buffer may grow by only a bit for each cell and token
//        small       the buffer must be under 100 MiB
#include "picks.h"
#include "workload.h"

#include <functional>
#include <numeric>
#include <set>
#include <string>

using Watcher = std::function<void(ggml_tensor *)>;

static std::set<std::string> words;

struct Run {
    std::vector<float> logits;
    int attended = 0, gathered = 0, spared = 0, pooled = 0;
};

// Runs the workload, and shows `watch` each node that picks.
static Run run(llama_model * model, llama_context_params params, Watcher watch) {
    struct Observer {
        Watcher watch;
        Run run;
    } observer = {watch, {}};
    params.cb_eval_user_data = &observer;
    params.cb_eval = [](ggml_tensor * node, bool asking, void * data) {
        Observer & observer = *static_cast<Observer *>(data);
        if (!asking) {
            observer.watch(node);
            return true;
        }
        if (is_fused(node) && (node->flags & GGML_TENSOR_FLAG_COMPUTE)) {
            observer.run.attended += ggml_topk_is(node, ggml_topk_node::attend);
            observer.run.gathered += ggml_topk_is(node, ggml_topk_node::gather);
            observer.run.spared += picks_cells(node) && !(node->src[0]->flags & GGML_TENSOR_FLAG_COMPUTE);
        }
        observer.run.pooled += node->op == GGML_OP_POOL_2D || node->op == GGML_OP_POOL_1D;
        if (node->op == GGML_OP_MUL_MAT && strstr(node->src[0]->name, "indexer") && node->src[1]->op != GGML_OP_NONE) {
            require(node->src[1]->flags & GGML_TENSOR_FLAG_COMPUTE, "llama-imatrix can read what the indexer's weights multiply");
        }
        return picks_cells(node);
    };
    const llama_context_ptr context(llama_init_from_model(model, params));
    require(context != nullptr, "the context starts");
    Workload workload(context.get());
    params.n_seq_max > 1 ? workload.serve(params.n_batch) : workload.converse(params.n_batch);
    observer.run.logits = workload.logits;
    return observer.run;
}

// Each row keeps its last pick, which it can see: with no visible cell, ggml's attention on a GPU gives NaN.
static void pick_first_cells(ggml_tensor * node) {
    Picks picks = download<int32_t>(node);
    const int32_t k = node->ne[0];
    for (auto row = picks.begin(); row != picks.end(); row += k) {
        const int32_t last = std::max(*std::max_element(row, row + k), k - 1);
        std::iota(row, row + k, 0);
        row[k - 1] = last;
    }
    ggml_backend_tensor_set(node, picks.data(), 0, ggml_nbytes(node));
}

static bool picks(llama_model * model, const llama_context_params & params, bool fuses) {
    constexpr double SAME_LOGITS = 1e-6;

    std::vector<Picks> made;
    int fused = 0;
    const auto logits = run(model, params, [&](ggml_tensor * node) {
        made.push_back(download<int32_t>(node));
        fused += is_fused(node);
    }).logits;

    // With ggml's own scoring, each layer's scores judge those picks, which then take the place of its own.
    set_setting("GGML_TOPK_INDEXER", "never");
    set_setting("GGML_TOPK_INDEXER_MB", "4000"); // in one slice
    size_t nodes = 0;
    int selective = 0;
    double miss = 0;
    const auto replayed = run(model, params, [&](ggml_tensor * node) {
        require(!is_fused(node) && nodes < made.size(), "the unfused graph has the same picking nodes");
        const auto scores = download<float>(node->src[0]);
        require(holds_winners(node, scores, Promise::IndexOrder), "top-k keeps the contract");
        const Picks & theirs = made[nodes++];
        substitute(node, theirs);
        miss = std::max(miss, worst_miss(theirs, scores, ggml_nrows(node), std::count(theirs.begin(), theirs.end(), -1) > 0));
        selective += node->ne[0] < node->src[0]->ne[0];
    }).logits;

    // The logits are evidence only if other picks change them.
    const auto misled = run(model, params, pick_first_cells).logits;

    const double same = distance(logits, replayed), other = distance(logits, misled);
    printf("%d of %zu nodes fused, %d selective; worst miss %.1e; logits off by %.1e, and by %.1e with other picks\n",
           fused, made.size(), selective, miss, same, other);
    return (fused > 0) == fuses && nodes == made.size() && selective > 0 && miss <= ROUNDING && same <= SAME_LOGITS &&
           other > SAME_LOGITS;
}

static bool attention(llama_model * model, const llama_context_params & params) {
    // The rounding of f32 sums in another order, and how much worse than upstream's our error may happen to be.
    constexpr double NOISE = 2e-6, SLACK = 2;
    // Scores in later layers carry the earlier ones' rounding: the worst of them up to this many times the logits' error.
    constexpr double SCORE_SLACK = 20;

    Picks made;
    int nodes = 0, upstream_nodes = 0;
    const Run ours = run(model, params, [&](ggml_tensor * node) {
        const auto picks = download<int32_t>(node);
        made.insert(made.end(), picks.begin(), picks.end());
        nodes++;
    });
    const auto misled = run(model, params, pick_first_cells).logits;

    set_setting("GGML_TOPK_DISABLE", "1");
    double miss = 0;
    const auto replay = [&](const llama_context_params & params) {
        Replay picks = {made};
        upstream_nodes = 0;
        const Run upstream = run(model, params, [&](ggml_tensor * node) {
            picks.give_to(node);
            upstream_nodes++;
        });
        require(picks.used == made.size() && upstream.attended + upstream.gathered == 0, "upstream's graph is its own");
        miss = picks.miss;
        return upstream.logits;
    };
    llama_context_params exact = params;
    exact.type_k = exact.type_v = GGML_TYPE_F32;
    if (!words.count("blocks")) exact.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    // Split tensors need flash attention. Their graph is upstream's, so it must give upstream's logits.
    const auto reference = replay(words.count("tensors") ? params : exact), upstream = replay(params);

    const double error = distance(reference, ours.logits), theirs = distance(reference, upstream), other = distance(reference, misled);
    printf("%d attend and %d gather nodes; off f32 by %.1e, upstream by %.1e, other picks by %.1e; worst miss %.1e\n",
           ours.attended, ours.gathered, error, theirs, other, miss);
    require(miss <= 2 * ROUNDING + SCORE_SLACK * theirs, "upstream's scores and masks agree with our picks");
    const std::string route = ours.attended ? "fused" : ours.gathered ? "gathered" : "dense";
    require(words.count(route) || (route == "fused" && !words.count("gathered") && !words.count("dense")), "attention takes its route");
    require((nodes > upstream_nodes) == (words.count("sliced") > 0), "the scores are sliced if they should be");
    require(ours.pooled == 0 || getenv("GGML_TOPK_INDEXER"), "the library finds the maxima of blocks");
    require(ours.spared > 0 || !words.count("spared"), "a shallow cache is not scored");
    const double allowed = SLACK * theirs + NOISE;
    require(other > allowed, "other picks would fail this check");
    return error <= allowed;
}

static bool buffer(llama_model * model, const llama_context_params & params, ggml_backend_dev_t device) {
    struct Reserved {
        std::string line;
        double mebibytes = 0;
    };
    const auto reserve = [&](const char * disable, uint32_t cells) {
        set_setting("GGML_TOPK_DISABLE", disable);
        Reserved reserved = {ggml_backend_dev_name(device) + std::string(" compute buffer size =")};
        llama_log_set([](ggml_log_level, const char * text, void * data) {
            Reserved & reserved = *static_cast<Reserved *>(data);
            if (const char * found = strstr(text, reserved.line.c_str())) reserved.mebibytes = atof(found + reserved.line.size());
        }, &reserved);
        llama_context_params sized = params;
        sized.n_ctx = cells;
        require(llama_context_ptr(llama_init_from_model(model, sized)) != nullptr, "the context starts");
        llama_log_set(nullptr, nullptr);
        return reserved.mebibytes;
    };
    const double ours = reserve("0", params.n_ctx), shallow = reserve("0", params.n_ctx / 2), upstream = reserve("1", params.n_ctx);
    const double bits = (ours - shallow) * (8 << 20) / (params.n_ctx / 2) / params.n_ubatch;
    printf("compute buffer: ours %.1f MiB, upstream %.1f MiB; ours grows by %.1f bits a cell and token\n", ours, upstream, bits);
    return ours > 0 && ours <= upstream && (!words.count("bits") || bits <= 1.1) && (!words.count("small") || ours < 100);
}

static bool plans(llama_model * model, const llama_context_params & params) {
    const int restores = words.count("restored");
    const auto count = [&](const char * disable) {
        set_setting("GGML_TOPK_DISABLE", disable);
        const llama_context_ptr context(llama_init_from_model(model, params));
        require(context != nullptr, "the context starts");
        int replanned = 0;
        // The first is logged with several backends, and the second with one, but only without NDEBUG.
        llama_log_set([](ggml_log_level, const char * text, void * count) {
            *static_cast<int *>(count) += strstr(text, "graph reallocation") || strstr(text, "reallocating buffers automatically");
        }, &replanned);
        restores ? Workload(context.get()).resume(params.n_ctx) : Workload(context.get()).converse(params.n_ctx);
        llama_log_set([](ggml_log_level, const char *, void *) {}, nullptr);
        return replanned;
    };
    const int ours = count("0"), upstream = count("1");
    printf("%d batches were planned again, and %d of upstream's\n", ours, upstream);
    return ours == upstream + restores;
}

static void run_spoilt(llama_model * model, llama_context_params params) {
    params.cb_eval = [](ggml_tensor * node, bool, void *) {
        if (!ggml_topk_is(node, ggml_topk_node::attend)) return false;
        auto spoilt = ggml_topk_attention_params::of(node);
        spoilt.scale = 0;
        spoilt.store_in(node);
        return false;
    };
    decode(llama_context_ptr(llama_init_from_model(model, params)).get(), {0});
}

int main(int argc, char ** argv) {
    require(argc >= 7, "usage: topk-sparse DEVICE MODEL ARCHITECTURE TOP_K CONTEXT picks|attention|buffer|plans|failure [WORD...]");
    ggml_backend_dev_t device = find_device(argv[1]);

    llama_model_kv_override top_k[3] = {};
    set_top_k(top_k, argv[3], atoi(argv[4]));
    llama_model_params params = llama_model_default_params();
    params.kv_overrides = top_k;
    words = {argv + 7, argv + argc};
    if (strcmp(argv[3], "minimax-m3") == 0) words.insert("blocks");
    const llama_model_tensor_buft_override experts[2] = {{"_exps", ggml_backend_cpu_buffer_type()}, {}};
    if (words.count("experts")) params.tensor_buft_overrides = experts;
    if (words.count("partial")) params.n_gpu_layers = 2; // the output counts as one
    if (words.count("tensors")) params.split_mode = LLAMA_SPLIT_MODE_TENSOR;
    const bool splits = words.count("layers") || words.count("tensors");
    require(!splits || ggml_backend_reg_dev_count(ggml_backend_dev_backend_reg(device)) > 1, "there are several devices");
    const llama_model_ptr model = load_model(splits ? nullptr : device, argv[2], params);

    const std::string check = argv[6];
    // The generated models have too few heads to take the library's attention unasked.
    if (!getenv("GGML_TOPK_ATTENTION")) set_setting("GGML_TOPK_ATTENTION", "always");
    llama_context_params context = context_params;
    context.swa_full = false; // as in the tools
    context.n_ctx = atoi(argv[5]);
    if (check != "buffer") context.n_batch = context.n_ctx;
    // Without flash attention, deepseek41 scores with matrix products.
    if (check == "buffer" || strcmp(argv[3], "deepseek41") == 0 || words.count("blocks")) context.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_ENABLED;
    if (words.count("plain")) context.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    if (words.count("q8_0")) context.type_k = context.type_v = GGML_TYPE_Q8_0;
    if (words.count("slots") || words.count("streams")) {
        context.n_seq_max = Workload::SLOTS;
        context.n_ctx *= Workload::SLOTS;
        context.kv_unified = words.count("slots");
    }

    printf("%-15s", argv[3]);
    for (const auto & word : words) printf(" %s", word.c_str());
    printf(": ");
    const bool fuses = !is_remote(device) && !words.count("tensors") && ggml_topk_op_named("LIGHTNING_INDEXER") != GGML_OP_COUNT;
    if (!fuses) words.insert("dense");
    if (check == "failure") return run_spoilt(model.get(), context), 0;
    if (check == "plans") return !plans(model.get(), context);
    if (check == "buffer") return !buffer(model.get(), context, device);
    return !(check == "picks" ? picks(model.get(), context, fuses) : attention(model.get(), context));
}
