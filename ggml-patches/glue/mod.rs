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

/// Items that C++ lends for a call.
#[repr(C)]
pub struct Span<T> {
    data: *mut T,
    size: usize,
}

impl<T> Span<T> {
    /// # Safety
    /// Unless it is empty, the span is readable for `'a`.
    unsafe fn items<'a>(&self) -> &'a [T] {
        // SAFETY: the caller's promise.
        if self.size == 0 { &[] } else { unsafe { std::slice::from_raw_parts(self.data, self.size) } }
    }

    /// # Safety
    /// Unless it is empty, the span is writable for `'a`, and nothing else refers to it.
    unsafe fn items_mut<'a>(&self) -> &'a mut [T] {
        // SAFETY: the caller's promise.
        if self.size == 0 { &mut [] } else { unsafe { std::slice::from_raw_parts_mut(self.data, self.size) } }
    }
}

/// False if `fill` panics, as it does on sizes that disagree. llama.cpp's own code then runs.
fn completes(fill: impl FnOnce()) -> bool {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(fill)).is_ok()
}
