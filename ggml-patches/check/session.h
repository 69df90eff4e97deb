// A context of one side, patched or upstream, which runs tokens of one text.
#pragma once

#include "common.h"
#include "fit.h"

#include <chrono>
#include <stdexcept>

enum side { OURS, UPSTREAM };

// The glue reads its settings at each use, so one process can be both sides.
inline void choose(side which) { common_set_env("GGML_TOPK_DISABLE", which == UPSTREAM ? "1" : "0"); }

constexpr double MIB = 1 << 20;

inline double free_on_gpus() {
    double sum = 0;
    for (size_t i = 0; i < ggml_backend_dev_count(); i++) {
        size_t free = 0, total = 0;
        if (ggml_backend_dev_type(ggml_backend_dev_get(i)) == GGML_BACKEND_DEVICE_TYPE_GPU) {
            ggml_backend_dev_memory(ggml_backend_dev_get(i), &free, &total);
        }
        sum += free/MIB;
    }
    return sum;
}

struct memory_use {
    double gpu, compute, host_cache; // MiB. The first is all that the process holds on its GPUs
};

class session {
public:
    struct does_not_fit {};

    // Of the GPUs, before the model is loaded.
    static inline double free_at_start = 0;

    const side which;

    session(side which, llama_model * model, llama_context_params params, const llama_tokens & text) : which(which), text(text) {
        choose(which);
        owner.reset(llama_init_from_model(model, params));
        if (!owner) {
            throw does_not_fit();
        }
    }

    llama_context * context() const { return owner.get(); }
    int             depth() const { return done; }

    memory_use memory() const {
        memory_use use  = { free_at_start - free_on_gpus(), 0, 0 };
        const auto rows = common_memory_breakdown_rows(context());
        for (const common_memory_breakdown_row & row : rows) {
            const bool on_gpu = row.kind == common_memory_breakdown_row::DEVICE;
            use.compute    += on_gpu || rows[0].kind != common_memory_breakdown_row::DEVICE ? row.compute/MIB : 0;
            use.host_cache += on_gpu ? 0 : row.context/MIB;
        }
        return use;
    }

    // Runs the next `count` tokens as one batch, and returns its seconds. With `logits`, appends those of every token.
    double step(int count, std::vector<float> * logits = nullptr) {
        choose(which);
        common_batch batch(context());
        for (int i = 0; i < count; i++, done++) {
            batch.add(text.at(done), done, 0, logits || i == count - 1);
        }
        llama_batch_ext * const built = batch.get();
        const auto              start = std::chrono::steady_clock::now();
        if (const int status = llama_process(context(), LLAMA_PROCESS_TYPE_DECODE, built)) {
            throw std::runtime_error("a batch failed with status " + std::to_string(status));
        }
        llama_synchronize(context());
        const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;

        for (int i = 0; logits && i < count; i++) {
            const float * row = llama_get_logits_ith(context(), i);
            logits->insert(logits->end(), row, row + llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(context()))));
        }
        return taken.count();
    }

    void save(const std::string & path) const {
        if (!llama_state_seq_save_file(context(), path.c_str(), 0, text.data(), done)) {
            throw std::runtime_error("cannot save the cache in " + path + ": name a folder with more room in --states");
        }
    }

    // With a depth of 0, only empties the cache.
    void restore(const std::string & path, int depth) {
        choose(which);
        llama_memory_clear(llama_get_memory(context()), false);
        llama_tokens saved(depth);
        size_t       count = 0;
        if (depth > 0 && (!llama_state_seq_load_file(context(), path.c_str(), 0, saved.data(), saved.size(), &count) ||
                          saved != llama_tokens(text.begin(), text.begin() + depth))) {
            throw std::runtime_error(path + " is not of this model, cache type and text: delete it");
        }
        done = depth;
    }

private:
    llama_context_ptr    owner;
    const llama_tokens & text;
    int                  done = 0;
};
