// A seeded list of what a program may do through llama.h, and the logits that it gives.
#pragma once

#include "model.h"

#include <array>
#include <string>

// An operation draws its details from its own seed and the cache as it then is, so any part of a script is a script.
struct Operation {
    enum Kind { PROMPT, TOKENS, SHARED, NON_CAUSAL, IMAGE, REJECT, SHIFT, DIVIDE, DROP, COPY, KEEP, CLEAR, SAVE, RESTORE, RELOAD, LORA, KINDS } kind;
    uint64_t seed;

    const char * name() const {
        constexpr const char * NAMES[] = {"prompt", "tokens", "shared", "non-causal", "image", "reject", "shift", "divide",
                                          "drop", "copy", "keep", "clear", "save", "restore", "reload", "lora"};
        return NAMES[kind];
    }
};

inline std::vector<Operation> random_script(Random & random, int length) {
    std::vector<Operation> script = {{Operation::PROMPT, random.bits()}};
    while (int(script.size()) < length) {
        // A batch follows each edit.
        const bool edited = script.back().kind > Operation::IMAGE;
        script.push_back({Operation::Kind(random.between(0, edited ? Operation::IMAGE : Operation::KINDS - 1)), random.bits()});
    }
    script.push_back({Operation::TOKENS, random.bits()});
    return script;
}

class Player {
public:
    std::vector<float> logits;
    std::string statuses; // of every call that has one

    Player(llama_context * context, const llama_context_params & params, const std::string & architecture, llama_adapter_lora * lora)
        : context(context), memory(llama_get_memory(context)), model(llama_get_model(context)), params(params), lora(lora),
          compressed(architecture.rfind("deepseek4", 0) == 0), pools_by_position(architecture == "glm5-next"),
          mrope(llama_model_rope_type(model) == LLAMA_ROPE_TYPE_IMROPE) {}

    // It leaves out what aborts upstream: tokens that sequences share under M-RoPE or beside a compressed cache, and
    // repeated positions, shifts and sharing in such a cache. With a cache for each sequence, seq_keep spares the
    // other caches but not their recurrent state. Repeated positions can leave a token of glm5-next no cell, of which
    // the softmax without flash attention is NaN.
    void play(const Operation & operation) {
        random = {operation.seed};
        const llama_seq_id one = any_sequence(), other = any_sequence();
        const bool shifts = llama_memory_can_shift(memory) && !compressed && next(one) > 2;
        switch (operation.kind) {
            case Operation::PROMPT: return text(params.n_ubatch * 3 / 2);
            case Operation::TOKENS:
                for (int i = 0; i < 3; i++) text(2 * params.n_seq_max);
                return;
            case Operation::SHARED:
                return one != other && next(one) == next(other) && params.kv_unified && !mrope && !compressed ? shared(one, other) : text(2);
            case Operation::NON_CAUSAL:
            case Operation::IMAGE:
                llama_set_causal_attn(context, operation.kind == Operation::IMAGE && random.between(0, 1));
                operation.kind == Operation::IMAGE ? image(one) : text(params.n_ubatch);
                return llama_set_causal_attn(context, true);
            case Operation::REJECT: return note(llama_memory_seq_rm(memory, one, std::max(0, next(one) - random.between(1, 6)), -1));
            case Operation::SHIFT: {
                const llama_pos from = random.between(0, next(one) / 2), to = from + random.between(1, next(one) / 4 + 1);
                if (shifts && llama_memory_seq_rm(memory, one, from, to)) llama_memory_seq_add(memory, one, to, -1, from - to);
                return;
            }
            case Operation::DIVIDE:
                if (shifts && !(pools_by_position && params.flash_attn_type == LLAMA_FLASH_ATTN_TYPE_DISABLED)) llama_memory_seq_div(memory, one, 0, -1, 2);
                return;
            case Operation::DROP: return note(llama_memory_seq_rm(memory, one, -1, -1));
            case Operation::COPY:
                if (one == other || (compressed && ggml_is_quantized(params.type_k))) return;
                llama_memory_seq_rm(memory, other, -1, -1);
                return llama_memory_seq_cp(memory, one, other, -1, -1);
            case Operation::KEEP:
                if (params.kv_unified) llama_memory_seq_keep(memory, one);
                return;
            case Operation::CLEAR: return llama_memory_clear(memory, random.between(0, 1));
            case Operation::SAVE: return save(one);
            case Operation::RESTORE:
                if (saved.empty()) save(other);
                llama_memory_seq_rm(memory, one, -1, -1);
                return note(llama_state_seq_set_data_ext(context, saved.data(), saved.size(), one, saved_flags) > 0);
            case Operation::RELOAD: {
                std::vector<uint8_t> all(llama_state_get_size(context));
                all.resize(llama_state_get_data(context, all.data(), all.size()));
                llama_memory_clear(memory, true);
                return note(llama_state_set_data(context, all.data(), all.size()) > 0);
            }
            default:
                float scale = 1;
                return note(llama_set_adapters_lora(context, &lora, adapted = !adapted, &scale));
        }
    }

private:
    llama_context * context;
    llama_memory_t memory;
    const llama_model * model;
    llama_context_params params;
    llama_adapter_lora * lora;
    bool compressed, pools_by_position, mrope, adapted = false;
    Random random;
    std::vector<uint8_t> saved;
    llama_state_seq_flags saved_flags = 0;

    using Batch = std::unique_ptr<llama_batch_ext, void (*)(llama_batch_ext *)>;
    Batch new_batch() const { return {llama_batch_ext_init(context), llama_batch_ext_free}; }

    void note(int status) { statuses += std::to_string(status) + " "; }
    int vocabulary() const { return llama_vocab_n_tokens(llama_model_get_vocab(model)); }
    llama_seq_id any_sequence() { return random.between(0, params.n_seq_max - 1); }
    llama_pos next(llama_seq_id sequence) const { return llama_memory_seq_pos_max(memory, sequence) + 1; }

    void save(llama_seq_id sequence) {
        saved_flags = random.between(0, 2) ? 0 : LLAMA_STATE_SEQ_FLAGS_ON_DEVICE;
        saved.resize(llama_state_seq_get_size_ext(context, sequence, saved_flags));
        saved.resize(llama_state_seq_get_data_ext(context, saved.data(), saved.size(), sequence, saved_flags));
    }

    std::vector<float> numbers(int count) {
        std::vector<float> row(count);
        std::generate(row.begin(), row.end(), [&] { return random.bell() / 10; });
        return row;
    }

    void place(const Batch & batch, int index, std::array<llama_pos, 4> position) {
        require(index >= 0 && llama_batch_ext_set_pos(batch.get(), index, position.data()), "a token joins the batch");
        llama_batch_ext_set_output_logits(batch.get(), index, true);
        if (params.ctx_type == LLAMA_CONTEXT_TYPE_MTP) {
            const std::vector<float> state = numbers(llama_model_n_embd_out(model));
            require(llama_batch_ext_set_embd_state(batch.get(), index, {state.data(), 1, state.size()}), "MTP takes its state");
        }
    }

    void run(const Batch & batch, int count) {
        const int status = llama_process(context, LLAMA_PROCESS_TYPE_DECODE, batch.get());
        note(status);
        for (int i = 0; i < count && status == 0; i++) {
            const float * row = llama_get_logits_ith(context, i);
            logits.insert(logits.end(), row, row + vocabulary());
        }
    }

    // Up to `most` tokens, in runs of one sequence or interleaved.
    void text(int most) {
        const Batch batch = new_batch();
        const int count = random.between(most / 3 + 1, most), run_length = random.between(0, 1) ? 1 : count / 2 + 1;
        std::vector<int> added(params.n_seq_max);
        for (int i = 0, sequence = 0; i < count; i++) {
            if (i % run_length == 0) sequence = any_sequence();
            place(batch, llama_batch_ext_add_token(batch.get(), sequence, random.between(0, vocabulary() - 1)), {next(sequence) + added[sequence]++});
        }
        run(batch, count);
    }

    void shared(llama_seq_id one, llama_seq_id other) {
        const Batch batch = new_batch();
        const int count = random.between(1, 20);
        for (int i = 0; i < count; i++) {
            llama_batch_ext_add_seq(batch.get(), llama_batch_ext_add_token(batch.get(), one, random.between(0, vocabulary() - 1)), other);
            place(batch, i, {next(one) + i});
        }
        run(batch, count);
    }

    // Under M-RoPE its patches share one position.
    void image(llama_seq_id sequence) {
        const Batch batch = new_batch();
        const int width = random.between(2, 8), count = width * random.between(1, params.n_ubatch / width);
        const llama_pos first = next(sequence);
        for (int i = 0; i < count; i++) {
            const std::vector<float> patch = numbers(llama_model_n_embd_inp(model));
            place(batch, llama_batch_ext_add_embd(batch.get(), sequence, {patch.data(), 1, patch.size()}),
                  {mrope ? first : first + i, first + i / width, first + i % width, 0});
        }
        run(batch, count);
    }
};
