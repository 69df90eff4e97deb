// The plain types that host and device code share.
#pragma once

#include "../abi.h"

namespace ggml_topk {

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using i32 = int32_t;
using i64 = int64_t;

// The widest load or store that a lane can make.
struct alignas(16) Vec128 {
    u32 word[4];
};

} // namespace ggml_topk
