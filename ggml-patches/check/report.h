// What has been found so far, as Markdown and as CSV.
#pragma once

#include "check/measures.h"

#include <map>
#include <optional>

struct timing {
    double     prompt, generation; // tokens a second
    memory_use memory;
};

struct report {
    std::vector<std::pair<std::string, std::string>> facts; // of the versions, the hardware and the settings
    std::vector<std::string>                         log;   // the glue's lines
    std::vector<std::string>                         notes;
    bool                                             sparse = false;
    std::vector<side>                                sides  = { OURS, UPSTREAM };

    // A side that is absent did not fit.
    std::map<side, std::string>           placement; // of the user's own context
    std::map<int, std::map<side, timing>> timings;   // by depth
    std::map<int, logits_check>           logits;
    std::optional<sampling_check>         sampling;

    // 0 if all that applies was checked and passed, 1 if something is outside its bound, and else 2.
    int status() const;

    std::string markdown() const;
    std::string csv() const;
};

// Where a context's weights, caches and compute buffers lie.
std::string placement_of(const llama_context * context);
