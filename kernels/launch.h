// What the planner hands to the kernels. `src/plan/abi.rs` has the same structs in Rust.
#pragma once

#include <stdint.h>

namespace ggml_topk {

using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using i32 = int32_t;
using i64 = int64_t;

// The widest load or store that a lane can make.
struct alignas(16) Quad {
    u32 word[4];
};

enum class Format : u32 { f32, f16, bf16 };
enum class Order : u32 { any, value, index };
enum class Kernel : u32 {
    lanes,
    resident,
    rows,
    split,
    merge,
    count,
    write,
    order,
    argsort,
    cub,
    draft_rows,
    draft_split,
    draft_merge,
    draft_finish,
    sample_rows,
    sample_merge,
    score_4,
    score_32,
    score_64,
    score_portable,
    carry
};

// The caller's memory. Strides are in bytes; `lengths` and `values` may be null.
struct Buffers {
    const char* input;
    i64 input_strides[3];
    const i32* lengths;
    char* indices;
    i64 indices_stride;
    char* values;
    i64 values_stride;
};

// How one launch divides its work and its memory. A kernel ignores the fields that it has no use for.
struct Layout {
    u32 resident;         // the longest row that is held in registers
    u32 bins;             // histogram bins: a power of two, at most four a thread
    u32 capacity;         // the candidates that the buffer holds
    u32 window_words;     // the bitmap of index order; none if the winners are sorted instead
    u32 mergers;          // the blocks that merge a row
    u32 parts;            // the blocks that share a row
    u32 parts_reciprocal; // 2^32 / parts, rounded up
    u32 piece_shift;      // they are dealt pieces of this many vectors, as a power of two
    u32 keep;             // the candidates that a part looks for
    u32 slot;             // the most that it may report
    u32 round;            // of a selection that takes a launch for each
};

struct Drafting {
    u64 scratch_offset;   // of the parts' sums, after their reports
    float twice_coldness; // 2 / T
    u32 whole_row;        // whether the sum is over the row, or over the winners
};

// `include/ggml-topk.h` explains these four.
struct SampleParams {
    i32 top_k;
    float top_p, min_p;
    i32 min_keep;
    float temperature, repeat_penalty, frequency_penalty, presence_penalty;
};

struct Pair {
    u32 id, word; // a bias or a count
};

struct Generator {
    u64 seed, step;
};

struct SampleBuffers {
    const char* input;
    i64 input_stride;
    const SampleParams* params;
    i64 params_stride;
    const Pair* biases;
    i64 biases_stride;
    const Pair* penalties;
    i64 penalties_stride;
    const float* uniforms;
    Generator* generators;
    i32 *tokens, *counts, *ids;
    float *logits, *probs;
};

struct Sampling {
    SampleBuffers buffers;
    u32 biases, penalties, listed;
    u32 most_wanted;   // the largest top-k that a shortlist serves; 0 if there is no shortlist
    u32 few_wanted;    // its length for any other row
    u32 filter_words;  // for the tokens that a pair names
    u32 shared_offset; // the end of the workspace
};

// The one argument of every kernel but the indexer's.
struct Call {
    Buffers buffers;
    u64 extents[2]; // the two inner dimensions of the rows
    u64 first_row, rows;
    char* scratch;
    u64 scratch_size;
    u32 cols, k;
    Order order;
    Layout layout;
    Drafting drafting;
    Sampling sampling;
};

struct Launch {
    Kernel kernel;
    Format format;
    u32 blocks, threads, shared_bytes;
    u32 dependent; // may start before the stream's previous kernel ends
};

// What the planner knows of a device.
struct Device {
    u32 warp, multiprocessors, max_threads, max_blocks;
    u32 shared_per_block;
    u32 dependent_launch, tensor_cores;
};

static_assert(sizeof(Call) == 344 && sizeof(Launch) == 24 && sizeof(Device) == 28, "see src/plan/abi.rs");

// The arms that depend on the data. The emulator counts them, so that tests can show that each one ran.
enum class Arm : u32 {
    whole_row,
    resident,
    stream,
    merge,
    refill,
    retry,
    trim,
    repair,
    below_window,
    tied_keys,
    direct_count,
    shortcut,
    count
};

} // namespace ggml_topk
