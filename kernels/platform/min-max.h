// fmaxf and fminf that ignore every NaN. They hide the C library's from all kernels.
//
// AMD's instructions answer a signalling NaN with a NaN, and so lose a running maximum. Clang quiets the operands of
// v_max, but not those of the v_max3 that it makes of a chain. Any cell may be such a NaN, and value_of(NAN_KEY) is.
#pragma once

#if defined(TOPK_HIP) || defined(TOPK_EMULATED_WARP)
namespace ggml_topk {
namespace {

#if defined(TOPK_HIP)
// It costs nothing for the result of arithmetic.
TOPK_DEVICE float quiet(float value) { return __builtin_canonicalizef(value); }
TOPK_DEVICE float machine_max(float a, float b) { return ::fmaxf(a, b); }
TOPK_DEVICE float machine_min(float a, float b) { return ::fminf(a, b); }
#else
TOPK_DEVICE float quiet(float value) { return value == value ? value : NAN; }
TOPK_DEVICE bool signals(float value) { return value != value && !(bits_of(value) & 1 << 22); }
TOPK_DEVICE float machine_max(float a, float b) { return signals(a) || signals(b) ? NAN : ::fmaxf(a, b); }
TOPK_DEVICE float machine_min(float a, float b) { return signals(a) || signals(b) ? NAN : ::fminf(a, b); }
#endif

TOPK_DEVICE float fmaxf(float a, float b) { return machine_max(quiet(a), quiet(b)); }
TOPK_DEVICE float fminf(float a, float b) { return machine_min(quiet(a), quiet(b)); }

} // namespace
} // namespace ggml_topk
#endif
