// The fused indexer in real graphs. For each "queries cells heads k key-type none|causal streams" line of stdin:
//
//   topk-indexer DEVICE exact    small integers give the bytes of ggml's scores and of their top-k
//   topk-indexer DEVICE time     times each way to get the picks, and checks them against ggml's scores
#include "glue/ggml/node.h"
#include "winners.h"

#include <functional>
#include <iostream>
#include <map>
#include <string>

constexpr int HEAD_SIZE = 128, KEY_BLOCK = 32;

struct Shape {
    int64_t queries, cells, heads, k;
    std::string key_type, mask;
    int64_t streams;
};

// A block of integers that holds both ends of its type's range gets a scale of 1, and is kept exactly.
static const struct KeyType {
    ggml_type type;
    int least, most;
} KEY_TYPES[] = {
    {GGML_TYPE_F32, -2, 2},   {GGML_TYPE_F16, -2, 2},  {GGML_TYPE_BF16, -2, 2},   {GGML_TYPE_Q8_0, -127, 127},
    {GGML_TYPE_Q5_0, -16, 15}, {GGML_TYPE_Q5_1, -2, 29}, {GGML_TYPE_Q4_0, -8, 7}, {GGML_TYPE_Q4_1, -2, 13},
};

static void fill(ggml_tensor * tensor, const std::function<float(int64_t)> & cell) {
    std::vector<float> cells(ggml_nelements(tensor));
    for (size_t i = 0; i < cells.size(); i++) cells[i] = cell(i);
    std::vector<char> bytes(ggml_nbytes(tensor));
    ggml_quantize_chunk(tensor->type, cells.data(), bytes.data(), 0, ggml_nrows(tensor), tensor->ne[0], nullptr);
    ggml_backend_tensor_set(tensor, bytes.data(), 0, bytes.size());
}

// The indexer's sources on the device. The streams share one mask.
struct Inputs : Graph {
    ggml_tensor *q, *keys, *weights, *mask;

    Inputs(ggml_backend_dev_t device, const Shape & shape, bool integers) : Graph(device) {
        const auto named = [&](const KeyType & key) { return shape.key_type == ggml_type_name(key.type); };
        const KeyType * key = std::find_if(std::begin(KEY_TYPES), std::end(KEY_TYPES), named);
        require(key != std::end(KEY_TYPES), "the key type is known");
        q = ggml_new_tensor_4d(context.get(), GGML_TYPE_F32, HEAD_SIZE, shape.heads, shape.queries, shape.streams);
        keys = ggml_new_tensor_4d(context.get(), key->type, HEAD_SIZE, 1, shape.cells, shape.streams);
        weights = ggml_new_tensor_4d(context.get(), GGML_TYPE_F32, shape.heads, shape.queries, 1, shape.streams);
        mask = ggml_new_tensor_2d(context.get(), GGML_TYPE_F16, shape.cells, shape.queries);
        allocate();

        Random random;
        const auto any = [&](int64_t) { return integers ? random.between(-1, 1) : random.bell(); };
        fill(q, any);
        fill(weights, any);
        fill(keys, [&](int64_t i) { return integers && i % KEY_BLOCK < 2 ? (i % 2 ? key->most : key->least) : any(i); });

        // A causal mask is that of a prompt's last batch.
        ggml_backend_tensor_memset(mask, 0, 0, ggml_nbytes(mask));
        const std::vector<ggml_fp16_t> hidden(shape.cells, ggml_fp32_to_fp16(-INFINITY));
        for (int64_t query = 0; query < shape.queries && shape.mask == "causal"; query++) {
            const size_t bytes = std::min(shape.queries - 1 - query, shape.cells) * sizeof(ggml_fp16_t);
            ggml_backend_tensor_set(mask, hidden.data(), (query + 1) * mask->nb[1] - bytes, bytes);
        }
    }

    ggml_tensor * scores(ggml_context * ctx) const { return ggml_lightning_indexer(ctx, q, keys, weights, mask); }

    ggml_tensor * scores(ggml_context * ctx, int64_t first, int64_t count) const {
        const auto slice = [&](ggml_tensor * whole, int axis) {
            int64_t ne[4] = {whole->ne[0], whole->ne[1], whole->ne[2], whole->ne[3]};
            ne[axis] = count;
            return ggml_view_4d(ctx, whole, ne[0], ne[1], ne[2], ne[3], whole->nb[1], whole->nb[2], whole->nb[3], first * whole->nb[axis]);
        };
        return ggml_lightning_indexer(ctx, slice(q, 2), keys, slice(weights, 1), slice(mask, 1));
    }
};

using Build = std::function<ggml_tensor *(ggml_context *)>;
using Settings = std::map<std::string, const char *>;

static const Settings UPSTREAM = {{"GGML_TOPK_DISABLE", "1"}}, UPSTREAM_SCORING = {{"GGML_TOPK_INDEXER", "never"}};
static const std::string HOPPER_OFF =
    std::to_string(GGML_TOPK_FLAG_NO_CLUSTERS | GGML_TOPK_FLAG_NO_DEPENDENT_LAUNCH | GGML_TOPK_FLAG_NO_WARPGROUPS);
static const Settings OURS = {{"GGML_TOPK_INDEXER", "always"}};
static const Settings NO_HOPPER = {{"GGML_TOPK_INDEXER", "always"}, {"GGML_TOPK_FLAGS", HOPPER_OFF.c_str()}};

// A graph that has run once. Its nodes share memory as they do in llama.cpp.
struct Run : Graph {
    ggml_gallocr_ptr allocator;
    ggml_tensor * output = nullptr;

    Run(ggml_backend_dev_t device, const Settings & settings, const Build & build, int copies = 1)
        : Graph(device), allocator(ggml_gallocr_new(ggml_backend_dev_buffer_type(device))) {
        for (const char * name : {"GGML_TOPK_DISABLE", "GGML_TOPK_INDEXER", "GGML_TOPK_FLAGS"}) {
            set_setting(name, settings.count(name) ? settings.at(name) : "0");
        }
        for (int copy = 0; copy < copies; copy++) ggml_build_forward_expand(nodes, output = build(context.get()));
        require(output->op != GGML_OP_CUSTOM || ggml_topk_runs_on(device, output), "the device takes the fused node");
        require(ggml_gallocr_reserve(allocator.get(), nodes) && ggml_gallocr_alloc_graph(allocator.get(), nodes), "the graph fits");
        ggml_backend_tensor_memset(output, 0xff, 0, ggml_nbytes(output));
        compute();
    }
};

static void exact(ggml_backend_dev_t device, const Shape & shape) {
    const Inputs in(device, shape, true);
    const Build score = [&](ggml_context * ctx) { return in.scores(ctx); };
    const auto scores = download<float>(Run(device, UPSTREAM, score).output);
    const Run unfused(device, UPSTREAM_SCORING, [&](ggml_context * ctx) { return ggml_top_k(ctx, in.scores(ctx), shape.k); });
    require(holds_winners(unfused.output, scores, Promise::IndexOrder), "the unfused picks keep the contract");

    const auto picks = download<int32_t>(unfused.output);
    auto live = picks;
    for (size_t slot = 0; slot < live.size(); slot++) {
        if (scores[slot / shape.k * shape.cells + live[slot]] == -INFINITY) live[slot] = -1;
    }
    for (const Settings & settings : {OURS, NO_HOPPER}) {
        require(download<float>(Run(device, settings, score).output) == scores, "our scores are ggml's");
        for (const bool drop : {false, true}) {
            const Run fused(device, settings, [&](ggml_context * ctx) { return ggml_topk_new_indexer(ctx, in.scores(ctx), shape.k, drop); });
            require(download<int32_t>(fused.output) == (drop ? live : picks), "the fused picks are the unfused ones");
        }
    }
    printf("the same scores and picks, %d of them masked\n", int(std::count(live.begin(), live.end(), -1)));
}

static void time(ggml_backend_dev_t device, const Shape & shape) {
    const Inputs in(device, shape, false);
    const auto scores = download<float>(Run(device, UPSTREAM, [&](ggml_context * ctx) { return in.scores(ctx); }).output);

    const Build fused = [&](ggml_context * ctx) { return ggml_topk_new_indexer(ctx, in.scores(ctx), shape.k, false); };
    const Build unfused = [&](ggml_context * ctx) { return ggml_top_k(ctx, in.scores(ctx), shape.k); };
    // A slice's scores get the 32 MB that the fused node may use. ggml's tiles hold eight queries.
    const int64_t step = std::max<int64_t>(32'000'000 / (sizeof(float) * shape.cells * shape.streams) / 8 * 8, 8);
    const Build sliced = [&](ggml_context * ctx) {
        ggml_tensor * all = nullptr;
        for (int64_t first = 0; first < shape.queries; first += step) {
            ggml_tensor * part = ggml_top_k(ctx, in.scores(ctx, first, std::min(step, shape.queries - first)), shape.k);
            all = all ? ggml_concat(ctx, all, part, 1) : part;
        }
        return all;
    };

    // Copies keep the launch of a short graph out of its time.
    const int copies = is_cpu(device) ? 1 : std::clamp<int>(64 / shape.queries, 1, 32);
    const std::pair<Settings, Build> ways[] = {
        {UPSTREAM, unfused}, {UPSTREAM_SCORING, sliced}, {OURS, unfused}, {NO_HOPPER, fused}, {OURS, fused}};
    std::vector<double> us;
    double miss = 0;
    for (const auto & [settings, build] : ways) {
        Run run(device, settings, build, copies);
        us.push_back(run.median_us(5) / copies);
        miss = std::max(miss, worst_miss(download<int32_t>(run.output), scores, ggml_nrows(run.output), false));
        printf("%10.1f", us.back());
    }
    printf("%8.1fx %10.1e\n", us.front() / us.back(), miss);
    require(miss <= ROUNDING, "the picks differ only within rounding of the k-th score");
}

int main(int argc, char ** argv) {
    const std::string mode = argc == 3 ? argv[2] : "";
    require(mode == "exact" || mode == "time", "usage: topk-indexer DEVICE exact|time <shapes");
    ggml_backend_dev_t device = find_device(argv[1]);
    if (mode == "time") {
        printf("%-47s%10s%10s%10s%10s%10s%9s %10s\n", "microseconds", "upstream", "sliced", "unfused", "no-hopper", "ours", "speed-up", "worst miss");
    }
    for (Shape s; std::cin >> s.queries >> s.cells >> s.heads >> s.k >> s.key_type >> s.mask >> s.streams;) {
        printf("%d x %3d x %-7d %2d heads k %-4d %-4s %-6s ", int(s.streams), int(s.queries), int(s.cells), int(s.heads),
               int(s.k), s.key_type.c_str(), s.mask.c_str());
        fflush(stdout);
        mode == "time" ? time(device, s) : exact(device, s);
    }
    require(std::cin.eof(), "each line is a shape");
}
