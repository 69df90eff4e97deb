// The released ABI on a 64-bit system. A later version may add lines here, and may change none.
#define GGML_TOPK_FEATURE_GGML
#include "ggml-topk.h"

#define VALUE(name, value) _Static_assert(GGML_TOPK_##name == value, #name)
#define FIELD(owner, offset, name, type) \
    _Static_assert(offsetof(ggml_topk_##owner, name) == offset && \
                   __builtin_types_compatible_p(__typeof__(((ggml_topk_##owner *) 0)->name), type), #owner "." #name)
// These lie in arrays, so they cannot grow.
#define SIZE(owner, bytes) _Static_assert(sizeof(ggml_topk_##owner) == bytes, #owner)

typedef int32_t ggml_topk_status;

VALUE(BACKEND_CPU, 0);
VALUE(BACKEND_CUDA, 1);
VALUE(BACKEND_HIP, 2);
VALUE(BACKEND_MUSA, 3);
VALUE(BACKEND_EMU32, 4);
VALUE(BACKEND_EMU64, 5);
VALUE(TYPE_F32, 0);
VALUE(TYPE_F16, 1);
VALUE(TYPE_BF16, 2);
VALUE(ORDER_ANY, 0);
VALUE(ORDER_VALUE, 1);
VALUE(ORDER_INDEX, 2);
VALUE(ALGO_AUTO, 0);
VALUE(ALGO_RADIX, 1);
VALUE(ALGO_ARGSORT, 2);
VALUE(ALGO_CUB, 3);
VALUE(FLAG_NO_CLUSTERS, 1);
VALUE(FLAG_NO_DEPENDENT_LAUNCH, 2);
VALUE(FLAG_PLAIN_ROUTE, 4);
VALUE(FLAG_NO_WARPGROUPS, 8);
VALUE(SCRATCH_ALIGNMENT, 16);
VALUE(NORMALIZE_ROW, 0);
VALUE(NORMALIZE_WINNERS, 1);
VALUE(KEY_F32, 0);
VALUE(KEY_F16, 1);
VALUE(KEY_Q4_0, 2);
VALUE(KEY_Q4_1, 3);
VALUE(KEY_Q5_0, 6);
VALUE(KEY_Q5_1, 7);
VALUE(KEY_Q8_0, 8);
VALUE(KEY_IQ4_NL, 20);
VALUE(KEY_BF16, 30);
VALUE(KEY_F8_E4M3, 43);
VALUE(INDEXER_DROP_MASKED, 1);
VALUE(INDEXER_ALL_SCORES, 2);
VALUE(INDEXER_PORTABLE, 4);
VALUE(PATH_AUTO, 0);
VALUE(PATH_ONE_BLOCK, 1);
VALUE(PATH_REFERENCE, 2);
VALUE(OK, 0);
VALUE(ERROR_INVALID_ARGUMENT, 1);
VALUE(ERROR_NULL_POINTER, 2);
VALUE(ERROR_MISALIGNED, 3);
VALUE(ERROR_OVERFLOW, 4);
VALUE(ERROR_OVERLAP, 5);
VALUE(ERROR_SCRATCH_TOO_SMALL, 6);
VALUE(ERROR_NOT_BUILT, 7);
VALUE(ERROR_UNSUPPORTED, 8);
VALUE(ERROR_NO_DEVICE, 9);
VALUE(ERROR_DEVICE, 10);
VALUE(ERROR_INTERNAL, 11);

FIELD(draft_desc, 0, size, uint32_t);
FIELD(draft_desc, 4, input_type, uint32_t);
FIELD(draft_desc, 8, normalize, uint32_t);
FIELD(draft_desc, 12, temperature, float);
FIELD(draft_desc, 16, k, int64_t);
FIELD(draft_desc, 24, cols, int64_t);
FIELD(draft_desc, 32, rows, int64_t);
FIELD(draft_desc, 40, input, const void *);
FIELD(draft_desc, 48, input_stride, int64_t);
FIELD(draft_desc, 56, ids, int32_t *);
FIELD(draft_desc, 64, ids_stride, int64_t);
FIELD(draft_desc, 72, logprobs, float *);
FIELD(draft_desc, 80, logprobs_stride, int64_t);

FIELD(exec, 0, size, uint32_t);
FIELD(exec, 4, backend, uint32_t);
FIELD(exec, 8, flags, uint32_t);
FIELD(exec, 12, threads, uint32_t);
FIELD(exec, 16, worker, uint32_t);
FIELD(exec, 20, workers, uint32_t);
FIELD(exec, 24, barrier, void (*)(void *));
FIELD(exec, 32, barrier_argument, void *);
FIELD(exec, 40, stream, void *);
FIELD(exec, 48, scratch, void *);
FIELD(exec, 56, scratch_size, size_t);

FIELD(indexer_desc, 0, size, uint32_t);
FIELD(indexer_desc, 4, key_type, uint32_t);
FIELD(indexer_desc, 8, order, uint32_t);
FIELD(indexer_desc, 12, options, uint32_t);
FIELD(indexer_desc, 16, k, int64_t);
FIELD(indexer_desc, 24, cols, int64_t);
FIELD(indexer_desc, 32, queries, int64_t);
FIELD(indexer_desc, 40, streams, int64_t);
FIELD(indexer_desc, 48, heads, int64_t);
FIELD(indexer_desc, 56, head_size, int64_t);
FIELD(indexer_desc, 64, scratch_cap, uint64_t);
FIELD(indexer_desc, 72, q, const float *);
FIELD(indexer_desc, 80, q_strides, int64_t[3]);
FIELD(indexer_desc, 104, keys, const void *);
FIELD(indexer_desc, 112, key_strides, int64_t[2]);
FIELD(indexer_desc, 128, weights, const float *);
FIELD(indexer_desc, 136, weight_strides, int64_t[2]);
FIELD(indexer_desc, 152, mask, const void *);
FIELD(indexer_desc, 160, mask_strides, int64_t[2]);
FIELD(indexer_desc, 176, mask_streams, int64_t);
FIELD(indexer_desc, 184, lengths, const int32_t *);
FIELD(indexer_desc, 192, indices, int32_t *);
FIELD(indexer_desc, 200, indices_stride, int64_t);
FIELD(indexer_desc, 208, values, float *);
FIELD(indexer_desc, 216, values_stride, int64_t);
FIELD(indexer_desc, 224, starts, const int32_t *);
FIELD(indexer_desc, 232, visible, const uint32_t *);
FIELD(indexer_desc, 240, visible_strides, int64_t[2]);
FIELD(indexer_desc, 256, sequences, const int32_t *);
FIELD(indexer_desc, 264, sequence_count, int64_t);
FIELD(indexer_desc, 272, pages, const int32_t *);
FIELD(indexer_desc, 280, pages_stride, int64_t);
FIELD(indexer_desc, 288, page_size, int64_t);
FIELD(indexer_desc, 296, page_stride, int64_t);
FIELD(indexer_desc, 304, page_count, int64_t);
FIELD(indexer_desc, 312, key_scales, const float *);
FIELD(indexer_desc, 320, key_scale_strides, int64_t[3]);

FIELD(sample_params, 0, top_k, int32_t);
FIELD(sample_params, 4, top_p, float);
FIELD(sample_params, 8, min_p, float);
FIELD(sample_params, 12, min_keep, int32_t);
FIELD(sample_params, 16, temperature, float);
FIELD(sample_params, 20, repeat_penalty, float);
FIELD(sample_params, 24, frequency_penalty, float);
FIELD(sample_params, 28, presence_penalty, float);
SIZE(sample_params, 32);

FIELD(bias, 0, id, int32_t);
FIELD(bias, 4, bias, float);
SIZE(bias, 8);

FIELD(penalty, 0, id, int32_t);
FIELD(penalty, 4, count, int32_t);
SIZE(penalty, 8);

FIELD(generator, 0, seed, uint64_t);
FIELD(generator, 8, step, uint64_t);
SIZE(generator, 16);

FIELD(sample_desc, 0, size, uint32_t);
FIELD(sample_desc, 4, input_type, uint32_t);
FIELD(sample_desc, 8, path, uint32_t);
FIELD(sample_desc, 12, listed, int32_t);
FIELD(sample_desc, 16, cols, int64_t);
FIELD(sample_desc, 24, rows, int64_t);
FIELD(sample_desc, 32, input, const void *);
FIELD(sample_desc, 40, input_stride, int64_t);
FIELD(sample_desc, 48, params, const ggml_topk_sample_params *);
FIELD(sample_desc, 56, params_stride, int64_t);
FIELD(sample_desc, 64, biases, const ggml_topk_bias *);
FIELD(sample_desc, 72, bias_count, int64_t);
FIELD(sample_desc, 80, biases_stride, int64_t);
FIELD(sample_desc, 88, penalties, const ggml_topk_penalty *);
FIELD(sample_desc, 96, penalty_count, int64_t);
FIELD(sample_desc, 104, penalties_stride, int64_t);
FIELD(sample_desc, 112, uniforms, const float *);
FIELD(sample_desc, 120, generators, ggml_topk_generator *);
FIELD(sample_desc, 128, tokens, int32_t *);
FIELD(sample_desc, 136, counts, int32_t *);
FIELD(sample_desc, 144, ids, int32_t *);
FIELD(sample_desc, 152, logits, float *);
FIELD(sample_desc, 160, probs, float *);

FIELD(desc, 0, size, uint32_t);
FIELD(desc, 4, input_type, uint32_t);
FIELD(desc, 8, order, uint32_t);
FIELD(desc, 12, algo, uint32_t);
FIELD(desc, 16, k, int64_t);
FIELD(desc, 24, cols, int64_t);
FIELD(desc, 32, rows, int64_t[3]);
FIELD(desc, 56, input, const void *);
FIELD(desc, 64, input_strides, int64_t[3]);
FIELD(desc, 88, lengths, const int32_t *);
FIELD(desc, 96, indices, int32_t *);
FIELD(desc, 104, indices_stride, int64_t);
FIELD(desc, 112, values, float *);
FIELD(desc, 120, values_stride, int64_t);
FIELD(desc, 128, starts, const int32_t *);

VALUE(FLAG_SMALL_SHARED_MEMORY, 16);
VALUE(CELLS_VALUES_IN_KEYS, 1);
VALUE(LIST_EVERY_CELL, 1);

FIELD(list, 0, options, uint64_t);
FIELD(list, 8, k, int64_t);
FIELD(list, 16, picks, const int32_t *);
FIELD(list, 24, pick_strides, int64_t[3]);
FIELD(list, 48, lengths, const int32_t *);
FIELD(list, 56, block_size, int64_t);
FIELD(list, 64, blocks, int64_t);
FIELD(list, 72, block_cells, const int32_t *);
FIELD(list, 80, cols, int64_t);
FIELD(list, 88, keys, const void *);
FIELD(list, 96, key_strides, int64_t[3]);
FIELD(list, 120, values, const void *);
FIELD(list, 128, value_strides, int64_t[3]);
FIELD(list, 152, mask, const void *);
FIELD(list, 160, mask_strides, int64_t[2]);
FIELD(list, 176, visible, const uint32_t *);
FIELD(list, 184, visible_strides, int64_t[2]);
SIZE(list, 200);

FIELD(cells, 0, options, uint64_t);
FIELD(cells, 8, key_type, uint32_t);
FIELD(cells, 12, value_type, uint32_t);
FIELD(cells, 16, key_size, int64_t);
FIELD(cells, 24, value_size, int64_t);
FIELD(cells, 32, kv_heads, int64_t);
FIELD(cells, 40, queries, int64_t);
FIELD(cells, 48, streams, int64_t);
FIELD(cells, 56, mask_streams, int64_t);
FIELD(cells, 64, lists, ggml_topk_list[2]);
SIZE(cells, 464);

FIELD(attend_desc, 0, size, uint32_t);
FIELD(attend_desc, 4, q_type, uint32_t);
FIELD(attend_desc, 8, result_type, uint32_t);
FIELD(attend_desc, 12, scale, float);
FIELD(attend_desc, 16, heads, int64_t);
FIELD(attend_desc, 24, q, const void *);
FIELD(attend_desc, 32, q_strides, int64_t[3]);
FIELD(attend_desc, 56, sinks, const float *);
FIELD(attend_desc, 64, result, void *);
FIELD(attend_desc, 72, result_strides, int64_t[3]);
FIELD(attend_desc, 96, cells, ggml_topk_cells);

FIELD(gather_desc, 0, size, uint32_t);
FIELD(gather_desc, 4, slots, int32_t);
FIELD(gather_desc, 8, gathered_keys, void *);
FIELD(gather_desc, 16, gathered_values, void *);
FIELD(gather_desc, 24, gathered_mask, void *);
FIELD(gather_desc, 32, cells, ggml_topk_cells);

// A declaration that disagrees with the header's does not compile.
const char *ggml_topk_last_error(void);
const char *ggml_topk_status_message(ggml_topk_status);
ggml_topk_status ggml_topk_draft_desc_init(ggml_topk_draft_desc *, size_t, uint32_t, int64_t, int64_t, int64_t);
ggml_topk_status ggml_topk_draft_scratch_size(const ggml_topk_draft_desc *, const ggml_topk_exec *, size_t *);
ggml_topk_status ggml_topk_draft(const ggml_topk_draft_desc *, const ggml_topk_exec *);
ggml_topk_status ggml_topk_tensor_scratch_size(const struct ggml_tensor *, const ggml_topk_exec *, size_t *);
ggml_topk_status ggml_backend_topk_tensor(struct ggml_tensor *, const ggml_topk_exec *);
ggml_topk_status ggml_topk_indexer_desc_init(ggml_topk_indexer_desc *, size_t, uint32_t, int64_t, int64_t, int64_t, int64_t);
ggml_topk_status ggml_topk_indexer_support(const ggml_topk_indexer_desc *, const ggml_topk_exec *, bool *);
ggml_topk_status ggml_topk_indexer_scratch_size(const ggml_topk_indexer_desc *, const ggml_topk_exec *, size_t *);
ggml_topk_status ggml_topk_indexer(const ggml_topk_indexer_desc *, const ggml_topk_exec *);
const char *ggml_topk_version(void);
const char *ggml_topk_build_info(void);
bool ggml_topk_is_built(uint32_t, uint32_t);
ggml_topk_status ggml_topk_sample_desc_init(ggml_topk_sample_desc *, size_t, uint32_t, int64_t, int64_t);
ggml_topk_status ggml_topk_sample_params_check(const ggml_topk_sample_params *);
ggml_topk_status ggml_topk_sample_scratch_size(const ggml_topk_sample_desc *, const ggml_topk_exec *, size_t *);
ggml_topk_status ggml_topk_sample_params_init(ggml_topk_sample_params *);
ggml_topk_status ggml_topk_sample(const ggml_topk_sample_desc *, const ggml_topk_exec *);
ggml_topk_status ggml_topk_desc_init(ggml_topk_desc *, size_t, uint32_t, int64_t, int64_t, int64_t);
ggml_topk_status ggml_topk_scratch_size(const ggml_topk_desc *, const ggml_topk_exec *, size_t *);
ggml_topk_status ggml_backend_topk(const ggml_topk_desc *, const ggml_topk_exec *);
ggml_topk_status ggml_topk_attend_desc_init(ggml_topk_attend_desc *, size_t, uint32_t, int64_t, int64_t, int64_t, int64_t, int64_t, int64_t, int64_t, float);
ggml_topk_status ggml_topk_attend_support(const ggml_topk_attend_desc *, const ggml_topk_exec *);
ggml_topk_status ggml_topk_attend_scratch_size(const ggml_topk_attend_desc *, const ggml_topk_exec *, size_t *);
ggml_topk_status ggml_topk_attend(const ggml_topk_attend_desc *, const ggml_topk_exec *);
ggml_topk_status ggml_topk_gather_desc_init(ggml_topk_gather_desc *, size_t, uint32_t, int64_t, int64_t, int64_t, int64_t, int64_t, int64_t);
ggml_topk_status ggml_topk_gather_scratch_size(const ggml_topk_gather_desc *, const ggml_topk_exec *, size_t *);
ggml_topk_status ggml_topk_gather(const ggml_topk_gather_desc *, const ggml_topk_exec *);
