#include "topk-bits.h"

#include "llama-batch.h"
#include "llama-kv-cells.h"

#include <algorithm>

namespace {

// llama_kv_cells keeps a bit for each cell of each sequence, and has no accessor for them. An explicit instantiation
// may name a private member.
using sequence_bits = std::vector<uint64_t>[LLAMA_MAX_SEQ];
const sequence_bits & bits_by_sequence(const llama_kv_cells & cells);

template <sequence_bits llama_kv_cells::* member>
struct expose {
    friend const sequence_bits & bits_by_sequence(const llama_kv_cells & cells) { return cells.*member; }
};
template struct expose<&llama_kv_cells::seq_bits>;

uint32_t * row_of(const ggml_tensor * bits, size_t token) {
    return (uint32_t *) bits->data + token*bits->ne[0];
}

} // namespace

bool llama_topk_fill_causal_bits(
        const ggml_tensor * mask, const llama_ubatch & ubatch, const std::vector<llama_kv_cells> & streams,
        const std::vector<uint32_t> & seq_to_stream, bool has_window) {
    const ggml_tensor * bits = llama_topk_bits_of(mask);
    if (!bits) {
        return false;
    }
    GGML_ASSERT(!has_window && "ggml-topk cannot pick from a sliding window: set GGML_TOPK_DISABLE=1");

    for (uint32_t i = 0; i < ubatch.n_tokens; i++) {
        const llama_seq_id            sequence = ubatch.seq_id[i][0];
        const llama_kv_cells &        cells    = streams[seq_to_stream[sequence]];
        const std::vector<uint64_t> & owned    = bits_by_sequence(cells)[sequence];

        uint32_t *    row   = row_of(bits, i);
        const int64_t pairs = std::min<int64_t>(bits->ne[0]/2, owned.size());
        for (int64_t pair = 0; pair < pairs; pair++) {
            row[2*pair]     = (uint32_t) owned[pair];
            row[2*pair + 1] = (uint32_t) (owned[pair] >> 32);
        }
        std::fill(row + 2*pairs, row + bits->ne[0], 0);

        // Only the tokens of this batch can lie in the future. The cells of an image share a position.
        const llama_pos position = ubatch.pos[i];
        const auto &    by_position = cells.seq_pos_get(sequence);
        for (auto later = by_position.lower_bound({ position, 0 }); later != by_position.end(); ++later) {
            const auto [its_position, cell] = *later;
            const bool hidden = its_position > position ||
                (ubatch.is_pos_2d() && cells.ext_get(cell).is_2d_gt(ubatch.pos[i + 2*ubatch.n_tokens], ubatch.pos[i + ubatch.n_tokens]));
            if (hidden && cell < mask->ne[0]) {
                row[cell/32] &= ~(1u << cell % 32);
            }
        }
    }
    return mask->data == nullptr;
}

bool llama_topk_fill_prefix_bits(const ggml_tensor * mask, const std::vector<int32_t> & visible) {
    const ggml_tensor * bits = llama_topk_bits_of(mask);
    if (!bits) {
        return false;
    }
    GGML_ASSERT((int64_t) visible.size() == ggml_nrows(bits));

    for (size_t i = 0; i < visible.size(); i++) {
        const int64_t count = std::clamp<int64_t>(visible[i], 0, mask->ne[0]);
        uint32_t *    row   = row_of(bits, i);
        std::fill(std::fill_n(row, count/32, ~0u), row + bits->ne[0], 0);
        if (count % 32) {
            row[count/32] = (1u << count % 32) - 1;
        }
    }
    return mask->data == nullptr;
}
