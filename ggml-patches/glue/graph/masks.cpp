// Gives the library's nodes a bit for each cell in place of llama.cpp's input masks, which take 16 or 32.

#include "glue/graph/pass.h"

#include <algorithm>
#include <string_view>

namespace topk {
namespace {

// A row of bits is a whole number of 16-byte loads.
constexpr int64_t ROW_PADDING = 128;

// The input that `mask` is, or is a cast of, if that is known to hold only 0 and -inf. The mask of pools has no name.
ggml_tensor * plain_input(ggml_tensor * mask, bool of_pools) {
    ggml_tensor * input = is(mask, GGML_OP_CPY) ? mask->src[0] : mask;
    const bool    plain = of_pools ? is_input(input) && input->ne[2] == 1 : is_plain_mask(input);
    return plain && ggml_are_same_shape(input, mask) ? input : nullptr;
}

// The indexer whose picks `tensor` is, or is a view or a copy of. Null if there is none.
const ggml_tensor * indexer_behind(const ggml_tensor * tensor) {
    while (tensor && tensor->type == GGML_TYPE_I32 && (ggml_topk_is_view(tensor) || tensor->op == GGML_OP_CONT)) {
        tensor = tensor->src[0];
    }
    return tensor && ggml_topk_is(tensor, ggml_topk_node::indexer) ? tensor : nullptr;
}

// With bits, an indexer pads its picks with -1. For each indexer, this counts the readers that would take that for a cell.
std::map<const ggml_tensor *, int> count_strict_readers(const graph_pass & pass) {
    std::map<const ggml_tensor *, int> strict;
    for (const ggml_tensor * node : pass.nodes()) {
        if (const ggml_tensor * indexer = indexer_behind(node)) {
            strict[indexer] += pass.readers(node) - (node != indexer) + ((node->flags & GGML_TENSOR_FLAG_OUTPUT) != 0);
        } else if (ggml_topk_reads_cells(node) || is_top_k_mask(node)) {
            for (const ggml_tensor * source : node->src) {
                strict[indexer_behind(source)]--;
            }
        }
    }
    return strict;
}

// With bits, no hidden cell is picked. While a cache holds no more than k cells, the library then reads neither the
// queries nor their weights. The nodes that make them stay, so that ggml keeps its plan of memory as the cache grows.
void skip_unused_queries(graph_pass & pass, ggml_tensor * indexer) {
    indexer->op_params[GGML_TOPK_NODE_OPTIONS] &= ~GGML_TOPK_INDEXER_DROP_MASKED;
    if (indexer->ne[0] == ggml_topk_indexer_cells(indexer)) {
        pass.ignore(indexer->src[0]);
        pass.ignore(indexer->src[2]);
    }
}

// The lists of pools change little from one batch to the next. No other tensor uses the memory of an output, so as
// such they keep their numbers for as long as the graph is reused.
void keep_lists(const ggml_tensor * node) {
    for (ggml_tensor * source : node->src) {
        if (source && source->type == GGML_TYPE_I32 && is_input(base_of(source))) {
            ggml_set_output(base_of(source));
        }
    }
}

} // namespace

bool is_plain_mask(const ggml_tensor * input) {
    constexpr std::string_view NAMES[] = { "attn_inp_kq_mask", "dsv4_csa_kq_mask", "dsv4_hca_kq_mask", "dsv4_lid_kq_mask" };
    return is_input(input) && input->ne[2] == 1 && std::count(std::begin(NAMES), std::end(NAMES), input->name);
}

ggml_tensor * graph_pass::bits_of(ggml_tensor * mask) {
    return shared(mask, "bits", 0, [&] {
        ggml_tensor * bits = ggml_new_tensor_4d(ctx, GGML_TYPE_I32, GGML_PAD(mask->ne[0], ROW_PADDING)/32, mask->ne[1], 1, mask->ne[3]);
        ggml_set_input(ggml_format_name(bits, "%s (bits)", mask->name));
        release(mask);
        masks.push_back({ mask, bits, true });
        return bits;
    });
}

void pack_masks(graph_pass & pass) {
    // Replaces `node` by a copy that reads bits, and returns that. Null if its mask is not known.
    const auto pack = [&](ggml_tensor * node, int place, bool of_pools) -> ggml_tensor * {
        ggml_tensor * input = plain_input(node->src[place], of_pools);
        if (!input) {
            return nullptr;
        }
        ggml_tensor * copy = pass.copy_of(node);
        copy->src[place]   = pass.bits_of(input);
        pass.replace(node, copy);
        return copy;
    };

    const auto strict = count_strict_readers(pass);
    try {
        for (ggml_tensor * node : pass.nodes()) {
            if (pass.batch.pool_size > 0 && (node->op == GGML_OP_CUSTOM || node->op == GGML_OP_GET_ROWS || is_top_k_mask(node))) {
                keep_lists(node);
            }
            if (ggml_topk_is(node, ggml_topk_node::indexer) && strict.at(node) == 0) {
                if (ggml_tensor * indexer = pack(node, 3, pass.batch.pool_size > 0)) {
                    skip_unused_queries(pass, indexer);
                }
            } else if (ggml_topk_is(node, ggml_topk_node::scores)) {
                pack(node, 3, false);
            } else if (const uint8_t place = ggml_topk_reads_cells(node) ? ggml_topk_attention_params::of(node).lists[0].mask : 0) {
                pack(node, place - 1, false); // the second list is a window, or shares this mask
            }
        }
    } catch (const graph_full &) {
        // The remaining nodes keep llama.cpp's masks.
    }
    pass.commit();
}

} // namespace topk
