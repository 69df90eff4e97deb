#include "check/session.h"

#include "fit.h"

#include <chrono>
#include <cstdlib>
#include <stdexcept>

namespace {

constexpr double MIB = 1 << 20;

double free_at_start;

double free_on_gpus() {
    double sum = 0;
    for (size_t i = 0; i < ggml_backend_dev_count(); i++) {
        size_t free = 0, total = 0;
        if (ggml_backend_dev_type(ggml_backend_dev_get(i)) == GGML_BACKEND_DEVICE_TYPE_GPU) {
            ggml_backend_dev_memory(ggml_backend_dev_get(i), &free, &total);
        }
        sum += free/MIB;
    }
    return sum;
}

} // namespace

void set_setting(const char * name, const std::string & value) {
#ifdef _WIN32
    _putenv_s(name, value.c_str());
#else
    setenv(name, value.c_str(), 1);
#endif
}

void choose(side which) { set_setting("GGML_TOPK_DISABLE", which == UPSTREAM ? "1" : "0"); }

void note_free_memory() { free_at_start = free_on_gpus(); }

session::session(side which, llama_model * model, llama_context_params params, const tokens & text) : which(which), text(text) {
    choose(which);
    owner.reset(llama_init_from_model(model, params));
    if (!owner) {
        throw does_not_fit();
    }
}

memory_use session::memory() const {
    memory_use use  = { free_at_start - free_on_gpus(), 0, 0 };
    const auto rows = common_memory_breakdown_rows(context());
    for (const common_memory_breakdown_row & row : rows) {
        const bool on_gpu = row.kind == common_memory_breakdown_row::DEVICE;
        use.compute    += on_gpu || rows[0].kind != common_memory_breakdown_row::DEVICE ? row.compute/MIB : 0;
        use.host_cache += on_gpu ? 0 : row.context/MIB;
    }
    return use;
}

double session::step(int count, std::vector<float> * logits) {
    choose(which);
    const std::unique_ptr<llama_batch_ext, void (*)(llama_batch_ext *)> batch(llama_batch_ext_init(context()), llama_batch_ext_free);
    for (int i = 0; i < count; i++, done++) {
        llama_batch_ext_add_token(batch.get(), 0, text.at(done));
        llama_batch_ext_set_pos(batch.get(), i, &done);
        llama_batch_ext_set_output_logits(batch.get(), i, logits || i == count - 1);
    }
    const auto start = std::chrono::steady_clock::now();
    if (const int status = llama_process(context(), LLAMA_PROCESS_TYPE_DECODE, batch.get())) {
        throw std::runtime_error("a batch failed with status " + std::to_string(status));
    }
    llama_synchronize(context());
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;

    for (int i = 0; logits && i < count; i++) {
        const float * row = llama_get_logits_ith(context(), i);
        logits->insert(logits->end(), row, row + llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(context()))));
    }
    return taken.count();
}

void session::save(const std::string & path) const {
    if (!llama_state_seq_save_file(context(), path.c_str(), 0, text.data(), done)) {
        throw std::runtime_error("cannot save the cache in " + path + ": name a folder with more room in --states");
    }
}

void session::restore(const std::string & path, int depth) {
    choose(which);
    llama_memory_clear(llama_get_memory(context()), false);
    tokens saved(depth);
    size_t count = 0;
    if (depth > 0 && (!llama_state_seq_load_file(context(), path.c_str(), 0, saved.data(), saved.size(), &count) ||
                      saved != tokens(text.begin(), text.begin() + depth))) {
        throw std::runtime_error(path + " is not of this model, cache type and text: delete it");
    }
    done = depth;
}
