// topk-report SPARSE_MODEL: what a user sees of the library at start-up, and of settings that it does not understand.
#include "log.h"
#include "model.h"
#include "stand-in.h"

#include <string>

static std::string logged;

static bool has(const std::string & text, const char * part) { return text.find(part) != std::string::npos; }

// As a server starts: --fit tries the model under a logger of its own. The first prompt then meets an empty cache, in
// which gathering does not pay.
static void start_server(const char * path) {
    stand_in::add_devices();
    stand_in::fuses = false;
    ggml_backend_dev_t devices[] = {find_device("StandIn0"), nullptr};
    llama_model_kv_override top_k[3] = {};
    set_top_k(top_k, "glm5-next", 8);
    for (const bool only_tried : {true, false}) {
        llama_model_params params = llama_model_default_params();
        params.devices = devices;
        params.kv_overrides = top_k;
        params.no_alloc = only_tried;
        params.load_mode = LLAMA_LOAD_MODE_NONE;
        const llama_model_ptr model(llama_model_load_from_file(path, params));
        logged.clear();
        context_params.n_ctx = 4096, context_params.n_ubatch = 64;
        const llama_context_ptr context(llama_init_from_model(model.get(), context_params));
        if (!only_tried) decode(context.get(), std::vector<llama_token>(64));
    }
    require(has(logged, "ggml-topk: indexers: 1 run by ggml in slices; sparse attention: 1 gathered"), "the log says what is done");
    require(logged.find("ggml-topk: indexers") == logged.rfind("ggml-topk: indexers"), "and nothing else");
}

int main(int, char ** argv) {
    set_setting("GGML_TOPK_INDEXER", "sometimes");
    set_setting("GGML_TOPK_INDEXER_MB", "64MB");
    set_setting("GGML_TOPK_FLAGS", "11");
    set_setting("GGML_TOPK_DISABLE", "off");
    llama_log_set([](ggml_log_level, const char * text, void *) { logged += text; }, nullptr);
    llama_backend_init();
    require(has(logged, ": runs on CPU\n"), "the log names the backend");
    require(has(logged, "ignores GGML_TOPK_INDEXER=sometimes") && has(logged, "ignores GGML_TOPK_INDEXER_MB=64MB"), "bad values get a warning");
    require(!has(logged, "GGML_TOPK_FLAGS") && !has(logged, "GGML_TOPK_DISABLE"), "good values get none");

    for (const char * value : {"1", "true", "ON", "0", "no", "", "maybe"}) {
        set_setting("GGML_TOPK_DISABLE", value);
        const bool off = has("1 true ON", value) && *value;
        require(has(llama_print_system_info(), off ? "BACKENDS = CPU | ENABLED = 0" : "BACKENDS = CPU | ENABLED = 1"), "system_info follows the switch");
    }
    start_server(argv[1]);

    // Of these, the tools' log shows only the library's line.
    llama_log_set(common_log_default_callback, nullptr);
    common_log_default_callback(GGML_LOG_LEVEL_INFO, "hidden\n", nullptr);
    llama_backend_init();
    common_log_flush(common_log_main());
}
