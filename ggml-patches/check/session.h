// A context of one side, patched or upstream, which runs tokens of one text.
#pragma once

#include "llama-cpp.h"

#include <string>
#include <vector>

enum side { OURS, UPSTREAM };

using tokens = std::vector<llama_token>;

// The glue reads its settings at each use, so one process can be both sides. An empty value unsets one.
void set_setting(const char * name, const std::string & value);
void choose(side which);

struct memory_use {
    double gpu, compute, host_cache; // MiB. The first is all that the process holds on its GPUs
};

class session {
public:
    // Throws does_not_fit.
    session(side which, llama_model * model, llama_context_params params, const tokens & text);

    struct does_not_fit {};

    const side which;

    llama_context * context() const { return owner.get(); }
    int             depth() const { return done; }
    memory_use      memory() const;

    // Runs the next `count` tokens as one batch, and returns its seconds. With `logits`, appends those of every token.
    double step(int count, std::vector<float> * logits = nullptr);

    void save(const std::string & path) const;
    // With a depth of 0, only empties the cache.
    void restore(const std::string & path, int depth);

private:
    llama_context_ptr owner;
    const tokens &    text;
    int               done = 0;
};

// Call it before the model is loaded.
void note_free_memory();
