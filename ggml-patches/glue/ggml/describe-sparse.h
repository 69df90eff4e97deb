// The descriptors of sparse attention's nodes: the indexer, attend and gather, fetch, store and preload.
#pragma once

#include "glue/ggml/node.h"

#include <algorithm>
#include <optional>

// Descriptors are also made before the tensors have data, for the scratch queries.
template <typename T>
static T * ggml_topk_data(const ggml_tensor * tensor, size_t offset = 0) {
    return (T *) ((uintptr_t) tensor->data + offset);
}

static inline void ggml_topk_strides(int64_t * to, const ggml_tensor * tensor, std::initializer_list<int> axes) {
    for (const int axis : axes) {
        *to++ = (int64_t) tensor->nb[axis];
    }
}

// Sets the `mask` of a descriptor, or its `visible` if the tensor holds bits.
template <typename Desc>
static void ggml_topk_describe_mask(Desc & desc, const ggml_tensor * mask, int64_t first_query) {
    if (mask->type == GGML_TYPE_I32) {
        desc.visible = ggml_topk_data<uint32_t>(mask, first_query*mask->nb[1]);
        ggml_topk_strides(desc.visible_strides, mask, { 1, 3 });
    } else {
        desc.mask = ggml_topk_data<void>(mask, first_query*mask->nb[1]);
        ggml_topk_strides(desc.mask_strides, mask, { 1, 3 });
    }
}

// The picks of an indexer node, the maxima of a scores node, or all scores of a GGML_OP_LIGHTNING_INDEXER.
static inline std::optional<ggml_topk_indexer_desc> ggml_topk_describe_indexer(const ggml_tensor * node) {
    const ggml_tensor * q       = node->src[0];
    const ggml_tensor * keys    = node->src[1];
    const ggml_tensor * weights = node->src[2];
    const ggml_tensor * mask    = node->src[3];
    for (const ggml_tensor * source : { q, keys, weights, mask }) {
        if (source->nb[0] != ggml_type_size(source->type)) {
            return {};
        }
    }
    const bool bits = node->op == GGML_OP_CUSTOM && mask->type == GGML_TYPE_I32;
    if (q->view_offs % 16 != 0 || (mask->type != GGML_TYPE_F16 && !bits) || !ggml_is_contiguous(node)) {
        return {};
    }

    ggml_topk_indexer_desc desc = {};
    desc.size         = sizeof(desc);
    desc.key_type     = keys->type;
    desc.cols         = ggml_topk_indexer_cells(node);
    desc.head_size    = q->ne[0];
    desc.heads        = q->ne[1];
    desc.queries      = q->ne[2];
    desc.streams      = q->ne[3];
    desc.mask_streams = std::min(mask->ne[3], q->ne[3]);
    desc.scratch_cap  = ggml_topk_indexer_bytes();
    desc.q            = ggml_topk_data<float>(q);
    desc.keys         = ggml_topk_data<void>(keys, keys->data ? 0 : keys->view_offs); // even then, its alignment counts
    desc.weights      = ggml_topk_data<float>(weights);

    ggml_topk_strides(desc.q_strides,      q,       { 1, 2, 3 });
    ggml_topk_strides(desc.key_strides,    keys,    { 2, 3 });
    ggml_topk_strides(desc.weight_strides, weights, { 1, 3 });
    ggml_topk_describe_mask(desc, mask, node->op == GGML_OP_CUSTOM ? node->op_params[GGML_TOPK_NODE_FIRST_ROW] : 0);

    if (const ggml_tensor * rows = ggml_topk_optional(node, GGML_TOPK_NODE_ROWS)) {
        desc.page_count      = keys->ne[2];
        desc.pages           = ggml_topk_data<int32_t>(rows);
        desc.pages_stride    = (int64_t) rows->nb[1];
        desc.key_strides[1] *= keys->ne[3] > 1;
    }
    if (const ggml_tensor * sequences = ggml_topk_optional(node, GGML_TOPK_NODE_SEQUENCES)) {
        desc.sequences      = ggml_topk_data<int32_t>(sequences);
        desc.sequence_count = mask->ne[1];
    }
    if (const ggml_tensor * candidates = ggml_topk_optional(node, GGML_TOPK_NODE_CANDIDATES)) {
        desc.candidates      = ggml_topk_data<int32_t>(candidates);
        desc.candidate_count = candidates->ne[0];
        desc.candidate_size  = node->op_params[GGML_TOPK_NODE_BLOCK_SIZE];
    }

    if (ggml_topk_is(node, ggml_topk_node::indexer)) {
        desc.options        = (uint32_t) node->op_params[GGML_TOPK_NODE_OPTIONS];
        desc.order          = GGML_TOPK_ORDER_INDEX;
        desc.k              = node->ne[0];
        desc.indices        = ggml_topk_data<int32_t>(node);
        desc.indices_stride = (int64_t) node->nb[1];
    } else {
        desc.options        = GGML_TOPK_INDEXER_ALL_SCORES;
        desc.block_size     = node->op == GGML_OP_CUSTOM ? node->op_params[GGML_TOPK_NODE_BLOCK_SIZE] : 0;
        desc.values         = ggml_topk_data<float>(node);
        desc.values_stride  = (int64_t) node->nb[1];
    }
    return desc;
}

static inline ggml_topk_list ggml_topk_describe_list(const ggml_tensor * node, int i, int64_t first_query, bool by_head) {
    const auto [keys, values, picks, blocks, mask] = ggml_topk_list_in(node, i);

    ggml_topk_list list = {};
    if (!keys) {
        return list;
    }
    list.cols = keys->ne[2];
    list.keys = keys->data;
    ggml_topk_strides(list.key_strides, keys, { 2, 1, 3 });
    if (values) {
        list.values = values->data;
        ggml_topk_strides(list.value_strides, values, { 2, 1, 3 });
    }
    if (picks) {
        list.k               = picks->ne[0];
        list.pick_strides[0] = by_head ? (int64_t) picks->nb[1] : 0;
        list.pick_strides[1] = (int64_t) picks->nb[by_head ? 2 : 1];
        list.pick_strides[2] = (int64_t) ggml_nbytes(picks)/node->ne[3];
        list.picks           = ggml_topk_data<int32_t>(picks, first_query*list.pick_strides[1]);
    } else {
        list.k       = list.cols;
        list.options = GGML_TOPK_LIST_EVERY_CELL;
    }
    if (blocks) {
        list.block_size  = blocks->ne[0];
        list.blocks      = blocks->ne[1];
        list.block_cells = ggml_topk_data<int32_t>(blocks);
    }
    if (mask) {
        ggml_topk_describe_mask(list, mask, first_query);
    }
    return list;
}

// Places `set` in the last bytes of `memory`.
static inline void ggml_topk_place_working_set(ggml_topk_working_set & set, const ggml_topk_line & line, const ggml_tensor * memory) {
    const auto   layout = line.layout(set.capacity, set.cols*set.streams);
    const size_t start  = ggml_nbytes(memory) - layout.size;
    set.state  = ggml_topk_data<void>(memory, start);
    set.keys   = ggml_topk_data<void>(memory, start + layout.keys);
    set.values = ggml_topk_data<void>(memory, start + layout.values);
}

// That of the cache which `keys` is a view of. A view may take each KV head of a cell for a cell, as a working set by head does.
static inline ggml_topk_working_set ggml_topk_describe_working_set(
        const ggml_tensor * node, const ggml_tensor * memory, const ggml_tensor * keys, const ggml_topk_cells & cells) {
    const ggml_tensor * cache = keys->view_src ? keys->view_src : keys;
    const int64_t       heads = ggml_topk_attention_params::of(node).by_head ? cells.kv_heads : 1;
    const int64_t       cols  = cache->nb[2]/keys->nb[2], all = ggml_nbytes(cache)/keys->nb[2];
    const auto          bytes = [&](uint32_t type, int64_t size) { return ggml_row_size((ggml_type) type, size)*cells.kv_heads/heads; };
    const ggml_topk_line line = { 0, bytes(cells.key_type, cells.key_size), cells.options ? 0 : bytes(cells.value_type, cells.value_size), heads };

    ggml_topk_working_set set = {};
    set.capacity     = node->op_params[GGML_TOPK_NODE_CAPACITY];
    set.cols         = keys->ne[2] > cols ? all : cols; // pools count through all streams
    set.streams      = all/set.cols;
    set.heads        = heads;
    set.first_stream = keys->view_offs/cache->nb[2];
    ggml_topk_place_working_set(set, line, memory);
    return set;
}

static inline ggml_topk_cells ggml_topk_describe_cells(const ggml_tensor * node) {
    const auto          params = ggml_topk_attention_params::of(node);
    const ggml_tensor * keys   = ggml_topk_operand(node, params.lists[0].keys);
    const ggml_tensor * values = ggml_topk_operand(node, params.lists[0].values);

    ggml_topk_cells cells = {};
    cells.options    = values ? 0 : GGML_TOPK_CELLS_VALUES_IN_KEYS;
    cells.key_type   = keys->type;
    cells.value_type = (values ? values : keys)->type;
    cells.key_size   = keys->ne[0];
    cells.value_size = params.value_size;
    cells.kv_heads   = keys->ne[1];
    cells.queries    = node->ne[2];
    cells.streams    = node->ne[3];
    for (int i = 0; i < 2; i++) {
        cells.lists[i] = ggml_topk_describe_list(node, i, params.first_query, params.by_head && i == 0);
        cells.lists[i].options |= params.working_set && params.lists[i].keys == params.lists[0].keys ? GGML_TOPK_LIST_ON_HOST : 0;
    }
    if (const ggml_tensor * memory = ggml_topk_operand(node, params.working_set)) {
        cells.working_set         = ggml_topk_describe_working_set(node, memory, keys, cells);
        cells.working_set.options = params.forget ? GGML_TOPK_WORKING_SET_FORGET : 0;
    }
    return cells;
}

static inline ggml_topk_attend_desc ggml_topk_describe_attend(const ggml_tensor * node) {
    const auto          params = ggml_topk_attention_params::of(node);
    const ggml_tensor * q      = ggml_topk_operand(node, params.q);
    const ggml_tensor * sinks  = ggml_topk_operand(node, params.sinks);

    ggml_topk_attend_desc desc = {};
    desc.size        = sizeof(desc);
    desc.q_type      = GGML_TOPK_TYPE_F32;
    desc.result_type = GGML_TOPK_TYPE_F32;
    desc.scale       = params.scale;
    desc.heads       = q->ne[1];
    desc.q           = q->data;
    desc.sinks       = sinks ? ggml_topk_data<float>(sinks) : nullptr;
    desc.result      = node->data;
    desc.cells       = ggml_topk_describe_cells(node);
    ggml_topk_strides(desc.q_strides,      q,    { 1, 2, 3 });
    ggml_topk_strides(desc.result_strides, node, { 1, 2, 3 });
    return desc;
}

static inline ggml_topk_gather_desc ggml_topk_describe_gather(const ggml_tensor * node) {
    const ggml_topk_gathered_offsets offsets(node);

    ggml_topk_gather_desc desc = {};
    desc.size            = sizeof(desc);
    desc.slots           = node->ne[0];
    desc.gathered_type   = node->type == GGML_TYPE_F32  ? GGML_TOPK_GATHERED_F32 :
                           node->type == GGML_TYPE_BF16 ? GGML_TOPK_GATHERED_BF16 : GGML_TOPK_GATHERED_F16;
    desc.gathered_keys   = node->data;
    desc.gathered_values = offsets.values < offsets.mask ? ggml_topk_data<void>(node, offsets.values) : nullptr;
    desc.gathered_mask   = ggml_topk_data<void>(node, offsets.mask);
    desc.cells           = ggml_topk_describe_cells(node);
    return desc;
}

static inline ggml_topk_fetch_desc ggml_topk_describe_fetch(const ggml_tensor * node) {
    return { sizeof(ggml_topk_fetch_desc), ggml_topk_data<int32_t>(node), ggml_topk_describe_cells(node) };
}

static inline ggml_topk_store_desc ggml_topk_describe_store(const ggml_tensor * node) {
    ggml_topk_store_desc desc = {};
    desc.size                 = sizeof(desc);
    desc.count                = node->src[1]->ne[1];
    desc.row_bytes            = (int64_t) node->src[1]->nb[1];
    desc.rows                 = node->src[1]->data;
    desc.cells                = ggml_topk_data<int64_t>(node->src[2]);
    desc.cache                = node->data;
    desc.cache_stride         = (int64_t) node->nb[1];
    desc.working_set.capacity = node->op_params[GGML_TOPK_NODE_CAPACITY];
    desc.working_set.cols     = node->ne[1];
    desc.working_set.heads    = node->op_params[GGML_TOPK_NODE_HEADS];
    desc.working_set.state    = node->src[3]->data;
    return desc;
}

// The library's part of a preload node: the state of its working set, without the cells that the graph will write.
static inline ggml_topk_store_desc ggml_topk_describe_preload(const ggml_tensor * node) {
    const ggml_tensor * keys  = node->src[1], * values = node->src[2];
    const int32_t       heads = node->op_params[GGML_TOPK_NODE_HEADS];

    ggml_topk_store_desc desc = {};
    desc.size                     = sizeof(desc);
    desc.count                    = node->src[0]->ne[0];
    desc.cells                    = ggml_topk_data<int64_t>(node->src[0]);
    desc.working_set.options      = GGML_TOPK_WORKING_SET_FORGET;
    desc.working_set.capacity     = node->op_params[GGML_TOPK_NODE_CAPACITY];
    desc.working_set.cols         = keys->ne[1];
    desc.working_set.streams      = keys->ne[2];
    desc.working_set.heads        = heads;
    desc.working_set.first_stream = node->op_params[GGML_TOPK_NODE_STREAM];
    desc.working_set.preloaded    = node->op_params[GGML_TOPK_NODE_PRELOADED];
    ggml_topk_place_working_set(desc.working_set, { 0, keys->nb[1]/heads, values ? values->nb[1]/heads : 0, heads }, node);
    return desc;
}

// The backend's part, if `node` preloads: calls copy(to, from, bytes) for its keys and its values.
template <typename Copy>
static void ggml_topk_copy_preloaded(const ggml_tensor * node, Copy copy) {
    for (int side = 0; side < 2 && ggml_topk_preloads(node) && node->src[1 + side]; side++) {
        const ggml_topk_working_set set   = ggml_topk_describe_preload(node).working_set;
        const ggml_tensor *         cache = node->src[1 + side];
        copy(side ? set.values : set.keys, ggml_topk_data<void>(cache, set.first_stream*cache->nb[2]), set.preloaded*cache->nb[1]);
    }
}
