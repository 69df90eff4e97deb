#include "glue/graph/match.h"
#include "glue/graph/reads.h"

#include <algorithm>

namespace topk {
namespace {

const struct {
    const char * title;
    step_result (*run)(graph_pass &, ggml_tensor *);
} STEPS[] = {
    { "candidate blocks",                rewrite_candidates },
    { "indexers",                        rewrite_indexer },
    { "indexers of blocks",              rewrite_block_scores },
    { "sparse attention",                rewrite_attention },
    { "attention to a compressed cache", rewrite_compressed_attention },
    { "dense attention",                 rewrite_dense_attention },
    { "pooling",                         rewrite_pooling },
};

const char * words_for(Outcome outcome) {
    switch (outcome) {
        case Outcome::fused:             return "fused";
        case Outcome::gathered:          return "gathered";
        case Outcome::sliced:            return "run by ggml in slices";
        case Outcome::turned_off:        return "left alone (GGML_TOPK_ATTENTION)";
        case Outcome::unknown_pattern:   return "left alone (the pattern is not known)";
        case Outcome::transposed_values: return "left alone (without flash attention the cache holds its values transposed)";
        case Outcome::scores_read:       return "left alone (the model reads the scores)";
        case Outcome::few_heads:         return "left alone (too few heads share a key)";
        case Outcome::no_library:        return "left alone (the device does not run the library)";
        case Outcome::dense_is_better:   return "left alone (reading only the picks would not pay)";
        case Outcome::graph_full:        return "left alone (the graph is full)";
    }
    return "";
}

// The places of the nodes that a step may replace. Empty if the graph picks nothing, or is trained: the library's
// nodes have no gradients.
std::vector<size_t> find_subjects(const ggml_cgraph * graph) {
    std::vector<size_t> places;
    bool                picks = false;
    for (int i = 0; i < graph->n_nodes; i++) {
        const ggml_tensor * node = graph->nodes[i];
        if (node->flags & GGML_TENSOR_FLAG_PARAM) {
            return {};
        }
        picks |= node->op == GGML_OP_TOP_K;
        const bool is_subject = node->op == GGML_OP_TOP_K || node->op == GGML_OP_SET_ROWS || ends_attention(node);
        if (is_subject && is_computed(node) && !(node->flags & GGML_TENSOR_FLAG_OUTPUT)) {
            places.push_back(i);
        }
    }
    return picks ? places : std::vector<size_t>();
}

rewriting run_steps(graph_pass & pass, const std::vector<size_t> & subjects) {
    const batch & batch = pass.batch;
    rewriting     done;
    for (const auto & step : STEPS) {
        std::map<Outcome, int> counts;
        for (const size_t place : subjects) {
            pass.place = place;
            try {
                if (const step_result outcome = step.run(pass, pass.nodes()[place])) {
                    counts[*outcome]++;
                }
            } catch (const graph_full &) {
                counts[Outcome::graph_full]++;
            }
        }
        std::string separator = (done.summary.empty() ? "" : "; ") + std::string(step.title) + ": ";
        for (const auto & [outcome, count] : counts) {
            done.summary += separator + std::to_string(count) + " " + words_for(outcome);
            separator = ", ";
        }
        done.pools_in_slices |= step.run == rewrite_pooling && counts.count(Outcome::sliced);
        done.fell_short      |= counts.count(Outcome::graph_full) > 0;
    }
    if (!pass.commit()) {
        return { "sparse attention: left alone (its replacement was not valid)", true };
    }
    std::copy_if(pass.sparse_inputs.begin(), pass.sparse_inputs.end(), std::back_inserter(done.sparse_inputs), [&](const sparse_input & input) {
        return pass.contains(input.places);
    });
    done.blocks = pass.blocks;
    if (batch.tokens >= batch.most_tokens) {
        done.caches = find_sparse_caches(pass.nodes(), batch.sequences);
    }
    try {
        if (host_cache::count > 0) {
            use_working_sets(pass);
            done.fell_short |= !pass.commit();
        }
        if (!batch.biased) {
            pack_masks(pass);
        }
        pass.guard_unread_inputs();
    } catch (const graph_full &) {
        done.fell_short = true;
    }
    for (const packed_mask & each : pass.masks) {
        if (pass.contains(each.bits)) {
            done.masks.push_back({ each.mask, each.bits, pass.contains(each.mask) });
        }
    }
    return done;
}

} // namespace

rewriting rewrite(ggml_context * ctx, ggml_cgraph * graph, const batch & batch) {
    const auto subjects = find_subjects(graph);
    graph_pass pass(ctx, graph, batch);
    rewriting  done = subjects.empty() ? rewriting() : run_steps(pass, subjects);
    done.pinned = pin_readers(pass);
    return done;
}

bool is_known(const ggml_tensor * node) {
    switch (node->op) {
        case GGML_OP_NONE: case GGML_OP_RESHAPE: case GGML_OP_VIEW: case GGML_OP_PERMUTE: case GGML_OP_TRANSPOSE:
            return true; // their strides say all
        case GGML_OP_CONT: case GGML_OP_REPEAT: case GGML_OP_SUM_ROWS: case GGML_OP_TOP_K:
            return ggml_topk_has_only(node, 1, 0);
        case GGML_OP_ADD: case GGML_OP_MUL: case GGML_OP_CPY: case GGML_OP_GET_ROWS:
            return ggml_topk_has_only(node, 2, 0);
        case GGML_OP_FILL: case GGML_OP_RMS_NORM:  return ggml_topk_has_only(node, 1, 1);
        case GGML_OP_CONCAT: case GGML_OP_MUL_MAT: return ggml_topk_has_only(node, 2, 1);
        case GGML_OP_SCALE:                        return ggml_topk_has_only(node, 1, 2);
        case GGML_OP_POOL_1D:                      return ggml_topk_has_only(node, 1, 4);
        case GGML_OP_POOL_2D:                      return ggml_topk_has_only(node, 1, 7);
        case GGML_OP_SET_ROWS:                     return ggml_topk_has_only(node, 3, 0);
        case GGML_OP_SOFT_MAX:                     return ggml_topk_has_only(node, 3, 2);
        case GGML_OP_ROPE:                         return ggml_topk_has_only(node, 3, 16);
        case GGML_OP_FLASH_ATTN_EXT:               return ggml_topk_has_only(node, 5, 5);
        default:
            return ggml_topk_is_indexer(node) ? ggml_topk_has_only(node, 4, 0) : node->op == top_k_mask_op() && ggml_topk_has_only(node, 5, 0);
    }
}

ggml_tensor * uncopied(ggml_tensor * tensor) {
    ggml_tensor * source = tensor;
    while (is_copy(source)) {
        source = source->src[0];
    }
    return is_persistent(source) && source->nb[0] == ggml_type_size(source->type) ? source : tensor;
}

uint8_t add_source(ggml_tensor * node, ggml_tensor * source) {
    ggml_tensor ** place = std::find_if(std::begin(node->src), std::end(node->src), [&](ggml_tensor * each) { return !each || each == source; });
    GGML_ASSERT(place != std::end(node->src));
    *place = source;
    return (uint8_t) (place - node->src + 1);
}

bool layer_devices::take(const ggml_tensor * ours, const ggml_tensor * theirs) const {
    return ggml_topk_runs_on(own, ours) && std::all_of(helpers.begin(), helpers.end(), [&](ggml_backend_dev_t helper) {
        return ggml_topk_runs_on(helper, ours) || !ggml_backend_dev_supports_op(helper, theirs);
    });
}

Card layer_devices::card() const {
    const auto card_of = [](ggml_backend_dev_t device) {
        const auto mma = ggml_topk_backend_of(device).mma;
        return mma ? ggml_topk_glue_card(mma(device)) : Card::timed;
    };
    Card least_known = card_of(own);
    for (ggml_backend_dev_t helper : helpers) {
        least_known = std::max(least_known, card_of(helper));
    }
    return least_known;
}

// One with a hint rotates a cache, whose matrix lies with that cache.
const ggml_tensor * graph_pass::last_product() const {
    const auto product = std::find_if(nodes().rend() - place, nodes().rend(), [](const ggml_tensor * node) {
        return node->op == GGML_OP_MUL_MAT && node->op_params[PRODUCT_HINT] == 0 && is_persistent(node->src[0]) &&
               ggml_backend_buffer_get_usage(base_of(node->src[0])->buffer) == GGML_BACKEND_BUFFER_USAGE_WEIGHTS;
    });
    return product == nodes().rend() ? nullptr : *product;
}

// As ggml's scheduler does, this follows the weights.
layer_devices graph_pass::devices() const {
    const ggml_tensor * product = last_product();
    ggml_backend_dev_t  cpu     = batch.devices.back();
    if (!product) {
        return { batch.devices.front(), batch.devices.front() == cpu, {} };
    }
    ggml_backend_buffer_type_t buft = ggml_backend_buffer_get_type(base_of(product->src[0])->buffer);
    if (!ggml_backend_buft_is_host(buft)) {
        return { ggml_backend_buft_get_device(buft), ggml_backend_buft_get_device(buft) == cpu, {} };
    }
    layer_devices found = { cpu, true, {} };
    std::copy_if(batch.devices.begin(), batch.devices.end() - 1, std::back_inserter(found.helpers), [&](ggml_backend_dev_t device) {
        return batch.op_offload && ggml_backend_dev_offload_op(device, product);
    });
    return found;
}

ggml_tensor * graph_pass::layer_scratch() {
    return shared(last_product(), "scratch", 0, [&] { return new_scratch(std::max<size_t>(GGML_TOPK_SCRATCH_BYTES, ggml_topk_indexer_bytes())); });
}

ggml_tensor * graph_pass::new_scratch(size_t bytes) {
    return ggml_topk_new_node(ctx, ggml_topk_node::scratch, { (int64_t) (bytes/sizeof(int32_t)), 1, 1, 1 }, {});
}

ggml_tensor * graph_pass::slice(ggml_tensor * tensor, int axis, int64_t first, int64_t count) {
    int64_t ne[] = { tensor->ne[0], tensor->ne[1], tensor->ne[2], tensor->ne[3] };
    ne[axis]     = count;
    return ggml_view_4d(ctx, tensor, ne[0], ne[1], ne[2], ne[3], tensor->nb[1], tensor->nb[2], tensor->nb[3], first*tensor->nb[axis]);
}

ggml_tensor * graph_pass::expand(ggml_tensor * dense, ggml_tensor * like, int64_t first_row) {
    const int64_t rows = ggml_nrows(like);
    if (sparse_inputs.empty() || sparse_inputs.back().dense != dense) {
        sparse_inputs.push_back({ dense, ggml_new_tensor_2d(ctx, GGML_TYPE_I32, 1, ggml_nrows(dense)), ggml_new_tensor_2d(ctx, GGML_TYPE_F32, 1, ggml_nrows(dense)) });
        ggml_set_input(sparse_inputs.back().places);
        ggml_set_input(sparse_inputs.back().terms);
        release(dense);
    }
    // Each view of an input would be uploaded on its own, and a view of a copy is not.
    const auto own_rows = [&](ggml_tensor * input) {
        return slice(shared(input, "copy", 0, [&] { return ggml_cont(ctx, input); }), 1, first_row, rows);
    };
    const sparse_input & input = sparse_inputs.back();
    ggml_tensor * zeros = ggml_reshape_3d(ctx, ggml_fill(ctx, like, 0.0f), 1, like->ne[0], rows);
    return ggml_reshape(ctx, ggml_set_rows(ctx, zeros, ggml_reshape_3d(ctx, own_rows(input.terms), 1, 1, rows), own_rows(input.places)), like);
}

// Indices are exact in f32 up to 2^24.
ggml_tensor * graph_pass::drop_masked(ggml_tensor * picks, ggml_tensor * scores) {
    const int64_t rows   = ggml_nrows(picks);
    ggml_tensor * flat   = ggml_reshape_3d(ctx, picks, picks->ne[0], rows, 1);
    ggml_tensor * picked = ggml_get_rows(ctx, ggml_reshape_3d(ctx, scores, 1, scores->ne[0], rows), flat);
    ggml_tensor * live   = ggml_step(ctx, ggml_scale_bias(ctx, ggml_reshape(ctx, picked, picks), 1.0f, 1e30f));
    ggml_tensor * next   = ggml_scale_bias(ctx, ggml_cast(ctx, picks, GGML_TYPE_F32), 1.0f, 1.0f);
    return ggml_cast(ctx, ggml_scale_bias(ctx, ggml_mul(ctx, next, live), 1.0f, -1.0f), GGML_TYPE_I32);
}

} // namespace topk
