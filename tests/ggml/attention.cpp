// Times attention over the picks as llama.cpp builds it from ggml's ops, and ours on the same tensors. It fails if ours is
// further from double precision than ggml's. For each "model queries cells heads cache-type spread" line of stdin:
//
//   topk-attention DEVICE
//
// `spread` is the standard deviation of a logit.
#include "device.h"
#include "ggml-topk.h"

#include <cmath>
#include <functional>
#include <iostream>
#include <map>
#include <numeric>
#include <string>

constexpr int64_t PICKED_CELLS = 2048, WINDOW = 128, WINDOW_CELLS = 768;

struct Model {
    int64_t kv_heads, key, value;
    int64_t block;         // the cells that a pick stands for
    bool tail;             // more cells, which follow the last whole block
    bool window;           // a second cache, sinks, and a quarter of the picks among a quarter of the cells
    bool picks_by_kv_head;
};

static const std::map<std::string, Model> MODELS = {
    {"deepseek32", {1, 576, 512, 1, false, false, false}}, {"deepseek4", {1, 512, 512, 1, false, true, false}},
    {"glm5-next", {1, 512, 512, 16, true, false, false}},  {"qwen4", {2, 256, 256, 4, true, false, false}},
    {"minimax", {4, 128, 128, 128, false, false, true}},
};

static const std::map<std::string, std::pair<ggml_type, uint32_t>> CACHE_TYPES = {
    {"f16", {GGML_TYPE_F16, GGML_TOPK_KEY_F16}},    {"bf16", {GGML_TYPE_BF16, GGML_TOPK_KEY_BF16}},
    {"q8_0", {GGML_TYPE_Q8_0, GGML_TOPK_KEY_Q8_0}}, {"q4_0", {GGML_TYPE_Q4_0, GGML_TOPK_KEY_Q4_0}},
};

// A cache is too large to draw whole, so its rows repeat.
static void fill(ggml_tensor * tensor, const std::function<float(int64_t)> & number) {
    constexpr int64_t PERIOD = 4099;
    std::vector<float> row(tensor->ne[0]);
    std::vector<char> bytes(ggml_nbytes(tensor));
    for (int64_t r = 0; r < std::min(ggml_nrows(tensor), PERIOD); r++) {
        for (size_t i = 0; i < row.size(); i++) row[i] = number(r * row.size() + i);
        ggml_quantize_chunk(tensor->type, row.data(), &bytes[r * tensor->nb[1]], 0, 1, row.size(), nullptr);
    }
    for (int64_t r = PERIOD; r < ggml_nrows(tensor); r++) memcpy(&bytes[r * tensor->nb[1]], &bytes[r % PERIOD * tensor->nb[1]], tensor->nb[1]);
    ggml_backend_tensor_set(tensor, bytes.data(), 0, bytes.size());
}

static void upload(ggml_tensor * tensor, const std::vector<int32_t> & numbers) {
    ggml_backend_tensor_set(tensor, numbers.data(), 0, ggml_nbytes(tensor));
}

static std::vector<float> read_row(const ggml_tensor * tensor, int64_t row) {
    std::vector<float> bytes(tensor->ne[0]), numbers(tensor->ne[0]);
    ggml_backend_tensor_get(tensor, bytes.data(), row * tensor->nb[1], tensor->nb[1]);
    if (tensor->type == GGML_TYPE_F32) return bytes;
    ggml_get_type_traits(tensor->type)->to_float(bytes.data(), numbers.data(), numbers.size());
    return numbers;
}

struct Inputs : Graph, Model {
    int64_t queries, cells, heads, k, lists;
    float scale;
    ggml_tensor *q, *keys, *values, *mask, *picks, *table, *tails, *window_keys, *window_mask, *sinks, *rows, *result;
    std::vector<int32_t> all_picks;

    Inputs(ggml_backend_dev_t device, const Model & model, int64_t queries, int64_t context_cells, int64_t heads, ggml_type type, float spread)
        : Graph(device), Model(model), queries(queries), cells(context_cells / (window ? 4 : 1)), heads(heads),
          k(PICKED_CELLS / (window ? 4 : block)), lists(picks_by_kv_head ? kv_heads : 1), scale(spread / std::sqrt(float(key))) {
        ggml_context * ctx = context.get();
        q = ggml_new_tensor_3d(ctx, GGML_TYPE_F32, key, heads, queries);
        keys = ggml_new_tensor_3d(ctx, type, key, kv_heads, cells);
        values = kv_heads > 1 ? ggml_dup_tensor(ctx, keys) : keys;
        mask = ggml_new_tensor_2d(ctx, GGML_TYPE_F16, cells, queries);
        picks = ggml_new_tensor_4d(ctx, GGML_TYPE_I32, k, queries, 1, lists);
        table = ggml_new_tensor_2d(ctx, GGML_TYPE_I32, block, cells / block);
        tails = ggml_new_tensor_2d(ctx, GGML_TYPE_I32, block - tail, queries);
        window_keys = ggml_new_tensor_3d(ctx, type, key, 1, WINDOW_CELLS);
        window_mask = ggml_new_tensor_2d(ctx, GGML_TYPE_F16, WINDOW_CELLS, queries);
        sinks = ggml_new_tensor_1d(ctx, GGML_TYPE_F32, heads);
        rows = ggml_new_tensor_1d(ctx, GGML_TYPE_I32, PICKED_CELLS * kv_heads);
        result = ggml_new_tensor_3d(ctx, GGML_TYPE_F32, value, heads, queries);
        allocate();

        Random random;
        for (ggml_tensor * tensor : {q, keys, window_keys, sinks}) fill(tensor, [&](int64_t) { return random.bell(); });
        if (values != keys) fill(values, [&](int64_t) { return random.bell(); });
        fill(window_mask, [&](int64_t i) { return in_window(i / WINDOW_CELLS, i % WINDOW_CELLS) ? 0 : -INFINITY; });
        ggml_backend_tensor_memset(mask, 0, 0, ggml_nbytes(mask));

        // The last block is left for the tails.
        std::vector<int32_t> blocks(cells / block - tail), numbers(std::max(cells, queries * block));
        std::iota(blocks.begin(), blocks.end(), 0);
        for (int64_t list = 0; list < lists * queries; list++) {
            for (int64_t i = 0; i < k; i++) std::swap(blocks[i], blocks[random.between(i, blocks.size() - 1)]);
            std::sort(blocks.begin(), blocks.begin() + k);
            all_picks.insert(all_picks.end(), blocks.begin(), blocks.begin() + k);
        }
        upload(picks, all_picks);
        std::iota(numbers.begin(), numbers.end(), 0);
        upload(table, numbers);
        for (size_t i = 0; i < numbers.size(); i++) numbers[i] = cells - block + i % (block - tail);
        upload(tails, numbers);
        if (!picks_by_kv_head) return;
        numbers.clear();
        for (int64_t kv_head = 0; kv_head < kv_heads; kv_head++) {
            for (const int64_t cell : cells_of(0, kv_head)) numbers.push_back(cell * kv_heads + kv_head);
        }
        upload(rows, numbers);
    }

    static bool in_window(int64_t query, int64_t cell) { return (cell + query) % WINDOW_CELLS < WINDOW; }

    std::vector<int64_t> cells_of(int64_t query, int64_t kv_head) const {
        std::vector<int64_t> named;
        for (int64_t i = 0; i < k * block; i++) named.push_back(all_picks[(kv_head % lists * queries + query) * k + i / block] * block + i % block);
        for (int64_t i = 0; tail && i < block - 1; i++) named.push_back(cells - block + i);
        return named;
    }

    std::vector<double> exact(int64_t query, int64_t head) const {
        const int64_t kv_head = head / (heads / kv_heads);
        const auto own = read_row(q, query * heads + head);
        std::vector<std::pair<double, std::vector<float>>> terms;
        const auto add = [&](const ggml_tensor * key_rows, const ggml_tensor * value_rows, int64_t row) {
            const auto numbers = read_row(key_rows, row);
            const double dot = std::inner_product(own.begin(), own.end(), numbers.begin(), 0.0, std::plus<>(), std::multiplies<double>());
            terms.emplace_back(scale * dot, value_rows == key_rows ? numbers : read_row(value_rows, row));
        };
        for (const int64_t cell : cells_of(query, kv_head)) add(keys, values, cell * kv_heads + kv_head);
        for (int64_t cell = 0; window && cell < WINDOW_CELLS; cell++) {
            if (in_window(query, cell)) add(window_keys, window_keys, cell);
        }
        if (window) terms.emplace_back(read_row(sinks, 0)[head], std::vector<float>(value));

        const double top = std::max_element(terms.begin(), terms.end())->first;
        double sum = 0;
        std::vector<double> totals(value);
        for (const auto & term : terms) sum += std::exp(term.first - top);
        for (const auto & [logit, numbers] : terms) {
            const double weight = std::exp(logit - top) / sum;
            for (int64_t i = 0; i < value; i++) totals[i] += weight * numbers[i];
        }
        return totals;
    }

    ggml_tensor * upstream(ggml_context * ctx) const {
        ggml_tensor *own_q = ggml_permute(ctx, q, 0, 2, 1, 3), *all_keys = keys, *all_values = values;
        ggml_tensor * picked = ggml_top_k_mask(ctx, mask, picks, nullptr, block > 1 ? table : nullptr, tail ? tails : nullptr);
        if (picks_by_kv_head) {
            // Each KV head is a stream. A single query gathers its cells, and a batch multiplies them all.
            own_q = ggml_permute(ctx, ggml_reshape_4d(ctx, q, key, heads / kv_heads, kv_heads, queries), 0, 2, 3, 1);
            for (ggml_tensor ** side : {&all_keys, &all_values}) {
                if (queries > 1) {
                    *side = ggml_permute(ctx, *side, 0, 3, 1, 2);
                    continue;
                }
                ggml_tensor * gathered = ggml_get_rows(ctx, ggml_reshape_2d(ctx, *side, key, kv_heads * cells), rows);
                *side = ggml_reshape_4d(ctx, ggml_cast(ctx, gathered, GGML_TYPE_F16), key, PICKED_CELLS, 1, kv_heads);
            }
            if (queries == 1) picked = ggml_view_2d(ctx, mask, PICKED_CELLS, 1, PICKED_CELLS * sizeof(ggml_fp16_t), 0);
            return ggml_flash_attn_ext(ctx, own_q, all_keys, all_values, picked, scale, 0, 0);
        }
        if (window) {
            all_keys = ggml_concat(ctx, window_keys, keys, 2);
            picked = ggml_concat(ctx, window_mask, picked, 0);
        }
        if (kv_heads == 1) all_values = ggml_view_3d(ctx, all_keys, value, 1, all_keys->ne[2], keys->nb[1], keys->nb[2], 0);
        ggml_tensor * attended = ggml_flash_attn_ext(ctx, own_q, ggml_permute(ctx, all_keys, 0, 2, 1, 3), ggml_permute(ctx, all_values, 0, 2, 1, 3), picked, scale, 0, 0);
        ggml_flash_attn_ext_set_n_kv_max(attended, k * block + (window ? WINDOW : tail ? block - 1 : 0));
        ggml_flash_attn_ext_add_sinks(attended, window ? sinks : nullptr);
        return attended;
    }

    // Where `upstream` puts a head's result.
    int64_t upstream_row(int64_t query, int64_t head) const {
        const int64_t group = heads / lists;
        return (head / group * queries + query) * group + head % group;
    }

    ggml_topk_attend_desc ours(uint32_t key_type) const {
        ggml_topk_attend_desc desc;
        require(!ggml_topk_attend_desc_init(&desc, sizeof desc, key_type, key, value, heads, kv_heads, queries, cells, k, scale), ggml_topk_last_error());
        desc.q = q->data, desc.result = result->data;
        desc.sinks = window ? static_cast<const float *>(sinks->data) : nullptr;
        desc.cells.options = kv_heads == 1 ? GGML_TOPK_CELLS_VALUES_IN_KEYS : 0;
        auto & [first, second] = desc.cells.lists;
        first.keys = keys->data, first.values = kv_heads == 1 ? nullptr : values->data, first.mask = mask->data;
        if (tail) {
            second = first;
            second.k = block - 1, second.picks = static_cast<const int32_t *>(tails->data), second.pick_strides[1] = tails->nb[1];
            first.blocks = cells / block, first.block_cells = static_cast<const int32_t *>(table->data);
        } else if (window) {
            second = first;
            second.options = GGML_TOPK_LIST_EVERY_CELL, second.k = second.cols = WINDOW_CELLS;
            second.keys = window_keys->data, second.mask = window_mask->data, second.mask_strides[0] = window_mask->nb[1];
        }
        first.picks = static_cast<const int32_t *>(picks->data), first.block_size = block;
        first.pick_strides[0] = picks_by_kv_head ? picks->nb[3] : 0;
        return desc;
    }
};

// Calls follow each other on the default stream, which a download waits for.
static double time_ours(ggml_backend_dev_t device, const Inputs & in, uint32_t key_type, int calls) {
    const ggml_topk_attend_desc desc = in.ours(key_type);
    ggml_topk_exec exec = {};
    exec.size = sizeof exec, exec.backend = is_cpu(device) ? GGML_TOPK_BACKEND_CPU : GGML_TOPK_BACKEND_CUDA;
    require(!ggml_topk_attend_scratch_size(&desc, &exec, &exec.scratch_size), ggml_topk_last_error());
    const ggml_backend_buffer_ptr scratch(ggml_backend_alloc_buffer(in.backend.get(), exec.scratch_size + 1));
    exec.scratch = ggml_backend_buffer_get_base(scratch.get());
    std::vector<double> us(5);
    for (double & time : us) {
        const auto start = std::chrono::steady_clock::now();
        for (int call = 0; call < calls; call++) require(!ggml_topk_attend(&desc, &exec), ggml_topk_last_error());
        read_row(in.result, 0);
        time = std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count() / calls;
    }
    return median(us);
}

// The norm of a difference, over that of the right answer.
struct Distance {
    double wrong = 0, whole = 0;

    template <class T> void add(const float * given, const T * right, int64_t count) {
        for (int64_t i = 0; i < count; i++) wrong += std::pow(given[i] - right[i], 2), whole += std::pow(right[i], 2);
    }
    double relative() const { return std::sqrt(wrong / whole); }
};

static void compare(ggml_backend_dev_t device, const Inputs & in, uint32_t key_type) {
    // Copies keep the launch of a short graph out of its time.
    const int copies = is_cpu(device) ? 1 : std::clamp<int>(32 / in.queries, 1, 16);
    Graph graph(device);
    ggml_tensor * attended = nullptr;
    for (int copy = 0; copy < copies; copy++) ggml_build_forward_expand(graph.nodes, attended = in.upstream(graph.context.get()));
    const ggml_gallocr_ptr allocator(ggml_gallocr_new(ggml_backend_dev_buffer_type(device)));
    require(ggml_gallocr_alloc_graph(allocator.get(), graph.nodes), "the graph fits");
    const double upstream_us = graph.median_us(5) / copies, our_us = time_ours(device, in, key_type, is_cpu(device) ? 1 : 4 * copies);

    const auto theirs = download<float>(attended), ours = download<float>(in.result);
    Distance their_error, our_error, apart;
    for (int64_t row = 0; row < in.queries * in.heads; row++) {
        const int64_t query = row / in.heads, head = row % in.heads;
        const float *their_row = &theirs[in.upstream_row(query, head) * in.value], *our_row = &ours[row * in.value];
        apart.add(our_row, their_row, in.value);
        if (row % (in.queries * in.heads / 16 + 1) != 0) continue;
        const auto exact = in.exact(query, head);
        their_error.add(their_row, exact.data(), in.value);
        our_error.add(our_row, exact.data(), in.value);
    }
    printf("%10.1f%10.1f%8.1fx%12.1e%12.1e\n", upstream_us, our_us, upstream_us / our_us, their_error.relative(), our_error.relative());
    require(our_error.relative() <= their_error.relative(), "ours is as close to double precision as ggml's");
    require(apart.relative() <= 4 * their_error.relative(), "all heads agree with ggml's");
}

int main(int argc, char ** argv) {
    require(argc == 2, "usage: topk-attention DEVICE <shapes");
    ggml_backend_dev_t device = find_device(argv[1]);
    printf("%-48s%10s%10s%9s%12s%12s\n", "microseconds", "upstream", "ours", "speed-up", "its error", "our error");
    std::string model, type;
    for (int queries, cells, heads, spread; std::cin >> model >> queries >> cells >> heads >> type >> spread;) {
        require(MODELS.count(model) && CACHE_TYPES.count(type), "the model and the cache type are known");
        printf("%-10s %3d x %-7d %3d heads %-4s spread %-2d", model.c_str(), queries, cells, heads, type.c_str(), spread);
        fflush(stdout);
        const auto [ggml_type, key_type] = CACHE_TYPES.at(type);
        compare(device, Inputs(device, MODELS.at(model), queries, cells, heads, ggml_type, spread), key_type);
    }
    require(std::cin.eof(), "each line is a shape");
}
