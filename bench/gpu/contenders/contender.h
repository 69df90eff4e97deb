// What `entrants.py` calls. Each contender is a shared library of its own, so that versions of CCCL never meet.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

struct Call {
    void * input;
    int32_t * indices;
    void * scratch;  // starts as zeros
    size_t scratch_size;
    cudaStream_t stream;
    int64_t row_bytes;  // only ours gets rows that are not packed
    int32_t rows, cols, k;
    int32_t type;     // a GGML_TOPK_TYPE_*; only ours gets anything but f32
    int32_t setting;  // one of the contender's ways to run
};

// A contender queues one top-k, and returns the bytes of scratch that it uses, or one of these.
constexpr int64_t NOT_APPLICABLE = -1;
constexpr int64_t FAILED = -2;

#define EXPORTED extern "C" __attribute__((visibility("default")))
#define CONTENDER(name) EXPORTED int64_t name(const Call & call)

inline int64_t launched(cudaError_t status, size_t scratch) {
    const cudaError_t last = cudaGetLastError();
    return status == cudaSuccess && last == cudaSuccess ? int64_t(scratch) : FAILED;
}
