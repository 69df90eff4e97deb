// Calls the library on the calling thread, for logits in host memory.
#pragma once

#include "glue/ggml/common.h"

#include <memory>

class llama_topk_host {
public:
    template <typename Desc, typename Query, typename Entry>
    bool run(const Desc & desc, Query scratch_size, Entry entry) {
        ggml_topk_exec exec = ggml_topk_exec_on(GGML_TOPK_BACKEND_CPU);
        if (!ggml_topk_accepted(scratch_size(&desc, &exec, &exec.scratch_size), "logits")) {
            return false;
        }
        if (exec.scratch_size >= n_blocks*sizeof(block)) {
            n_blocks = exec.scratch_size/sizeof(block) + 1;
            scratch.reset(new block[n_blocks]);
        }
        exec.scratch = scratch.get();
        return ggml_topk_accepted(entry(&desc, &exec), "logits");
    }

private:
    struct alignas(GGML_TOPK_SCRATCH_ALIGNMENT) block {
        char bytes[GGML_TOPK_SCRATCH_ALIGNMENT];
    };
    std::unique_ptr<block[]> scratch;
    size_t                   n_blocks = 0;
};
