// The command's own options, beside llama-server's.
#pragma once

#include "arg.h"
#include "check/session.h"

#include <charconv>
#include <set>

struct options {
    std::set<int>     depths;
    int               rounds     = 2;
    bool              interleave = false;
    std::vector<side> sides      = { OURS, UPSTREAM };
    std::string       text, csv, states; // paths
};

inline void print_usage(int, char **) {
    puts("\nllama-topk-check compares a patched llama.cpp with upstream's code, on your model and your card.\n"
         "Give it llama-server's flags, above, and any of these:\n\n"
         "--depths N,...    the tokens in the cache at which to check and time (default: just past the model's top-k)\n"
         "--rounds N        a speed is the median of so many (default: 2)\n"
         "--interleave      the sides take turns at every step, which is more exact, and needs room for both\n"
         "--patched-only    leaves upstream out, and so checks no logits: under -nkvo it can take minutes\n"
         "--text FILE       runs this text (default: generated lines that the model must recall)\n"
         "--states FOLDER   keeps each depth's cache there, for the next run (default: a temporary folder)\n"
         "--csv FILE        also writes the speeds and the memory there");
}

inline int whole_number(const std::string & option, const std::string & text, int least) {
    int        number = 0;
    const auto parsed = std::from_chars(text.data(), text.data() + text.size(), number);
    if (parsed.ec != std::errc() || *parsed.ptr || number < least || number > 1 << 24) {
        throw std::invalid_argument(string_format("%s takes whole numbers from %d to 16777216, not '%s'", option.c_str(), least, text.c_str()));
    }
    return number;
}

// Takes its own options out of `arguments`, and gives the rest to llama.cpp.
inline bool parse_options(std::vector<char *> arguments, options & own, common_params & params) {
    std::vector<char *> rest;
    for (auto next = arguments.begin(); next != arguments.end(); next++) {
        const std::string name  = *next;
        const auto        value = [&]() -> std::string { return ++next != arguments.end() ? *next : throw std::invalid_argument(name + " needs a value"); };
        if (name == "--depths") {
            for (const std::string & depth : string_split<std::string>(value(), ',')) {
                own.depths.insert(whole_number(name, depth, 0));
            }
        } else if (name == "--rounds") {
            own.rounds = whole_number(name, value(), 1);
        } else if (name == "--interleave") {
            own.interleave = true;
        } else if (name == "--patched-only") {
            own.sides = { OURS };
        } else if (std::string * path = name == "--text" ? &own.text : name == "--csv" ? &own.csv : name == "--states" ? &own.states : nullptr) {
            *path = value();
        } else {
            rest.push_back(*next);
        }
    }
    return common_params_parse((int) rest.size(), rest.data(), params, LLAMA_EXAMPLE_SERVER, print_usage);
}
