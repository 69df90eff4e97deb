// A small layer of sparse attention, as llama.cpp builds one, with random operands.
#pragma once

#include "ggml-cpp.h"
#include "glue/graph/pass.h"

namespace topk {

struct example {
    // `scatter` makes the mask of picks as releases without GGML_OP_TOP_K_MASK do.
    explicit example(bool scatter);

    ggml_context_ptr ctx;
    ggml_cgraph *    graph;
    ggml_tensor *    scores, * picks, * mask, * attention, * result;

    // Rewrites the graph for the CPU.
    rewriting rewrite();

    // On the CPU. `reference` runs ggml's own code for ggml's ops.
    std::vector<float> compute(bool reference);

private:
    ggml_backend_buffer_ptr operands;
};

// Whether the rewritten example gives what ggml's own ops do.
bool example_agrees();

} // namespace topk
