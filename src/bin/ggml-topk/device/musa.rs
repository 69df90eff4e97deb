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
pub(super) struct Properties {
    name: [u8; 256],
    rest: [u64; 1024],
}

macro_rules! calls {
    ($($name:ident = $symbol:literal($($argument:ty),+) -> $result:ty;)+) => {
        unsafe extern "C" { $(#[link_name = $symbol] pub(super) fn $name($(_: $argument),+) -> $result;)+ }
    };
}

calls! {
    error_string = "musaGetErrorString"(Status) -> *const c_char;
    properties = "musaGetDeviceProperties"(*mut Properties, c_int) -> Status;
    memory_info = "musaMemGetInfo"(*mut usize, *mut usize) -> Status;
    malloc = "musaMalloc"(*mut *mut c_void, usize) -> Status;
    free = "musaFree"(*mut c_void) -> Status;
    fill = "musaMemsetAsync"(*mut c_void, c_int, usize, Stream) -> Status;
    copy = "musaMemcpyAsync"(*mut c_void, *const c_void, usize, c_int, Stream) -> Status;
    stream_create = "musaStreamCreateWithFlags"(*mut Stream, c_uint) -> Status;
    stream_destroy = "musaStreamDestroy"(Stream) -> Status;
    synchronize = "musaStreamSynchronize"(Stream) -> Status;
    begin_capture = "musaStreamBeginCapture"(Stream, c_int) -> Status;
    end_capture = "musaStreamEndCapture"(Stream, *mut Graph) -> Status;
    graph_instantiate = "musaGraphInstantiate"(*mut Executable, Graph, *mut c_void, *mut c_char, usize) -> Status;
    graph_launch = "musaGraphLaunch"(Executable, Stream) -> Status;
    graph_destroy = "musaGraphDestroy"(Graph) -> Status;
    executable_destroy = "musaGraphExecDestroy"(Executable) -> Status;
}

pub fn name() -> (Status, [u8; 256]) {
    let mut card = Properties { name: [0; 256], rest: [0; 1024] };
    // SAFETY: `Properties` is larger than what the runtime writes.
    (unsafe { properties(&mut card, 0) }, card.name)
}
