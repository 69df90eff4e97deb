// The library on ggml's CPU workers, in its work buffer.
#pragma once

#include "ggml-cpu-impl.h"
#include "glue/ggml/describe.h"

static inline ggml_topk_exec ggml_topk_cpu_team(int n_threads) {
    ggml_topk_exec exec = ggml_topk_exec_on(GGML_TOPK_BACKEND_CPU);
    exec.workers = (uint32_t) n_threads;
    exec.barrier = [](void * threadpool) { ggml_barrier((ggml_threadpool *) threadpool); };
    return exec;
}

// Whether the library takes `node`. If so, `size` receives the bytes of work buffer that it wants.
static inline bool ggml_topk_cpu_work_size(const ggml_tensor * node, int n_threads, size_t * size) {
    return ggml_topk_visit(node, [&](const auto & desc, auto scratch_size, auto, uint32_t) {
        const ggml_topk_exec exec = ggml_topk_cpu_team(n_threads);
        if (!ggml_topk_preferred(desc, exec) || scratch_size(&desc, &exec, size) != GGML_TOPK_OK) {
            return false;
        }
        *size = ggml_topk_lent_scratch(node, *size) ? 0 : *size;
        return true;
    });
}

static inline bool ggml_topk_cpu_supports(ggml_backend_dev_t, const ggml_tensor * node) {
    size_t size;
    return ggml_topk_cpu_work_size(node, 1, &size);
}

// Every program that uses ggml has the CPU backend, and soon asks it for some function. So this is the one place that
// warns of bad settings.
static inline void * ggml_topk_cpu_proc_address(const char * name) {
    [[maybe_unused]] static const bool warned  = (ggml_topk_warn_of_bad_settings(), true);
    static ggml_topk_backend_i         methods = { ggml_topk_cpu_supports, nullptr, nullptr };
    return ggml_topk_proc_address(name, methods);
}

// True if the library computed `node`. Every worker calls this, and all get the same answer.
static inline bool ggml_topk_cpu_compute(const ggml_compute_params * params, const ggml_tensor * node) {
    // the reference stays ggml's, or its tests would compare the library with itself
    if (params->use_ref && node->op != GGML_OP_CUSTOM) {
        return false;
    }
    if (params->ith == 0) {
        ggml_topk_copy_preloaded(node, memcpy);
    }
    return ggml_topk_visit(node, [&](const auto & desc, auto, auto entry, uint32_t) {
        ggml_topk_exec exec   = ggml_topk_cpu_team(params->nth);
        exec.worker           = (uint32_t) params->ith;
        exec.barrier_argument = params->threadpool;
        if (node->op != GGML_OP_CUSTOM && !ggml_topk_preferred(desc, exec)) {
            return false;
        }
        // the larger of the two is large enough
        const ggml_tensor * lent = ggml_topk_lent_scratch(node, params->wsize);
        exec.scratch      = lent ? lent->data : params->wdata;
        exec.scratch_size = lent ? ggml_nbytes(lent) : params->wsize;

        const ggml_topk_status status = entry(&desc, &exec);
        if (ggml_topk_is_fatal(status, node)) {
            GGML_ABORT("ggml-topk failed in '%s': %s", node->name, ggml_topk_last_error());
        }
        return ggml_topk_accepted(status, node->name);
    });
}
