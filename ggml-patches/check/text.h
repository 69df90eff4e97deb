// The text that is run.
#pragma once

#include "common.h"

#include <random>

// Every third line repeats an earlier one, so a model that attends to the wrong cells predicts it worse.
inline std::string lines_to_recall(int count) {
    const char * const COLOURS[] = { "red", "green", "blue", "black", "white", "yellow", "brown", "grey" };
    const char * const THINGS[]  = { "lamp", "coat", "kettle", "violin", "ladder", "helmet", "clock", "basket", "hammer" };

    std::mt19937             random;
    std::vector<std::string> lines;
    std::string              text;
    for (int i = 0; i < count; i++) {
        const uint32_t draw = random();
        lines.push_back(i % 3 == 2 ? lines[draw % i] : string_format("Locker %u holds the %s %s.\n", draw/72 % 100000, COLOURS[draw % 8], THINGS[draw % 9]));
        text += lines.back();
    }
    return text;
}

// At least `count` tokens of `text`, which repeats if it is short, or else of those lines.
inline llama_tokens tokens_to_run(const llama_vocab * vocab, const std::string & text, size_t count) {
    llama_tokens all;
    if (llama_vocab_type(vocab) != LLAMA_VOCAB_TYPE_NONE) {
        all = common_tokenize(vocab, text.empty() ? lines_to_recall((int) count/6 + 1) : text, true);
    }
    std::mt19937 random;
    for (const size_t period = all.size(); all.size() < count;) {
        all.push_back(period ? all[all.size() - period] : llama_token(random() % llama_vocab_n_tokens(vocab)));
    }
    return all;
}
