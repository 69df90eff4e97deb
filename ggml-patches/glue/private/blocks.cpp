// The inputs of MiniMax M3, which picks blocks of positions.

#include "glue/private/inputs.h"
#include "llama-kv-cache-msa.h"
#include "llama-model.h"

#include <algorithm>

using namespace topk;

namespace {

// A batch's context has no accessor for its cache. An explicit instantiation may name a private member.
const llama_kv_cache_msa & cache_of(const llama_kv_cache_msa_context & context);

template <llama_kv_cache_msa * llama_kv_cache_msa_context::* member>
struct expose {
    friend const llama_kv_cache_msa & cache_of(const llama_kv_cache_msa_context & context) { return *(context.*member); }
};
template struct expose<&llama_kv_cache_msa_context::kv>;

const llama_kv_cache_msa & cache_of(const llm_graph_params & params) { return cache_of(*static_cast<const llama_kv_cache_msa_context *>(params.mctx)); }

// Calls visit(cell, position) for each cell of a sequence.
template <typename Visit>
void for_cells(const llama_kv_cache_msa & cache, llama_seq_id sequence, Visit visit) {
    const llama_kv_cells & cells = cache.get_base()->get_cells(sequence);
    for (uint32_t cell = 0, end = cells.used_max_p1(); cell < end; cell++) {
        if (!cells.is_empty(cell) && cells.seq_has(cell, sequence)) {
            visit(cell, cells.pos_get(cell));
        }
    }
}

// Room for the fullest block. Only where cells share a position, as after llama_memory_seq_div, is that more than its size.
int64_t block_slots(const llm_graph_params & params, int block_size) {
    int64_t most = block_size;
    std::for_each_n(params.ubatch.seq_id_unq, params.ubatch.n_seqs_unq, [&](llama_seq_id sequence) {
        std::vector<int64_t> counts(cache_of(params).seq_pos_max(sequence)/block_size + 1);
        for_cells(cache_of(params), sequence, [&](uint32_t, llama_pos position) { most = std::max(most, ++counts[position/block_size]); });
    });
    return GGML_PAD(most, block_size);
}

class block_lister : public llm_graph_input_i {
public:
    block_lister(const llama_kv_cache_msa & cache, const block_table & table, int block_size) : cache(cache), table(table), block_size(block_size) {}

    bool can_reuse(const llm_graph_params & params) override { return block_slots(params, block_size) == table.cells->ne[0]; }

    void set_input(const llama_ubatch * ubatch) override {
        const int64_t slots = table.cells->ne[0], blocks = table.cells->ne[1], streams = table.cells->ne[2];
        std::fill_n(span_of<int32_t>(table.cells).data, ggml_nelements(table.cells), -1);
        for (int64_t stream = 0; stream < streams; stream++) {
            const int32_t *      block_of = span_of<int32_t>(table.block_of_cell).data + stream*table.block_of_cell->ne[0];
            int32_t *            listed   = span_of<int32_t>(table.cells).data + stream*blocks*slots;
            std::vector<int64_t> counts(blocks);
            for_cells(cache, ubatch->seq_id[stream*ubatch->n_tokens/streams][0], [&](uint32_t cell, llama_pos) {
                const int32_t block = block_of[cell];
                if (counts.at(block) == slots) {
                    cannot_follow("more cells in a block", table.block_of_cell);
                }
                listed[block*slots + counts[block]++] = (int32_t) cell;
            });
        }
    }

private:
    const llama_kv_cache_msa & cache;
    const block_table          table;
    const int                  block_size;
};

bool fill_sequence(Bits bits, const llama_ubatch & ubatch, llama_seq_id sequence, const llama_kv_cache_msa & cache) {
    std::vector<uint64_t> present(bits.row_words/2);
    std::vector<uint32_t> recent;
    llama_pos             earliest = INT32_MAX;
    for (size_t i = 0; i < ubatch.n_tokens; i++) {
        earliest = ubatch.seq_id[i][0] == sequence ? std::min(earliest, ubatch.pos[i]) : earliest;
    }
    for_cells(cache, sequence, [&](uint32_t, llama_pos position) {
        uint64_t & word = present.at(position/64), bit = uint64_t(1) << position % 64;
        if (position > earliest && !(word & bit)) {
            recent.push_back(position);
        }
        word |= bit;
    });
    std::sort(recent.begin(), recent.end());

    std::vector<CausalToken> tokens;
    for (size_t i = 0; i < ubatch.n_tokens; i++) {
        if (ubatch.seq_id[i][0] == sequence) {
            tokens.push_back({ i, size_t(std::upper_bound(recent.begin(), recent.end(), (uint32_t) ubatch.pos[i]) - recent.begin()) });
        }
    }
    return ggml_topk_glue_fill_causal(bits, span_of(present), span_of(recent), span_of(tokens));
}

} // namespace

void topk::describe_blocks(const llama_model & model, const llm_graph_params & params, topk::batch & batch) {
    if (dynamic_cast<const llama_kv_cache_msa_context *>(params.mctx)) {
        batch.block_size      = (int) model.hparams.indexer_block_size;
        batch.block_slots     = block_slots(params, batch.block_size);
        batch.stream_tokens   = (batch.most_tokens + params.cparams.n_seq_max - 1)/params.cparams.n_seq_max;
        batch.keeps_one_block = model.hparams.indexer_local_blocks <= 1;
    }
}

void topk::add_block_lister(const llm_graph_params & params, int block_size) {
    if (const block_table & table = graph_inputs::of(*params.res)->done.blocks; table.used) {
        params.res->add_input(std::make_unique<block_lister>(cache_of(params), table, block_size));
    }
}

std::optional<uint32_t> llama_topk_reserved_positions(const llama_kv_cache_msa & cache, bool reserving) {
    if (!reserving || !ggml_topk_enabled()) {
        return {};
    }
    for (const auto & [type, bytes] : cache.memory_breakdown()) {
        if (!llama_topk_runs_in(type)) {
            return {};
        }
    }
    return cache.get_base()->get_size();
}

bool llama_topk_fill_position_mask(const ggml_tensor * mask, const llama_ubatch & ubatch, const llama_kv_cache_msa & cache) {
    return cache.get_swa_type() == LLAMA_SWA_TYPE_NONE && graph_inputs::stand_in(llama_topk_feature::blocks, mask, {}, [&](Bits bits, auto &) {
        return std::all_of(ubatch.seq_id_unq, ubatch.seq_id_unq + ubatch.n_seqs_unq, [&](llama_seq_id sequence) {
            return fill_sequence(bits, ubatch, sequence, cache);
        });
    });
}
