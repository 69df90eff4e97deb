// The vendor's runtime. HIP and MUSA have CUDA's names under their own prefix: GPU(Success) is hipSuccess.
#pragma once

// A vendor's header may include windows.h, whose macros would replace std::min.
#if defined(_WIN32) && !defined(NOMINMAX)
#define NOMINMAX
#endif
// MSVC's INFINITY is a double that overflows a float, which nvcc reports at every use.
#if defined(_MSC_VER) && defined(__NVCC_DIAG_PRAGMA_SUPPORT__)
#pragma nv_diag_suppress 221
#endif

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
