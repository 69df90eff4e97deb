#include "glue/report.h"

#include "glue/ggml/node.h"

#include <mutex>
#include <set>

// The backends that hold the library, as in "CUDA, CPU".
static std::string llama_topk_backends() {
    std::string names;
    for (size_t i = 0; i < ggml_backend_reg_count(); i++) {
        ggml_backend_reg_t backend = ggml_backend_reg_get(i);
        if (ggml_backend_reg_dev_count(backend) > 0 && ggml_backend_reg_get_proc_address(backend, GGML_TOPK_BACKEND_PROC)) {
            names += (names.empty() ? "" : ", ") + std::string(ggml_backend_reg_name(backend));
        }
    }
    return names.empty() ? "no backend" : names;
}

void llama_topk_report_start() {
    const std::string backends = llama_topk_backends();
    GGML_LOG_INFO("ggml-topk %s: %s %s\n", ggml_topk_version(),
                  ggml_topk_enabled() ? "runs on" : "GGML_TOPK_DISABLE turns it off on", backends.c_str());
}

void llama_topk_add_system_info(std::string & info) {
    info += "GGML_TOPK : VERSION = " + std::string(ggml_topk_version()) + " | BACKENDS = " + llama_topk_backends() +
            " | ENABLED = " + (ggml_topk_enabled() ? "1" : "0") + " | ";
}

void llama_topk_log_once(ggml_log_level level, const std::string & line) {
    static std::mutex            mutex;
    static std::set<std::string> logged;
    if (const std::lock_guard<std::mutex> lock(mutex); logged.insert(line).second) {
        ggml_log_internal(level, "ggml-topk: %s\n", line.c_str());
    }
}
