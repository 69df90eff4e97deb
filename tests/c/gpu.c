// gpu hip|musa ROWS COLS K: one call, for a machine without that card. With K 0 it samples. It prints a refusal's
// status and cause.
#include "ggml-topk.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int main(int count, char ** arguments) {
    if (count != 5) return 2;
    const int64_t rows = atoll(arguments[2]), cols = atoll(arguments[3]), k = atoll(arguments[4]);
    ggml_topk_exec exec = {.size = sizeof exec, .scratch = malloc(4000000), .scratch_size = 4000000};
    exec.backend = strcmp(arguments[1], "hip") == 0 ? GGML_TOPK_BACKEND_HIP : GGML_TOPK_BACKEND_MUSA;
    const float * input = calloc(rows * cols, sizeof(float));

    ggml_topk_status status;
    if (k > 0) {
        ggml_topk_desc desc;
        ggml_topk_desc_init(&desc, sizeof desc, GGML_TOPK_TYPE_F32, rows, cols, k);
        desc.input = input;
        desc.indices = calloc(rows * k, sizeof(int32_t));
        status = ggml_backend_topk(&desc, &exec);
    } else {
        ggml_topk_sample_desc desc;
        ggml_topk_sample_desc_init(&desc, sizeof desc, GGML_TOPK_TYPE_F32, rows, cols);
        desc.input = input;
        desc.params = calloc(rows, sizeof *desc.params);
        desc.uniforms = calloc(rows, sizeof(float));
        desc.tokens = calloc(rows, sizeof(int32_t));
        status = ggml_topk_sample(&desc, &exec);
    }
    if (status != GGML_TOPK_OK) printf("status %d: %s\n", (int) status, ggml_topk_last_error());
    return status != GGML_TOPK_OK;
}
