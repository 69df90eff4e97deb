#include "check/report.h"

#include "common.h"
#include "fit.h"

#include <algorithm>
#include <cstring>

namespace {

const char * const SIDES[] = { "ours", "upstream" };

// A file's name may hold anything.
std::string plain(const std::string & text) {
    std::string escaped;
    for (const char c : text) {
        escaped += (unsigned char) c < ' ' ? " " : strchr("\\`*_[]<>|&~@#$", c) ? std::string{ '\\', c } : std::string{ c };
    }
    return escaped;
}

const char * verdict(bool passed) { return passed ? "passed" : "**failed**"; }

std::string list_of(const std::vector<std::string> & lines) {
    std::string text;
    for (const std::string & line : lines) {
        text += "- " + plain(line) + "\n";
    }
    return text;
}

} // namespace

std::string placement_of(const llama_context * context) {
    std::vector<std::string> places;
    for (const common_memory_breakdown_row & row : common_memory_breakdown_rows(context)) {
        places.push_back(string_format("%s: weights %zu, caches %zu, compute %zu", row.name.c_str(), row.model >> 20, row.context >> 20, row.compute >> 20));
    }
    return string_join(places, "; ");
}

int report::status() const {
    const bool failed = (sampling && !sampling->passed()) || std::any_of(logits.begin(), logits.end(), [](const auto & each) { return !each.second.passed(); });
    return failed ? 1 : !sampling || (sparse && logits.empty() && sides.size() > 1) ? 2 : 0;
}

std::string report::markdown() const {
    const char * const VERDICTS[] = { sides.size() > 1 ? "passed" : "timed, but not compared", "FAILED", "not finished" };

    std::string text = string_format("# llama-topk-check: %s\n\n", VERDICTS[status()]) + list_of(notes) + (notes.empty() ? "" : "\n") + "| | |\n|---|---|\n";
    for (const auto & [name, fact] : facts) {
        text += "| " + name + " | " + plain(fact) + " |\n";
    }
    text += "\n## What runs where\n\n" + list_of(log);
    for (const side which : sides) {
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
            for (const side which : sides) {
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

std::string report::csv() const {
    std::string text = "depth,side,prompt,generation,gpu_mib,compute_mib,host_cache_mib\n";
    for (const auto & [depth, timed] : timings) {
        for (const auto & [which, each] : timed) {
            text += string_format("%d,%s,%.1f,%.1f,%.0f,%.0f,%.0f\n", depth, SIDES[which], each.prompt, each.generation, each.memory.gpu,
                                  each.memory.compute, each.memory.host_cache);
        }
    }
    return text;
}
