// Refuses whole groups of tokens by their first characters. llama.cpp's grammar still decides each token that is left.

#include "glue/sampling/chain.h"
#include "llama-grammar.h"
#include "llama-vocab.h"

#include <algorithm>
#include <array>
#include <bitset>
#include <cmath>
#include <map>
#include <mutex>

namespace {

// A prefix is a token's first characters, padded with 0. It ends after one of these two.
constexpr uint8_t NOT_ASCII = 128, CONTINUATION = 129;
struct entry {
    std::array<uint8_t, 8> prefix;
    llama_token            id;
};
using entries = std::vector<entry>;

std::mutex                            mutex;
std::map<const llama_vocab *, entries> vocabularies;

// An end of generation has an empty prefix, so it is always offered.
const entries & sorted_by_prefix(const llama_vocab * vocab) {
    const std::lock_guard<std::mutex> lock(mutex);
    entries & all = vocabularies[vocab];
    if (!all.empty()) {
        return all;
    }
    for (llama_token id = 0; id < (llama_token) vocab->n_tokens(); id++) {
        auto & prefix = all.emplace_back(entry{ {}, id }).prefix;
        const auto [characters, partial] = llama_grammar_decode_utf8(vocab->is_eog(id) ? "" : vocab->token_to_piece(id), { 0, 0 });
        for (size_t i = 0; i < prefix.size(); i++) {
            prefix[i] = characters[i] ? (uint8_t) std::min<uint32_t>(characters[i], NOT_ASCII) : partial.n_remain > 0 ? NOT_ASCII : partial.n_remain < 0 ? CONTINUATION : 0;
            if (prefix[i] == 0 || prefix[i] >= NOT_ASCII) {
                break;
            }
        }
    }
    std::sort(all.begin(), all.end(), [](const entry & a, const entry & b) { return a.prefix < b.prefix; });
    return all;
}

// What may come next. All of it, if a stack's top names what may not.
std::bitset<NOT_ASCII + 1> next_characters(const llama_grammar & grammar) {
    std::bitset<NOT_ASCII + 1> next;
    for (const llama_grammar_stack & stack : grammar.stacks) {
        if (stack.empty() || stack.back()->type == LLAMA_GRETYPE_TOKEN) {
            continue;
        }
        if (stack.back()->type != LLAMA_GRETYPE_CHAR) {
            return next.set();
        }
        const llama_grammar_element * element = stack.back();
        do {
            const uint32_t low = element->value;
            element += element[1].type == LLAMA_GRETYPE_CHAR_RNG_UPPER;
            for (uint32_t c = std::min<uint32_t>(low, NOT_ASCII); c <= std::min<uint32_t>(element->value, NOT_ASCII); c++) {
                next.set(c);
            }
        } while ((++element)->type == LLAMA_GRETYPE_CHAR_ALT);
    }
    return next;
}

// The grammar has taken the `depth` characters that these entries share.
void walk(llama_grammar & grammar, const entry * first, const entry * end, size_t depth, std::vector<llama_token> & found) {
    // Testing this many tokens costs less than advancing the grammar. After a class this wide, most tokens are legal.
    constexpr size_t FEW_TOKENS = 16, MANY_CHARACTERS = 24;

    const auto next = next_characters(grammar);
    for (const entry * last; first != end; first = last) {
        const uint8_t c = first->prefix[depth];
        last = std::partition_point(first, end, [&](const entry & each) { return each.prefix[depth] == c; });
        if (c != 0 && (c == CONTINUATION || !next[c])) {
            continue;
        }
        if (c == 0 || c == NOT_ASCII || depth + 1 == first->prefix.size() || size_t(last - first) <= FEW_TOKENS || next.count() > MANY_CHARACTERS) {
            std::for_each(first, last, [&](const entry & each) { found.push_back(each.id); });
            continue;
        }
        llama_grammar_stacks before = grammar.stacks;
        llama_grammar_accept(&grammar, c);
        walk(grammar, first, last, depth + 1, found);
        grammar.stacks = std::move(before);
    }
}

bool holds_all_legal(const llama_grammar & grammar, const std::vector<llama_token> & found) {
    std::vector<llama_token_data> others(grammar.vocab->n_tokens());
    for (size_t id = 0; id < others.size(); id++) {
        others[id].id = (llama_token) id;
    }
    std::for_each(found.begin(), found.end(), [&](llama_token id) { others[id].logit = -INFINITY; });
    llama_token_data_array array = { others.data(), others.size(), -1, false };
    llama_grammar_apply_impl(grammar, &array);
    return std::all_of(others.begin(), others.end(), [](const llama_token_data & token) { return token.logit == -INFINITY; });
}

} // namespace

std::optional<std::vector<llama_token>> llama_topk_tokens_by_prefix(llama_grammar & grammar) {
    if (grammar.awaiting_trigger || next_characters(grammar).all()) {
        return {};
    }
    const llama_topk_turn turn = llama_topk_next_turn(llama_topk_feature::grammar_prefixes, 0, 8);
    if (turn == llama_topk_turn::upstream) {
        return {};
    }
    const entries &          all = sorted_by_prefix(grammar.vocab);
    std::vector<llama_token> found;
    if (grammar.partial_utf8.n_remain == 0) {
        walk(grammar, all.data(), all.data() + all.size(), 0, found);
    } else {
        for (const entry & each : all) {
            if (each.prefix[0] == 0 || each.prefix[0] == CONTINUATION) {
                found.push_back(each.id);
            }
        }
    }
    // Rules that name tokens match them by id.
    if (!grammar.opaque_tokens.empty()) {
        for (const auto & [low, high] : grammar.opaque_tokens) {
            for (uint32_t id = low; id <= high && id < all.size(); id++) {
                found.push_back((llama_token) id);
            }
        }
        std::sort(found.begin(), found.end());
        found.erase(std::unique(found.begin(), found.end()), found.end());
    }
    if (turn == llama_topk_turn::both && !holds_all_legal(grammar, found)) {
        llama_topk_note_comparison(llama_topk_feature::grammar_prefixes, false);
        return {};
    }
    return found;
}

void llama_topk_forget_vocabulary(const llama_model * model) {
    const std::lock_guard<std::mutex> lock(mutex);
    vocabularies.erase(model ? llama_model_get_vocab(model) : nullptr);
}
