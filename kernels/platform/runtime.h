// What the host asks of each vendor's runtime: a card's limits, and a launch.
#pragma once

#include "platform.h"

#include <algorithm>
#include <string_view>

namespace ggml_topk {
namespace {

// Compiled like the others, so it tells which architecture's code the driver picks, if there is any. Only its
// largest block can tell sm_90a from sm_90. It votes, because HIP's votes take static shared memory, which no
// kernel has otherwise.
constexpr int WARPGROUP_PROBE = 256;
#if defined(TOPK_HAS_WGMMA)
#define TOPK_PROBE_THREADS WARPGROUP_PROBE
#else
#define TOPK_PROBE_THREADS (WARPGROUP_PROBE / 2)
#endif
__global__ __launch_bounds__(TOPK_PROBE_THREADS) void topk_probe() { opaque(block_any(thread_index())); }

#if defined(TOPK_HIP)
// HIP has no portable code, so a card's own target is what runs.
MmaKind mma_of(std::string_view target) {
    const auto is = [&](std::string_view start) { return target.substr(0, start.size()) == start; };
    if (is("gfx110") || is("gfx115")) return MmaKind::rdna3;
    if (is("gfx120")) return MmaKind::rdna4;
    return is("gfx908") || is("gfx90a") || is("gfx94") || is("gfx95") ? MmaKind::cdna : MmaKind::none;
}
#endif

GpuError describe_limits(const GpuProperties& card, Device& device) {
    GPU(FuncAttributes) code;
    if (const GpuError error = GPU(FuncGetAttributes)(&code, reinterpret_cast<const void*>(topk_probe)))
        return error;
#if defined(TOPK_CUDA)
    device.shared_per_block = u32(card.sharedMemPerBlockOptin);
    // The code decides, not the card: older PTX runs on a new card, but does not wait.
    device.dependent_launch = code.ptxVersion >= 90;
    device.mma = code.maxThreadsPerBlock == WARPGROUP_PROBE ? MmaKind::hopper
                 : code.ptxVersion >= 80                    ? MmaKind::ampere
                 : code.ptxVersion >= 75                    ? MmaKind::turing
                                                            : MmaKind::none;
#else
    device.shared_per_block = u32(card.sharedMemPerBlock - code.sharedSizeBytes);
#endif
#if defined(TOPK_HIP)
    device.mma = mma_of(card.gcnArchName);
    // HIP counts a grid's threads, not its blocks, in 32 bits.
    device.max_blocks = std::min(device.max_blocks, UINT32_MAX / device.max_threads);
#endif
    return GPU(Success);
}

#if defined(TOPK_CUDA)
constexpr u32 SHARED_WITHOUT_ASKING = 48 << 10;

cudaError_t allow_all_shared_memory(const void* kernel) {
    int device, bytes;
    if (const cudaError_t error = cudaGetDevice(&device)) return error;
    if (const cudaError_t error =
            cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device))
        return error;
    // Always the same limit, so threads that race here agree.
    return cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes);
}

template <class Argument>
cudaError_t run(void (*entry)(Argument), const Launch& launch, const void* argument, cudaStream_t stream) {
    const void* kernel = reinterpret_cast<const void*>(entry);
    void* arguments[] = {const_cast<void*>(argument)};
    if (launch.shared_bytes > SHARED_WITHOUT_ASKING) {
        if (const cudaError_t error = allow_all_shared_memory(kernel)) return error;
    }
#if CUDART_VERSION >= 12030
    if (launch.dependent) {
        cudaLaunchAttribute early = {};
        early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
        early.val.programmaticStreamSerializationAllowed = 1;
        const cudaLaunchConfig_t config = {launch.blocks, launch.threads, launch.shared_bytes,
                                           stream,        &early,         1};
        return cudaLaunchKernelExC(&config, kernel, arguments);
    }
#endif
    return cudaLaunchKernel(kernel, launch.blocks, launch.threads, arguments, launch.shared_bytes, stream);
}
#else
template <class Argument>
GpuError run(void (*kernel)(Argument), const Launch& launch, const void* argument, GpuStream stream) {
    kernel<<<launch.blocks, launch.threads, launch.shared_bytes, stream>>>(
        *static_cast<const Argument*>(argument));
    return GPU(GetLastError)();
}
#endif

} // namespace
} // namespace ggml_topk
