// Top-k by CUB's DeviceTopK, a row at a time. It selects among ranks, which are distinct, so ties hold.
#pragma once

#include "sorted.h"

#include <cub/device/device_topk.cuh>
#include <cuda/iterator>

#include <algorithm>
#include <utility>

namespace ggml_topk {
namespace {

// The best ranks of the earlier chunks, then those of the cells from `begin` on.
template <class Type> struct ChunkRanks {
    Call call;
    const Rank* carry;
    u32 row_in_launch, carried, begin;

    __device__ Rank operator()(u32 i) const {
        if (i < carried) return carry[i];
        const Row<Type> row(call, row_in_launch);
        const u32 index = begin + (i - carried);
        return index < row.length ? rank_of(row.key(index), index) : 0;
    }
};

template <class Type> TOPK_KERNEL topk_cub_finish(const Call call, u32 row_in_launch, Rank* ranks) {
    const Row<Type> row(call, row_in_launch);
    sort_best_first(ranks, call.k);
    emit_sorted(row, ranks, call);
}

// The scratch holds two arrays of k ranks, which take turns as the carry, and then CUB's own storage.
template <class Type> cudaError_t run_cub(const Launch& launch, const Call& call, cudaStream_t scan) {
    namespace execution = cuda::execution;
    const auto env = cuda::std::execution::env{
        cuda::stream_ref{scan},
        execution::require(execution::determinism::not_guaranteed, execution::output_ordering::unsorted)};
    Rank* best = reinterpret_cast<Rank*>(call.scratch);
    Rank* carry = best + call.k;
    void* storage = carry + call.k;
    size_t storage_size = call.scratch_size - 2 * sizeof(Rank) * call.k;

    for (u32 row = 0; row < call.rows; ++row) {
        for (u32 begin = 0, carried = 0; begin < call.cols; carried = call.k) {
            const u32 count = std::min(call.layout.capacity - carried, call.cols - begin);
            std::swap(best, carry);
            const auto ranks = cuda::make_transform_iterator(
                cuda::make_counting_iterator(0u), ChunkRanks<Type>{call, carry, row, carried, begin});
            const cudaError_t error =
                cub::DeviceTopK::MaxKeys(storage, storage_size, ranks, best, carried + count, call.k, env);
            if (error != cudaSuccess) return error;
            begin += count;
        }
        void* arguments[] = {const_cast<Call*>(&call), &row, &best};
        const cudaError_t error =
            cudaLaunchKernel(topk_cub_finish<Type>, 1, launch.threads, arguments, 0, scan);
        if (error != cudaSuccess) return error;
    }
    return cudaSuccess;
}

} // namespace
} // namespace ggml_topk
