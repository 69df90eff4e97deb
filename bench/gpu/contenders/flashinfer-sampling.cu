// FlashInfer's sampling from logits. It has no penalties, and min-p only by itself, so it may do less than ours.
#include "contender.h"

#include <flashinfer/sampling.cuh>

using namespace flashinfer::sampling;

constexpr float TEMPERATURE = 0.8f;
constexpr uint64_t SEED = 1;

static int top_k;
static float top_p, min_p;

EXPORTED void set_stages(int k, float p, float least_p) {
    top_k = k, top_p = p, min_p = least_p;
}

__global__ void look_up(const int32_t * winners, int k, int32_t * tokens) {
    tokens[blockIdx.x] = winners[blockIdx.x * k + tokens[blockIdx.x]];
}

// Writes a token for each row at the start of the indices. The setting's bits: dependent launch (1), and either
// one kernel after a softmax (0) or, as its Python does for a small k, top-k first and the rest on those (2). With
// the temperature alone, 2 is its kernel that draws from logits, which is spared the division.
CONTENDER(sample) {
    const bool dependent = call.setting & 1, joint = call.setting < 2;
    if (!joint && top_k == 0) {
        if (top_p < 1 || min_p > 0) return NOT_APPLICABLE;
        return launched(SamplingFromLogits<float, int32_t>((float *) call.input, call.indices, nullptr, call.rows, call.cols,
                                                           false, nullptr, SEED, nullptr, 0, call.stream), 0);
    }
    const int width = joint ? call.cols : top_k;
    const size_t cells = size_t(call.rows) * width;
    auto * states = (RadixRowState *) call.scratch;
    auto * valid = (bool *) call.scratch + (1 << 20);
    auto * probs = (float *) (valid + (1 << 20)), * values = probs + cells;
    auto * winners = (int32_t *) (values + cells);

    cudaError_t status = joint ? cudaSuccess
                               : TopKDispatch<float, int32_t>((float *) call.input, winners, values, call.rows, top_k,
                                                              call.cols, states, false, false, TopKTieBreak::None, call.stream);
    if (status == cudaSuccess) {
        status = OnlineSoftmax<float>(joint ? (float *) call.input : values, probs, call.rows, width, nullptr,
                                      TEMPERATURE, nullptr, 0, dependent, call.stream);
    }
    if (status != cudaSuccess) return FAILED;
    if (top_k == 0 && min_p > 0) {
        status = MinPSamplingFromProb<float, int32_t>(probs, nullptr, call.indices, valid, nullptr, call.rows, min_p, width,
                                                      false, nullptr, SEED, nullptr, 0, call.stream);
    } else if (top_k == 0 && top_p == 1) {
        status = SamplingFromProb<float, int32_t>(probs, call.indices, valid, nullptr, call.rows, width, false, nullptr, SEED,
                                                  nullptr, 0, call.stream);
    } else if (top_k > 0 && joint) {
        status = TopKTopPSamplingFromProb<float, int32_t>(probs, nullptr, nullptr, call.indices, valid, nullptr, call.rows,
                                                          top_k, top_p, width, false, nullptr, SEED, nullptr, 0, call.stream);
    } else {
        status = TopPSamplingFromProb<float, int32_t>(probs, call.indices, valid, nullptr, nullptr, call.rows, top_p,
                                                      width, false, nullptr, SEED, nullptr, 0, call.stream);
        if (!joint) look_up<<<call.rows, 1, 0, call.stream>>>(winners, top_k, call.indices);
    }
    return launched(status, 4 * cells);
}
