//! What `runtime.rs` needs of MUSA, which has CUDA's signatures and constants.

use std::ffi::{c_char, c_int, c_uint, c_void};

pub type Status = c_int;
pub type Stream = *mut c_void;
pub type Executable = *mut c_void;
type Graph = *mut c_void;

pub const SUCCESS: Status = 0;
/// In the order of `Direction`.
pub const DIRECTIONS: [c_int; 3] = [1, 2, 3];
pub const STRICTEST: c_int = 0;

/// The start of `musaDeviceProp`, and several times the room that CUDA's takes for the rest.
#[repr(C)]
struct Properties {
    name: [u8; 256],
    rest: [u64; 1024],
}

unsafe extern "C" {
    #[link_name = "musaGetErrorString"]
    pub fn error_string(status: Status) -> *const c_char;
    #[link_name = "musaGetDeviceProperties"]
    fn properties(properties: *mut Properties, device: c_int) -> Status;
    #[link_name = "musaMemGetInfo"]
    pub fn memory_info(free: *mut usize, total: *mut usize) -> Status;
    #[link_name = "musaMalloc"]
    pub fn malloc(start: *mut *mut c_void, bytes: usize) -> Status;
    #[link_name = "musaFree"]
    pub fn free(start: *mut c_void) -> Status;
    #[link_name = "musaMemsetAsync"]
    pub fn fill(to: *mut c_void, byte: c_int, bytes: usize, stream: Stream) -> Status;
    #[link_name = "musaMemcpyAsync"]
    pub fn copy(to: *mut c_void, from: *const c_void, bytes: usize, way: c_int, stream: Stream) -> Status;
    #[link_name = "musaStreamCreateWithFlags"]
    pub fn stream_create(stream: *mut Stream, flags: c_uint) -> Status;
    #[link_name = "musaStreamDestroy"]
    pub fn stream_destroy(stream: Stream) -> Status;
    #[link_name = "musaStreamSynchronize"]
    pub fn synchronize(stream: Stream) -> Status;
    #[link_name = "musaStreamBeginCapture"]
    pub fn begin_capture(stream: Stream, mode: c_int) -> Status;
    #[link_name = "musaStreamEndCapture"]
    pub fn end_capture(stream: Stream, graph: *mut Graph) -> Status;
    #[link_name = "musaGraphInstantiate"]
    pub fn graph_instantiate(
        executable: *mut Executable,
        graph: Graph,
        failed_node: *mut c_void,
        log: *mut c_char,
        log_bytes: usize,
    ) -> Status;
    #[link_name = "musaGraphLaunch"]
    pub fn graph_launch(executable: Executable, stream: Stream) -> Status;
    #[link_name = "musaGraphDestroy"]
    pub fn graph_destroy(graph: Graph) -> Status;
    #[link_name = "musaGraphExecDestroy"]
    pub fn executable_destroy(executable: Executable) -> Status;
}

pub fn name() -> (Status, [u8; 256]) {
    let mut card = Properties { name: [0; 256], rest: [0; 1024] };
    // SAFETY: `Properties` is larger than what the runtime writes.
    (unsafe { properties(&mut card, 0) }, card.name)
}
