// model NAME NARROWING LAYERS PATH: writes a model with random weights. NARROWING divides its widths and heads.
// llama.cpp itself says which tensors the metadata calls for.
#include "ggml-cpp.h"
#include "llama-cpp.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <fstream>
#include <map>
#include <random>
#include <string>
#include <vector>

namespace {

// Layers repeat with this period.
constexpr uint32_t PERIOD = 4;

struct Metadata {
    std::string architecture;
    std::map<std::string, uint32_t> sizes; // those that a narrow model divides
    std::map<std::string, uint32_t> counts;
    std::map<std::string, float> reals;
    std::map<std::string, std::vector<int32_t>> arrays;
    ggml_type experts = GGML_TYPE_Q4_0;
};

// qwen3.8 is Qwen3.8 Flash Next, without its table of n-grams. The feed-forward of each other model is as wide as the
// experts that a token of the real one uses.
const std::map<std::string, Metadata> MODELS = {
    {"deepseek32",
     {"deepseek32",
      {{"embedding_length", 7168}, {"feed_forward_length", 18432}, {"attention.head_count", 128},
       {"attention.q_lora_rank", 1536}, {"attention.indexer.head_count", 64}},
      {{"attention.head_count_kv", 1}, {"attention.key_length", 576}, {"attention.value_length", 512},
       {"attention.key_length_mla", 192}, {"attention.value_length_mla", 128}, {"attention.kv_lora_rank", 512},
       {"attention.indexer.top_k", 2048}, {"leading_dense_block_count", 1000}, {"expert_feed_forward_length", 2048},
       {"expert_count", 256}, {"expert_used_count", 8}, {"expert_shared_count", 1}, {"expert_gating_func", 2}},
      {},
      {}}},
    {"deepseek4",
     {"deepseek4",
      {{"embedding_length", 4096}, {"expert_feed_forward_length", 2048}, {"attention.head_count", 64},
       {"attention.q_lora_rank", 1024}, {"attention.indexer.head_count", 64}, {"attention.output_group_count", 8}},
      {{"attention.head_count_kv", 1}, {"attention.key_length", 512}, {"attention.value_length", 512},
       {"attention.sliding_window", 128}, {"attention.indexer.top_k", 512}, {"attention.output_lora_rank", 1024},
       {"expert_count", 8}, {"expert_used_count", 6}, {"expert_shared_count", 1}, {"expert_gating_func", 4},
       {"hyper_connection.count", 4}, {"hyper_connection.sinkhorn_iterations", 20}, {"hash_layer_count", 0}},
      {{"expert_weights_scale", 1.5f}, {"swiglu_clamp_exp", 10}, {"hyper_connection.epsilon", 1e-6f},
       {"attention.compress_rope_freq_base", 160000}},
      {{"attention.compress_ratios", {4, 128, 4, 128}}}}},
    {"minimax-m3",
     {"minimax-m3",
      {{"embedding_length", 6144}, {"feed_forward_length", 15360}},
      {{"attention.head_count", 64}, {"attention.head_count_kv", 4}, {"attention.key_length", 128},
       {"attention.value_length", 128}, {"attention.indexer.head_count", 4}, {"attention.indexer.top_k", 16},
       {"attention.indexer.block_size", 128}, {"attention.indexer.local_blocks", 1}, {"leading_dense_block_count", 1000},
       {"expert_feed_forward_length", 3072}, {"expert_count", 128}, {"expert_used_count", 4}, {"expert_shared_count", 1},
       {"expert_gating_func", 2}},
      {},
      {{"attention.indexer.types", {0, 1, 1, 1}}}}},
    {"qwen4exp",
     {"qwen4exp",
      {{"embedding_length", 2048}, {"expert_feed_forward_length", 512}, {"expert_shared_feed_forward_length", 512},
       {"ssm.inner_size", 4096}, {"ssm.time_step_rank", 32}, {"ssm.group_count", 16}},
      {{"attention.head_count", 16}, {"attention.head_count_kv", 2}, {"attention.key_length", 256},
       {"attention.value_length", 256},
       {"attention.indexer.head_count", 4}, {"attention.indexer.top_k", 2048}, {"expert_count", 16},
       {"expert_used_count", 10}, {"ssm.conv_kernel", 4}, {"ssm.state_size", 128}, {"hyper_connection.count", 4},
       {"hyper_connection.low_rank", 256}},
      {},
      {{"attention.compress_ratios", {0, 0, 0, 4}}, {"rope.dimension_sections", {11, 11, 10, 0}}}}},
    {"qwen3.8",
     {"qwen4exp",
      {{"embedding_length", 2560}, {"expert_feed_forward_length", 640}, {"expert_shared_feed_forward_length", 640},
       {"ssm.inner_size", 6144}, {"ssm.time_step_rank", 48}, {"ssm.group_count", 16}, {"vocab_size", 248320}},
      {{"attention.head_count", 24}, {"attention.head_count_kv", 2}, {"attention.key_length", 256},
       {"attention.value_length", 256},
       {"attention.indexer.head_count", 4}, {"attention.indexer.top_k", 2048}, {"expert_count", 512},
       {"expert_used_count", 10}, {"ssm.conv_kernel", 4}, {"ssm.state_size", 128}, {"hyper_connection.count", 4},
       {"hyper_connection.low_rank", 256}},
      {},
      {{"attention.compress_ratios", {0, 0, 0, 4}}, {"rope.dimension_sections", {11, 11, 10, 0}}},
      GGML_TYPE_Q2_0}},
};

gguf_context_ptr describe(Metadata all, uint32_t narrowing, uint32_t layers) {
    all.sizes.insert({"vocab_size", 32000});
    all.counts.insert({{"block_count", layers}, {"context_length", 1 << 20}, {"rope.dimension_count", 64}, {"attention.indexer.key_length", 128}});
    all.reals.insert({"attention.layer_norm_rms_epsilon", 1e-6f});
    for (auto & [name, array] : all.arrays) {
        const bool by_layer = name.rfind("attention.", 0) == 0;
        for (uint32_t layer = PERIOD; by_layer && layer < layers; layer++) array.push_back(array[layer % PERIOD]);
    }

    gguf_context_ptr file(gguf_init_empty());
    const auto key = [&](const std::string & name) { return all.architecture + "." + name; };
    gguf_set_val_str(file.get(), "general.architecture", all.architecture.c_str());
    // llama.cpp's tokenizer for tests, with which llama-server starts.
    std::vector<std::string> words(all.sizes.at("vocab_size") / narrowing);
    std::vector<const char *> tokens;
    for (std::string & word : words) tokens.push_back((word = "t" + std::to_string(tokens.size())).c_str());
    gguf_set_val_str(file.get(), "tokenizer.ggml.model", "test");
    gguf_set_arr_str(file.get(), "tokenizer.ggml.tokens", tokens.data(), tokens.size());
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

// The tensors of one period of layers, and those outside the layers. llama.cpp allocates them, but touches none.
std::vector<ggml_tensor> offered_tensors(gguf_context * file) {
    std::vector<ggml_tensor> offered;
    ggml_backend_dev_t no_devices[] = {nullptr};
    llama_model_params params = llama_model_default_params();
    params.devices = no_devices;
    const auto note = [](ggml_tensor * tensor, void * list) { static_cast<std::vector<ggml_tensor> *>(list)->push_back(*tensor); };
    const llama_model_ptr model(llama_model_init_from_user(file, note, &offered, params));
    return offered;
}

// Random rows of `tensor`, which repeat in a large one. Matrices keep the size of what they multiply, and the other
// tensors are near 1.
std::vector<char> random_rows(const ggml_tensor * tensor, std::mt19937_64 & random) {
    constexpr int64_t MOST_ROWS = 8191;
    std::vector<char> rows(std::min(ggml_nrows(tensor), MOST_ROWS) * tensor->nb[1]);
    const float deviation = 1 / std::sqrt(float(tensor->ne[0]));
    if (tensor->type == GGML_TYPE_F32) {
        const bool is_matrix = tensor->ne[1] > 1 && !strstr(tensor->name, "norm");
        const float mean = is_matrix ? 0 : strstr(tensor->name, "ssm_a") ? -1 : 1;
        std::normal_distribution<float> number(mean, is_matrix ? deviation : 0.1f);
        std::generate_n(reinterpret_cast<float *>(rows.data()), rows.size() / sizeof(float), [&] { return number(random); });
        return rows;
    }
    // A block of either type is a scale and 16 bytes of small numbers. The scale's sign cancels their mean.
    const float scale = deviation / (tensor->type == GGML_TYPE_Q4_0 ? 4.6f : 1.2f);
    const ggml_fp16_t scales[] = {ggml_fp32_to_fp16(scale), ggml_fp32_to_fp16(-scale)};
    for (size_t block = 0; block < rows.size(); block += ggml_type_size(tensor->type)) {
        const uint64_t numbers[] = {random(), random()};
        memcpy(&rows[block], &scales[random() % 2], sizeof(ggml_fp16_t));
        memcpy(&rows[block + sizeof(ggml_fp16_t)], numbers, sizeof numbers);
    }
    return rows;
}

bool write_model(const Metadata & model, int narrowing, int layers, const char * path) {
    const gguf_context_ptr file = describe(model, narrowing, layers);
    const std::vector<ggml_tensor> offered = offered_tensors(describe(model, narrowing, PERIOD).get());
    const ggml_context_ptr tensors(ggml_init({offered.size() * layers * ggml_tensor_overhead(), nullptr, true}));
    for (const ggml_tensor & shape : offered) {
        if (!is_wanted(shape.name) || gguf_find_tensor(file.get(), shape.name) >= 0) continue;
        const bool quantised = shape.ne[0] % 32 == 0 && shape.ne[1] >= 32 && !strstr(shape.name, "_ape");
        const bool experts = strstr(shape.name, "_exps") && shape.ne[0] % ggml_blck_size(model.experts) == 0;
        const auto add = [&](const std::string & name) {
            const ggml_type type = experts ? model.experts : quantised ? GGML_TYPE_Q4_0 : GGML_TYPE_F32;
            gguf_add_tensor(file.get(), ggml_set_name(ggml_new_tensor(tensors.get(), type, GGML_MAX_DIMS, shape.ne), name.c_str()));
        };
        int layer, prefix;
        if (sscanf(shape.name, "blk.%d%n", &layer, &prefix) != 1) {
            add(shape.name);
            continue;
        }
        for (; layer < layers; layer += PERIOD) add("blk." + std::to_string(layer) + (shape.name + prefix));
    }
    if (offered.empty() || !gguf_write_to_file(file.get(), path, true)) return false;

    std::ofstream out(path, std::ios::binary | std::ios::app);
    std::mt19937_64 random(1);
    for (ggml_tensor * tensor = ggml_get_first_tensor(tensors.get()); tensor; tensor = ggml_get_next_tensor(tensors.get(), tensor)) {
        const std::vector<char> rows = random_rows(tensor, random);
        const size_t bytes = GGML_PAD(ggml_nbytes(tensor), gguf_get_alignment(file.get()));
        for (size_t done = 0; done < bytes; done += rows.size()) out.write(rows.data(), std::min(rows.size(), bytes - done));
    }
    return out.flush().good();
}

} // namespace

int main(int argc, char ** argv) {
    if (argc != 5 || !MODELS.count(argv[1]) || atoi(argv[2]) < 1 || atoi(argv[3]) < 1) {
        fputs("usage: model deepseek32|deepseek4|minimax-m3|qwen4exp|qwen3.8 NARROWING LAYERS PATH\n", stderr);
        return 2;
    }
    llama_log_set([](ggml_log_level level, const char * text, void *) { fputs(level == GGML_LOG_LEVEL_ERROR ? text : "", stderr); }, nullptr);
    ggml_backend_load_all();
    return !write_model(MODELS.at(argv[1]), atoi(argv[2]), atoi(argv[3]), argv[4]);
}
