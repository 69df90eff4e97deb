// What the steps of the graph pass share. Only topk-graph.cpp knows llama.cpp's types; the steps know ggml's alone.
#pragma once

#include "topk-graph-editor.h"
#include "topk-node.h"

#include <functional>
#include <map>
#include <string>
#include <tuple>

namespace topk {

// A batch is cut into at most this many slices, each of at least this many queries.
constexpr int64_t MAX_SLICES = 32, MIN_SLICE_QUERIES = 32;
// The most tensors that one slice adds: of the scores, and of attention.
constexpr int64_t SCORE_SLICE_TENSORS = 16, GATHER_SLICE_TENSORS = 16;

inline int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1)/b; }

// The sources of GGML_OP_TOP_K_MASK, which older releases lack.
enum { MASK_BASE, MASK_PICKS, MASK_SCORES, MASK_BLOCKS, MASK_EXTRA };

inline bool is_top_k_mask(const ggml_tensor * node) {
    static const ggml_op top_k_mask = ggml_topk_op_named("TOP_K_MASK");
    return node->op == top_k_mask;
}

// Whether `device` is the CPU, or a library such as BLAS. On CUDA, ggml_backend_dev_type is a slow call to the driver.
inline bool is_host(ggml_backend_dev_t device) {
    return device && ggml_backend_buft_is_host(ggml_backend_dev_buffer_type(device));
}

// The devices that may run a layer's nodes.
struct layer_devices {
    ggml_backend_dev_t              own = nullptr;
    std::vector<ggml_backend_dev_t> helpers; // the GPUs that take over the large batches of a layer on the CPU

    // Whether the library's node `ours` may stand in for `theirs`. It must not keep a batch from a helper.
    bool take(ggml_tensor * ours, const ggml_tensor * theirs) const {
        if (!ggml_topk_runs_on(own, ours)) {
            return false;
        }
        ggml_topk_note_device(ours, own);
        return std::all_of(helpers.begin(), helpers.end(), [&](ggml_backend_dev_t helper) {
            return ggml_topk_runs_on(helper, ours) || !ggml_backend_dev_supports_op(helper, theirs);
        });
    }
};

class graph_pass : public graph_editor {
public:
    using graph_editor::graph_editor;

    size_t                         place = 0;     // of the node that a step is given
    std::function<layer_devices()> devices;       // of that node's layer
    int                            pool_size = 0; // if the indexers pick pools of cells, and topk-pools.h lists them
    // For an indexer, how many of its readers now read a copy of it.
    std::map<const ggml_tensor *, int> copied_readers;
    // For the mask of a sliding window, the cells that each query sees.
    std::map<const ggml_tensor *, ggml_tensor *> window_picks;

    // Returns make(), which is called once for each `source`, `purpose` and `part`. Layers must share what they
    // derive from an input, since each view of it is uploaded on its own.
    template <typename Make>
    ggml_tensor * shared(const ggml_tensor * source, const char * purpose, int64_t part, Make make) {
        ggml_tensor *& made = derived[{ source, purpose, part }];
        return made ? made : made = make();
    }

    // Gives `node` its scratch in the compute buffer, where llama.cpp counts it. The size does not follow the batch,
    // because a tensor that outgrows its reservation makes ggml plan the buffer again.
    ggml_tensor * lend_scratch(ggml_tensor * node, size_t bytes) {
        return add_source(node, ggml_topk_new_node(ctx, ggml_topk_node::scratch, { (int64_t) (bytes/sizeof(int32_t)), 1, 1, 1 }, nullptr, 0));
    }

    // Queries `first` to `first + count` of `tensor`, whose queries lie along `axis`.
    ggml_tensor * slice(ggml_tensor * tensor, int axis, int64_t first, int64_t count) {
        int64_t ne[] = { tensor->ne[0], tensor->ne[1], tensor->ne[2], tensor->ne[3] };
        ne[axis]     = count;
        return ggml_view_4d(ctx, tensor, ne[0], ne[1], ne[2], ne[3], tensor->nb[1], tensor->nb[2], tensor->nb[3], first*tensor->nb[axis]);
    }

    // Concatenates make(first, count) over slices of `step` queries. Joining halves copies far less than appending.
    template <typename Make>
    ggml_tensor * join_slices(int axis, int64_t first, int64_t count, int64_t step, Make make) {
        if (count <= step) {
            return make(first, count);
        }
        const int64_t half = divide_up(count, step)/2*step;
        ggml_tensor * low  = join_slices(axis, first, half, step, make);
        return ggml_concat(ctx, low, join_slices(axis, first + half, count - half, step, make), axis);
    }

    // `picks`, with -1 in place of those whose score is -inf. Indices are exact in f32 up to 2^24.
    ggml_tensor * drop_masked(ggml_tensor * picks, ggml_tensor * scores) {
        const int64_t rows   = ggml_nrows(picks);
        ggml_tensor * flat   = ggml_reshape_3d(ctx, picks, picks->ne[0], rows, 1);
        ggml_tensor * picked = ggml_get_rows(ctx, ggml_reshape_3d(ctx, scores, 1, scores->ne[0], rows), flat);
        ggml_tensor * live   = ggml_step(ctx, ggml_scale_bias(ctx, ggml_reshape(ctx, picked, picks), 1.0f, 1e30f));
        ggml_tensor * next   = ggml_scale_bias(ctx, ggml_cast(ctx, picks, GGML_TYPE_F32), 1.0f, 1.0f);
        return ggml_cast(ctx, ggml_scale_bias(ctx, ggml_mul(ctx, next, live), 1.0f, -1.0f), GGML_TYPE_I32);
    }

private:
    std::map<std::tuple<const ggml_tensor *, std::string, int64_t>, ggml_tensor *> derived;
};

// The cache that `tensor` is a copy of, in whatever type, or else `tensor`.
inline ggml_tensor * uncopied(ggml_tensor * tensor) {
    ggml_tensor * source = tensor;
    while ((source->op == GGML_OP_CONT || source->op == GGML_OP_CPY) && ggml_are_same_shape(source, source->src[0])) {
        source = source->src[0];
    }
    return is_persistent(source) && source->nb[0] == ggml_type_size(source->type) ? source : tensor;
}

// The steps. Each returns what it did, in words for the log, or null if `node` is not its business.
const char * rewrite_candidates(graph_pass & pass, ggml_tensor * node);
const char * rewrite_indexer(graph_pass & pass, ggml_tensor * node);
const char * rewrite_attention(graph_pass & pass, ggml_tensor * node);
// For layers that attend to a window and all of a compressed cache. It follows rewrite_attention, which finds the window.
const char * rewrite_dense_attention(graph_pass & pass, ggml_tensor * node);
// For the pooling of keys. They are compiled only with the hooks of topk-pools.h.
const char * rewrite_pooling(graph_pass & pass, ggml_tensor * node);
const char * rewrite_pool_mean(graph_pass & pass, ggml_tensor * node);

// It follows the steps' commit, and is compiled only with the hooks of topk-bits.h.
void pack_masks(graph_pass & pass);

} // namespace topk
