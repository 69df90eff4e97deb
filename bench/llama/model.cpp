// Writes a four-layer model with random Q4_0 weights. llama.cpp itself says which tensors the metadata calls for.
#include "bench.h"
#include "ggml-cpp.h"

#include <cmath>
#include <cstring>
#include <map>
#include <random>
#include <string>
#include <vector>

namespace {

struct Metadata {
    std::map<std::string, uint32_t> sizes; // those that a narrow model divides
    std::map<std::string, uint32_t> counts;
    std::map<std::string, float> reals;
    std::map<std::string, std::vector<int32_t>> arrays;
};

// The feed-forward of each is as wide as the experts that a token of the real model uses.
const std::map<std::string, Metadata> ARCHITECTURES = {
    {"deepseek32",
     {{{"embedding_length", 7168}, {"feed_forward_length", 18432}, {"attention.head_count", 128},
       {"attention.q_lora_rank", 1536}, {"attention.indexer.head_count", 64}},
      {{"attention.head_count_kv", 1}, {"attention.key_length", 576}, {"attention.value_length", 512},
       {"attention.key_length_mla", 192}, {"attention.value_length_mla", 128}, {"attention.kv_lora_rank", 512},
       {"attention.indexer.top_k", 2048}, {"leading_dense_block_count", 4}, {"expert_feed_forward_length", 2048},
       {"expert_count", 256}, {"expert_used_count", 8}, {"expert_shared_count", 1}, {"expert_gating_func", 2}},
      {},
      {}}},
    {"deepseek4",
     {{{"embedding_length", 4096}, {"expert_feed_forward_length", 2048}, {"attention.head_count", 64},
       {"attention.q_lora_rank", 1024}, {"attention.indexer.head_count", 64}, {"attention.output_group_count", 8}},
      {{"attention.head_count_kv", 1}, {"attention.key_length", 512}, {"attention.value_length", 512},
       {"attention.sliding_window", 128}, {"attention.indexer.top_k", 512}, {"attention.output_lora_rank", 1024},
       {"expert_count", 8}, {"expert_used_count", 6}, {"expert_shared_count", 1}, {"expert_gating_func", 4},
       {"hyper_connection.count", 4}, {"hyper_connection.sinkhorn_iterations", 20}, {"hash_layer_count", 0}},
      {{"expert_weights_scale", 1.5f}, {"swiglu_clamp_exp", 10}, {"hyper_connection.epsilon", 1e-6f},
       {"attention.compress_rope_freq_base", 160000}},
      {{"attention.compress_ratios", {4, 128, 4, 128}}}}},
    {"qwen4exp",
     {{{"embedding_length", 2048}, {"expert_feed_forward_length", 512}, {"expert_shared_feed_forward_length", 512},
       {"ssm.inner_size", 4096}, {"ssm.time_step_rank", 32}, {"ssm.group_count", 16}},
      {{"attention.head_count", 16}, {"attention.head_count_kv", 2}, {"attention.key_length", 256},
       {"attention.value_length", 256},
       {"attention.indexer.head_count", 4}, {"attention.indexer.top_k", 2048}, {"expert_count", 16},
       {"expert_used_count", 10}, {"ssm.conv_kernel", 4}, {"ssm.state_size", 128}, {"hyper_connection.count", 4},
       {"hyper_connection.low_rank", 256}},
      {},
      {{"attention.compress_ratios", {0, 0, 0, 4}}, {"rope.dimension_sections", {11, 11, 10, 0}}}}},
};

gguf_context_ptr describe(const std::string & architecture, uint32_t narrowing) {
    Metadata all = ARCHITECTURES.at(architecture);
    all.sizes.insert({"vocab_size", 32000});
    all.counts.insert({{"block_count", 4}, {"context_length", 1 << 20}, {"rope.dimension_count", 64}, {"attention.indexer.key_length", 128}});
    all.reals.insert({"attention.layer_norm_rms_epsilon", 1e-6f});

    gguf_context_ptr file(gguf_init_empty());
    const auto key = [&](const std::string & name) { return architecture + "." + name; };
    gguf_set_val_str(file.get(), "general.architecture", architecture.c_str());
    gguf_set_val_str(file.get(), "tokenizer.ggml.model", "none");
    gguf_set_val_bool(file.get(), key("expert_weights_norm").c_str(), true);
    for (const auto & [name, size] : all.sizes) gguf_set_val_u32(file.get(), key(name).c_str(), size / narrowing);
    for (const auto & [name, count] : all.counts) gguf_set_val_u32(file.get(), key(name).c_str(), count);
    for (const auto & [name, real] : all.reals) gguf_set_val_f32(file.get(), key(name).c_str(), real);
    for (const auto & [name, array] : all.arrays) gguf_set_arr_data(file.get(), key(name).c_str(), GGUF_TYPE_INT32, array.data(), array.size());
    return file;
}

// llama.cpp also offers scales and biases that the real models lack.
bool is_wanted(const std::string & name) {
    const auto has = [&](const char * part) { return name.find(part) != name.npos; };
    return has(".weight") || has("k_norm.bias") || has("exp_probs_b.") || has("ssm_");
}

// Matrices keep the size of what they multiply, and the other tensors are near 1.
void randomise(ggml_tensor * tensor, std::mt19937_64 & random) {
    const float deviation = 1 / std::sqrt(float(tensor->ne[0]));
    if (tensor->type == GGML_TYPE_F32) {
        const bool is_matrix = tensor->ne[1] > 1 && !strstr(tensor->name, "norm");
        const float mean = is_matrix ? 0 : strstr(tensor->name, "ssm_a") ? -1 : 1;
        std::normal_distribution<float> number(mean, is_matrix ? deviation : 0.1f);
        for (int64_t i = 0; i < ggml_nelements(tensor); i++) ggml_get_data_f32(tensor)[i] = number(random);
        return;
    }
    // A block is a scale and 32 nibbles, whose deviation is 4.6. The scale's sign cancels their mean.
    const ggml_fp16_t scales[] = {ggml_fp32_to_fp16(deviation / 4.6f), ggml_fp32_to_fp16(-deviation / 4.6f)};
    char * block = static_cast<char *>(tensor->data);
    for (const char * end = block + ggml_nbytes(tensor); block < end; block += ggml_type_size(GGML_TYPE_Q4_0)) {
        const uint64_t nibbles[] = {random(), random()};
        memcpy(block, &scales[random() % 2], sizeof(ggml_fp16_t));
        memcpy(block + sizeof(ggml_fp16_t), nibbles, sizeof nibbles);
    }
}

} // namespace

bool bench_write_model(const char * architecture, int narrowing, const char * path) {
    std::vector<ggml_tensor> offered;
    ggml_backend_dev_t no_devices[] = {nullptr};
    llama_model_params params = llama_model_default_params();
    params.devices = no_devices;
    params.use_extra_bufts = false;
    const auto note = [](ggml_tensor * tensor, void * list) { static_cast<std::vector<ggml_tensor> *>(list)->push_back(*tensor); };
    const gguf_context_ptr file = describe(architecture, narrowing);
    if (!llama_model_ptr(llama_model_init_from_user(file.get(), note, &offered, params))) return false;

    std::vector<ggml_context_ptr> weights;
    std::mt19937_64 random(1);
    for (const ggml_tensor & shape : offered) {
        if (!is_wanted(shape.name) || gguf_find_tensor(file.get(), shape.name) >= 0) continue;
        const bool quantised = shape.ne[0] % 32 == 0 && shape.ne[1] >= 32 && !strstr(shape.name, "_ape");
        const ggml_type type = quantised ? GGML_TYPE_Q4_0 : GGML_TYPE_F32;
        const size_t bytes = ggml_row_size(type, shape.ne[0]) * ggml_nrows(&shape);
        weights.emplace_back(ggml_init({bytes + 2 * ggml_tensor_overhead(), nullptr, false}));
        ggml_tensor * tensor = ggml_set_name(ggml_new_tensor(weights.back().get(), type, GGML_MAX_DIMS, shape.ne), shape.name);
        randomise(tensor, random);
        gguf_add_tensor(file.get(), tensor);
    }
    return gguf_write_to_file(file.get(), path, false);
}
