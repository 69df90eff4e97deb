// Gives the library's nodes a bit for each cell in place of llama.cpp's input masks, which take 16 or 32.

#include "topk-bits.h"
#include "topk-graph-pass.h"

#include <set>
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

// With bits, an indexer pads its picks with -1. These indexers have a reader that would take that for a cell.
std::set<const ggml_tensor *> indexers_without_padding(const tensors & needed) {
    std::set<const ggml_tensor *> strict;
    const auto passes_on = [](const ggml_tensor * node) { return is_view(node) || node->op == GGML_OP_CONT; };
    for (const ggml_tensor * node : needed) {
        if (passes_on(node) || reads_cells(node) || is_top_k_mask(node)) {
            continue;
        }
        for (const ggml_tensor * source : node->src) {
            while (source && passes_on(source)) {
                source = source->src[0];
            }
            if (source && ggml_topk_is(source, ggml_topk_node::indexer)) {
                strict.insert(source);
            }
        }
    }
    return strict;
}

} // namespace

tensors pack_masks(graph_pass & pass, bool pools) {
    tensors    inputs;
    const auto pack = [&](ggml_tensor *& mask, bool of_pools) {
        ggml_tensor * input = of_pools && is_input(mask) && mask->type == GGML_TYPE_F16 ? mask : hooked_input(mask);
        if (input && !llama_topk_bits_of(input) && pass.has_room_for(1)) {
            ggml_tensor * bits = ggml_new_tensor_4d(pass.ctx, GGML_TYPE_I32, GGML_PAD(input->ne[0], ROW_PADDING)/32, input->ne[1], 1, input->ne[3]);
            ggml_set_input(ggml_format_name(bits, "%s (bits)", input->name));
            llama_topk_pair_bits(input, bits);
            inputs.push_back(input);
            pass.release(input);
        }
        mask = llama_topk_bits_of(input) ? llama_topk_bits_of(input) : mask;
    };

    const tensors needed = pass.needed();
    const auto    strict = indexers_without_padding(needed);
    for (ggml_tensor * node : needed) {
        if (node->view_src && is_input(node->view_src)) {
            node->view_src->flags |= LLAMA_TOPK_HAS_VIEWS;
        }
        if (ggml_topk_is(node, ggml_topk_node::indexer) && !strict.count(node)) {
            pack(node->src[3], pools);
        }
        // the second list is a window, or shares the first one's mask
        if (const uint8_t place = reads_cells(node) ? ggml_topk_attention_params::of(node).lists[0].mask : 0) {
            pack(node->src[place - 1], false);
        }
    }
    return inputs;
}

// llama.cpp neither fills a mask without a buffer, nor checks its shape before it reuses the graph.
void settle_masks(const graph_pass & pass, const tensors & inputs) {
    static ggml_backend_buffer_t no_memory = ggml_backend_buft_alloc_buffer(ggml_backend_cpu_buffer_type(), 0);
    for (ggml_tensor * input : inputs) {
        input->buffer = pass.contains(input) ? nullptr : no_memory;
    }
}

} // namespace topk
