// What the programs that run a model share.
#pragma once

#include "../ggml/device.h"
#include "llama-cpp.h"

inline bool is_remote(ggml_backend_dev_t device) { return device && strncmp(ggml_backend_dev_name(device), "RPC", 3) == 0; }

// Whether a node that is about to run is one of the patches' own. Those must never be sent to a server.
inline bool is_fused(const ggml_tensor * node) {
    if (node->op != GGML_OP_CUSTOM) return false;
    require(!is_remote(ggml_backend_buft_get_device(ggml_backend_buffer_get_type(node->buffer))), "no fused node is remote");
    return true;
}

// Every release has these older entries.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
inline void decode_batch(llama_context * context, const llama_batch & batch) { require(llama_decode(context, batch) == 0, "the batch runs"); }

// Runs `tokens` after those that the context has seen. The last gives logits.
inline void decode(llama_context * context, std::vector<llama_token> tokens) {
    decode_batch(context, llama_batch_get_one(tokens.data(), tokens.size()));
}
#pragma GCC diagnostic pop

// What each context starts from. ggml's threads spin at each barrier, so several take minutes on a busy machine.
inline llama_context_params context_params = [] {
    llama_context_params params = llama_context_default_params();
    params.n_threads = params.n_threads_batch = 1;
    return params;
}();

// deepseek41 picks among as many blocks of cells.
inline void set_top_k(llama_model_kv_override (&overrides)[3], const char * architecture, int k) {
    for (int i : {0, 1}) {
        snprintf(overrides[i].key, sizeof overrides->key, "%s.attention.indexer.%s", architecture, i ? "candidate_top_k_blocks" : "top_k");
        overrides[i].tag = LLAMA_KV_OVERRIDE_TYPE_INT;
        overrides[i].val_i64 = k;
    }
}

// Loads a model onto `device` alone, or with none onto all GPUs. From then on llama.cpp prints only warnings and errors.
inline llama_model_ptr load_model(ggml_backend_dev_t device, const char * path,
                                  llama_model_params params = llama_model_default_params()) {
    llama_log_set([](ggml_log_level level, const char * text, void *) {
        if (level == GGML_LOG_LEVEL_WARN || level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
    }, nullptr);
    // ggml's RPC client claims every op, and a server aborts on a flash attention that its card or its build lacks.
    if (is_remote(device)) context_params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    ggml_backend_dev_t devices[2] = {device && !is_cpu(device) ? device : nullptr, nullptr};
    if (device) params.devices = devices;
    llama_model_ptr model(llama_model_load_from_file(path, params));
    require(model != nullptr, "the model loads");
    return model;
}
