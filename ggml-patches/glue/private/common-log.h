// The tools hide libllama's own information unless they are run with -v. Part of common/log.cpp.
#pragma once

#include "glue/report.h"

// True if it has logged the message.
static bool common_topk_log(ggml_log_level level, const char * text) {
    const bool hidden = level == GGML_LOG_LEVEL_INFO && llama_topk_is_report(level, text);
    if (hidden) {
        LOG_INF("%s", text);
    }
    return hidden;
}
