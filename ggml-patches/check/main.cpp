// llama-topk-check: checks and times a patched llama.cpp against upstream's code, with a user's model and settings.

#include "build-info.h"
#include "check/report.h"
#include "check/text.h"
#include "log.h"
#include "speculative.h"

#include <clocale>
#include <filesystem>
#include <fstream>
#include <sstream>

namespace {

namespace fs = std::filesystem;

// These outlive `main`'s work, so that an abort can still give its report.
options  own;
report   found(own);
fs::path temporary;
side     running = OURS;

int finish() {
    std::error_code ignored;
    fs::remove_all(temporary, ignored);
    fputs(found.markdown().c_str(), stdout);
    fflush(stdout);
    if (!own.csv.empty() && !(std::ofstream(fs::u8path(own.csv)) << found.csv() << std::flush)) {
        fprintf(stderr, "llama-topk-check: cannot write %s\n", own.csv.c_str());
        return 2;
    }
    return found.status();
}

// ggml ends the process if a GPU runs out of memory in a graph. Upstream runs last, with its deepest cache last.
void on_abort(const char * message) {
    found.notes.push_back(std::string(running == OURS ? "The patched run" : "Upstream") + " aborted: " + message);
    const int status = finish();
    std::_Exit(running == OURS ? 1 : status);
}

// The report has the glue's lines for the user's own context, and all its warnings.
void keep_line(ggml_log_level level, const char * text, void *) {
    if (!string_starts_with(text, "ggml-topk")) {
        common_log_default_callback(level == GGML_LOG_LEVEL_WARN ? GGML_LOG_LEVEL_INFO : level, text, nullptr);
    } else if (level == GGML_LOG_LEVEL_WARN || found.placement.empty()) {
        found.log.push_back(string_strip(text));
    }
}

std::string metadata(const llama_model * model, const common_params & params, const std::string & key) {
    for (const llama_model_kv_override & each : params.kv_overrides) {
        if (each.key == key && each.tag == LLAMA_KV_OVERRIDE_TYPE_INT) {
            return std::to_string(each.val_i64);
        }
    }
    char text[128] = "";
    llama_model_meta_val_str(model, key.c_str(), text, sizeof(text));
    return text;
}

// The tokens that a query of a sparse layer picks, or 0 for a dense model.
int picked_tokens(const llama_model * model, const common_params & params) {
    const std::string name    = metadata(model, params, "general.architecture");
    const auto        indexer = [&](const char * key) { return atoi(metadata(model, params, name + ".attention.indexer." + key).c_str()); };
    // DeepSeek V4 picks among cells that stand for up to four tokens.
    return indexer("top_k")*(string_starts_with(name, "deepseek4") ? 4 : name == "minimax-m3" ? indexer("block_size") : 1);
}

// Not the command line, which may hold a key.
void note_facts(const llama_model * model, const common_params & params, const llama_context * context) {
    char description[256] = "";
    llama_model_desc(model, description, sizeof(description));
    found.facts = { { "llama.cpp", string_format("%s, built with %s for %s", llama_build_info(), llama_compiler(), llama_build_target()) },
                    { "features", llama_print_system_info() } };
    for (size_t i = 0; i < ggml_backend_dev_count(); i++) {
        size_t free = 0, total = 0;
        ggml_backend_dev_memory(ggml_backend_dev_get(i), &free, &total);
        found.facts.emplace_back(ggml_backend_dev_name(ggml_backend_dev_get(i)),
                                 string_format("%s, %zu MiB", ggml_backend_dev_description(ggml_backend_dev_get(i)), total >> 20));
    }
    found.facts.emplace_back("model", params.model.path.substr(params.model.path.find_last_of("/\\") + 1) + ": " + description);
    found.facts.emplace_back("settings", string_format("-c %u -ub %u -np %u -t %d -ctk %s -ctv %s -fa %s%s%s", llama_n_ctx(context), llama_n_ubatch(context),
                                                       llama_n_seq_max(context), params.cpuparams.n_threads, ggml_type_name(params.cache_type_k),
                                                       ggml_type_name(params.cache_type_v), llama_flash_attn_type_name(params.flash_attn_type),
                                                       params.kv_unified ? " -kvu" : "", params.no_kv_offload ? " -nkvo" : ""));
}

class checker {
public:
    checker(llama_model * model, const common_params & params, const llama_context_params & users) : model(model), params(params), users(users) {}

    void run() {
        open_users_context(OURS);
        const int picked = picked_tokens(model, params);
        found.sparse = picked > 0;
        if (found.sparse && (own.depths.empty() || *own.depths.rbegin() <= picked)) {
            own.depths.insert(GGML_PAD(picked*5/4, 256));
        }
        const int deepest = found.sparse ? *own.depths.rbegin() : 0;
        text = tokens_to_run(llama_model_get_vocab(model), read_text(), deepest + room_at(deepest));
        check_sampling();
        if (found.sparse) {
            fill();
        }
        for (const side which : own.sides) {
            running = which;
            if (which == UPSTREAM) {
                open_users_context(which);
            }
            for (const int depth : found.sparse ? own.depths : std::set<int>()) {
                try {
                    check_logits(which, depth);
                    time(which, depth);
                } catch (const session::does_not_fit &) {
                    found.timings[depth];
                }
            }
        }
    }

private:
    llama_model *                     model;
    const common_params &             params;
    const llama_context_params        users;
    int                               batch = 0;
    llama_tokens                      text;
    std::map<int, std::vector<float>> our_logits; // by depth

    static std::string state_at(int depth) { return (fs::u8path(own.states)/(std::to_string(depth) + ".state")).u8string(); }

    static std::string read_text() {
        std::ostringstream all;
        if (!own.text.empty() && !(all << std::ifstream(fs::u8path(own.text)).rdbuf())) {
            throw std::runtime_error(own.text + " cannot be read, or is empty");
        }
        if (all.str().find('\0') != std::string::npos) {
            throw std::runtime_error(own.text + " is not UTF-8 text");
        }
        return all.str().substr(string_starts_with(all.str(), "\xef\xbb\xbf") ? 3 : 0);
    }

    // The tokens that may follow a depth, before it is restored.
    int room_at(int depth) const { return std::max({ batch + 2, CHECKED_TOKENS, depth/100 }); }

    session open(side which, int depth, int outputs = 0, ggml_backend_sched_eval_callback watcher = nullptr) const {
        llama_context_params sized = users;
        sized.cb_eval = watcher;
        sized.n_ctx   = (depth + room_at(depth))*(users.kv_unified ? 1 : users.n_seq_max);
        sized.n_batch = sized.n_ubatch = batch;
        sized.n_outputs_max         = std::max<uint32_t>(users.n_outputs_max, outputs);
        sized.n_outputs_max_per_seq = std::max<uint32_t>(users.n_outputs_max_per_seq, outputs);
        return { which, model, sized, text };
    }

    void open_users_context(side which) {
        try {
            const session run(which, model, users, text);
            if (which == OURS) {
                batch = llama_n_ubatch(run.context());
                note_facts(model, params, run.context());
            }
            found.placement[which] = placement_of(run.context());
        } catch (const session::does_not_fit &) {
            if (which == OURS) {
                throw;
            }
        }
    }

    void check_sampling() {
        LOG_INF("sampling\n");
        session run = open(OURS, 0);
        run.step(std::min(batch, 32));
        found.sampling.emplace(run, params.sampling);
    }

    // Saved states are llama.cpp's own, so one serves both sides.
    void fill() const {
        if (std::all_of(own.depths.begin(), own.depths.end(), [](int depth) { return depth == 0 || fs::exists(fs::u8path(state_at(depth))); })) {
            return;
        }
        session run = open(OURS, *own.depths.rbegin());
        for (const int depth : own.depths) {
            while (run.depth() < depth) {
                LOG_INF("filling the cache: %d of %d tokens\n", run.depth(), *own.depths.rbegin());
                run.step(std::min(batch, depth - run.depth()));
            }
            if (depth > 0) {
                run.save(state_at(depth));
            }
        }
    }

    void check_logits(side which, int depth) {
        if (depth == 0 || own.sides.size() == 1) {
            return;
        }
        LOG_INF("%s, at %d tokens: logits\n", which == OURS ? "patched" : "upstream", depth);
        // Some routes start only in a deeper cache, and must be checked all the same.
        const std::string setting = common_get_env("GGML_TOPK_ATTENTION");
        common_set_env("GGML_TOPK_ATTENTION", setting.empty() ? "always" : setting);
        const std::shared_ptr<void> restorer(nullptr, [&](void *) { common_set_env("GGML_TOPK_ATTENTION", setting); });

        const int  most   = std::min(batch, 128);
        const auto logits = [&](int first_batch, int last_batch, ggml_backend_sched_eval_callback watcher = nullptr) {
            session run = open(which, depth, most, watcher);
            run.restore(state_at(depth), depth);
            return logits_of(run, std::min(most, first_batch), std::min(most, last_batch));
        };
        if (which == OURS) {
            our_logits[depth] = logits(most, 1);
        } else if (our_logits.count(depth)) {
            // Seven tokens take other kernels than either many or one.
            found.logits.emplace(depth, logits_check(our_logits[depth], logits(most, 1), logits(7, 7, round_attention)));
        }
    }

    void time(side which, int depth) const {
        LOG_INF("%s, at %d tokens: speed\n", which == OURS ? "patched" : "upstream", depth);
        std::optional<session> runs[2];
        runs[which].emplace(open(which, depth));
        const auto measure = [&](const std::vector<session *> & all, int rounds) {
            const auto prompt     = speeds(all, state_at(depth), depth, room_at(depth), batch, rounds);
            const auto generation = speeds(all, state_at(depth), depth, room_at(depth), 1, rounds);
            for (size_t i = 0; i < all.size(); i++) {
                timing & each = found.timings[depth][all[i]->which];
                each          = { prompt[i], generation[i], all.size() == 1 ? all[i]->memory() : each.memory };
            }
        };
        // A side's memory shows only while it is alone.
        measure({ &*runs[which] }, own.interleave ? 1 : own.rounds);
        if (own.interleave && which == UPSTREAM) {
            measure({ &runs[OURS].emplace(open(OURS, depth)), &*runs[UPSTREAM] }, own.rounds);
        }
    }
};

void run(common_params & params) {
    if (params.model.path.empty()) {
        throw std::runtime_error("name a model with -m");
    }
    // As llama-server sets them.
    if (params.n_parallel < 0) {
        params.n_parallel = 4;
        params.kv_unified = true;
    }
    const auto outputs = common_speculative_get_output_limits(params.n_batch, params.n_parallel, common_speculative_n_max(&params.speculative));
    params.n_outputs_max         = std::max(1, outputs.total);
    params.n_outputs_max_per_seq = std::max(1, outputs.per_seq);

    llama_log_set(keep_line, nullptr);
    choose(OURS);
    llama_backend_init();
    llama_numa_init(params.numa);
    llama_model_params   model_params   = common_model_params_to_llama(params);
    llama_context_params context_params = common_context_params_to_llama(params);
    common_fit_apply(params, model_params, context_params);

    LOG_INF("loading the model\n");
    session::free_at_start = free_on_gpus();
    const llama_model_ptr model(common_model_load(params.model.get_paths(), model_params));
    if (!model) {
        throw std::runtime_error("the model cannot be loaded");
    }
    if (own.states.empty()) {
        own.states = (temporary = fs::temp_directory_path()/("llama-topk-check-" + std::to_string(std::random_device()()))).u8string();
    }
    fs::create_directories(fs::u8path(own.states));
    ggml_set_abort_callback(on_abort);
    checker(model.get(), params, context_params).run();
}

} // namespace

int main(int argc, char ** argv) {
    std::setlocale(LC_NUMERIC, "C");
    common_init();
    try {
        common_params params;
        if (!parse_options({ argv, argv + argc }, own, params)) {
            return 2;
        }
        run(params);
    } catch (const session::does_not_fit &) {
        found.notes.push_back("The patched context could not be made: llama.cpp's log says why.");
    } catch (const std::exception & error) {
        found.notes.push_back(error.what());
    }
    common_log_pause(common_log_main());
    if (found.facts.empty()) {
        fprintf(stderr, "llama-topk-check: %s\n", found.notes.at(0).c_str());
        std::error_code ignored;
        fs::remove_all(temporary, ignored);
        return 2;
    }
    const int status = finish();
    return status == 0 && !found.notes.empty() ? 2 : status;
}
