//! The glue's pure logic. `scripts/header` declares it for C++ in `rust.h`; it is no part of the C API.

#[path = "private/bits.rs"]
mod bits;
#[path = "private/pools.rs"]
mod pools;
#[path = "graph/route.rs"]
mod route;
#[path = "sampling/settled.rs"]
mod settled;
#[cfg(test)]
mod tests;

/// Items that C++ lends for a call, and that only it can make. As with a reference, it promises that they are valid, and
/// that nothing else refers to those that the call writes.
#[repr(C)]
pub struct Span<T> {
    data: *mut T,
    size: usize,
}

impl<T> std::ops::Deref for Span<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: its maker's promise.
        if self.size == 0 { &[] } else { unsafe { std::slice::from_raw_parts(self.data, self.size) } }
    }
}

impl<T> std::ops::DerefMut for Span<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: its maker's promise.
        if self.size == 0 { &mut [] } else { unsafe { std::slice::from_raw_parts_mut(self.data, self.size) } }
    }
}

/// False if `fill` panics, as it does on sizes that disagree. llama.cpp's own code then runs.
fn completes(fill: impl FnOnce()) -> bool {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(fill)).is_ok()
}
