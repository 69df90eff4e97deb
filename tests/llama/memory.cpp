// topk-memory MODEL CELLS...: the MiB that llama.cpp would reserve on a GPU, as CSV. Nothing is allocated or run, so it
// needs no card. The experts are on the CPU, and a batch has 2,048 tokens.
#include "fit.h"
#include "model.h"
#include "stand-in.h"

int main(int argc, char ** argv) {
    require(argc > 2, "usage: topk-memory MODEL CELLS...");
    ggml_backend_load_all();
    stand_in::add_devices();
    const llama_model_tensor_buft_override experts[] = {{"_exps", ggml_backend_cpu_buffer_type()}, {}};
    llama_model_params params = llama_model_default_params();
    params.no_alloc = true;
    params.load_mode = LLAMA_LOAD_MODE_NONE;
    params.tensor_buft_overrides = experts;
    const llama_model_ptr model = load_model(find_device("StandIn0"), argv[1], params);

    context_params.n_batch = context_params.n_ubatch = 2048;
    context_params.n_outputs_max = 1;
    context_params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_ENABLED;
    context_params.swa_full = false;
    puts("cache,depth,side,gpu_mib,host_cache_mib");
    for (const ggml_type type : {GGML_TYPE_F16, GGML_TYPE_Q8_0}) {
        for (int i = 2; i < argc; i++) {
            for (const std::string side : {"upstream", "ours", "nkvo"}) {
                set_setting("GGML_TOPK_DISABLE", side == "upstream" ? "1" : "0");
                context_params.n_ctx = atoi(argv[i]);
                context_params.type_k = context_params.type_v = type;
                context_params.offload_kqv = side != "nkvo";
                const llama_context_ptr context(llama_init_from_model(model.get(), context_params));
                require(context != nullptr, "the context is made");
                size_t gpu = 0, host = 0;
                for (const common_memory_breakdown_row & row : common_memory_breakdown_rows(context.get())) {
                    gpu += row.name == "Host" ? 0 : row.model + row.context + row.compute;
                    host += row.name == "Host" ? row.context : 0;
                }
                printf("%s,%s,%s,%zu,%zu\n", ggml_type_name(type), argv[i], side.c_str(), gpu >> 20, host >> 20);
            }
        }
    }
}
