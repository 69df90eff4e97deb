//! The numbers of the C API. They are plain integers, so that a stray one is refused and not trusted.

/// `GGML_TOPK_OK` or a `GGML_TOPK_ERROR_*`.
pub type ggml_topk_status = i32;

/// The call succeeded.
pub const GGML_TOPK_OK: ggml_topk_status = 0;
/// A size, stride, enumerator or flag is out of range.
pub const GGML_TOPK_ERROR_INVALID_ARGUMENT: ggml_topk_status = 1;
/// A required pointer is null.
pub const GGML_TOPK_ERROR_NULL_POINTER: ggml_topk_status = 2;
/// A pointer or stride is not a multiple of its element's alignment.
pub const GGML_TOPK_ERROR_MISALIGNED: ggml_topk_status = 3;
/// A buffer's extent does not fit the address space.
pub const GGML_TOPK_ERROR_OVERFLOW: ggml_topk_status = 4;
/// A buffer that is written shares bytes with another.
pub const GGML_TOPK_ERROR_OVERLAP: ggml_topk_status = 5;
/// The scratch is smaller than the query's answer.
pub const GGML_TOPK_ERROR_SCRATCH_TOO_SMALL: ggml_topk_status = 6;
/// The backend or algorithm was not compiled in.
pub const GGML_TOPK_ERROR_NOT_BUILT: ggml_topk_status = 7;
/// The request is valid, but this version or this device cannot serve it.
pub const GGML_TOPK_ERROR_UNSUPPORTED: ggml_topk_status = 8;
/// There is no usable GPU or driver.
pub const GGML_TOPK_ERROR_NO_DEVICE: ggml_topk_status = 9;
/// The GPU runtime reported an error.
pub const GGML_TOPK_ERROR_DEVICE: ggml_topk_status = 10;
/// A fault in this library.
pub const GGML_TOPK_ERROR_INTERNAL: ggml_topk_status = 11;

/// The host's processor.
pub const GGML_TOPK_BACKEND_CPU: u32 = 0;
/// The calling thread's current NVIDIA device.
pub const GGML_TOPK_BACKEND_CUDA: u32 = 1;
/// The calling thread's current AMD device.
pub const GGML_TOPK_BACKEND_HIP: u32 = 2;
/// The calling thread's current Moore Threads device.
pub const GGML_TOPK_BACKEND_MUSA: u32 = 3;
/// The GPU kernels on host memory, with 32 lanes a warp.
pub const GGML_TOPK_BACKEND_EMU32: u32 = 4;
/// The GPU kernels on host memory, with 64 lanes a warp.
pub const GGML_TOPK_BACKEND_EMU64: u32 = 5;

/// IEEE single precision.
pub const GGML_TOPK_TYPE_F32: u32 = 0;
/// IEEE half precision.
pub const GGML_TOPK_TYPE_F16: u32 = 1;
/// The upper half of a float.
pub const GGML_TOPK_TYPE_BF16: u32 = 2;

/// Whichever order is fastest. It may change from run to run.
pub const GGML_TOPK_ORDER_ANY: u32 = 0;
/// The ranking: best first.
pub const GGML_TOPK_ORDER_VALUE: u32 = 1;
/// Ascending index.
pub const GGML_TOPK_ORDER_INDEX: u32 = 2;

/// The fastest algorithm that was built, and the only choice on the CPU.
pub const GGML_TOPK_ALGO_AUTO: u32 = 0;
/// The tuned selection.
pub const GGML_TOPK_ALGO_RADIX: u32 = 1;
/// A portable sort.
pub const GGML_TOPK_ALGO_ARGSORT: u32 = 2;
/// CUB's DeviceTopK, a row at a time.
pub const GGML_TOPK_ALGO_CUB: u32 = 3;

/// Never launch thread block clusters, whose sizes a graph update leaves stale.
pub const GGML_TOPK_FLAG_NO_CLUSTERS: u32 = 1;
/// Never use programmatic dependent launch.
pub const GGML_TOPK_FLAG_NO_DEPENDENT_LAUNCH: u32 = 2;
/// Run the code for the capacity, however short a row's length is.
pub const GGML_TOPK_FLAG_PLAIN_ROUTE: u32 = 4;
/// Never use Hopper's warpgroup products.
pub const GGML_TOPK_FLAG_NO_WARPGROUPS: u32 = 8;
/// Use at most 99 KB of shared memory a block, as a consumer card has.
pub const GGML_TOPK_FLAG_SMALL_SHARED_MEMORY: u32 = 16;

/// The alignment that scratch must have.
pub const GGML_TOPK_SCRATCH_ALIGNMENT: u32 = 16;
