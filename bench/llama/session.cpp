#include "bench.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <random>
#include <string>
#include <vector>

struct Session {
    llama_context_ptr context;
    double buffers[2];
    std::mt19937 random;
};

// What llama.cpp last logged of the device's compute buffer and the host's.
static double logged_buffers[2];

void bench_start(const char * folder) {
    llama_log_set([](ggml_log_level level, const char * text, void *) {
        const std::string label = "compute buffer size =";
        if (const char * size = strstr(text, label.c_str())) logged_buffers[strstr(text, "_Host") != nullptr] = atof(size + label.size());
        if (level == GGML_LOG_LEVEL_ERROR || strstr(text, "ggml-topk") == text) fputs(text, stderr);
    }, nullptr);
    if (!ggml_backend_dev_by_name("CPU")) ggml_backend_load_all_from_path(folder);
    llama_backend_init();
}

bool bench_open_model(llama_model ** model, const char * path, const char * device, int top_k, bool cpu_experts) {
    ggml_backend_dev_t devices[] = {ggml_backend_dev_by_name(device), nullptr};
    if (!devices[0]) return false;
    if (ggml_backend_dev_type(devices[0]) == GGML_BACKEND_DEVICE_TYPE_CPU) devices[0] = nullptr;

    llama_model_kv_override overrides[4] = {};
    const char * architectures[] = {"deepseek32", "deepseek4", "qwen4exp"};
    for (int i = 0; i < 3 && top_k > 0; i++) {
        snprintf(overrides[i].key, sizeof overrides[i].key, "%s.attention.indexer.top_k", architectures[i]);
        overrides[i].tag = LLAMA_KV_OVERRIDE_TYPE_INT;
        overrides[i].val_i64 = top_k;
    }
    llama_model_params params = llama_model_default_params();
    params.devices = devices;
    params.kv_overrides = overrides;
    // Without a mapping, llama.cpp pins them.
    const llama_model_tensor_buft_override experts[2] = {{"_exps", ggml_backend_cpu_buffer_type()}, {}};
    if (cpu_experts) {
        params.tensor_buft_overrides = experts;
        params.load_mode = LLAMA_LOAD_MODE_NONE;
    }
    return (*model = llama_model_load_from_file(path, params));
}

void bench_close_model(llama_model * model) { llama_model_free(model); }

bool bench_open_session(Session ** session, llama_model * model, const char * cache_type, int cells, int batch, int threads) {
    // As the tools set it, where the API's default differs.
    llama_context_params context = llama_context_default_params();
    context.swa_full = false;
    context.n_ctx = cells;
    context.n_batch = context.n_ubatch = batch;
    context.n_threads = context.n_threads_batch = threads;
    context.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_ENABLED;
    context.type_k = context.type_v = strcmp(cache_type, "q8_0") == 0 ? GGML_TYPE_Q8_0 : GGML_TYPE_F16;

    *session = new Session{llama_context_ptr(llama_init_from_model(model, context)), {logged_buffers[0], logged_buffers[1]}, {}};
    return (*session)->context != nullptr;
}

void bench_close_session(Session * session) { delete session; }

double bench_buffer(const Session * session, bool on_host) { return session->buffers[on_host]; }

bool bench_step(Session * session, int count) {
    const int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(session->context.get())));
    std::vector<llama_token> tokens(count);
    std::generate(tokens.begin(), tokens.end(), [&] { return session->random() % vocabulary; });
    if (llama_decode(session->context.get(), llama_batch_get_one(tokens.data(), count)) != 0) return false;
    const float * logits = llama_get_logits_ith(session->context.get(), -1);
    return std::all_of(logits, logits + vocabulary, [](float logit) { return std::isfinite(logit); });
}

bool bench_save(Session * session, const char * path) {
    const llama_token none = 0;
    return llama_state_seq_save_file(session->context.get(), path, 0, &none, 1) > 0;
}

bool bench_restore(Session * session, const char * path) {
    llama_token none;
    size_t count;
    llama_memory_clear(llama_get_memory(session->context.get()), false);
    session->random.seed(2);
    return !path || llama_state_seq_load_file(session->context.get(), path, 0, &none, 1, &count) > 0;
}
