// What the log shows of the library.
#pragma once

#include "llama.h"

#include <string>
#include <string_view>

// Logs the version, and the devices that run the library.
void llama_topk_report_start();

// Appends the library's part of llama_print_system_info.
void llama_topk_add_system_info(std::string & info);

// Graphs and chains are built again and again, so a line is logged only the first time.
void llama_topk_log_once(ggml_log_level level, const std::string & line);

// Whether a message to the log is one of the few lines in which the glue says what it does.
inline bool llama_topk_is_report(ggml_log_level level, std::string_view text) {
    return (level == GGML_LOG_LEVEL_INFO || level == GGML_LOG_LEVEL_WARN) && text.rfind("ggml-topk", 0) == 0;
}

// For a logger that drops everything.
inline void llama_topk_print_report(ggml_log_level level, const char * text) {
    if (llama_topk_is_report(level, text)) {
        fputs(text, stderr);
    }
}
