// The inputs of glm5-next's and qwen4exp's indexers, which pick pools of cells. llama.cpp's types for pools are private
// to llama-memory-hybrid-idx.cpp, so they are template parameters here. hooks.txt lists each private name that is used.
#pragma once

#include "glue/private/inputs.h"
#include "llama-kv-cache.h"

// The pools to reserve memory for, if that is what the graph is built for: the pass pools a whole cache in slices.
template <typename Memory, typename State>
std::optional<uint32_t> llama_topk_reserved_pools(const Memory & memory, const State & state) {
    const int64_t cells = int64_t(memory.get_mem_idx()->get_size())*memory.get_mem_idx()->get_n_stream();
    const int64_t slice = topk::ggml_topk_glue_pools_at_once(cells, memory.get_kpool(), ggml_topk_indexer_bytes());
    return state.generation == 0 && ggml_topk_enabled() ? std::optional((uint32_t) std::min<int64_t>(state.n_new_g, slice)) : std::nullopt;
}

// The parameters of set_input_kpool.
struct llama_topk_pool_inputs {
    ggml_tensor * rows, * cells, * mask, * tails, * selection, * new_members, * new_rows, * new_positions;
};

// `slots[batch]` has the tokens' cells, if pools follow the order of cells. `edited` has the position from which each
// sequence was edited before batch 0. True if llama.cpp's own code need not run.
template <typename Memory, typename State, typename Positions>
bool llama_topk_fill_pools(
        const Memory & memory, const State & state, const llama_ubatch & ubatch, const llama_kv_cache::slot_info_vec_t & slots,
        const Positions & edited, size_t batch, int32_t no_cell, const llama_topk_pool_inputs & to) {
    using namespace topk;
    const tensors others = { to.rows, to.cells, to.tails, to.new_members, to.new_rows, to.new_positions };

    return !to.selection && graph_inputs::stand_in(llama_topk_feature::pools, to.mask, others, [&](Bits bits, graph_inputs::memory & last) {
        const llama_kv_cache & cache = *memory.get_mem_idx();

        std::vector<PooledSequence> sequences;
        uint32_t *                  marks = const_cast<uint32_t *>(state.is_new.data());
        for (const auto & own : memory.kpool_layout_get().seqs) {
            static_assert(std::is_same_v<decltype(own.cells), std::vector<std::pair<int32_t, uint32_t>>>, "it is no Member");
            sequences.push_back({ { (Member *) const_cast<std::pair<int32_t, uint32_t> *>(own.cells.data()), own.cells.size() }, span_of(own.pools),
                                  { marks, own.pools.size() }, size_t(own.strm)*cache.get_size(), memory.get_kpool(),
                                  ubatch.seq_idx[sequences.size()] >= 0, batch == 0 ? edited[sequences.size()] : INT32_MAX });
            marks += own.pools.size();
        }
        std::vector<PooledToken> tokens;
        for (size_t i = 0; i < ubatch.n_tokens; i++) {
            const uint32_t cell = memory.get_kpool_by_order() ? slots[batch].idxs[i/slots[batch].size()][i % slots[batch].size()] : 0;
            tokens.push_back({ (size_t) ubatch.seq_id[i][0], { ubatch.pos[i], cell } });
        }
        // The lists stay only if the pass has kept their memory from other tensors.
        const size_t rows = state.is_new.size() + ggml_nelements(to.new_rows);
        if (last.taken.size() < rows || !(to.rows->flags & to.cells->flags & GGML_TENSOR_FLAG_OUTPUT)) {
            last = { std::vector<Listed>(sequences.size()), std::vector<uint8_t>(2*rows) };
        }
        const Span<int32_t> members = span_of<int32_t>(to.new_members);
        if (!ggml_topk_glue_fill_pools(
                { span_of(sequences), span_of(tokens), memory.get_kpool_by_order(), state.generation, state.n_new, no_cell },
                span_of(last.sequences), span_of(last.taken),
                { span_of<int32_t>(to.rows), span_of<int32_t>(to.cells), bits, span_of<int32_t>(to.tails), members, span_of<int64_t>(to.new_rows) })) {
            return false;
        }

        // A pooled key is rotated to the M-RoPE position of its first member. Stream s is that of sequence s.
        const int64_t count = ggml_nelements(to.new_rows);
        for (int64_t pool = 0; to.new_positions && pool < count; pool++) {
            const uint32_t           row      = members.data[pool*memory.get_kpool()], cell = row % cache.get_size();
            std::array<llama_pos, 4> position = {};
            if (pool < state.n_new) {
                const llama_kv_cells & cells = cache.get_cells(row/cache.get_size());
                position = { cells.pos_get(cell), cells.ext_get(cell).y, cells.ext_get(cell).x, cells.pos_get(cell) };
            }
            for (int axis = 0; axis < 4; axis++) {
                span_of<int32_t>(to.new_positions).data[axis*count + pool] = position[axis];
            }
        }
        return true;
    });
}
