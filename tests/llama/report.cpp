// topk-report: what a user sees of the library at start-up, and of settings that it does not understand.
#include "log.h"
#include "model.h"

#include <string>

static std::string logged;

static bool has(const std::string & text, const char * part) { return text.find(part) != std::string::npos; }

int main() {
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

    // Of these, the tools' log shows only the library's line.
    llama_log_set(common_log_default_callback, nullptr);
    common_log_default_callback(GGML_LOG_LEVEL_INFO, "hidden\n", nullptr);
    llama_backend_init();
    common_log_flush(common_log_main());
}
