// The inputs of glm5-next's and qwen4exp's indexers, which pick pools of cells. llama.cpp lists every pool anew for
// each batch. Here the list is kept, and a batch pays for the pools that it changes.
//
// llama.cpp's types for pools are private to llama-memory-hybrid-idx.cpp, so they are template parameters here.
// hooks.txt lists each private name that is used.
#pragma once

#include "ggml-cpp.h"
#include "llama-batch.h"
#include "llama-kv-cache.h"
#include "topk-bits.h"
#include "topk-glue.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

// The numbers of an input, kept from one graph to the next in the same kind of memory, which a GPU has pinned.
class llama_topk_kept_input {
public:
    // Returns false if that lost the numbers. Pinning stalls a GPU, so it makes room for a full cache's at once.
    bool make_room_for(const ggml_tensor * input, size_t full_count) {
        if (buffer && ggml_backend_buffer_get_size(buffer.get()) >= ggml_nbytes(input)) {
            return true;
        }
        const size_t bytes = std::max(2*ggml_nbytes(input), full_count*sizeof(int32_t));
        buffer.reset(ggml_backend_buft_alloc_buffer(ggml_backend_buffer_get_type(input->buffer), bytes));
        GGML_ASSERT(buffer && "ggml-topk has no host memory for the list of pools");
        return false;
    }

    int32_t * numbers() const { return (int32_t *) ggml_backend_buffer_get_base(buffer.get()); }

    void give_to(ggml_tensor * input, bool seen_by_pass) const {
        if (seen_by_pass && !(input->flags & LLAMA_TOPK_HAS_VIEWS)) {
            input->data = numbers();
        } else {
            memcpy(input->data, numbers(), ggml_nbytes(input));
        }
    }

private:
    ggml_backend_buffer_ptr buffer;
};

// A member of llama.cpp's layout of the pools, which lives as long as the cache.
struct llama_topk_pools {
    // The pools of the last batch's sequences: the row of each one's pooled key, and its cells.
    llama_topk_kept_input rows, cells;
    struct span {
        size_t first = 0, count = 0;
    };
    std::array<span, LLAMA_MAX_SEQ> spans;
    // The list holds only if it has followed every batch.
    uint64_t batches = 0, listed_batch = 0;

    // llama.cpp's marks of new pools. It would allocate and clear them for each token.
    std::vector<uint32_t> is_new, rep_gen;
    uint32_t              generation = 0;

    template <typename State>
    void lend_marks(State & state) {
        batches++;
        if (state.generation == 0 && ggml_topk_enabled()) {
            swap_marks(state);
        }
    }

    template <typename State>
    void reclaim_marks(State & state) {
        if (generation == 0 && ggml_topk_enabled()) {
            swap_marks(state);
        }
    }

private:
    template <typename State>
    void swap_marks(State & state) {
        std::swap(is_new, state.is_new);
        std::swap(rep_gen, state.rep_gen);
        std::swap(generation, state.generation);
    }
};

struct llama_topk_pool_inputs {
    ggml_tensor * rows;          // [pools]
    ggml_tensor * cells;         // [pool size, pools]
    ggml_tensor * mask;          // [pools, tokens]
    ggml_tensor * tails;         // [pool size - 1, tokens]: each token's cells past its last whole pool
    ggml_tensor * new_members;   // the rows of each pool that the graph pools
    ggml_tensor * new_rows;      // where it writes their pooled keys
    ggml_tensor * new_positions; // optional: their four M-RoPE positions
};

// Fills them for one batch.
template <typename Memory, typename Layout, typename State>
class llama_topk_pool_filler {
public:
    llama_topk_pool_filler(const Memory & memory, const Layout & layout, State & state, const llama_ubatch & ubatch, const llama_topk_pool_inputs & to)
        : memory(memory), layout(layout), state(state), ubatch(ubatch), to(to), size(memory.get_kpool()) {}

    // `edited` has the position from which each sequence was edited since the last batch, or is null. `slots` has the
    // tokens' cells if pools follow the order of cells, and is null if they follow positions. `no_cell` is the padding.
    bool fill(const llama_pos * edited, const llama_kv_cache::slot_info * slots, int32_t no_cell) {
        if (to.mask->type != GGML_TYPE_F16 || !(ggml_topk_enabled() || llama_topk_bits_of(to.mask))) {
            return false;
        }
        list_new_pools();
        list_all_pools(edited, no_cell);
        for (uint32_t token = 0; token < ubatch.n_tokens; token++) {
            fill_token(token, slots, no_cell);
        }
        return true;
    }

private:
    const Memory &               memory;
    const Layout &               layout;
    State &                      state;
    const llama_ubatch &         ubatch;
    const llama_topk_pool_inputs to;
    const size_t                 size;

    // Of each sequence, the pools that come before its first new one.
    std::array<size_t, LLAMA_MAX_SEQ> old_pools;

    // Member `place` of a pool: its position and its cell.
    auto member(llama_seq_id id, size_t pool, size_t place) const { return layout.seqs[id].cells[layout.seqs[id].pools[pool] + place]; }

    int64_t row_of(llama_seq_id id, uint32_t cell) const { return (int64_t) layout.seqs[id].strm*memory.get_mem_idx()->get_size() + cell; }

    // A pooled key lies in the row of the pool's last member.
    int64_t pooled_row(llama_seq_id id, size_t pool) const { return row_of(id, member(id, pool, size - 1).second); }

    size_t pools_before(llama_seq_id id, llama_pos position) const {
        const auto & sequence = layout.seqs[id];
        const auto   ends_before = [&](uint32_t first) { return sequence.cells[first + size - 1].first < position; };
        return std::partition_point(sequence.pools.begin(), sequence.pools.end(), ends_before) - sequence.pools.begin();
    }

    // Sets `old_pools`. New pools are nearly always the last of their sequence.
    void find_new_pools() {
        size_t end = 0, found = 0;
        for (llama_seq_id id = 0; id < LLAMA_MAX_SEQ; id++) {
            size_t & old = old_pools[id] = layout.seqs[id].pools.size();
            end += old;
            for (size_t mark = end; old > 0 && state.is_new[--mark] == state.generation; old--) {
                found++;
            }
        }
        if (found != state.n_new) {
            old_pools.fill(0);
        }
    }

    void list_new_pools() {
        const int64_t count  = ggml_nelements(to.new_rows);
        int64_t       listed = 0;
        const auto    list   = [&](int64_t row, auto member_row, std::array<llama_pos, 4> position) {
            for (size_t place = 0; place < size; place++) {
                ((int32_t *) to.new_members->data)[listed*size + place] = (int32_t) member_row(place);
            }
            for (int axis = 0; to.new_positions && axis < 4; axis++) {
                ((int32_t *) to.new_positions->data)[axis*count + listed] = position[axis];
            }
            ((int64_t *) to.new_rows->data)[listed++] = row;
            state.rep_gen[row] = state.generation;
        };
        const auto list_pool = [&](llama_seq_id id, size_t pool) {
            const auto [position, cell] = member(id, pool, 0);
            const auto & image = memory.get_mem_idx()->get_cells(id).ext_get(cell);
            list(pooled_row(id, pool), [&](size_t place) { return row_of(id, member(id, pool, place).second); }, { position, image.y, image.x, position });
        };

        find_new_pools();
        size_t first_mark = 0;
        for (llama_seq_id id = 0; id < LLAMA_MAX_SEQ; first_mark += layout.seqs[id++].pools.size()) {
            for (size_t pool = old_pools[id]; pool < layout.seqs[id].pools.size(); pool++) {
                if (state.is_new[first_mark + pool] == state.generation) {
                    list_pool(id, pool);
                }
            }
        }
        // The graph pools a fixed number, each into a row of its own. Old pools make up that number, and get the keys
        // that they had. If they run out, every row that is not marked is no pool's, and may be overwritten.
        for (llama_seq_id id = 0; id < LLAMA_MAX_SEQ; id++) {
            for (size_t pool = 0; pool < layout.seqs[id].pools.size() && listed < count; pool++) {
                if (state.rep_gen[pooled_row(id, pool)] != state.generation) {
                    list_pool(id, pool);
                }
            }
        }
        for (int64_t row = 0; listed < count; row++) {
            if (state.rep_gen.at(row) != state.generation) {
                list(row, [&](size_t) { return row; }, {});
            }
        }
    }

    void list_all_pools(const llama_pos * edited, int32_t no_cell) {
        llama_topk_pools & kept    = layout.topk;
        bool               follows = std::exchange(kept.listed_batch, kept.batches) + 1 == kept.batches;
        follows &= kept.rows.make_room_for(to.rows, memory.get_mem_idx()->get_size()/size);
        follows &= kept.cells.make_room_for(to.cells, memory.get_mem_idx()->get_size());
        int32_t * const rows = kept.rows.numbers(), * const cells = kept.cells.numbers();

        size_t first = 0;
        for (llama_seq_id id = 0; id < LLAMA_MAX_SEQ; id++) {
            const size_t count = ubatch.seq_idx[id] >= 0 ? layout.seqs[id].pools.size() : 0;
            const auto   was   = std::exchange(kept.spans[id], { first, count });
            size_t       pool  = follows && was.first == first ? std::min(was.count, old_pools[id]) : 0;
            // A pool that two sequences share is marked as new for only one of them.
            for (pool = edited ? std::min(pool, pools_before(id, edited[id])) : pool; pool < count; pool++) {
                rows[first + pool] = (int32_t) pooled_row(id, pool);
                for (size_t place = 0; place < size; place++) {
                    cells[(first + pool)*size + place] = (int32_t) member(id, pool, place).second;
                }
            }
            first += count;
        }
        // No token sees the padding, but ggml scores it, so it names a row that holds numbers.
        const llama_seq_id id = ubatch.seq_id[0][0];
        std::fill(rows + first, rows + ggml_nelements(to.rows), (int32_t) row_of(id, layout.seqs[id].cells.back().second));
        std::fill(cells + first*size, cells + ggml_nelements(to.cells), no_cell);
        kept.rows.give_to(to.rows, llama_topk_bits_of(to.mask));
        kept.cells.give_to(to.cells, llama_topk_bits_of(to.mask));
    }

    // Writes the token's row of the mask, and its tail.
    void fill_token(uint32_t token, const llama_kv_cache::slot_info * slots, int32_t no_cell) const {
        const llama_seq_id id       = ubatch.seq_id[token][0];
        const llama_pos    position = ubatch.pos[token];
        const auto &       sequence = layout.seqs[id];
        const auto         find     = [&](llama_pos at, uint32_t cell) {
            return std::lower_bound(sequence.cells.begin(), sequence.cells.end(), std::make_pair(at, cell));
        };

        int32_t * tail = (int32_t *) to.tails->data + token*(size - 1);
        std::fill_n(tail, size - 1, no_cell);
        size_t visible;
        if (slots) {
            const auto   own  = find(position, slots->idxs[token/slots->size()][token % slots->size()]);
            const size_t seen = own - sequence.cells.begin() + 1;
            visible = seen/size;
            for (size_t back = 0; back < seen % size; back++) {
                tail[back] = (int32_t) (own - back)->second;
            }
        } else {
            visible = pools_before(id, position + 1);
            for (llama_pos back = 0; back < (position - sequence.pos_min + 1) % (llama_pos) size; back++) {
                const auto cell = find(position - back, 0);
                tail[back] = cell->first == position - back ? (int32_t) cell->second : no_cell;
            }
        }

        const size_t first = layout.topk.spans[id].first;
        if (const ggml_tensor * bits = llama_topk_bits_of(to.mask)) {
            llama_topk_fill_range(bits, token, first, first + visible);
        }
        if (to.mask->data) {
            ggml_fp16_t * row = (ggml_fp16_t *) to.mask->data + token*to.mask->ne[0];
            std::fill_n(row, to.mask->ne[0], ggml_fp32_to_fp16(-INFINITY));
            std::fill_n(row + first, visible, ggml_fp32_to_fp16(0.0f));
        }
    }
};
