// The sampling patch against llama.cpp's own code, in one process.
//
//   topk-sampling DEVICE MODEL same                  each chain takes the expected path, and gives the same text
//   topk-sampling DEVICE MODEL time                  tokens a second
//   topk-sampling HOST:PORT MODEL misplaced          the same text with only the output's weights on an RPC server
#include "common.h"
#include "model.h"
#include "sampling.h"
#include "topk-sampling.h"

#include <cmath>
#include <functional>
#include <numeric>

using Settings = common_params_sampling;
using Candidates = std::vector<llama_token_data>;
enum class Code { Upstream, Ours };
// Drafter: as in EAGLE3, MTP and DFlash, the backend has a top-k alone, and the host finishes.
enum class Place { Host, Backend, Drafter };

struct Text {
    llama_tokens tokens;
    std::vector<Candidates> candidates;
    bool shortlisted = false, fused = false;
    double cold_us = 0, warm_us = 0, tokens_a_second = 0;
};

static bool close_to(double ours, double expected) { return std::abs(ours - expected) <= 1e-4 * expected; }

// What the server asks for with n_probs, against a softmax in double precision.
static bool probabilities_agree(llama_context * context, int vocabulary) {
    constexpr size_t TOP = 5;
    const float * logits = llama_get_logits_ith(context, -1);
    llama_tokens ids(vocabulary);
    std::iota(ids.begin(), ids.end(), 0);
    std::partial_sort(ids.begin(), ids.begin() + 100, ids.end(), [&](int a, int b) { return logits[a] > logits[b]; });
    double total = 0;
    for (llama_token id : ids) total += std::exp(double(logits[id]) - logits[ids[0]]);
    ids[TOP] = ids[99];

    Candidates ours;
    return llama_topk_probabilities(context, -1, TOP, ids[TOP], ours) && ours.size() == TOP + 1 &&
           std::equal(ours.begin(), ours.end(), ids.begin(), [&](const llama_token_data & entry, llama_token id) {
               return entry.id == id && close_to(entry.p, std::exp(double(logits[id]) - logits[ids[0]]) / total);
           });
}

// Writes `length` tokens. If `watched`, it also finds out which of our paths were taken.
static Text write(llama_model * model, Settings settings, Code code, Place place, int length, bool watched) {
    set_setting("GGML_TOPK_DISABLE", code == Code::Upstream ? "1" : "0");
    Text text;
    settings.seed = 1;
    const common_sampler_ptr sampler(common_sampler_init(model, settings)), twin(common_sampler_init(model, settings));
    const llama_sampler_ptr top_k(llama_sampler_chain_init(llama_sampler_chain_default_params()));
    llama_sampler_chain_add(top_k.get(), llama_sampler_init_top_k(settings.top_k));
    llama_sampler_seq_config chain = {0, place == Place::Drafter ? top_k.get() : common_sampler_get(sampler.get())};

    llama_context_params params = context_params;
    params.n_ctx = 512;
    params.n_batch = params.n_ubatch = 16;
    params.n_threads = params.n_threads_batch = 1;
    params.samplers = &chain;
    params.n_samplers = place != Place::Host;
    params.cb_eval_user_data = &text;
    if (watched) params.cb_eval = [](ggml_tensor * node, bool, void * data) {
        static_cast<Text *>(data)->fused |= is_fused(node);
        return false;
    };
    const llama_context_ptr context(llama_init_from_model(model, params));
    GGML_ASSERT(context && "the context did not start");

    const int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));
    std::vector<double> cold, warm, wholes;
    common_batch batch(context.get());
    llama_token token = common_tokenize(context.get(), "The", false)[0];
    for (llama_pos position = 0; position < length; position++) {
        const int64_t start = ggml_time_us();
        batch.clear();
        batch.add(token, position, 0, true);
        GGML_ASSERT(llama_process(context.get(), LLAMA_PROCESS_TYPE_DECODE, batch.get()) == 0);
        llama_synchronize(context.get());
        const int64_t decoded = ggml_time_us();
        token = common_sampler_sample(sampler.get(), context.get(), -1);
        common_sampler_accept(sampler.get(), token, true);
        cold.push_back(ggml_time_us() - decoded);
        wholes.push_back(ggml_time_us() - start);
        // The model has just pushed the sampler's code and data out of the caches. The twin's last step finds them there.
        for (int repeat = 0; repeat < 2 && place == Place::Host && !watched; repeat++) {
            const int64_t again = ggml_time_us();
            common_sampler_sample(twin.get(), context.get(), -1);
            if (repeat == 1) warm.push_back(ggml_time_us() - again);
        }

        text.tokens.push_back(token);
        const llama_token_data_array & left = *common_sampler_get_candidates(sampler.get(), false);
        std::copy_if(left.data, left.data + left.size, std::back_inserter(text.candidates.emplace_back()),
                     [&](const llama_token_data & entry) { return entry.p > 0 && settings.temp > 0; });
    }
    if (watched && code == Code::Ours && place == Place::Host) {
        Candidates few;
        text.shortlisted = llama_topk_shortlist(chain.sampler, llama_get_logits_ith(context.get(), -1), vocabulary, few);
        GGML_ASSERT(probabilities_agree(context.get(), vocabulary));
    }
    text.cold_us = median(cold);
    text.warm_us = warm.empty() ? 0 : median(warm);
    text.tokens_a_second = 1e6 / median(wholes);
    return text;
}

static bool agree(const Text & ours, const Text & upstream) {
    const auto same_list = [](const Candidates & a, const Candidates & b) {
        return std::equal(a.begin(), a.end(), b.begin(), b.end(),
                          [](const auto & x, const auto & y) { return x.id == y.id && close_to(x.p, y.p); });
    };
    return ours.tokens == upstream.tokens &&
           std::equal(ours.candidates.begin(), ours.candidates.end(), upstream.candidates.begin(), same_list);
}

// Every chain takes the expected paths, and gives the tokens and candidates of llama.cpp's CPU chain.
static bool same(llama_model * model, bool fuses) {
    constexpr int LENGTH = 24;
    const llama_tokens usual = write(model, {}, Code::Upstream, Place::Host, 2, false).tokens;
    const auto top_k = COMMON_SAMPLER_TYPE_TOP_K, temperature = COMMON_SAMPLER_TYPE_TEMPERATURE;
    const struct {
        const char * name;
        bool shortlisted, fused;
        std::function<void(Settings &)> set;
    } chains[] = {
        {"default", true, true, [](Settings &) {}},
        {"greedy", true, true, [](Settings & s) { s.temp = 0; }},
        {"drafting", true, true, [&](Settings & s) { s.top_k = 10, s.samplers = {top_k}; }},
        {"min-keep", true, true, [](Settings & s) { s.min_p = 0.9f, s.min_keep = 5; }},
        {"penalties", true, true, [](Settings & s) { s.penalty_repeat = 1.3f, s.penalty_freq = 0.5f, s.top_k = 4; }},
        {"biases", true, true, [&](Settings & s) { s.logit_bias = {{usual[0], -INFINITY}, {777, 9}}, s.penalty_present = -2; }},
        {"a bias twice", false, true, [](Settings & s) { s.logit_bias = {{777, 5}, {777, 5}}; }},
        {"DRY", true, false, [](Settings & s) { s.dry_multiplier = 5, s.dry_allowed_length = 1, s.top_k = 2; }},
        {"temperature first", true, false, [&](Settings & s) { s.samplers = {temperature, top_k}; }},
        {"top-k 600", true, false, [](Settings & s) { s.top_k = 600; }},
        {"no top-k", false, false, [](Settings & s) { s.top_k = 0, s.top_p = 1; }},
        {"top-n-sigma", false, false, [](Settings & s) { s.top_n_sigma = 1; }},
        {"reasoning budget", true, false, [&](Settings & s) {
            s.reasoning_budget_start = {usual[0]}, s.reasoning_budget_tokens = 2;
            s.reasoning_budget_end = {{777}}, s.reasoning_budget_forced = {777};
        }},
        {"grammar", true, false, [](Settings & s) { s.grammar = {COMMON_GRAMMAR_TYPE_USER, R"(root ::= (" " [a-m]+){99})"}; }},
    };

    bool passed = true;
    for (const auto & chain : chains) {
        Settings settings;
        chain.set(settings);
        const Text upstream = write(model, settings, Code::Upstream, Place::Host, LENGTH, true);
        const Text host = write(model, settings, Code::Ours, Place::Host, LENGTH, true);
        bool right = agree(host, upstream) && host.shortlisted == chain.shortlisted;
        if (common_grammar_value(settings.grammar).empty() && settings.reasoning_budget_start.empty()) {
            const bool fused = fuses && chain.fused;
            const Text backend = write(model, settings, Code::Ours, Place::Backend, fused ? LENGTH : 1, true);
            right &= backend.fused == fused && (!fused || agree(backend, upstream));
        }
        printf("%-18s %s\n", chain.name, right ? "same" : "WRONG");
        passed &= right;
    }

    Settings drafting;
    drafting.top_k = 10, drafting.samplers = {top_k};
    const Text drafted = write(model, drafting, Code::Ours, Place::Drafter, LENGTH, true);
    const bool right = drafted.fused == fuses && agree(drafted, write(model, drafting, Code::Upstream, Place::Drafter, LENGTH, true));
    printf("%-18s %s\n", "backend drafting", right ? "same" : "WRONG");
    return passed && right && !write(model, {}, Code::Upstream, Place::Backend, 1, true).fused;
}

// The default chain, in ABBA order: medians over the tokens of each run. On the backend the step is part of the graph.
static bool time(llama_model * model, int length) {
    const Text expected = write(model, {}, Code::Upstream, Place::Host, length, false);
    bool passed = true;
    for (Place place : {Place::Host, Place::Backend}) {
        for (Code code : {Code::Ours, Code::Upstream, Code::Upstream, Code::Ours}) {
            const Text text = write(model, {}, code, place, length, false);
            printf("%-8s %-8s %8.1f tokens/s", place == Place::Host ? "host" : "backend",
                   code == Code::Ours ? "ours" : "upstream", text.tokens_a_second);
            if (place == Place::Host) printf("   step: %4.0f us cold, %4.0f us warm", text.cold_us, text.warm_us);
            puts(text.tokens == expected.tokens ? "" : "  (another text)");
            passed &= code == Code::Upstream || text.tokens == expected.tokens;
        }
    }
    return passed;
}

int main(int argc, char ** argv) {
    require(argc == 4, "usage: topk-sampling DEVICE MODEL same|time|misplaced");
    ggml_backend_dev_t device = find_device(argv[1]);
    const std::string mode = argv[3];
    if (mode == "misplaced") {
        // llama.cpp then takes the CPU for the output's device and fuses, but the logits are made on the server.
        const llama_model_tensor_buft_override weights[] = {{"^(output|token_embd)\\.weight$", ggml_backend_dev_buffer_type(device)}, {}};
        llama_model_params params = llama_model_default_params();
        params.tensor_buft_overrides = weights;
        params.n_gpu_layers = 0;
        return !same(load_model(device, argv[2], params).get(), true);
    }
    const llama_model_ptr model = load_model(device, argv[2]);
    return !(mode == "time" ? time(model.get(), is_cpu(device) ? 100 : 400) : same(model.get(), !is_remote(device)));
}
