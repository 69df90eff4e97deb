// ggml-topk: fast, exact, low-memory top-k. Generated from ffi/ by scripts/header: do not edit.
//
// The C API. Every op is called in the same four steps:
//
// 1. Its `_desc_init` fills a descriptor of `size` bytes for packed arrays, and leaves the buffers null. If it fails,
//    it sets `desc->size` to 0, and every call refuses the descriptor.
// 2. You set the buffers, and any size, stride or option that differs.
// 3. Its `_scratch_size` stores in `bytes` the scratch that the call needs on the device that a `ggml_topk_exec`
//    names. It needs no buffers, strides, stream or scratch yet.
// 4. You give the `ggml_topk_exec` that scratch, and call the op.
//
// A GPU call only queues work on the stream: it never allocates or synchronises, and may be captured in a graph. A
// refused call writes nothing, and `ggml_topk_last_error` names the cause. Enumerators are plain integers, so that a
// stray one is refused and not trusted.
//
// # Safety
// Each pointer that a function takes is null or valid. The buffers and the scratch of a call have the stated extents,
// in the backend's memory, until the work is done.

#ifndef GGML_TOPK_H
#define GGML_TOPK_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

// ==== Statuses.

// `GGML_TOPK_OK` or a `GGML_TOPK_ERROR_*`.
typedef int32_t ggml_topk_status;

// The call succeeded.
#define GGML_TOPK_OK 0

// A size, stride, enumerator or flag is out of range.
#define GGML_TOPK_ERROR_INVALID_ARGUMENT 1
// A required pointer is null.
#define GGML_TOPK_ERROR_NULL_POINTER 2
// A pointer or stride is not a multiple of its element's alignment.
#define GGML_TOPK_ERROR_MISALIGNED 3
// A buffer's extent does not fit the address space.
#define GGML_TOPK_ERROR_OVERFLOW 4
// A buffer that is written shares bytes with another.
#define GGML_TOPK_ERROR_OVERLAP 5
// The scratch is smaller than the query's answer.
#define GGML_TOPK_ERROR_SCRATCH_TOO_SMALL 6
// The backend or algorithm was not compiled in.
#define GGML_TOPK_ERROR_NOT_BUILT 7
// The request is valid, but this version or this device cannot serve it.
#define GGML_TOPK_ERROR_UNSUPPORTED 8
// There is no usable GPU or driver.
#define GGML_TOPK_ERROR_NO_DEVICE 9
// The GPU runtime reported an error.
#define GGML_TOPK_ERROR_DEVICE 10
// A fault in this library.
#define GGML_TOPK_ERROR_INTERNAL 11

// Names the cause of this thread's last failed call; empty if none has failed. The string lives until the
// thread's next failure.
const char *ggml_topk_last_error(void);

// A static description of a status.
const char *ggml_topk_status_message(ggml_topk_status status);

// For inline code, such as that of ggml-topk-tensor.h: returns `status`, with a copy of `cause` as the last error.
ggml_topk_status ggml_topk_refuse(ggml_topk_status status, const char *cause);

// ==== Where a call runs.

// The host's processor.
#define GGML_TOPK_BACKEND_CPU 0
// The calling thread's current NVIDIA device.
#define GGML_TOPK_BACKEND_CUDA 1
// The calling thread's current AMD device.
#define GGML_TOPK_BACKEND_HIP 2
// The calling thread's current Moore Threads device.
#define GGML_TOPK_BACKEND_MUSA 3
// The GPU kernels on host memory, with 32 lanes a warp.
#define GGML_TOPK_BACKEND_EMU32 4
// The GPU kernels on host memory, with 64 lanes a warp.
#define GGML_TOPK_BACKEND_EMU64 5

// Never launch thread block clusters, whose sizes a graph update leaves stale.
#define GGML_TOPK_FLAG_NO_CLUSTERS 1
// Never use programmatic dependent launch.
#define GGML_TOPK_FLAG_NO_DEPENDENT_LAUNCH 2
// Run the code for the capacity, however short a row's length is.
#define GGML_TOPK_FLAG_PLAIN_ROUTE 4
// Never use Hopper's warpgroup products.
#define GGML_TOPK_FLAG_NO_WARPGROUPS 8
// Use no more shared memory than a consumer card with the same MMA: 99 KB a block, 64 with Turing's and 48 with none.
#define GGML_TOPK_FLAG_SMALL_SHARED_MEMORY 16

// The alignment that scratch must have.
#define GGML_TOPK_SCRATCH_ALIGNMENT 16

// Where a call runs, and with what. Zero it and set `size`: that alone means the calling CPU thread.
typedef struct ggml_topk_exec {
    // `sizeof(ggml_topk_exec)`.
    uint32_t size;
    // A `GGML_TOPK_BACKEND_*`. Every buffer of the call is that backend's memory.
    uint32_t backend;
    // Any of `GGML_TOPK_FLAG_*`.
    uint32_t flags;
    // CPU, without workers: the most threads that the call may use. 0 means 1.
    uint32_t threads;
    // CPU: which of the `workers` is calling; ggml's `ith`.
    uint32_t worker;
    // CPU: if not 0, this many threads of the caller's make the same call, and share its work and its
    // scratch; ggml's `nth`. The output is whole when all have returned.
    uint32_t workers;
    // CPU, optional: returns once all workers have called it. With it, they can share a single row.
    void (*barrier)(void *argument);
    // What `barrier` is given.
    void *barrier_argument;
    // GPU: a stream of the current device, or null for the default stream.
    void *stream;
    // Working memory, aligned to `GGML_TOPK_SCRATCH_ALIGNMENT`. It may hold garbage, and keeps no state.
    // From Rust, a host backend's scratch and outputs must be initialised.
    void *scratch;
    // The bytes of `scratch`: at least what the scratch query answers.
    size_t scratch_size;
} ggml_topk_exec;

// ==== Strides, which are all in bytes.

// In place of a stride: that of a packed array, for the sizes that the descriptor has at the call. The inits use
// it, so any size may be set after them. It steps over the padding that an inner stride states.
#define GGML_TOPK_PACKED INT64_MAX

// ==== Top-k.

// IEEE single precision.
#define GGML_TOPK_TYPE_F32 0
// IEEE half precision.
#define GGML_TOPK_TYPE_F16 1
// The upper half of a float.
#define GGML_TOPK_TYPE_BF16 2

// Whichever order is fastest. It may change from run to run.
#define GGML_TOPK_ORDER_ANY 0
// The ranking: best first.
#define GGML_TOPK_ORDER_VALUE 1
// Ascending index.
#define GGML_TOPK_ORDER_INDEX 2

// The fastest algorithm that was built, and the only choice on the CPU.
#define GGML_TOPK_ALGO_AUTO 0
// The tuned selection.
#define GGML_TOPK_ALGO_RADIX 1
// A portable sort.
#define GGML_TOPK_ALGO_ARGSORT 2
// CUB's DeviceTopK, a row at a time.
#define GGML_TOPK_ALGO_CUB 3

// What to select.
typedef struct ggml_topk_desc {
    // `sizeof(ggml_topk_desc)`.
    uint32_t size;
    // A `GGML_TOPK_TYPE_*`: what `input` holds.
    uint32_t input_type;
    // A `GGML_TOPK_ORDER_*`.
    uint32_t order;
    // A `GGML_TOPK_ALGO_*`.
    uint32_t algo;
    // The winners of each row: from 1 to `cols`.
    int64_t k;
    // The adjacent cells of each row: at most 2^31 - 1.
    int64_t cols;
    // The rows along three dimensions, innermost first; ggml's `ne[1..3]`. A matrix has {rows, 1, 1}.
    int64_t rows[3];
    // The first cell.
    const void *input;
    // The stride of each dimension of `rows`; ggml's `nb[1..3]`.
    int64_t input_strides[3];
    // Optional: the length of each row, read when the work runs and clamped to 0..cols. Cells at or past it
    // are never read.
    const int32_t *lengths;
    // Receives k indices a row. A row with fewer than k cells is padded with -1.
    int32_t *indices;
    // From one row of `indices` to the next, through all three dimensions.
    int64_t indices_stride;
    // Optional: receives the winners' own values, padded with -inf.
    float *values;
    // From one row of `values` to the next.
    int64_t values_stride;
    // Optional: the first cell of each row, read and clamped as `lengths` is. A length counts from it, and the cells
    // before it are never read. Indices still count from the row's column 0.
    const int32_t *starts;
} ggml_topk_desc;

// Describes a matrix, whose winners may come in any order.
ggml_topk_status ggml_topk_desc_init(struct ggml_topk_desc *desc,
                                     size_t size,
                                     uint32_t input_type,
                                     int64_t rows,
                                     int64_t cols,
                                     int64_t k);

// The scratch of `ggml_backend_topk`.
ggml_topk_status ggml_topk_scratch_size(const struct ggml_topk_desc *desc, const ggml_topk_exec *exec, size_t *bytes);

// Selects the top k of each row: larger values first, equal values by lower index, NaN last.
ggml_topk_status ggml_backend_topk(const struct ggml_topk_desc *desc, const ggml_topk_exec *exec);

// ==== Draft: top-k with log-probabilities, for speculative decoding.

// Probabilities sum to 1 over the whole row.
#define GGML_TOPK_NORMALIZE_ROW 0
// Probabilities sum to 1 over the k winners, as in llama.cpp's drafting.
#define GGML_TOPK_NORMALIZE_WINNERS 1

// What to draft.
typedef struct ggml_topk_draft_desc {
    // `sizeof(ggml_topk_draft_desc)`.
    uint32_t size;
    // A `GGML_TOPK_TYPE_*`: what `input` holds.
    uint32_t input_type;
    // A `GGML_TOPK_NORMALIZE_*`.
    uint32_t normalize;
    // Divides the logits: a positive, normal number.
    float temperature;
    // The winners of each row: from 1 to `cols`.
    int64_t k;
    // The vocabulary: at most 2^31 - 1.
    int64_t cols;
    // The rows of logits.
    int64_t rows;
    // The first logit.
    const void *input;
    // From one row of `input` to the next.
    int64_t input_stride;
    // Receives k token ids a row, best first.
    int32_t *ids;
    // From one row of `ids` to the next.
    int64_t ids_stride;
    // Receives their natural log-probabilities.
    float *logprobs;
    // From one row of `logprobs` to the next.
    int64_t logprobs_stride;
} ggml_topk_draft_desc;

// Describes a draft at temperature 1, over the whole row.
ggml_topk_status ggml_topk_draft_desc_init(struct ggml_topk_draft_desc *desc,
                                           size_t size,
                                           uint32_t input_type,
                                           int64_t rows,
                                           int64_t cols,
                                           int64_t k);

// The scratch of `ggml_topk_draft`.
ggml_topk_status ggml_topk_draft_scratch_size(const struct ggml_topk_draft_desc *desc,
                                              const ggml_topk_exec *exec,
                                              size_t *bytes);

// Gives the top k of each row, best first, with their log-probabilities.
//
// NaN and -inf get -inf. If a row has +inf, those cells share all of its mass.
ggml_topk_status ggml_topk_draft(const struct ggml_topk_draft_desc *desc, const ggml_topk_exec *exec);

// ==== What the sampler reads for each row. These lie in the backend's memory, and are read when the work runs.

// One row's settings, with llama.cpp's meanings. `ggml_topk_sample_params_init` turns them all off.
typedef struct ggml_topk_sample_params {
    // Keeps the best k tokens. 0 or less is off.
    int32_t top_k;
    // Keeps the fewest tokens whose probability, at temperature 1, reaches p. 1 or more is off.
    float top_p;
    // Keeps the tokens that are at least p times as likely as the best, at temperature 1. 0 or less is off.
    float min_p;
    // Top-p and min-p keep at least this many tokens, and always one.
    int32_t min_keep;
    // Divides the logits before the draw. 0 or less is greedy.
    float temperature;
    // Divides a penalised token's positive logit, and multiplies any other. 1 and 0 are off.
    float repeat_penalty;
    // Is then subtracted, times the token's count.
    float frequency_penalty;
    // Is then subtracted once.
    float presence_penalty;
} ggml_topk_sample_params;

// A term to add to a logit; `llama_logit_bias` has the same layout.
typedef struct ggml_topk_bias {
    // Ignored if it is not a token of the row, so -1 pads a list.
    int32_t id;
    // -inf bans the token.
    float bias;
} ggml_topk_bias;

// A token to penalise.
typedef struct ggml_topk_penalty {
    // Ignored if it is not a token of the row, so -1 pads a list.
    int32_t id;
    // How often it has appeared. Ignored unless it is positive.
    int32_t count;
} ggml_topk_penalty;

// A place in a sequence of uniforms. Each call draws from it and adds one to `step`, so a graph does not
// repeat its draw.
typedef struct ggml_topk_generator {
    // Names the sequence.
    uint64_t seed;
    // The draws that were made.
    uint64_t step;
} ggml_topk_generator;

// ==== The sampler: bias, penalties, top-k, top-p, min-p, temperature and the draw.

// The fastest path.
#define GGML_TOPK_PATH_AUTO 0
// GPU: a block for each row, with no scratch. CPU: as `GGML_TOPK_PATH_AUTO`.
#define GGML_TOPK_PATH_ONE_BLOCK 1
// No shortcuts and no scratch. GPU: passes over the row by one block. CPU: a sort, which allocates.
#define GGML_TOPK_PATH_REFERENCE 2

// What to sample. A stride of 0 gives every row the same data. Outputs are packed.
typedef struct ggml_topk_sample_desc {
    // `sizeof(ggml_topk_sample_desc)`.
    uint32_t size;
    // A `GGML_TOPK_TYPE_*`: what `input` holds.
    uint32_t input_type;
    // A `GGML_TOPK_PATH_*`. Every path gives the same bytes.
    uint32_t path;
    // The slots a row of `ids`, `logits` and `probs`.
    int32_t listed;
    // The vocabulary: at most 2^31 - 1.
    int64_t cols;
    // The rows of logits.
    int64_t rows;
    // The first logit.
    const void *input;
    // From one row of `input` to the next.
    int64_t input_stride;
    // Each row's settings, read when the work runs.
    const ggml_topk_sample_params *params;
    // From one row's `params` to the next. With 0, all rows share one.
    int64_t params_stride;
    // Each row's biases, applied in their order.
    const ggml_topk_bias *biases;
    // The length of each row's `biases`: from 0 to 2^30.
    int64_t bias_count;
    // From one row's `biases` to the next. With 0, which the init leaves, all rows share one list.
    int64_t biases_stride;
    // Each row's tokens to penalise, after the biases and in their order.
    const ggml_topk_penalty *penalties;
    // The length of each row's `penalties`: from 0 to 2^30.
    int64_t penalty_count;
    // From one row's `penalties` to the next. With 0, which the init leaves, all rows share one list.
    int64_t penalties_stride;
    // A number from 0 to 1 for each row's draw; any other counts as the nearer end, and NaN as 0.
    // Set either this or `generators`.
    const float *uniforms;
    // A generator for each row, which the call advances.
    ggml_topk_generator *generators;
    // Receives each row's token, or -1 if no logit is above -inf.
    int32_t *tokens;
    // Optional: receives the number of each row's survivors.
    int32_t *counts;
    // Optional: receives the first `listed` survivors, best first, padded with -1.
    int32_t *ids;
    // Optional: receives their logits, after the temperature, padded with -inf.
    float *logits;
    // Optional: receives their probabilities in the draw, padded with 0.
    float *probs;
} ggml_topk_sample_desc;

// Describes rows with parameters of their own, no biases, no penalties and no list.
ggml_topk_status ggml_topk_sample_desc_init(struct ggml_topk_sample_desc *desc,
                                            size_t size,
                                            uint32_t input_type,
                                            int64_t rows,
                                            int64_t cols);

// Turns every stage off, at temperature 1. Start from this: a `top_p` or a `temperature` left at 0 keeps only the
// best token.
ggml_topk_status ggml_topk_sample_params_init(ggml_topk_sample_params *params);

// Refuses settings that hold a NaN, as the CPU backend does. A GPU call cannot see its settings, so check
// them here before they are copied to the device.
ggml_topk_status ggml_topk_sample_params_check(const ggml_topk_sample_params *params);

// The scratch of `ggml_topk_sample`.
ggml_topk_status ggml_topk_sample_scratch_size(const struct ggml_topk_sample_desc *desc,
                                               const ggml_topk_exec *exec,
                                               size_t *bytes);

// Draws a token from each row, as llama.cpp's CPU chain does: biases, penalties, top-k, top-p, min-p,
// temperature, draw. Every backend gives the same bytes.
//
// NaN and -inf never survive, and greedy leaves one survivor. The draw walks the survivors best first, or by
// id if top-k and top-p are both off.
ggml_topk_status ggml_topk_sample(const struct ggml_topk_sample_desc *desc, const ggml_topk_exec *exec);

// ==== How a KV cache is stored, for the indexer, attention and gather.

// The key types have ggml's numbers, so a tensor's `type` can be passed as it is.
#define GGML_TOPK_KEY_F32 0
// IEEE half precision.
#define GGML_TOPK_KEY_F16 1
// ggml's `block_q4_0`.
#define GGML_TOPK_KEY_Q4_0 2
// ggml's `block_q4_1`.
#define GGML_TOPK_KEY_Q4_1 3
// ggml's `block_q5_0`.
#define GGML_TOPK_KEY_Q5_0 6
// ggml's `block_q5_1`.
#define GGML_TOPK_KEY_Q5_1 7
// ggml's `block_q8_0`.
#define GGML_TOPK_KEY_Q8_0 8
// ggml's `block_iq4_nl`.
#define GGML_TOPK_KEY_IQ4_NL 20
// The upper half of a float.
#define GGML_TOPK_KEY_BF16 30
// Eight-bit floats, with four bits of exponent and no infinity.
#define GGML_TOPK_KEY_F8_E4M3 43

// ==== The indexer: scoring and selection in one call, for sparse attention.

// A pick whose score is -inf gets the index -1, in the slot where it stands.
#define GGML_TOPK_INDEXER_DROP_MASKED 1
// Selects nothing: `values` receives all `cols` scores of each row, with -inf where it sees no cell. It ignores
// `k`, `order` and `indices`, and needs scratch only with a `block_size` or `candidates`.
#define GGML_TOPK_INDEXER_ALL_SCORES 2
// Rounds nothing to half precision, and is far slower on a GPU.
#define GGML_TOPK_INDEXER_PORTABLE 4

// What to score and select. There is a row for each query of each stream, queries innermost.
typedef struct ggml_topk_indexer_desc {
    // `sizeof(ggml_topk_indexer_desc)`.
    uint32_t size;
    // A `GGML_TOPK_KEY_*`: what `keys` holds.
    uint32_t key_type;
    // A `GGML_TOPK_ORDER_*`.
    uint32_t order;
    // Any of `GGML_TOPK_INDEXER_*`.
    uint32_t options;
    // The picks of each row: from 1 to `cols`.
    int64_t k;
    // The cells of each stream: at most 2^31 - 1.
    int64_t cols;
    // The queries of each stream.
    int64_t queries;
    // Each has its own queries, keys and weights.
    int64_t streams;
    // The heads of each query: from 1 to 64.
    int64_t heads;
    // The adjacent values of a head and of a key: 64, 128 or 256. The init sets 128.
    int64_t head_size;
    // The most scratch that the call may ask for. 0 means 32 MB.
    uint64_t scratch_cap;
    // The first head. On a GPU, it and its strides are multiples of 16.
    const float *q;
    // Between heads, queries and streams; ggml's `nb[1]`, `nb[2]` and `nb[3]`.
    int64_t q_strides[3];
    // The first key. On a GPU, it and its strides are multiples of 16, or of 8 if it is quantised or
    // `f8_e4m3`, or of 4 if a key's own size is no multiple of 8.
    const void *keys;
    // Between cells and streams; ggml's `nb[2]` and `nb[3]`.
    int64_t key_strides[2];
    // One for each head.
    const float *weights;
    // Between queries and streams; ggml's `nb[1]` and `nb[3]`.
    int64_t weight_strides[2];
    // Optional: a half-precision term for each cell. Where it is -inf, so is the score.
    const void *mask;
    // Between queries and streams; ggml's `nb[1]` and `nb[3]`.
    int64_t mask_strides[2];
    // Stream s uses the mask of stream s modulo this; ggml's `ne[3]`. 0 means `streams`.
    int64_t mask_streams;
    // Optional: the length of each row, from its start. It is read when the work runs, and clamped to end within
    // `cols`. A row's mask is not read past its end, nor a stream's keys past the last end of its rows.
    const int32_t *lengths;
    // Receives k indices a row. A row that sees fewer than k cells is padded with -1.
    int32_t *indices;
    // From one row of `indices` to the next, through all streams.
    int64_t indices_stride;
    // Optional: receives the picks' scores, padded with -inf.
    float *values;
    // From one row of `values` to the next.
    int64_t values_stride;
    // Optional: the first cell that each row sees, read when the work runs and clamped to 0..cols. Indices still
    // count from the stream's cell 0.
    const int32_t *starts;
    // Optional: a row sees a cell only if bit `cell % 32` of word `cell / 32` is set. It may be combined with
    // `mask`, `starts` and `lengths`. With it, a score that would be NaN is -inf.
    const uint32_t *visible;
    // Between queries, or sequences, and between streams. `mask_streams` applies.
    int64_t visible_strides[2];
    // Optional: for each row, the row of its stream's `visible` that it uses in place of its own. The queries of a
    // sequence can so share their bits, and differ by their lengths.
    const int32_t *sequences;
    // The rows of `visible` in a stream, to which `sequences` is clamped. 0 without `sequences`.
    int64_t sequence_count;
    // Optional: a table for each stream. The key of a cell is number `cell % page_size` of the page
    // `pages[cell / page_size]`. With a stride of 0 between the streams' keys, they share their pages.
    const int32_t *pages;
    // From one stream's table to the next.
    int64_t pages_stride;
    // The keys of a page: a power of two. With 0 or 1 the table is a list of rows, as for `ggml_get_rows`.
    int64_t page_size;
    // From one page of `keys` to the next. 0 means `page_size` times the stride between cells.
    int64_t page_stride;
    // The pages that `keys` holds, to which the table's entries are clamped. 0 without `pages`.
    int64_t page_count;
    // Optional: a scale for each key, which is not negative. It is found through `pages` as the key is.
    const float *key_scales;
    // Between cells, streams and pages. The last may be 0, as `page_stride` may.
    int64_t key_scale_strides[3];
    // With `GGML_TOPK_INDEXER_ALL_SCORES`, `values` receives only the best score of each block of this many cells: a
    // power of two from 4 to 128. The last block may be shorter, and NaN counts as -inf. 0 means no blocks.
    int64_t block_size;
    // Optional: `candidate_count` blocks for each row, packed, outside which it sees no cell. Block b has the
    // `candidate_size` cells from b x `candidate_size` on, and one that is out of range has none. They count as `visible` does.
    const int32_t *candidates;
    // The blocks of each row.
    int64_t candidate_count;
    // 0 without `candidates`.
    int64_t candidate_size;
} ggml_topk_indexer_desc;

// Describes one stream with heads of 128, whose picks may come in any order.
ggml_topk_status ggml_topk_indexer_desc_init(struct ggml_topk_indexer_desc *desc,
                                             size_t size,
                                             uint32_t key_type,
                                             int64_t heads,
                                             int64_t queries,
                                             int64_t cols,
                                             int64_t k);

// Succeeds if `ggml_topk_indexer` serves these types, sizes and input strides on this device, and stores in
// `in_halves` whether it would multiply in half precision, as a GPU's quick kernels do. It needs no buffers, stream or
// scratch yet.
ggml_topk_status ggml_topk_indexer_support(const struct ggml_topk_indexer_desc *desc,
                                           const ggml_topk_exec *exec,
                                           bool *in_halves);

// The scratch of `ggml_topk_indexer`: at most the cap.
ggml_topk_status ggml_topk_indexer_scratch_size(const struct ggml_topk_indexer_desc *desc,
                                                const ggml_topk_exec *exec,
                                                size_t *bytes);

// Scores each cell as `ggml_lightning_indexer` does, by the sum over heads of weight x max(q . key, 0), plus
// the mask, and selects each row's top k. The matrix of scores never exists.
//
// CPU workers need their barrier to share the work.
ggml_topk_status ggml_topk_indexer(const struct ggml_topk_indexer_desc *desc, const ggml_topk_exec *exec);

// ==== The rows that a device keeps of a cache in host memory.

// For `ggml_topk_working_set`: the call empties it first, whatever its state holds.
#define GGML_TOPK_WORKING_SET_FORGET 1

// The most recently picked cells of a cache that lies in host memory, in the device's own memory. Each takes one line.
//
// It is empty if its state is all zeros. `ggml_topk_store` keeps it up to date; after any other change to the cache or
// its pages, empty it. Calls that share one must be on one stream.
typedef struct ggml_topk_working_set {
    // Any of `GGML_TOPK_WORKING_SET_*`.
    uint64_t options;
    // Its lines: at least as many as one query can need.
    int64_t capacity;
    // The cells of each stream of the whole cache, of which a list may use fewer.
    int64_t cols;
    // The streams of the whole cache. 0 means 1.
    int64_t streams;
    // The one of them that is this call's first.
    int64_t first_stream;
    // If each KV head has its own picks, this may be their number. A cell then takes a line for each head that picks it,
    // which holds only that head's rows. 0 means 1.
    int64_t heads;
    // With `GGML_TOPK_WORKING_SET_FORGET`: the first lines are left holding this many cells of that stream, in order. The
    // caller copies their rows, which may overlap other work, and `ggml_topk_store` drops those that change.
    int64_t preloaded;
    // `ggml_topk_working_set_state_size` bytes. The first eight count the lines that were filled since it was empty.
    void *state;
    // A packed key for each KV head of each line. It, `values` and `state` are multiples of 16.
    void *keys;
    // The same for values, unless they are in the keys.
    void *values;
} ggml_topk_working_set;

// Stores in `bytes` the size of the state of a working set: about 12 bytes a line, and 4 for each of its `cells`, which
// are `cols` x `streams` x `heads`.
ggml_topk_status ggml_topk_working_set_state_size(int64_t capacity, int64_t cells, size_t *bytes);

// ==== The cells that each query reads, for attention and gather.

// For `ggml_topk_cells`: each value is the first `value_size` numbers of its key, as in latent attention.
// `value_type` is ignored, and `values` is null.
#define GGML_TOPK_CELLS_VALUES_IN_KEYS 1
// For `ggml_topk_cells`, and what the inits set: the values are in the keys if `values` is null. Until `keys` is set,
// the queries answer for either case. With neither option, `values` is required.
#define GGML_TOPK_CELLS_VALUES_OPTIONAL 2

// For `ggml_topk_list`: the picks are 0, 1, 2 and so on, and `picks` is null. The masks then decide alone, as
// for a recent window.
#define GGML_TOPK_LIST_EVERY_CELL 1
// For `ggml_topk_list`: its keys and values lie in mapped host memory, and are read through the working set. If both
// lists say so, they have the same cache.
#define GGML_TOPK_LIST_ON_HOST 2

// A list of picks for each query, and the cache that they point into.
//
// A pick or a cell that is out of range names nothing, so -1 may stand anywhere. A cell that is named twice counts
// twice. Only the rows of cells that are named and visible are read, on a GPU from the multiple of 16 bytes at or
// before their start.
typedef struct ggml_topk_list {
    // Any of `GGML_TOPK_LIST_*`.
    uint64_t options;
    // The picks of each query. With 0, the list is unused.
    int64_t k;
    // The first pick.
    const int32_t *picks;
    // Between KV heads, queries and streams. With 0 first, which the inits leave, a query's KV heads share one list;
    // with `GGML_TOPK_PACKED`, each has its own. Any other first stride leaves packed ones as for a single list.
    int64_t pick_strides[3];
    // Optional: for each query of each stream, the picks to use, read when the work runs and clamped to 0..k.
    const int32_t *lengths;
    // The cells that a pick stands for: those from pick x `block_size` on, unless there is a table. 0 means 1.
    int64_t block_size;
    // The rows of the table, or 0 without one.
    int64_t blocks;
    // The table: `block_size` cells for each block, packed. All streams share it.
    const int32_t *block_cells;
    // The cells of each stream's cache: at most 2^31 - 1.
    int64_t cols;
    // The first key. On a GPU, it and its strides are multiples of 16; of 8 for `f8_e4m3`; of 4 if it is quantised.
    const void *keys;
    // Between cells, KV heads and streams; ggml's `nb[1]`, `nb[2]` and `nb[3]` in `ggml_flash_attn_ext`.
    int64_t key_strides[3];
    // The first value, aligned as the keys are. It is null if the values are in the keys.
    const void *values;
    // As `key_strides`.
    int64_t value_strides[3];
    // Optional: a half-precision term for each cell, which is added to its logit. -inf hides the cell.
    const void *mask;
    // Between queries and streams.
    int64_t mask_strides[2];
    // Optional: a bit for each cell, from the lowest of each word. 0 hides the cell.
    const uint32_t *visible;
    // Between queries and streams.
    int64_t visible_strides[2];
    // Optional: a table for each stream. The rows of a cell are number `cell % page_size` of the page
    // `pages[cell / page_size]`. With a stride of 0 between the streams' keys and values, they share their pages.
    const int32_t *pages;
    // From one stream's table to the next.
    int64_t pages_stride;
    // The cells of a page: a power of two. With 0 or 1 the table is a list of rows.
    int64_t page_size;
    // From one page of `keys` to the next, and of `values`. 0 means `page_size` times the stride between cells.
    int64_t page_strides[2];
    // The pages that the cache holds, to which the table's entries are clamped: at most 2^31 cells. 0 without `pages`.
    int64_t page_count;
} ggml_topk_list;

// The cells that each query reads: those of both its lists.
typedef struct ggml_topk_cells {
    // Any of `GGML_TOPK_CELLS_*`.
    uint64_t options;
    // A `GGML_TOPK_KEY_*`: what the keys of both lists hold.
    uint32_t key_type;
    // The same for the values.
    uint32_t value_type;
    // The adjacent numbers of a key: a multiple of 32, up to 1,024.
    int64_t key_size;
    // The same for a value.
    int64_t value_size;
    // The keys and values of each cell.
    int64_t kv_heads;
    // The queries of each stream.
    int64_t queries;
    // Each has its own queries and caches.
    int64_t streams;
    // Stream s uses the `mask` and `visible` of stream s modulo this. 0 means `streams`.
    int64_t mask_streams;
    // The second may name cells of another cache, or more of the same.
    struct ggml_topk_list lists[2];
    // Unused unless a list is on the host.
    ggml_topk_working_set working_set;
} ggml_topk_cells;

// ==== Sparse attention over the picks.

// What to attend to.
typedef struct ggml_topk_attend_desc {
    // `sizeof(ggml_topk_attend_desc)`.
    uint32_t size;
    // A `GGML_TOPK_TYPE_*`: what `q` holds.
    uint32_t q_type;
    // The same for `result`.
    uint32_t result_type;
    // Multiplies each product of a head and a key: a normal number, so not 0.
    float scale;
    // The heads of each query: a multiple of `cells.kv_heads`. Neighbouring heads share a KV head.
    int64_t heads;
    // The first head, of `cells.key_size` numbers. On a GPU, it and its strides are multiples of 16.
    const void *q;
    // Between heads, queries and streams.
    int64_t q_strides[3];
    // Optional: a logit for each head, which joins the softmax and has no value.
    const float *sinks;
    // Receives `cells.value_size` numbers for each head, aligned as `q` is.
    void *result;
    // Between heads, queries and streams.
    int64_t result_strides[3];
    // The lists and their caches.
    ggml_topk_cells cells;
} ggml_topk_attend_desc;

// Describes one stream and one list, with `f32` heads and results. `key_type` is that of the values too. Set the
// list's `values`, or leave it null for latent attention, where each value is the start of its key.
ggml_topk_status ggml_topk_attend_desc_init(struct ggml_topk_attend_desc *desc,
                                            size_t size,
                                            uint32_t key_type,
                                            int64_t key_size,
                                            int64_t value_size,
                                            int64_t heads,
                                            int64_t kv_heads,
                                            int64_t queries,
                                            int64_t cols,
                                            int64_t k,
                                            float scale);

// Succeeds if `ggml_topk_attend` serves these types, sizes and strides on this device. Where it does not,
// `ggml_topk_gather` may. It needs no buffers, stream or scratch yet.
ggml_topk_status ggml_topk_attend_support(const struct ggml_topk_attend_desc *desc, const ggml_topk_exec *exec);

// The scratch of `ggml_topk_attend`: at most 32 MB.
ggml_topk_status ggml_topk_attend_scratch_size(const struct ggml_topk_attend_desc *desc,
                                               const ggml_topk_exec *exec,
                                               size_t *bytes);

// For each head of each query: the softmax of scale x (q . key) + mask over the cells that its lists name, and
// the sum of their values with those weights. A query with no cell gets zeros. Every run gives the same bytes.
ggml_topk_status ggml_topk_attend(const struct ggml_topk_attend_desc *desc, const ggml_topk_exec *exec);

// ==== Gather: the picked rows as small dense arrays.

// Keys and values are gathered in half precision.
#define GGML_TOPK_GATHERED_F16 0
// As the upper half of a float, which keeps the range of any cache.
#define GGML_TOPK_GATHERED_BF16 1
// In single precision.
#define GGML_TOPK_GATHERED_F32 2

// What to gather. The outputs are packed: for each stream, for each query, for each KV head,
// `slots` rows. The first list's slots come first, in its order, then the second's, and then empty ones.
typedef struct ggml_topk_gather_desc {
    // `sizeof(ggml_topk_gather_desc)`.
    uint32_t size;
    // A `GGML_TOPK_GATHERED_*`: what `gathered_keys` and `gathered_values` receive.
    uint32_t gathered_type;
    // At least the sum of k x `block_size` over the lists. `GGML_TOPK_PACKED`, which the init sets, means that sum.
    int64_t slots;
    // Receives each slot's key, or zeros if it names no visible cell. On a GPU, it is a multiple of 16.
    void *gathered_keys;
    // The same for values. It is null if they are in the keys.
    void *gathered_values;
    // Receives a half-precision number a slot: its cell's mask term, 0 without a mask, or -inf if it names no visible cell.
    void *gathered_mask;
    // The lists and their caches.
    ggml_topk_cells cells;
} ggml_topk_gather_desc;

// Describes cells as `ggml_topk_attend_desc_init` does.
ggml_topk_status ggml_topk_gather_desc_init(struct ggml_topk_gather_desc *desc,
                                            size_t size,
                                            uint32_t key_type,
                                            int64_t key_size,
                                            int64_t value_size,
                                            int64_t kv_heads,
                                            int64_t queries,
                                            int64_t cols,
                                            int64_t k);

// The scratch of `ggml_topk_gather`, which today is none. It fails if the call cannot run.
ggml_topk_status ggml_topk_gather_scratch_size(const struct ggml_topk_gather_desc *desc,
                                               const ggml_topk_exec *exec,
                                               size_t *bytes);

// Copies the rows that each query's lists name, with a mask, so that a host's own attention can finish on them.
ggml_topk_status ggml_topk_gather(const struct ggml_topk_gather_desc *desc, const ggml_topk_exec *exec);

// ==== Writing a cache in host memory, and fetching from it for a host's own kernels.

// New keys, or new values, for a cache in host memory.
typedef struct ggml_topk_store_desc {
    // `sizeof(ggml_topk_store_desc)`.
    uint32_t size;
    // The rows to write.
    int64_t count;
    // The bytes of each, with all its KV heads: an even number. With 0, their cells are only dropped.
    int64_t row_bytes;
    // The rows, packed, in the cache's own type.
    const void *rows;
    // Each row's cell, as stream x `working_set.cols` + cell. One that is out of range is skipped, and one that is named
    // twice may get parts of both rows.
    const int64_t *cells;
    // The first row of the whole cache, at the address by which the device knows it.
    void *cache;
    // From one of its cells to the next, or `GGML_TOPK_PACKED`.
    int64_t cache_stride;
    // Its rows are not used.
    ggml_topk_working_set working_set;
} ggml_topk_store_desc;

// What to fetch. All of it must fit the working set at once.
typedef struct ggml_topk_fetch_desc {
    // `sizeof(ggml_topk_fetch_desc)`.
    uint32_t size;
    // Optional: receives the line of each slot of both lists, or -1 if it names no visible cell on the host. It is packed:
    // for each stream, for each query, and for each KV head if those have their own picks.
    int32_t *lines;
    // The lists, their caches and the working set.
    ggml_topk_cells cells;
} ggml_topk_fetch_desc;

// The scratch of `ggml_topk_store`, which today is none. It fails if the call cannot run.
ggml_topk_status ggml_topk_store_scratch_size(const struct ggml_topk_store_desc *desc,
                                              const ggml_topk_exec *exec,
                                              size_t *bytes);

// Writes rows to their cells, in whole packets of the link, and drops those cells from the working set.
ggml_topk_status ggml_topk_store(const struct ggml_topk_store_desc *desc, const ggml_topk_exec *exec);

// The scratch of `ggml_topk_fetch`, which today is none. It fails if the call cannot run.
ggml_topk_status ggml_topk_fetch_scratch_size(const struct ggml_topk_fetch_desc *desc,
                                              const ggml_topk_exec *exec,
                                              size_t *bytes);

// Brings every cell that the lists name into the working set. Attention and gather do this by themselves. A cell's line
// can differ from run to run, and holds until the next call on that working set.
ggml_topk_status ggml_topk_fetch(const struct ggml_topk_fetch_desc *desc, const ggml_topk_exec *exec);

// ==== A test of an op on a card that may never have run it.

// `ggml_backend_topk`.
#define GGML_TOPK_OP_TOP_K 0
// `ggml_topk_draft`.
#define GGML_TOPK_OP_DRAFT 1
// `ggml_topk_sample`.
#define GGML_TOPK_OP_SAMPLE 2
// `ggml_topk_indexer`.
#define GGML_TOPK_OP_INDEXER 3
// `ggml_topk_attend`.
#define GGML_TOPK_OP_ATTEND 4
// `ggml_topk_gather`.
#define GGML_TOPK_OP_GATHER 5
// `ggml_topk_store`, and fetching into a working set.
#define GGML_TOPK_OP_HOST_CACHE 6

// The scratch of `ggml_topk_self_test`.
#define GGML_TOPK_SELF_TEST_BYTES 8000000

// Runs a few small calls of a `GGML_TOPK_OP_*` on a GPU, and compares them with the CPU's. It fails with
// `GGML_TOPK_ERROR_DEVICE` if one cannot launch or is wrong. Unlike an op it waits for the stream, so it cannot be captured.
ggml_topk_status ggml_topk_self_test(uint32_t op,
                                     const ggml_topk_exec *exec);

// ==== The version, what was built, and for which instructions.

// Packed dot products or plain FMA: the CPU, Pascal, Volta, Vega, RDNA2 and MUSA.
#define GGML_TOPK_MMA_NONE 0
// Turing's tensor cores.
#define GGML_TOPK_MMA_TURING 1
// Those of any NVIDIA card from sm_80.
#define GGML_TOPK_MMA_AMPERE 2
// The same, and Hopper's warpgroup MMA.
#define GGML_TOPK_MMA_HOPPER 3
// RDNA3's WMMA.
#define GGML_TOPK_MMA_RDNA3 4
// RDNA4's WMMA.
#define GGML_TOPK_MMA_RDNA4 5
// CDNA's MFMA.
#define GGML_TOPK_MMA_CDNA 6

// The library's version, as "major.minor.patch".
const char *ggml_topk_version(void);

// The version, the gates and the toolchain, as static "name: value" lines.
const char *ggml_topk_build_info(void);

// Whether `algo` was compiled for `backend`. With `GGML_TOPK_ALGO_AUTO`, whether the backend was.
bool ggml_topk_is_built(uint32_t backend, uint32_t algo);

// Stores the `GGML_TOPK_MMA_*` with which the indexer and attention multiply on this device.
ggml_topk_status ggml_topk_mma(const ggml_topk_exec *exec, uint32_t *mma);

#ifdef __cplusplus
}
#endif

#ifdef GGML_TOPK_FEATURE_GGML
#include "ggml-topk-tensor.h"
#endif

#endif
