// Random scripts of operations, each in a random setting, give upstream's picks, attention and logits
// within the memory that was reserved.
// The first that fails is cut down to the operations that it needs.
//
//   topk-operations DEVICE MODEL FIRST_SEED COUNT [NAME=VALUE...]
//
// MODEL is one of test-llama-archs', of which only the shapes are used. DEVICE may be StandIn0. A NAME fixes that part of the setting, as a failure prints it.
// With place=moe-cache, experts on the CPU have a cache on the GPU. With changed=1, the glue may find that it differs from llama.cpp.
#include "attention.h"
#include "llama-ext.h"
#include "picks.h"
#include "script.h"
#include "stand-in.h"

#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <filesystem>

using Setting = std::map<std::string, std::string>;
using Script = std::vector<Operation>;

static const char * device_name, * model_path;
static bool stands_in, reads_whole;
static Setting fixed;

static std::pair<Setting, Script> draw(uint64_t seed) {
    const std::map<std::string, std::vector<const char *>> CHOICES = {
        {"batch", {"40", "64"}},
        {"cache", {"f16", "f16", "q8_0", "q4_0", "q5_1", "bf16", "f32"}},
        {"compare", {"0", "1"}},
        {"context", {"512", "512", "8192"}},
        {"flash", {"1", "1", "0"}},
        {"mtp", {"0", "0", "0", "1"}},
        {"nkvo", {"0", "0", "0", "mapped", "mapped", "pageable"}},
        {"place", {"device", "device", "cpu", "partial", "no-offload", "experts", "layers"}},
        {"route", {"auto", "always", "always", "gather"}},
        {"sequences", {"1", "2", "3"}},
        {"stand-in", {"fuses", "fuses", "gathers", "rdna3", "fma"}},
        {"swa-full", {"0", "0", "1"}},
        {"unified", {"0", "1"}},
    };
    Random random = {seed * 0x2545f4914f6cdd1d};
    Setting setting = fixed;
    for (const auto & [name, values] : CHOICES) setting.emplace(name, values[random.between(0, values.size() - 1)]);
    return {setting, random_script(random, 14)};
}

// The generated weights are so small that attention hardly moves the logits. These keep the size of what they multiply.
static void randomise(ggml_tensor * tensor, void *) {
    Random random = {std::hash<std::string>()(tensor->name)};
    const bool decays = strstr(tensor->name, "ssm_a"), scales = strstr(tensor->name, "norm") || strstr(tensor->name, "scale");
    std::vector<float> numbers(ggml_nelements(tensor));
    const float mean = decays ? -1 : scales, deviation = scales || ggml_is_vector(tensor) ? 0.1f : 1 / std::sqrt(float(tensor->ne[0]));
    std::generate(numbers.begin(), numbers.end(), [&] { return mean + deviation * random.bell(); });
    std::vector<char> bytes(ggml_nbytes(tensor));
    ggml_quantize_chunk(tensor->type, numbers.data(), bytes.data(), 0, ggml_nrows(tensor), tensor->ne[0], nullptr);
    ggml_backend_tensor_set(tensor, bytes.data(), 0, bytes.size());
}

struct Model {
    gguf_context_ptr file{gguf_init_from_file(model_path, {true, nullptr})};
    std::string architecture = gguf_get_val_str(file.get(), gguf_find_key(file.get(), "general.architecture"));
    // The last layer of these generated models can stand for an MTP block.
    bool mtp;
    llama_model_ptr model;
    llama_adapter_lora * lora;

    explicit Model(const Setting & setting)
        : mtp(setting.at("mtp") == "1" && (architecture == "qwen4exp" || architecture == "deepseek32" || architecture == "glm-dsa")) {
        const std::string place = setting.at("place");
        ggml_backend_dev_t first = find_device(device_name), devices[3] = {};
        ggml_backend_reg_t all = ggml_backend_dev_backend_reg(first);
        if (place != "cpu" && !is_cpu(first)) devices[0] = first;
        if (place == "layers" && ggml_backend_reg_dev_count(all) > 1) devices[1] = ggml_backend_reg_dev_get(all, 1);
        const llama_model_tensor_buft_override experts[2] = {{"_exps", ggml_backend_cpu_buffer_type()}, {}};

        llama_model_kv_override top_k[3] = {};
        set_top_k(top_k, architecture.c_str(), 8);
        llama_model_params params = llama_model_default_params();
        params.devices = devices;
        params.kv_overrides = top_k;
        params.load_mtp = mtp;
        if (place == "experts" || place == "moe-cache") params.tensor_buft_overrides = experts;
        if (place == "partial" || place == "no-offload") params.n_gpu_layers = 2;
        if (architecture == "minimax-m3") share_keys();
        if (mtp) gguf_set_val_u32(file.get(), (architecture + ".nextn_predict_layers").c_str(), 1);
        model.reset(llama_model_init_from_user(file.get(), randomise, nullptr, params));
        require(model != nullptr, "the model loads");
        load_lora();
    }

    // The generated model has a KV head for each head.
    void share_keys() {
        const std::string key = architecture + ".attention.head_count";
        gguf_set_val_u32(file.get(), key.c_str(), 2 * gguf_get_val_u32(file.get(), gguf_find_key(file.get(), key.c_str())));
    }

    // An adapter of every query's weights, the indexers' too.
    void load_lora() {
        ggml_context * shapes;
        const gguf_context_ptr again(gguf_init_from_file(model_path, {true, &shapes})), adapter(gguf_init_empty());
        const ggml_context_ptr owner(shapes), weights(ggml_init({64 << 20, nullptr, false}));
        gguf_set_val_str(adapter.get(), "general.type", "adapter");
        gguf_set_val_str(adapter.get(), "general.architecture", architecture.c_str());
        gguf_set_val_str(adapter.get(), "adapter.type", "lora");
        Random random;
        for (ggml_tensor * base = ggml_get_first_tensor(shapes); base; base = ggml_get_next_tensor(shapes, base)) {
            if (!strstr(base->name, "q_b.weight") && !strstr(base->name, "q_proj.weight")) continue;
            for (const char half : {'a', 'b'}) {
                ggml_tensor * factor = ggml_new_tensor_2d(weights.get(), GGML_TYPE_F32, half == 'a' ? base->ne[0] : 4, half == 'a' ? 4 : base->ne[1]);
                std::generate_n(ggml_get_data_f32(factor), ggml_nelements(factor), [&] { return random.bell() / 5; });
                gguf_add_tensor(adapter.get(), ggml_format_name(factor, "%s.lora_%c", base->name, half));
            }
        }
        const std::string path = std::filesystem::temp_directory_path() / ("topk-lora-" + std::to_string(getpid()));
        gguf_write_to_file(adapter.get(), path.c_str(), false);
        lora = llama_adapter_lora_init(model.get(), path.c_str());
        std::filesystem::remove(path);
        require(lora, "the adapter loads");
    }
};

static llama_context_params params_for(const Setting & setting, const Model & model) {
    llama_context_params params = context_params;
    // Upstream's own graph for several overruns an input there.
    params.n_seq_max = model.mtp && model.architecture == "qwen4exp" ? 1 : stoi(setting.at("sequences"));
    params.n_ctx = stoi(setting.at("context")) * params.n_seq_max;
    params.n_batch = 2 * (params.n_ubatch = stoi(setting.at("batch")));
    params.kv_unified = setting.at("unified") == "1";
    params.swa_full = setting.at("swa-full") == "1";
    params.offload_kqv = setting.at("nkvo") == "0";
    params.op_offload = setting.at("place") != "no-offload";
    params.moe_cache_size = setting.at("place") == "moe-cache" ? 32 << 20 : 0;
    params.ctx_type = model.mtp ? LLAMA_CONTEXT_TYPE_MTP : LLAMA_CONTEXT_TYPE_DEFAULT;
    for (const ggml_type type : {GGML_TYPE_F32, GGML_TYPE_BF16, GGML_TYPE_Q8_0, GGML_TYPE_Q5_1, GGML_TYPE_Q4_0}) {
        if (setting.at("cache") == ggml_type_name(type)) params.type_k = params.type_v = type;
    }
    const bool flash = setting.at("flash") == "1" || ggml_is_quantized(params.type_v);
    params.flash_attn_type = flash ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
    return params;
}

struct Run {
    std::vector<float> logits;
    std::string statuses;
    double reserved, growth; // of the devices' compute buffers, or else the host's, in MB
    int cache_uploads;       // for the last few tokens
};

static Run play(const Model & model, llama_context_params params, const Script & script, std::function<void(ggml_tensor *)> watch) {
    params.cb_eval_user_data = &watch;
    if (watch) {
        params.cb_eval = [](ggml_tensor * node, bool asking, void * watch) {
            if (!asking) (*static_cast<std::function<void(ggml_tensor *)> *>(watch))(node);
            return !asking || ggml_topk_is(node, ggml_topk_node::gather) || ((picks_cells(node) || AttentionResults::wants(node)) && topk::is_computed(node));
        };
    }
    const llama_context_ptr context(llama_init_from_model(model.model.get(), params));
    require(context != nullptr, "the context starts");
    const auto buffers = [&] {
        double bytes[2] = {};
        for (const auto & [type, sizes] : llama_get_memory_breakdown(context.get())) bytes[ggml_backend_buft_is_host(type)] += sizes.compute;
        return (bytes[0] ? bytes[0] : bytes[1]) / 1e6;
    };
    const double reserved = buffers();
    Player player(context.get(), params, model.architecture, model.lora);
    for (const Operation & operation : script) player.play(operation);
    llama_synchronize(context.get());
    stand_in::cache_uploads = 0;
    player.play({Operation::TOKENS, 0});
    return {player.logits, player.statuses, reserved, buffers() - reserved, stand_in::cache_uploads};
}

static void check(const Setting & setting, const Script & script) {
    set_setting("GGML_TOPK_DISABLE", "0");
    set_setting("GGML_TOPK_INDEXER_MB", "1");
    set_setting("GGML_TOPK_ATTENTION", setting.at("route").c_str());
    set_setting("GGML_TOPK_COMPARE", setting.at("compare").c_str());
    // So little that a prompt evicts its own rows.
    set_setting("GGML_TOPK_STAGING_MB", "1");
    stand_in::fuses = setting.at("stand-in") != "gathers";
    stand_in::mma = setting.at("stand-in") == "rdna3" ? GGML_TOPK_MMA_RDNA3 : setting.at("stand-in") == "fma" ? GGML_TOPK_MMA_NONE : GGML_TOPK_MMA_AMPERE;
    stand_in::maps = setting.at("nkvo") != "pageable";
    stand_in::maps ? unsetenv("GGML_CUDA_NO_PINNED") : setenv("GGML_CUDA_NO_PINNED", "1", 1);
    const Model model(setting);
    const llama_context_params params = params_for(setting, model);

    const bool plain = params.flash_attn_type == LLAMA_FLASH_ATTN_TYPE_DISABLED;
    // Their last layer is not sparse, and only that one is on the GPU.
    const bool none_on_gpu = (model.architecture == "dots3note" || model.architecture == "deepseek4") &&
                             (setting.at("place") == "partial" || setting.at("place") == "no-offload");
    // deepseek41's rows hold the indexer's keys too, and are mapped only if the library scores those. The generated
    // model's are so short that in q8_0 they are not aligned for a GPU.
    const bool is_scorable = !ggml_is_quantized(params.type_k) || (stands_in && params.type_k == GGML_TYPE_Q8_0);
    const bool scores_in_place = !plain && stand_in::fuses && is_scorable;
    reads_whole = none_on_gpu || (model.architecture == "deepseek41" && !scores_in_place) || (model.architecture == "qwen4exp" && plain) ||
                  (model.architecture == "minimax-m3" && (plain || (params.kv_unified && params.n_seq_max > 1)));

    Picks made;
    AttentionResults attention;
    const Run ours = play(model, params, script, [&](ggml_tensor * node) {
        if (ggml_topk_reads_cells(node)) {
            const auto operands = ggml_topk_attention_params::of(node);
            const bool moved = setting.at("nkvo") == "mapped" && !model.mtp && !ggml_backend_buffer_is_host(node->buffer) && operands.lists[0].picks;
            const bool in_place = !reads_whole && strncmp(ggml_topk_operand(node, operands.lists[0].keys)->name, "cache_", 6) == 0;
            require(bool(operands.working_set) == moved || !in_place, "a mapped cache is read through its working set");
            if (ggml_topk_is(node, ggml_topk_node::gather)) return;
        }
        if (!picks_cells(node)) return attention.keep(node);
        require(!ggml_topk_is(node, ggml_topk_node::indexer) || topk::base_of(node->src[1])->op != GGML_OP_GET_ROWS, "pooled keys are read where they lie");
        const auto picks = download<int32_t>(node);
        made.insert(made.end(), picks.begin(), picks.end());
    });
    require(ours.cache_uploads == 0, "a token uploads no cache");
    // A watcher makes the host wait, which would hide a copy that comes too late.
    if (stands_in && setting.at("place") != "cpu") {
        require(play(model, params, script, nullptr).logits == ours.logits, "queued work gives the same logits");
    }
    set_setting("GGML_TOPK_DISABLE", "1");
    Replay replay = {made};
    const Run upstream = play(model, params, script, [&](ggml_tensor * node) { picks_cells(node) ? replay.give_to(node) : attention.give_to(node); });

    require(ours.statuses == upstream.statuses && replay.used == made.size(), "every call ends as upstream's does");
    const double error = ours.logits.empty() ? 0 : distance(upstream.logits, ours.logits);
    printf("worst miss %.1e, attention off by %.1e, logits by %.1e; %.1f MB of buffers grew by %.2f, upstream's %.1f by %.2f\n",
           replay.miss, attention.error, error, ours.reserved, ours.growth, upstream.reserved, upstream.growth);
    require(replay.miss <= 2 * ROUNDING, "upstream's scores and masks agree with our picks");
    // ggml rounds q to the type of the keys, or to 8 bits, and sums the values in f16. What a card fuses follows the graph.
    const bool coarse = ggml_is_quantized(params.type_k) || params.type_k == GGML_TYPE_BF16, on_card = !stands_in && strcmp(device_name, "CPU") != 0;
    require(attention.error <= (coarse ? 8e-2 : on_card ? 2e-2 : 1e-2), "attention is upstream's");
    require(error <= (on_card ? 1e-2 : 1e-4), "the logits are upstream's");
    // Where a graph has another form than the reserved one, ggml leaves other gaps between its tensors. deepseek41 has many forms.
    const double gaps = 1 + (model.architecture == "deepseek41" ? ours.reserved / 4 : 0);
    require(ours.growth <= upstream.growth + gaps, "the graphs stay within the memory that was reserved");
}

// In a process of its own, since a failure may be a crash.
static bool passes(bool quietly, const std::function<void()> & checks) {
    fflush(stdout);
    if (fork() == 0) {
        if (quietly) require(freopen("/dev/null", "w", stdout) && freopen("/dev/null", "w", stderr), "output is dropped");
        llama_log_set([](ggml_log_level level, const char * text, void *) {
            if (level == GGML_LOG_LEVEL_WARN && strstr(text, "ggml-topk")) {
                const bool expected = (!stand_in::maps && strstr(text, "or mapped")) || (reads_whole && strstr(text, "read whole"));
                require(expected || (fixed.count("changed") && strstr(text, "differs")), text);
                if (!expected) fputs(text, stdout);
            }
        }, nullptr);
        if (stands_in) stand_in::add_devices();
        checks();
        exit(0);
    }
    int status;
    return wait(&status) > 0 && status == 0;
}

static void print(uint64_t seed, const Setting & setting) {
    printf("seed %3d:", int(seed));
    for (const auto & [name, value] : setting) printf(" %s=%s", name.c_str(), value.c_str());
    printf(": ");
    fflush(stdout);
}

int main(int argc, char ** argv) {
    require(argc >= 5, "usage: topk-operations DEVICE MODEL FIRST_SEED COUNT [NAME=VALUE...]");
    device_name = argv[1], model_path = argv[2];
    stands_in = strcmp(device_name, "StandIn0") == 0;
    for (const std::string word : std::vector(argv + 5, argv + argc)) fixed[word.substr(0, word.find('='))] = word.substr(word.find('=') + 1);

    int & seed = *static_cast<int *>(mmap(nullptr, sizeof(int), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
    const bool passed = passes(false, [&] {
        for (seed = atoi(argv[3]); seed < atoi(argv[3]) + atoi(argv[4]); seed++) {
            const auto [setting, script] = draw(seed);
            print(seed, setting);
            check(setting, script);
        }
    });
    if (passed) return 0;

    auto drawn = draw(seed);
    for (size_t i = drawn.second.size(); i-- > 0;) {
        Script shorter = drawn.second;
        shorter.erase(shorter.begin() + i);
        if (!passes(true, [&] { check(drawn.first, shorter); })) drawn.second = shorter;
    }
    printf("\nFAILED with %s, ", model_path);
    print(seed, drawn.first);
    for (const Operation & operation : drawn.second) printf("%s ", operation.name());
    printf("\n");
    return 1;
}
