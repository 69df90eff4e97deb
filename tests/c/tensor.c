// The tensor entries, on tensors that a real ggml made.
#define GGML_TOPK_FEATURE_GGML
#include "ggml-topk.h"

#include "ggml-cpu.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition) \
    if (!(condition)) fprintf(stderr, "line %d: %s is false: %s\n", __LINE__, #condition, ggml_topk_last_error()), exit(1)

enum { UNTOUCHED = -7 };

static struct ggml_context * context;

// A scrambled sequence of `values` different numbers.
static struct ggml_tensor * scores(enum ggml_type type, int cols, int a, int b, int c, int values) {
    struct ggml_tensor * tensor = ggml_new_tensor_4d(context, type, cols, a, b, c);
    for (int i = 0; i < ggml_nelements(tensor); i++) ggml_set_f32_1d(tensor, i, (float) (i * 7919 % values - 50));
    return tensor;
}

static struct ggml_tensor * top_k(struct ggml_tensor * src, int k) {
    return ggml_set_i32(ggml_top_k(context, src, k), UNTOUCHED);
}

// Queries the scratch and runs, as a backend would.
static ggml_topk_status run(struct ggml_tensor * dst) {
    ggml_topk_exec exec = {.size = sizeof exec};
    const ggml_topk_status asked = ggml_topk_tensor_scratch_size(dst, &exec, &exec.scratch_size);
    exec.scratch = malloc(exec.scratch_size);
    const ggml_topk_status status = ggml_backend_topk_tensor(dst, &exec);
    free(exec.scratch);
    CHECK(asked == GGML_TOPK_OK || asked == status);
    return status;
}

// Each row must hold, in ascending order, the cells that fewer than k others beat.
static void keeps_the_contract(struct ggml_tensor * src, int k) {
    struct ggml_tensor * dst = top_k(src, k);
    CHECK(run(dst) == GGML_TOPK_OK);
    const int cols = (int) src->ne[0];
    const int32_t * slot = dst->data;
    for (int first = 0; first < ggml_nelements(src); first += cols) {
        for (int col = 0; col < cols; col++) {
            const float own = ggml_get_f32_1d(src, first + col);
            int better = 0;
            for (int other = 0; other < cols; other++) {
                const float value = ggml_get_f32_1d(src, first + other);
                better += value > own || (value == own && other < col);
            }
            if (better < k) { CHECK(*slot++ == col); }
        }
    }
    CHECK(slot == (const int32_t *) dst->data + ggml_nelements(dst));
}

static int ascending(const void * a, const void * b) { return *(const int32_t *) a - *(const int32_t *) b; }

static void picks_what_ggml_picks_when_nothing_ties(void) {
    struct ggml_tensor * src = scores(GGML_TYPE_F32, 1000, 4, 3, 2, 24000), * ours = top_k(src, 40), * theirs = top_k(src, 40);
    struct ggml_cgraph * graph = ggml_new_graph(context);
    ggml_build_forward_expand(graph, theirs);
    CHECK(ggml_graph_compute_with_ctx(context, graph, 2) == GGML_STATUS_SUCCESS);
    for (int row = 0; row < 24; row++) qsort((int32_t *) theirs->data + 40 * row, 40, sizeof(int32_t), ascending);
    CHECK(run(ours) == GGML_TOPK_OK && memcmp(ours->data, theirs->data, ggml_nbytes(ours)) == 0);
}

#define REFUSES(damage, status, cause)                                                             \
    do {                                                                                           \
        struct ggml_tensor * src = scores(GGML_TYPE_F32, 8, 8, 1, 1, 64), * dst = top_k(src, 3);   \
        const int32_t * slots = dst->data;                                                         \
        damage;                                                                                    \
        CHECK(run(dst) == GGML_TOPK_ERROR_##status && strstr(ggml_topk_last_error(), cause));      \
        for (int slot = 0; slot < 24; slot++) { CHECK(slots[slot] == UNTOUCHED); }                 \
    } while (0)

int main(void) {
    context = ggml_init((struct ggml_init_params) {.mem_size = 16 << 20});
    picks_what_ggml_picks_when_nothing_ties();
    keeps_the_contract(scores(GGML_TYPE_F32, 333, 3, 1, 2, 16), 50);
    keeps_the_contract(scores(GGML_TYPE_F16, 333, 3, 1, 2, 16), 50);
    keeps_the_contract(scores(GGML_TYPE_BF16, 333, 3, 1, 2, 16), 50);
    // Columns 5 to 85, with the two dimensions of rows swapped.
    struct ggml_tensor * view = ggml_view_3d(context, scores(GGML_TYPE_F32, 100, 2, 3, 1, 97), 80, 2, 3, 400, 800, 20);
    keeps_the_contract(ggml_permute(context, view, 0, 2, 1, 3), 9);

    REFUSES(dst = NULL, NULL_POINTER, "dst is null");
    REFUSES(dst->src[0] = NULL, NULL_POINTER, "source of dst is null");
    REFUSES(src->data = NULL, NULL_POINTER, "input");
    REFUSES(src->type = GGML_TYPE_Q8_0, UNSUPPORTED, "f32, f16 or bf16");
    REFUSES(src->nb[0] = 32, UNSUPPORTED, "not adjacent");
    REFUSES(src->ne[1] = 7, INVALID_ARGUMENT, "rows");
    REFUSES(src->ne[0] = 2, INVALID_ARGUMENT, "k is 3");
    REFUSES(dst->type = GGML_TYPE_F32, INVALID_ARGUMENT, "not i32");
    REFUSES(dst->nb[2] += 4, UNSUPPORTED, "evenly spaced");
    CHECK(ggml_backend_topk_tensor(top_k(view, 3), NULL) == GGML_TOPK_ERROR_NULL_POINTER);
    ggml_free(context);
    return 0;
}
