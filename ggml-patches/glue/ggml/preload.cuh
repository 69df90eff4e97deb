// The copies of a preload node, on a second stream where that can be. Part of ggml-cuda.cu.
#pragma once

#include "ggml-cuda/common.cuh"
#include "glue/ggml/describe.h"

static void ggml_topk_gpu_await(cudaStream_t waiting, cudaStream_t awaited) {
    cudaEvent_t event;
    CUDA_CHECK(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    CUDA_CHECK(cudaEventRecord(event, awaited));
    CUDA_CHECK(cudaStreamWaitEvent(waiting, event, 0));
    CUDA_CHECK(cudaEventDestroy(event));
}

static void ggml_topk_gpu_preload(const ggml_tensor * node, cudaStream_t stream) {
    ggml_topk_copy_preloaded(node, [&](void * to, const void * from, size_t bytes) {
        CUDA_CHECK(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream));
    });
}

// The preload node whose copies are on a second stream, until its reader comes.
static thread_local const ggml_tensor * ggml_topk_gpu_in_flight;

static cudaStream_t ggml_topk_gpu_second_stream(ggml_backend_cuda_context & ctx) { return ctx.stream(ctx.device, GGML_CUDA_MAX_STREAMS - 1); }

// If node i preloads, lets its copies overlap the nodes before its reader, which must be in `cgraph`. A capture cannot
// end with a stream that has not joined, and ggml ends one every few hundred nodes, so nothing overlaps while it captures.
static inline void ggml_topk_gpu_overlap(ggml_backend_cuda_context & ctx, const ggml_cgraph * cgraph, int i, bool capturing) {
    const ggml_tensor * node  = cgraph->nodes[i];
    const auto          reads = [&](const ggml_tensor * later) { return ggml_topk_lent_scratch(later, 0) == node; };
    if (ggml_topk_preloads(node) && !capturing && !ggml_topk_gpu_in_flight && std::any_of(cgraph->nodes + i, cgraph->nodes + cgraph->n_nodes, reads)) {
        ggml_topk_gpu_await(ggml_topk_gpu_second_stream(ctx), ctx.stream());
        ggml_topk_gpu_preload(node, ggml_topk_gpu_second_stream(ctx));
        ggml_topk_gpu_in_flight = node;
    }
}

// Makes the copies of `node` if they have not started, or waits for those that it reads.
static void ggml_topk_gpu_settle_preload(ggml_backend_cuda_context & ctx, const ggml_tensor * node) {
    if (ggml_topk_preloads(node) && node != ggml_topk_gpu_in_flight) {
        ggml_topk_gpu_preload(node, ctx.stream());
    } else if (ggml_topk_gpu_in_flight && ggml_topk_lent_scratch(node, 0) == ggml_topk_gpu_in_flight) {
        ggml_topk_gpu_await(ctx.stream(), ggml_topk_gpu_second_stream(ctx));
        ggml_topk_gpu_in_flight = nullptr;
    }
}
