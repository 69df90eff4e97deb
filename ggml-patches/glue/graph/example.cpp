#include "glue/graph/example.h"

#include <cmath>
#include <random>

namespace topk {

example::example(bool scatter) : ctx(ggml_init({ GGML_DEFAULT_GRAPH_SIZE*ggml_tensor_overhead() + ggml_graph_overhead(), nullptr, true })) {
    constexpr int64_t SIZE = 128, HEADS = 16, QUERIES = 4, CELLS = 64, PICKS = 8, POOL = 2;
    const int64_t     scored = scatter ? CELLS : CELLS/POOL;

    ggml_context * c       = ctx.get();
    ggml_tensor *  index_q = ggml_new_tensor_3d(c, GGML_TYPE_F32, SIZE, 4, QUERIES), * weights = ggml_new_tensor_2d(c, GGML_TYPE_F32, 4, QUERIES);
    ggml_tensor *  index_k = ggml_new_tensor_3d(c, GGML_TYPE_F16, SIZE, 1, scored), * index_mask = ggml_new_tensor_2d(c, GGML_TYPE_F16, scored, QUERIES);
    ggml_tensor *  q = ggml_new_tensor_3d(c, GGML_TYPE_F32, SIZE, HEADS, QUERIES), * sinks = ggml_new_tensor_1d(c, GGML_TYPE_F32, HEADS);
    ggml_tensor *  k = ggml_new_tensor_3d(c, GGML_TYPE_F16, SIZE, 2, CELLS), * v = ggml_dup_tensor(c, k);
    ggml_tensor *  visible = ggml_new_tensor_2d(c, GGML_TYPE_F16, CELLS, QUERIES);
    ggml_tensor *  pools = ggml_new_tensor_2d(c, GGML_TYPE_I32, POOL, scored), * tails = ggml_new_tensor_2d(c, GGML_TYPE_I32, 1, QUERIES);
    operands.reset(ggml_backend_alloc_ctx_tensors_from_buft(c, ggml_backend_cpu_buffer_type()));
    GGML_ASSERT(operands);

    std::mt19937 random;
    for (ggml_tensor * tensor = ggml_get_first_tensor(c); tensor; tensor = ggml_get_next_tensor(c, tensor)) {
        for (int64_t i = 0; i < ggml_nelements(tensor); i++) {
            // No two scores are close. The first query sees fewer cells than it picks, and none sees a tail's pool.
            const bool  hidden = tensor == visible ? i % 5 == 0 : tensor == index_mask && i % scored >= 5 + 7*(i/scored);
            const float number = hidden ? -INFINITY : tensor == weights ? float(i % 4 + 1)/(i % 4 == 1 ? -4 : 2) : float(int(random() % 65) - 32)/32;
            if (tensor->type == GGML_TYPE_I32) {
                ((int32_t *) tensor->data)[i] = int32_t(tensor == pools ? i : CELLS - 1 - i);
            } else if (tensor->type == GGML_TYPE_F16) {
                ((ggml_fp16_t *) tensor->data)[i] = ggml_fp32_to_fp16(number);
            } else {
                ((float *) tensor->data)[i] = number;
            }
        }
    }

    scores = ggml_lightning_indexer(c, index_q, index_k, weights, index_mask);
    picks  = ggml_top_k(c, scores, PICKS);
    if (scatter) {
        ggml_tensor * none  = ggml_fill(c, ggml_new_tensor_3d(c, GGML_TYPE_F16, 1, CELLS, QUERIES), -INFINITY);
        ggml_tensor * zeros = ggml_fill(c, ggml_new_tensor_3d(c, GGML_TYPE_F32, 1, PICKS, QUERIES), 0.0f);
        ggml_tensor * rows  = ggml_set_rows(c, none, zeros, picks);
        mask = ggml_add(c, ggml_view_2d(c, rows, CELLS, QUERIES, rows->nb[2], 0), index_mask);
    } else {
        const tensors sources = { visible, picks, scores, pools, tails };
        mask     = ggml_dup_tensor(c, visible);
        mask->op = top_k_mask_op();
        std::copy(sources.begin(), sources.end(), mask->src);
    }
    const auto swapped = [&](ggml_tensor * tensor) { return ggml_permute(c, tensor, 0, 2, 1, 3); };
    attention = ggml_flash_attn_ext(c, swapped(q), swapped(k), swapped(v), mask, 0.25f, 0.0f, 0.0f);
    ggml_flash_attn_ext_add_sinks(attention, sinks);
    result = ggml_cont(c, attention);
    graph  = ggml_new_graph(c);
    ggml_build_forward_expand(graph, result);
}

rewriting example::rewrite() {
    batch on_cpu;
    on_cpu.devices = { ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU) };
    return topk::rewrite(ctx.get(), graph, on_cpu);
}

std::vector<float> example::compute(bool reference) {
    const ggml_backend_ptr cpu(ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, nullptr));
    ggml_backend_reg_t     reg = ggml_backend_dev_backend_reg(ggml_backend_get_device(cpu.get()));
    ((void (*)(ggml_backend_t, bool)) ggml_backend_reg_get_proc_address(reg, "ggml_backend_cpu_set_use_ref"))(cpu.get(), reference);

    const ggml_gallocr_ptr memory(ggml_gallocr_new(ggml_backend_cpu_buffer_type()));
    if (!ggml_gallocr_alloc_graph(memory.get(), graph) || ggml_backend_graph_compute(cpu.get(), graph) != GGML_STATUS_SUCCESS) {
        return {};
    }
    return { (const float *) result->data, (const float *) result->data + ggml_nelements(result) };
}

bool example_agrees() {
    // ggml sums the values in f16.
    constexpr float ROUNDING = 1e-2f;

    const bool scatter = top_k_mask_op() == GGML_OP_COUNT;
    example    upstream(scatter), ours(scatter);
    ours.rewrite();
    const std::vector<float> expected = upstream.compute(true), got = ours.compute(false);
    return !got.empty() && std::equal(got.begin(), got.end(), expected.begin(), expected.end(), [&](float a, float b) { return std::abs(a - b) <= ROUNDING; });
}

} // namespace topk
