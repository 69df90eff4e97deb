// llama-sampler DEVICE LOGITS.npy TOP_K TOP_P MIN_P PENALISED: times llama.cpp's backend sampler, with a chain for each
// row as in its own graph, or with the device `host` its CPU chain. It prints the microseconds of a call among
// back-to-back ones, and then the tokens.
#include "../../../tests/llama/logits.h"
#include "ggml-cpp.h"
#include "llama-cpp.h"

#include <algorithm>

constexpr int RUNS = 9, GRAPHS = 8;

// The settings of `ggml-topk bench --op sample`. `stages` are the last four arguments.
static llama_sampler_ptr chain(int cols, char ** stages, uint32_t seed) {
    const int penalised = atoi(stages[3]);
    llama_sampler_ptr chain(llama_sampler_chain_init(llama_sampler_chain_default_params()));
    for (llama_sampler * stage : {llama_sampler_init_penalties(cols, penalised, 1.1f, 0.1f, 0.1f),
                                  llama_sampler_init_top_k(atoi(stages[0])), llama_sampler_init_top_p(atof(stages[1]), 0),
                                  llama_sampler_init_min_p(atof(stages[2]), 0), llama_sampler_init_temp(0.8f),
                                  llama_sampler_init_dist(seed)}) {
        llama_sampler_chain_add(chain.get(), stage);
    }
    for (int n = 1; n <= penalised; n++) llama_sampler_accept(chain.get(), (seed + n * 7919) % cols);
    return chain;
}

// As llama.cpp does for each token, it fills the candidates and applies the chain. Each row counts with its best run.
static void time_on_host(const Logits & logits, char ** stages) {
    std::vector<llama_token_data> candidates(logits.cols);
    std::vector<llama_token> tokens(logits.rows);
    int64_t total = 0;
    for (int row = 0; row < logits.rows; row++) {
        const llama_sampler_ptr sampler = chain(logits.cols, stages, row);
        int64_t best = INT64_MAX;
        for (int run = 0; run < RUNS; run++) {
            const int64_t start = ggml_time_us();
            for (int id = 0; id < logits.cols; id++) candidates[id] = {id, logits.row(row)[id], 0};
            llama_token_data_array all = {candidates.data(), candidates.size(), -1, false};
            llama_sampler_apply(sampler.get(), &all);
            tokens[row] = all.data[all.selected].id;
            best = std::min(best, ggml_time_us() - start);
        }
        total += best;
    }
    printf("%.2f\n", double(total));
    for (const llama_token token : tokens) printf("%d\n", token);
}

int main(int argc, char ** argv) {
    GGML_ASSERT(argc == 7 && "usage: llama-sampler DEVICE LOGITS.npy TOP_K TOP_P MIN_P PENALISED");
    const Logits logits(argv[2]);
    if (argv[1] == std::string("host")) return time_on_host(logits, argv + 3), 0;
    const ggml_backend_ptr backend(ggml_backend_init_by_name(argv[1], nullptr));
    GGML_ASSERT(backend && "no such device");

    const size_t nodes = 256 * logits.rows;
    const ggml_context_ptr context(ggml_init({nodes * ggml_tensor_overhead() + ggml_graph_overhead_custom(nodes, false), nullptr, true}));
    ggml_cgraph * graph = ggml_new_graph_custom(context.get(), nodes, false);
    ggml_tensor * input = ggml_new_tensor_2d(context.get(), GGML_TYPE_F32, logits.cols, logits.rows);
    std::vector<llama_sampler_ptr> chains;
    std::vector<ggml_tensor *> tokens;
    for (int row = 0; row < logits.rows; row++) {
        llama_sampler * sampler = chains.emplace_back(chain(logits.cols, argv + 3, row)).get();
        GGML_ASSERT(sampler->iface->backend_init(sampler, ggml_backend_get_default_buffer_type(backend.get()), 1));
        sampler->iface->backend_reset(sampler);
        llama_sampler_data data = {ggml_view_1d(context.get(), input, logits.cols, row * input->nb[1]), nullptr, nullptr, nullptr};
        sampler->iface->backend_apply(sampler, context.get(), graph, &data);
        ggml_build_forward_expand(graph, tokens.emplace_back(data.sampled));
    }
    const ggml_backend_buffer_ptr memory(ggml_backend_alloc_ctx_tensors(context.get(), backend.get()));
    ggml_backend_tensor_set(input, logits.cells.data(), 0, ggml_nbytes(input));
    for (const llama_sampler_ptr & sampler : chains) sampler->iface->backend_set_input(sampler.get());

    int64_t times[RUNS];
    for (int64_t & time : times) {
        time = -ggml_time_us();
        for (int n = 0; n < GRAPHS; n++) ggml_backend_graph_compute_async(backend.get(), graph);
        ggml_backend_synchronize(backend.get());
        time += ggml_time_us();
    }
    std::sort(times, times + RUNS);
    printf("%.2f\n", double(times[RUNS / 2]) / GRAPHS);
    for (const ggml_tensor * tensor : tokens) {
        int32_t token;
        ggml_backend_tensor_get(tensor, &token, 0, sizeof token);
        printf("%d\n", token);
    }
}
