#include "topk-bits.h"

#include "llama-batch.h"
#include "llama-kv-cells.h"

#include <algorithm>
#include <utility>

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

void copy_words(const std::vector<uint64_t> & from, uint32_t * to, int64_t words) {
    const int64_t pairs = std::min<int64_t>(words/2, from.size());
    for (int64_t pair = 0; pair < pairs; pair++) {
        to[2*pair]     = (uint32_t) from[pair];
        to[2*pair + 1] = (uint32_t) (from[pair] >> 32);
    }
    std::fill(to + 2*pairs, to + words, 0);
}

} // namespace

void llama_topk_fill_range(const ggml_tensor * bits, size_t token, size_t first, size_t end) {
    uint32_t * row = row_of(bits, token);
    std::fill(row, row + first/32, 0);
    std::fill(row + first/32, row + end/32, ~0u);
    std::fill(row + end/32, row + bits->ne[0], 0);
    if (end % 32) {
        row[end/32] = (1u << end % 32) - 1;
    }
    if (first % 32) {
        row[first/32] &= ~0u << first % 32;
    }
}

bool llama_topk_fill_causal_bits(
        const ggml_tensor * mask, const llama_ubatch & ubatch, const std::vector<llama_kv_cells> & streams,
        const std::vector<uint32_t> & seq_to_stream, bool has_window) {
    const ggml_tensor * bits = llama_topk_bits_of(mask);
    if (!bits) {
        return false;
    }
    GGML_ASSERT(!has_window && "ggml-topk cannot pick from a sliding window: set GGML_TOPK_DISABLE=1");

    std::vector<int64_t> latest_token(LLAMA_MAX_SEQ, -1);
    for (uint32_t i = 0; i < ubatch.n_tokens; i++) {
        const llama_seq_id     sequence = ubatch.seq_id[i][0];
        const llama_pos        position = ubatch.pos[i];
        const llama_kv_cells & cells    = streams[seq_to_stream[sequence]];

        // A row differs from that of its sequence's previous token only in the cells between their positions. The
        // first row differs from all the sequence's cells only in those of this batch.
        const int64_t previous  = std::exchange(latest_token[sequence], i);
        const bool    continues = previous >= 0 && ubatch.pos[previous] <= position;
        uint32_t *    row       = row_of(bits, i);
        if (continues) {
            std::copy_n(row_of(bits, previous), bits->ne[0], row);
        } else {
            copy_words(bits_by_sequence(cells)[sequence], row, bits->ne[0]);
        }
        const auto & by_position = cells.seq_pos_get(sequence);
        const auto   end         = continues ? by_position.lower_bound({ position + 1, 0 }) : by_position.end();
        for (auto next = by_position.lower_bound({ continues ? ubatch.pos[previous] : position, 0 }); next != end; ++next) {
            const auto [its_position, cell] = *next;
            // The cells of an image share a position.
            const bool hidden = its_position > position || (its_position == position && ubatch.is_pos_2d() &&
                cells.ext_get(cell).is_2d_gt(ubatch.pos[i + 2*ubatch.n_tokens], ubatch.pos[i + ubatch.n_tokens]));
            if (cell < mask->ne[0]) {
                row[cell/32] = (row[cell/32] & ~(1u << cell % 32)) | uint32_t(!hidden) << cell % 32;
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
        llama_topk_fill_range(bits, i, 0, std::clamp<int64_t>(visible[i], 0, mask->ne[0]));
    }
    return mask->data == nullptr;
}
