// Describes the device and turns a plan into launches. It decides nothing. Each function returns null, or the
// runtime's message.

#include "kernels.h"
#include "platform/runtime.h"
#if defined(TOPK_CUB)
#include "topk/cub.h"
#endif

#include <algorithm>

namespace ggml_topk {
namespace {

const char* report(GpuError error) {
    if (error == GPU(Success)) return nullptr;
    // The caller hears of it from us; left pending, it would fail the host's next check as well.
    (void)GPU(GetLastError)();
    return GPU(GetErrorString)(error);
}

} // namespace

extern "C" const char* ggml_topk_gpu_current(int* ordinal) { return report(GPU(GetDevice)(ordinal)); }

// A card whose warp width the kernels lack gets that width, and no threads.
extern "C" const char* ggml_topk_gpu_describe(int ordinal, Device* device) {
    GpuProperties card;
    if (const char* error = report(GPU(GetDeviceProperties)(&card, ordinal))) return error;
    device->warp = card.warpSize;
    if (device->warp > WIDEST_WARP) return nullptr;
    device->sms = card.multiProcessorCount;
    device->max_threads = std::min(u32(card.maxThreadsPerBlock), BLOCK_LIMIT);
    device->max_blocks = card.maxGridSize[0];
    return report(describe_limits(card, *device));
}

extern "C" const char* ggml_topk_gpu_launch(const Launch* launch, const void* argument, GpuStream stream) {
#if defined(TOPK_CUB)
    if (launch->kernel == Kernel::cub) {
        const Call& call = *static_cast<const Call*>(argument);
        return with_type(launch->format,
                         [&](auto type) { return report(run_cub<decltype(type)>(*launch, call, stream)); });
    }
#endif
    return with_kernel(*launch, [&](auto kernel) { return report(run(kernel, *launch, argument, stream)); });
}

extern "C" const char* ggml_topk_gpu_copy(void* to, const void* from, size_t bytes, bool up, GpuStream stream) {
    const auto way = up ? GPU(MemcpyHostToDevice) : GPU(MemcpyDeviceToHost);
    if (const char* error = report(GPU(MemcpyAsync)(to, from, bytes, way, stream))) return error;
    return report(GPU(StreamSynchronize)(stream));
}

} // namespace ggml_topk
