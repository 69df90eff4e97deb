// Attention from C, and gather of the same cells. On a GPU, also set exec.backend and exec.stream, and pass device memory.
#include "ggml-topk.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { SIZE = 32, CELLS = 4, PICKS = 3 };

int main(void) {
    const int32_t picks[PICKS] = {3, -1, 1};
    float q[SIZE] = {0}, keys[CELLS][SIZE], result[SIZE];
    for (int i = 0; i < CELLS * SIZE; i++) keys[i / SIZE][i % SIZE] = (float) (i / SIZE);
    q[0] = logf(3.0f) / 2; // cell 3 then weighs three times what cell 1 does

    ggml_topk_exec exec = {.size = sizeof exec};
    ggml_topk_attend_desc desc;
    ggml_topk_status status =
        ggml_topk_attend_desc_init(&desc, sizeof desc, GGML_TOPK_KEY_F32, SIZE, SIZE, 1, 1, 1, CELLS, PICKS, 1.0f);
    desc.q = q;
    desc.result = result;
    desc.cells.lists[0].picks = picks;
    desc.cells.lists[0].keys = desc.cells.lists[0].values = keys;
    if (status == GGML_TOPK_OK) status = ggml_topk_attend_scratch_size(&desc, &exec, &exec.scratch_size);
    exec.scratch = malloc(exec.scratch_size);
    if (status == GGML_TOPK_OK) status = ggml_topk_attend(&desc, &exec);

    uint16_t rows[2][PICKS][SIZE], mask[PICKS];
    ggml_topk_gather_desc gather = {.size = sizeof gather, .slots = PICKS, .cells = desc.cells};
    gather.gathered_keys = rows[0];
    gather.gathered_values = rows[1];
    gather.gathered_mask = mask;
    if (status == GGML_TOPK_OK) status = ggml_topk_gather(&gather, &exec);
    free(exec.scratch);
    if (status != GGML_TOPK_OK) return fprintf(stderr, "%s\n", ggml_topk_last_error()), 1;

    // In half precision, 0x4200 is 3 and 0xfc00 is -inf.
    printf("attend: %.3f\n", result[0]);
    return !(fabsf(result[0] - 2.5f) < 1e-5f && rows[0][0][0] == 0x4200 && mask[0] == 0 && mask[1] == 0xfc00);
}
