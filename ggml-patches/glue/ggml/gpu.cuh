// The library on ggml's stream, with scratch from the compute buffer or from ggml's pool. Part of ggml-cuda.cu.
#pragma once

#include "glue/ggml/preload.cuh"

#include <mutex>

#if __has_include("ggml-cuda/graph.cuh")
#include "ggml-cuda/graph.cuh"
#endif

#if defined(GGML_USE_HIP)
#define GGML_TOPK_BACKEND_GPU GGML_TOPK_BACKEND_HIP
#elif defined(GGML_USE_MUSA)
#define GGML_TOPK_BACKEND_GPU GGML_TOPK_BACKEND_MUSA
#else
#define GGML_TOPK_BACKEND_GPU GGML_TOPK_BACKEND_CUDA
#endif

static ggml_topk_exec ggml_topk_gpu_exec() {
    ggml_topk_exec exec = ggml_topk_exec_on(GGML_TOPK_BACKEND_GPU);
    exec.flags = (uint32_t) ggml_topk_setting_flags.get();
#if defined(USE_CUDA_GRAPH) && !defined(USE_CUDA_GRAPH_CLUSTER_CHECK)
    // this ggml updates its graphs in place, which leaves cluster sizes stale
    exec.flags |= GGML_TOPK_FLAG_NO_CLUSTERS;
#endif
#ifdef GGML_CUDA_USE_PDL
    static const bool use_pdl = getenv("GGML_CUDA_PDL") == nullptr || atoi(getenv("GGML_CUDA_PDL")) != 0;
#else
    const bool use_pdl = false;
#endif
    exec.flags |= use_pdl ? 0 : GGML_TOPK_FLAG_NO_DEPENDENT_LAUNCH;
    return exec;
}

// For each device, a bit for each op that has failed its self-test there.
static std::atomic<uint32_t> ggml_topk_gpu_failed[GGML_CUDA_MAX_DEVICES];

// Makes `device` the current one, and tests `op` on it the first time. This is asked while graphs are planned, and
// never while one is captured. A card that is too full for the test is trusted.
static bool ggml_topk_gpu_passes(int device, uint32_t op) {
    static const char * const NAMES[] = { "top-k", "drafting", "sampling", "the indexer", "attention", "gather", "the cache in host memory" };
    static std::once_flag     tested[GGML_CUDA_MAX_DEVICES][std::size(NAMES)];

    ggml_cuda_set_device(device);
    std::call_once(tested[device][op], [&] {
        ggml_topk_exec exec = ggml_topk_gpu_exec();
        exec.stream       = cudaStreamPerThread;
        exec.scratch_size = GGML_TOPK_SELF_TEST_BYTES;
        if (cudaMalloc(&exec.scratch, exec.scratch_size) == cudaSuccess) {
            if (ggml_topk_self_test(op, &exec) == GGML_TOPK_ERROR_DEVICE) {
                ggml_topk_gpu_failed[device] |= 1u << op;
                GGML_LOG_WARN("ggml-topk: %s failed its test on " GGML_CUDA_NAME "%d, and is left to ggml: %s\n", NAMES[op], device, ggml_topk_last_error());
            }
            (void) cudaFree(exec.scratch);
        }
        (void) cudaGetLastError();
    });
    return !(ggml_topk_gpu_failed[device] >> op & 1);
}

// Beyond the fused nodes, this admits the long rows that ggml before 1.0.0 declines on MUSA and on CUDA without CUB.
template <typename DeviceContext>
static bool ggml_topk_gpu_supports(ggml_backend_dev_t device, const ggml_tensor * node) {
    // as in ggml's own check, a source that lies on another of this backend's GPUs rules the node out
    const auto is_elsewhere = [&](const ggml_tensor * source) {
        ggml_backend_buffer_type_t buft = source && source->buffer ? ggml_backend_buffer_get_type(source->buffer) : nullptr;
        ggml_backend_dev_t         home = buft && !ggml_backend_buft_is_host(buft) ? ggml_backend_buft_get_device(buft) : nullptr;
        return home && home != device && ggml_backend_dev_backend_reg(home) == ggml_backend_dev_backend_reg(device);
    };
    const int ordinal = ((const DeviceContext *) device->context)->device;
    if (node->op == GGML_OP_ARGSORT && ggml_topk_enabled()) {
        ggml_topk_gpu_passes(ordinal, GGML_TOPK_OP_TOP_K); // it may be fused with a view later
    }
    return ggml_topk_visit(node, [&](const auto & desc, auto scratch_size, auto, uint32_t op) {
        if (std::any_of(std::begin(node->src), std::end(node->src), is_elsewhere)) {
            return false;
        }
        ggml_cuda_set_device(ordinal);
        ggml_topk_exec exec = ggml_topk_gpu_exec();
        return ggml_topk_preferred(desc, exec) && scratch_size(&desc, &exec, &exec.scratch_size) == GGML_TOPK_OK &&
               ggml_topk_gpu_passes(ordinal, op);
    });
}

template <typename DeviceContext>
static ggml_topk_mapping ggml_topk_gpu_map([[maybe_unused]] ggml_backend_dev_t device, [[maybe_unused]] size_t size) {
    // MUSA has no mapped memory, and older releases of ggml do not name HIP's.
#if !defined(GGML_USE_MUSA) && (!defined(GGML_USE_HIP) || defined(cudaHostAllocMapped))
    if (getenv("GGML_CUDA_NO_PINNED") || !ggml_topk_gpu_passes(((const DeviceContext *) device->context)->device, GGML_TOPK_OP_HOST_CACHE)) {
        return {};
    }
    ggml_topk_mapping memory = { nullptr, nullptr, [](void * host) { CUDA_CHECK(cudaFreeHost(host)); } };
    if (cudaHostAlloc(&memory.host, size, cudaHostAllocMapped | cudaHostAllocPortable) == cudaSuccess) {
        if (cudaHostGetDevicePointer(&memory.device, memory.host, 0) == cudaSuccess) {
            return memory;
        }
        memory.free(memory.host);
    }
    (void) cudaGetLastError();
#endif
    return {};
}

template <typename DeviceContext>
static uint32_t ggml_topk_gpu_mma(ggml_backend_dev_t device) {
    ggml_cuda_set_device(((const DeviceContext *) device->context)->device);
    const ggml_topk_exec exec = ggml_topk_gpu_exec();
    uint32_t             mma;
    return ggml_topk_mma(&exec, &mma) == GGML_TOPK_OK ? mma : GGML_TOPK_MMA_NONE;
}

template <typename DeviceContext>
static void * ggml_topk_gpu_proc_address(const char * name, bool (*supports_op)(ggml_backend_dev_t, const ggml_tensor *)) {
    static ggml_topk_backend_i methods = { supports_op, ggml_topk_gpu_map<DeviceContext>, ggml_topk_gpu_mma<DeviceContext> };
    return ggml_topk_proc_address(name, methods);
}

template <typename Desc, typename Query, typename Entry>
static bool ggml_topk_gpu_queue(
        ggml_backend_cuda_context & ctx, const Desc & desc, Query scratch_size, Entry entry, uint32_t op, const ggml_tensor * node) {
    ggml_topk_exec exec = ggml_topk_gpu_exec();
    if (node->op != GGML_OP_CUSTOM && (!ggml_topk_preferred(desc, exec) || ggml_topk_gpu_failed[ctx.device] >> op & 1)) {
        return false;
    }
    ggml_cuda_pool_alloc<char> pooled(ctx.pool());
    ggml_topk_status status = scratch_size(&desc, &exec, &exec.scratch_size);
    if (status == GGML_TOPK_OK) {
        const ggml_tensor * lent = ggml_topk_lent_scratch(node, exec.scratch_size);
        exec.stream  = ctx.stream();
        exec.scratch = lent ? lent->data : exec.scratch_size > 0 ? pooled.alloc(exec.scratch_size) : nullptr;
        status       = entry(&desc, &exec);
    }
    if (ggml_topk_is_fatal(status, node)) {
        ggml_cuda_error(node->name, __func__, __FILE__, __LINE__, ggml_topk_last_error());
    }
    return ggml_topk_accepted(status, node->name);
}

// True if the library queued `node`.
static bool ggml_topk_gpu_compute(ggml_backend_cuda_context & ctx, const ggml_tensor * node) {
    ggml_topk_gpu_settle_preload(ctx, node);
    return ggml_topk_visit(node, [&](const auto & desc, auto scratch_size, auto entry, uint32_t op) {
        return ggml_topk_gpu_queue(ctx, desc, scratch_size, entry, op, node);
    });
}

// ggml_argsort_top_k is a descending argsort and a view of its first k columns. If nodes i and i + 1 are that, and
// nothing else reads the sort, computes just those columns and returns true.
static inline bool ggml_topk_gpu_argsort_top_k(ggml_backend_cuda_context & ctx, const ggml_cgraph * cgraph, int i) {
    const ggml_op ops[]  = { GGML_OP_ARGSORT, GGML_OP_VIEW };
    const int     output = i + 1;
    if (cgraph->nodes[i]->op != GGML_OP_ARGSORT || !ggml_can_fuse_subgraph(cgraph, i, 2, ops, &output, 1)) {
        return false;
    }
    const ggml_tensor * sort = cgraph->nodes[i];
    const ggml_tensor * view = cgraph->nodes[i + 1];

    const bool descending    = ggml_get_op_params_i32(sort, 0) == GGML_SORT_ORDER_DESC && ggml_topk_has_only(sort, 1, 1);
    const bool first_columns = view->src[0] == sort && view->data == sort->data && ggml_are_same_stride(view, sort) &&
                               view->ne[1] == sort->ne[1] && view->ne[2] == sort->ne[2] && view->ne[3] == sort->ne[3];
    // selecting most of a row and then sorting it saves nothing, and the library sorts many winners slowly
    const bool few_winners   = 2*view->ne[0] <= sort->ne[0] && view->ne[0] <= 4096;

    const auto desc = ggml_topk_describe_top_k(sort->src[0], view, GGML_TOPK_ORDER_VALUE);
    return descending && first_columns && few_winners && desc &&
           ggml_topk_gpu_queue(ctx, *desc, ggml_topk_scratch_size, ggml_backend_topk, GGML_TOPK_OP_TOP_K, view);
}
