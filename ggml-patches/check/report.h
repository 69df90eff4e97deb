// What has been found so far, as Markdown and as CSV.
#pragma once

#include "check/measures.h"
#include "check/options.h"

#include <cstring>
#include <map>
#include <optional>

const char * const SIDES[] = { "ours", "upstream" };

// A file's name may hold anything.
inline std::string plain(const std::string & text) {
    std::string escaped;
    for (const char c : text) {
        escaped += (unsigned char) c < ' ' ? " " : strchr("\\`*_[]<>|&~@#$", c) ? std::string{ '\\', c } : std::string{ c };
    }
    return escaped;
}

inline const char * verdict(bool passed) { return passed ? "passed" : "**failed**"; }

inline std::string list_of(const std::vector<std::string> & lines) {
    std::string text;
    for (const std::string & line : lines) {
        text += "- " + plain(line) + "\n";
    }
    return text;
}

// Where a context's weights, caches and compute buffers lie.
inline std::string placement_of(const llama_context * context) {
    std::vector<std::string> places;
    for (const common_memory_breakdown_row & row : common_memory_breakdown_rows(context)) {
        places.push_back(string_format("%s: weights %zu, caches %zu, compute %zu", row.name.c_str(), row.model >> 20, row.context >> 20, row.compute >> 20));
    }
    return string_join(places, "; ");
}

struct timing {
    double     prompt, generation; // tokens a second
    memory_use memory;
};

struct report {
    explicit report(const options & own) : own(own) {}

    const options &                                  own;
    std::vector<std::pair<std::string, std::string>> facts; // of the versions, the hardware and the settings
    std::vector<std::string>                         log;   // the glue's lines
    std::vector<std::string>                         notes;
    bool                                             sparse = false;

    // A side that is absent did not fit.
    std::map<side, std::string>           placement; // of the user's own context
    std::map<int, std::map<side, timing>> timings;   // by depth
    std::map<int, logits_check>           logits;
    std::optional<sampling_check>         sampling;

    // 0 if all that applies was checked and passed, 1 if something is outside its bound, and else 2.
    int status() const {
        const bool failed = (sampling && !sampling->passed()) || std::any_of(logits.begin(), logits.end(), [](const auto & each) { return !each.second.passed(); });
        return failed ? 1 : !sampling || (sparse && logits.empty() && own.sides.size() > 1) ? 2 : 0;
    }

    std::string markdown() const {
        const char * const VERDICTS[] = { own.sides.size() > 1 ? "passed" : "timed, but not compared", "FAILED", "not finished" };

        std::string text = string_format("# llama-topk-check: %s\n\n", VERDICTS[status()]) + list_of(notes) + (notes.empty() ? "" : "\n") + "| | |\n|---|---|\n";
        for (const auto & [name, fact] : facts) {
            text += "| " + name + " | " + plain(fact) + " |\n";
        }
        text += "\n## What runs where\n\n" + list_of(log);
        for (const side which : own.sides) {
            text += string_format("- MiB for your context, %s: ", SIDES[which]) + (placement.count(which) ? plain(placement.at(which)) : "it does not fit") + "\n";
        }

        if (!sparse) {
            text += "\nThe model has no sparse attention, so the checks of logits and of speed do not apply.\n";
        }
        if (!logits.empty()) {
            text += "\n## Logits\n\nFrom upstream's, over " + std::to_string(CHECKED_TOKENS) + " tokens. The noise is upstream's own, at another batch size and with attention rounded to 8 bits.\n\n"
                    "| depth | KL divergence | noise | allowed | same best token | noise | |\n|--:|--:|--:|--:|--:|--:|---|\n";
            for (const auto & [depth, each] : logits) {
                text += string_format("| %d | %.1e | %.1e | %.1e | %.1f%% | %.1f%% | %s |\n", depth, each.ours.divergence, each.noise.divergence,
                                      each.allowed, 100*each.ours.same_best, 100*each.noise.same_best, verdict(each.passed()));
            }
        }
        if (sparse) {
            text += "\n## Speed and memory\n\nTokens a second, and MiB, in a context just large enough for each depth.\n\n"
                    "| depth | side | prompt | generation | GPU memory | compute buffer | cache on the host |\n|--:|---|--:|--:|--:|--:|--:|\n";
            for (const auto & [depth, timed] : timings) {
                for (const side which : own.sides) {
                    text += string_format("| %d | %s | ", depth, SIDES[which]);
                    const timing * each = timed.count(which) ? &timed.at(which) : nullptr;
                    text += !each ? "did not fit | | | | |\n" : string_format("%.1f | %.1f | %.0f | %.0f | %.0f |\n", each->prompt, each->generation,
                                                                              each->memory.gpu, each->memory.compute, each->memory.host_cache);
                }
            }
        }
        if (sampling) {
            text += string_format("\n## Sampling\n\nOn the CPU, %d of %d tokens differ from upstream's, and %d may: %s. A token takes %.0f microseconds, and %.0f upstream.\n",
                                  sampling->different, sampling->tokens, sampling->allowed, verdict(sampling->passed()), sampling->microseconds[OURS],
                                  sampling->microseconds[UPSTREAM]);
        }
        return text;
    }

    std::string csv() const {
        std::string text = "depth,side,prompt,generation,gpu_mib,compute_mib,host_cache_mib\n";
        for (const auto & [depth, timed] : timings) {
            for (const auto & [which, each] : timed) {
                text += string_format("%d,%s,%.1f,%.1f,%.0f,%.0f,%.0f\n", depth, SIDES[which], each.prompt, each.generation, each.memory.gpu,
                                      each.memory.compute, each.memory.host_cache);
            }
        }
        return text;
    }
};
