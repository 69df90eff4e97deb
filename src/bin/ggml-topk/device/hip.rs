//! What `runtime.rs` needs of HIP.

use hip_sys::hiprt::hipDeviceGetName;
use hip_sys::hiprt::hipMemcpyKind::{
    self, hipMemcpyDeviceToDevice, hipMemcpyDeviceToHost, hipMemcpyHostToDevice,
};
pub use hip_sys::hiprt::{
    hipError_t as Status, hipFree as free, hipGetErrorString as error_string,
    hipGraphDestroy as graph_destroy, hipGraphExec_t as Executable,
    hipGraphExecDestroy as executable_destroy, hipGraphInstantiate as graph_instantiate,
    hipGraphLaunch as graph_launch, hipHostFree as host_free, hipHostMalloc as host_malloc,
    hipMalloc as malloc, hipMemGetInfo as memory_info, hipMemcpyAsync as copy, hipMemsetAsync as fill,
    hipStream_t as Stream, hipStreamBeginCapture as begin_capture,
    hipStreamCaptureMode::hipStreamCaptureModeGlobal as STRICTEST, hipStreamCreateWithFlags as stream_create,
    hipStreamDestroy as stream_destroy, hipStreamEndCapture as end_capture,
    hipStreamSynchronize as synchronize,
};

/// In the order of `Direction`.
pub const DIRECTIONS: [hipMemcpyKind; 3] =
    [hipMemcpyHostToDevice, hipMemcpyDeviceToHost, hipMemcpyDeviceToDevice];
/// `hipHostMallocMapped`.
pub const MAPPED: u32 = 2;
pub const SUCCESS: Status = Status::hipSuccess;

pub fn name() -> (Status, [u8; 256]) {
    let mut name = [0; 256];
    // SAFETY: it writes no more than it is told.
    (unsafe { hipDeviceGetName(name.as_mut_ptr().cast(), 255, 0) }, name)
}
