//! A real GPU, through `kernels/launch.cu`.

use super::Target;
use super::abi::{Device, Launch};
use crate::error::{Error, Result, Status, ensure};
use crate::exec::Exec;
// It finds and links the runtime that `launch.cu` calls.
#[cfg(topk_hip)]
use hip_sys as _;
use libc::{c_char, c_int, c_void};
use once_cell::sync::OnceCell;
use std::ffi::CStr;

/// Null, or one of the runtime's static strings.
#[repr(transparent)]
struct Outcome(*const c_char);

unsafe extern "C" {
    safe fn ggml_topk_gpu_current(ordinal: &mut c_int) -> Outcome;
    safe fn ggml_topk_gpu_describe(ordinal: c_int, device: &mut Device) -> Outcome;
    fn ggml_topk_gpu_launch(launch: &Launch, argument: *const c_void, stream: *mut c_void) -> Outcome;
    fn ggml_topk_gpu_copy(
        to: *mut u8,
        from: *const u8,
        bytes: usize,
        up: bool,
        stream: *mut c_void,
    ) -> Outcome;
}

impl Outcome {
    fn or(self, status: Status, what: &str) -> Result<()> {
        if self.0.is_null() {
            return Ok(());
        }
        // SAFETY: only `launch.cu` makes outcomes, from static strings.
        let cause = unsafe { CStr::from_ptr(self.0) }.to_string_lossy();
        Err(Error::new(status, format!("{what}: {cause}")))
    }
}

pub(super) struct Runtime;

impl Target for Runtime {
    fn device(&self) -> Result<Device> {
        // The query takes far longer than a launch.
        static KNOWN: [OnceCell<Device>; 64] = [const { OnceCell::new() }; 64];

        let mut ordinal = 0;
        ggml_topk_gpu_current(&mut ordinal).or(Status::NoDevice, "there is no usable GPU")?;
        let describe = || {
            let mut device = Device::default();
            ggml_topk_gpu_describe(ordinal, &mut device)
                .or(Status::NoDevice, "this build cannot use the GPU")?;
            Ok(device)
        };
        let known = KNOWN.get(ordinal as usize);
        let device = known.map_or_else(describe, |known| known.get_or_try_init(describe).copied())?;
        let served = device.max_threads > 0;
        ensure!(served, Unsupported, "this GPU has warps of {} lanes, which no kernel serves", device.warp);
        Ok(device)
    }

    unsafe fn launch(&self, launch: &Launch, argument: *const c_void, exec: &Exec) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { ggml_topk_gpu_launch(launch, argument, exec.stream) }.or(Status::Device, "the launch failed")
    }

    unsafe fn copy(&self, to: *mut u8, from: *const u8, bytes: usize, up: bool, exec: &Exec) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { ggml_topk_gpu_copy(to, from, bytes, up, exec.stream) }.or(Status::Device, "the GPU failed")
    }
}
