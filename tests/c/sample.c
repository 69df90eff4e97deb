// The sampler from C. On a GPU, also set exec.backend and exec.stream, and pass device memory.
#include "ggml-topk.h"

#include <stdio.h>
#include <stdlib.h>

int main(void) {
    const float logits[5] = {0.0f, 9.0f, 8.0f, -3.0f, 1.0f};
    const ggml_topk_penalty seen[1] = {{.id = 1, .count = 2}};
    ggml_topk_sample_params params;
    if (ggml_topk_sample_params_init(&params) != GGML_TOPK_OK) return 1;
    params.top_k = 40;
    params.top_p = 0.95f;
    params.min_p = 0.05f;
    params.temperature = 0.8f;
    params.repeat_penalty = 3.0f;
    ggml_topk_generator generator = {.seed = 42};
    int32_t token;

    ggml_topk_exec exec = {.size = sizeof exec};
    ggml_topk_sample_desc desc;
    ggml_topk_status status = ggml_topk_sample_desc_init(&desc, sizeof desc, GGML_TOPK_TYPE_F32, 1, 5);
    desc.input = logits;
    desc.params = &params;
    desc.penalties = seen;
    desc.penalty_count = 1;
    desc.generators = &generator;
    desc.tokens = &token;
    if (status == GGML_TOPK_OK) status = ggml_topk_sample_params_check(&params);
    if (status == GGML_TOPK_OK) status = ggml_topk_sample_scratch_size(&desc, &exec, &exec.scratch_size);
    exec.scratch = malloc(exec.scratch_size);
    if (status == GGML_TOPK_OK) status = ggml_topk_sample(&desc, &exec);
    free(exec.scratch);
    if (status != GGML_TOPK_OK) return fprintf(stderr, "%s\n", ggml_topk_last_error()), 1;

    printf("sample: token %d\n", token);
    return !(token == 2 && generator.step == 1);
}
