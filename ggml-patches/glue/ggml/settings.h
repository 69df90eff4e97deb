// The environment variables that steer the glue. They are read at each use, so one process can compare two settings.
#pragma once

#include "ggml-impl.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cstdlib>
#include <optional>
#include <string>

struct ggml_topk_setting {
    const char * name;
    // The words for the values 0, 1, 2 and so on, with '|' between synonyms. Null if the value is a whole number.
    const char * words;

    // Empty if the value is not understood. An unset variable is 0.
    std::optional<int> parse() const {
        const char * value = getenv(name);
        std::string  text  = value ? value : "";
        if (text.empty()) {
            return 0;
        }
        if (!words) {
            int number = 0;
            const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
            return error == std::errc() && !*end && number >= 0 ? std::optional(number) : std::nullopt;
        }
        std::transform(text.begin(), text.end(), text.begin(), [](unsigned char c) { return (char) tolower(c); });
        const std::string_view all = words;
        for (size_t first = 0, end; first < all.size(); first = end + 1) {
            end = std::min(all.find_first_of(" |", first), all.size());
            if (all.substr(first, end - first) == text) {
                return (int) std::count(words, words + first, ' ');
            }
        }
        return {};
    }

    int get() const { return parse().value_or(0); }

    // Of a setting in megabytes.
    size_t bytes_or(size_t unset) const { return get() ? size_t(get())*1000*1000 : unset; }
};

#define GGML_TOPK_SWITCH "0|false|no|off 1|true|yes|on"

enum { GGML_TOPK_SCORE_AUTO, GGML_TOPK_SCORE_NEVER, GGML_TOPK_SCORE_ALWAYS };
enum { GGML_TOPK_ATTEND_AUTO, GGML_TOPK_ATTEND_NEVER, GGML_TOPK_ATTEND_GATHER, GGML_TOPK_ATTEND_ALWAYS };

constexpr ggml_topk_setting ggml_topk_setting_disable    = { "GGML_TOPK_DISABLE",    GGML_TOPK_SWITCH };
constexpr ggml_topk_setting ggml_topk_setting_compare    = { "GGML_TOPK_COMPARE",    GGML_TOPK_SWITCH };
constexpr ggml_topk_setting ggml_topk_setting_indexer    = { "GGML_TOPK_INDEXER",    "auto never always" };
constexpr ggml_topk_setting ggml_topk_setting_indexer_mb = { "GGML_TOPK_INDEXER_MB", nullptr };
constexpr ggml_topk_setting ggml_topk_setting_staging_mb = { "GGML_TOPK_STAGING_MB", nullptr };
constexpr ggml_topk_setting ggml_topk_setting_attention  = { "GGML_TOPK_ATTENTION",  "auto never gather always" };
constexpr ggml_topk_setting ggml_topk_setting_flags      = { "GGML_TOPK_FLAGS",      nullptr };

// The library's default cap on the scratch of a call.
constexpr size_t GGML_TOPK_SCRATCH_BYTES = 32*1000*1000;

static inline size_t ggml_topk_indexer_bytes() { return ggml_topk_setting_indexer_mb.bytes_or(GGML_TOPK_SCRATCH_BYTES); }

// Of the rows that a prompt keeps of one layer's mapped cache. The default holds 200K cells of any model.
static inline size_t ggml_topk_staging_bytes() { return ggml_topk_setting_staging_mb.bytes_or(420*1000*1000); }

static inline void ggml_topk_warn_of_bad_settings() {
    for (const auto & setting : {
            ggml_topk_setting_disable, ggml_topk_setting_compare, ggml_topk_setting_indexer, ggml_topk_setting_indexer_mb,
            ggml_topk_setting_staging_mb, ggml_topk_setting_attention, ggml_topk_setting_flags }) {
        if (!setting.parse()) {
            GGML_LOG_WARN("ggml-topk ignores %s=%s, and expects %s%s\n", setting.name, getenv(setting.name),
                          setting.words ? "one of: " : "a whole number", setting.words ? setting.words : "");
        }
    }
}
