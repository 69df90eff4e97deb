// Random tokens in the patterns that users bring, and the logits that they give.
#pragma once

#include "model.h"

class Workload {
public:
    static constexpr int SLOTS = 3;
    std::vector<float> logits;

    explicit Workload(llama_context * context)
        : context(context), memory(llama_get_memory(context)),
          vocabulary(llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(context)))) {}

    // A prompt and then single tokens, `length` in all.
    void converse(int length) {
        constexpr int SINGLE_STEPS = 8;
        step({length - SINGLE_STEPS, 0, 0});
        for (int i = 0; i < SINGLE_STEPS; i++) step({1, 0, 0});
    }

    // A prompt in small batches, which is saved and restored halfway.
    void resume(int length) {
        constexpr int BATCHES = 8;
        for (int i = 0; i < BATCHES; i++) {
            if (i == BATCHES / 2) restore(0, save(0));
            step({length / BATCHES, 0, 0});
        }
    }

    // What a server does with its slots. Each stays shorter than `length`. A recurrent model refuses some of the edits.
    void serve(int length) {
        step({length / 2, length / 4, 0});
        step({1, length / 4, length / 2});
        step({1, 1, 1});

        // A draft, most of which is rejected.
        step({4, 4, 0});
        llama_memory_seq_rm(memory, 0, next(0) - 3, -1);
        step({1, 1, 1});

        // A context shift. Later tokens take the freed cells, which lie before those of their past.
        if (llama_memory_can_shift(memory) && llama_memory_seq_rm(memory, 0, 4, 12)) llama_memory_seq_add(memory, 0, 12, -1, -8);
        step({12, 1, 1});

        // A slot is saved, serves another request, and is restored.
        const std::vector<uint8_t> saved = save(1);
        llama_memory_seq_rm(memory, 1, -1, -1);
        step({0, 5, 3});
        restore(1, saved);
        step({1, 1, 1});

        // Two slots share a prompt.
        llama_memory_seq_rm(memory, 2, -1, -1);
        llama_memory_seq_cp(memory, 1, 2, -1, -1);
        for (int i = 0; i < 2; i++) step({1, 1, 1});
    }

private:
    llama_context * context;
    llama_memory_t memory;
    int vocabulary;
    Random random;

    llama_pos next(llama_seq_id slot) const { return llama_memory_seq_pos_max(memory, slot) + 1; }

    std::vector<uint8_t> save(llama_seq_id slot) const {
        std::vector<uint8_t> saved(llama_state_seq_get_size(context, slot));
        require(llama_state_seq_get_data(context, saved.data(), saved.size(), slot) == saved.size(), "the slot is saved");
        return saved;
    }

    void restore(llama_seq_id slot, const std::vector<uint8_t> & saved) {
        llama_memory_seq_rm(memory, slot, -1, -1);
        require(llama_state_seq_set_data(context, saved.data(), saved.size(), slot) == saved.size(), "the slot is restored");
    }

    // One batch, with this many more tokens of each slot. The last of each gives logits.
    void step(const int (&counts)[SLOTS]) {
        llama_seq_id ids[SLOTS];
        std::vector<llama_token> tokens;
        std::vector<llama_pos> positions;
        std::vector<llama_seq_id *> slots;
        std::vector<int8_t> outputs;
        for (int slot = 0; slot < SLOTS; slot++) {
            ids[slot] = slot;
            for (int i = 0; i < counts[slot]; i++) {
                tokens.push_back(random.between(0, vocabulary - 1));
                positions.push_back(next(slot) + i);
                slots.push_back(&ids[slot]);
                outputs.push_back(i + 1 == counts[slot]);
            }
        }
        std::vector<int32_t> ones(tokens.size(), 1);
        decode_batch(context, {int32_t(tokens.size()), tokens.data(), nullptr, positions.data(), ones.data(), slots.data(), outputs.data()});
        for (size_t i = 0; i < outputs.size(); i++) {
            const float * row = outputs[i] ? llama_get_logits_ith(context, i) : nullptr;
            if (row) logits.insert(logits.end(), row, row + vocabulary);
        }
    }
};
