// Gives the library's nodes a bit for each cell in place of llama.cpp's input masks, which take 16 or 32.

#include "topk-bits.h"
#include "topk-graph-pass.h"

#include <string_view>

namespace topk {
namespace {

// A row of bits is a whole number of 16-byte loads.
constexpr int64_t ROW_PADDING = 128;

// The input that `mask` is, or is a cast of, if the hooks of topk-bits.h fill it.
ggml_tensor * hooked_input(ggml_tensor * mask) {
    ggml_tensor * input = mask->op == GGML_OP_CPY ? mask->src[0] : mask;
    for (const std::string_view name : { "attn_inp_kq_mask", "dsv4_csa_kq_mask", "dsv4_hca_kq_mask", "dsv4_lid_kq_mask" }) {
        if (input->name == name && is_input(input)) {
            return input;
        }
    }
    return nullptr;
}

bool reads_cells(const ggml_tensor * node) {
    return ggml_topk_is(node, ggml_topk_node::attend) || ggml_topk_is(node, ggml_topk_node::gather);
}

// The indexer whose picks `tensor` is, or is a view or a copy of. Null if there is none.
const ggml_tensor * indexer_behind(const ggml_tensor * tensor) {
    while (tensor && tensor->type == GGML_TYPE_I32 && (is_view(tensor) || tensor->op == GGML_OP_CONT)) {
        tensor = tensor->src[0];
    }
    return tensor && ggml_topk_is(tensor, ggml_topk_node::indexer) ? tensor : nullptr;
}

// With bits, an indexer pads its picks with -1. For each indexer, this counts the readers that would take that for a cell.
std::map<const ggml_tensor *, int> count_strict_readers(const graph_pass & pass, const tensors & nodes) {
    std::map<const ggml_tensor *, int> strict;
    for (const ggml_tensor * node : nodes) {
        if (const ggml_tensor * indexer = indexer_behind(node)) {
            strict[indexer] += pass.readers(node) - (node != indexer);
        } else if (reads_cells(node) || is_top_k_mask(node)) {
            for (const ggml_tensor * source : node->src) {
                strict[indexer_behind(source)]--;
            }
        }
    }
    return strict;
}

// With bits, no hidden cell is picked. While a cache holds no more than k cells, the library then reads neither the
// queries nor their weights. The nodes that make them stay, so that ggml keeps its plan of memory as the cache grows.
void spare_scoring(graph_pass & pass, ggml_tensor * indexer) {
    if (indexer->src[3]->type != GGML_TYPE_I32) {
        return;
    }
    indexer->op_params[GGML_TOPK_NODE_OPTIONS] &= ~GGML_TOPK_INDEXER_DROP_MASKED;
    const int64_t cells = indexer->op_params[GGML_TOPK_NODE_BY_ROW] ? indexer->src[4]->ne[0] : indexer->src[1]->ne[2];
    if (indexer->ne[0] == cells) {
        pass.ignore(indexer->src[0]);
        pass.ignore(indexer->src[2]);
    }
}

} // namespace

void pack_masks(graph_pass & pass) {
    tensors    inputs;
    const auto pack = [&](ggml_tensor * node, int place, bool of_pools) {
        ggml_tensor * mask  = node->src[place];
        ggml_tensor * input = of_pools && is_input(mask) && mask->type == GGML_TYPE_F16 ? mask : hooked_input(mask);
        if (input && !llama_topk_bits_of(input) && pass.has_room_for(1)) {
            ggml_tensor * bits = ggml_new_tensor_4d(pass.ctx, GGML_TYPE_I32, GGML_PAD(input->ne[0], ROW_PADDING)/32, input->ne[1], 1, input->ne[3]);
            ggml_set_input(ggml_format_name(bits, "%s (bits)", input->name));
            llama_topk_pair_bits(input, bits);
            inputs.push_back(input);
            pass.release(input);
        }
        if (ggml_tensor * bits = llama_topk_bits_of(input)) {
            pass.edit_sources(node)[place] = bits;
        }
    };

    tensors near_picks;
    for (ggml_tensor * node : pass.nodes()) {
        if (node->type == GGML_TYPE_I32 && node->view_src && is_input(node->view_src)) {
            node->view_src->flags |= LLAMA_TOPK_HAS_VIEWS;
        }
        if (node->type == GGML_TYPE_I32 || reads_cells(node) || is_top_k_mask(node)) {
            near_picks.push_back(node);
        }
    }
    const auto strict = count_strict_readers(pass, near_picks);
    for (ggml_tensor * node : near_picks) {
        if (ggml_topk_is(node, ggml_topk_node::indexer) && strict.at(node) == 0) {
            pack(node, 3, pass.pool_size > 0);
            spare_scoring(pass, node);
        }
        // the second list is a window, or shares the first one's mask
        if (const uint8_t place = reads_cells(node) ? ggml_topk_attention_params::of(node).lists[0].mask : 0) {
            pack(node, place - 1, false);
        }
    }
    pass.commit();

    // llama.cpp neither fills a mask without a buffer, nor checks its shape before it reuses the graph.
    static ggml_backend_buffer_t no_memory = ggml_backend_buft_alloc_buffer(ggml_backend_cpu_buffer_type(), 0);
    for (ggml_tensor * input : inputs) {
        input->buffer = pass.contains(input) ? nullptr : no_memory;
    }
}

} // namespace topk
