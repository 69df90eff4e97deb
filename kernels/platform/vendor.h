// The vendor's runtime. HIP and MUSA have CUDA's names under their own prefix: GPU(Success) is hipSuccess.
#pragma once

#if defined(TOPK_HIP)
#include <hip/hip_runtime.h>

#include <hip/hip_fp16.h>
#define GPU(name) hip##name
using GpuProperties = hipDeviceProp_t;
#elif defined(TOPK_MUSA)
#include <musa_fp16.h>
#include <musa_runtime.h>
#define GPU(name) musa##name
using GpuProperties = musaDeviceProp;
#else
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#define TOPK_CUDA
#define GPU(name) cuda##name
using GpuProperties = cudaDeviceProp;
#endif

using GpuError = GPU(Error_t);
using GpuStream = GPU(Stream_t);
