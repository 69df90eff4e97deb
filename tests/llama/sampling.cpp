// The sampling glue against llama.cpp's own code, in one process.
//
//   topk-sampling DEVICE MODEL same          each chain takes the expected route, and gives llama.cpp's tokens
//   topk-sampling HOST:PORT MODEL misplaced  the same with only the output's weights on an RPC server
//   topk-sampling DEVICE MODEL follows       a few chains give llama.cpp's tokens, by any route
//   topk-sampling DEVICE MODEL differ        how often a token differs from llama.cpp's, on a model's own text
//   topk-sampling DEVICE MODEL time          the processor time of sampling on the CPU, for each request
#include "common.h"
#include "model.h"
#include "sampling.h"
#include "glue/report.h"
#include "glue/sampling/hooks.h"

#include <cmath>
#include <ctime>
#include <functional>
#include <numeric>
#include <set>

using Settings = common_params_sampling;
using Candidates = std::vector<llama_token_data>;
enum class Code { Upstream, Ours };
// Drafter: as in EAGLE3, MTP and DFlash, the backend has a top-k alone, and the host finishes.
enum class Place { Host, Backend, Drafter };

static std::set<std::string> reports;

static void use(Code code) { set_setting("GGML_TOPK_DISABLE", code == Code::Upstream ? "1" : "0"); }

static common_sampler_ptr new_sampler(llama_model * model, Settings settings, uint32_t seed = 1) {
    settings.seed = seed;
    return common_sampler_ptr(common_sampler_init(model, settings));
}

static llama_context_ptr new_context(llama_model * model, llama_context_params params, int length) {
    params.n_ctx = length;
    params.n_batch = params.n_ubatch = 32;
    llama_context_ptr context(llama_init_from_model(model, params));
    require(context != nullptr, "the context starts");
    return context;
}

// Since drafted tokens got several outputs a sequence, their most has a setting, whose default is the whole batch.
template <class Params> static auto limit_outputs(Params & params, int most) -> decltype(void(params.n_outputs_max_per_seq)) {
    params.n_outputs_max_per_seq = most;
}
template <class Params> static void limit_outputs(Params &, long) {}

// Whether the glue has logged that chains like this one run on the CPU.
static bool reported_on_cpu(llama_sampler * chain) {
    std::string line;
    for (int i = 0; i < llama_sampler_chain_n(chain); i++) {
        const char * name = llama_sampler_name(llama_sampler_chain_get(chain, i));
        if (*name != '?') line += (line.empty() ? "" : ", ") + std::string(name + (*name == '+' || *name == '-'));
    }
    return reports.count("ggml-topk: sampler chain " + line + ": on the CPU\n");
}

static bool close_to(double ours, double expected) { return std::abs(ours - expected) <= 1e-4 * expected; }

// What the server asks for with n_probs, against a softmax in double precision.
static bool probabilities_agree(llama_context * context, int vocabulary) {
    constexpr size_t TOP = 5;
    const float * logits = llama_get_logits_ith(context, -1);
    std::vector<llama_token> ids(vocabulary);
    std::iota(ids.begin(), ids.end(), 0);
    std::partial_sort(ids.begin(), ids.begin() + 100, ids.end(), [&](int a, int b) { return logits[a] > logits[b]; });
    double total = 0;
    for (llama_token id : ids) total += std::exp(double(logits[id]) - logits[ids[0]]);
    ids[TOP] = ids[99];

    const auto upstream = [](llama_context *, int) { return Candidates(); };
    const Candidates ours = llama_topk_probabilities_or(upstream, TOP, ids[TOP])(context, -1);
    return ours.size() == TOP + 1 &&
           std::equal(ours.begin(), ours.end(), ids.begin(), [&](const llama_token_data & entry, llama_token id) {
               return entry.id == id && close_to(entry.p, std::exp(double(logits[id]) - logits[ids[0]]) / total);
           });
}

struct Text {
    std::vector<llama_token> tokens;
    std::vector<Candidates> candidates;
    bool on_cpu = false, fused = false;
};

struct Run {
    Code code;
    Place place = Place::Host;
    int outputs = 1;  // the most for a sequence in one batch: above 1 while a draft model runs
};

// A context that offers `chain` to its backend if the run says so, and notes in `text` whether a fused node runs.
static llama_context_ptr watched_context(llama_model * model, llama_sampler * chain, Run run, Text & text) {
    llama_sampler_seq_config config = {0, chain};
    llama_context_params params = context_params;
    limit_outputs(params, run.outputs);
    params.samplers = &config;
    params.n_samplers = run.place != Place::Host;
    params.cb_eval_user_data = &text;
    params.cb_eval = [](ggml_tensor * node, bool, void * data) {
        static_cast<Text *>(data)->fused |= is_fused(node);
        return false;
    };
    return new_context(model, params, 256);
}

// Draws `length` tokens. Given `guide`, the text goes on with the guide's tokens, so one difference causes no more.
static Text write(llama_model * model, const Settings & settings, Run run, size_t length, const Text * guide = nullptr) {
    use(run.code);
    Text text;
    const common_sampler_ptr sampler = new_sampler(model, settings);
    const llama_sampler_ptr top_k(llama_sampler_chain_init(llama_sampler_chain_default_params()));
    llama_sampler_chain_add(top_k.get(), llama_sampler_init_top_k(settings.top_k));
    llama_sampler * offered = run.place == Place::Drafter ? top_k.get() : common_sampler_get(sampler.get());
    const llama_context_ptr context = watched_context(model, offered, run, text);

    llama_token token = common_tokenize(context.get(), "The", false)[0];
    while (text.tokens.size() < length) {
        decode(context.get(), {token});
        token = common_sampler_sample(sampler.get(), context.get(), -1);
        text.tokens.push_back(token);
        if (guide) token = guide->tokens[text.tokens.size() - 1];
        // The server accepts a token before it asks for the candidates.
        common_sampler_accept(sampler.get(), token, true);

        const llama_token_data_array & left = *common_sampler_get_candidates(sampler.get(), false);
        require(left.data[left.selected].id == text.tokens.back(), "the drawn token is the selected candidate");
        std::copy_if(left.data, left.data + left.size, std::back_inserter(text.candidates.emplace_back()),
                     [&](const llama_token_data & entry) { return entry.p > 0 && settings.temp > 0; });
    }
    text.on_cpu = reported_on_cpu(common_sampler_get(sampler.get()));
    return text;
}

// A short list must be llama.cpp's, with its token. Over a long one llama.cpp's sums in single precision drift, so
// the lists may differ by that much probability, and so may the two tokens' places in the order of the draw.
static bool same_draw(llama_token token, const Candidates & list, llama_token their_token, const Candidates & their_list) {
    constexpr double DRIFT = 1e-3;
    const bool is_short = their_list.size() <= 1024;

    std::vector<double> gaps(1 << 18);
    for (const auto & entry : list) gaps.at(entry.id) += entry.p;
    double between = 0;
    int passed = 0;
    for (const auto & entry : their_list) {
        if (is_short && !close_to(gaps.at(entry.id), entry.p)) return false;
        gaps.at(entry.id) -= entry.p;
        const int ends = (entry.id == token) + (entry.id == their_token);
        if (passed == 1 && !ends) between += entry.p;
        passed += ends;
    }
    if (is_short) return token == their_token && list.size() == their_list.size();
    return between <= DRIFT && std::accumulate(gaps.begin(), gaps.end(), 0.0, [](double sum, double gap) { return sum + std::abs(gap); }) <= 2 * DRIFT;
}

static bool agree(const Text & ours, const Text & upstream) {
    for (size_t i = 0; i < ours.tokens.size(); i++) {
        if (!same_draw(ours.tokens[i], ours.candidates[i], upstream.tokens[i], upstream.candidates[i])) return false;
    }
    return true;
}

static void add_biases(Settings & settings, int count) {
    for (int i = 0; i < count; i++) settings.logit_bias.push_back({i * 37 + 5, float(i % 13 - 4)});
}

template <class Token> static void set_end(std::vector<Token> & end, Token token) { end = {token}; }
template <class Token> static void set_end(std::vector<std::vector<Token>> & ends, Token token) { ends = {{token}}; }

// Greedy text with a repeat penalty, through llama_sampler_sample, as bindings call it.
static Text write_plainly(llama_model * model, float repeat, Run run) {
    use(run.code);
    const auto penalties = [&](auto init) {
        if constexpr (std::is_invocable_v<decltype(init), int, float, float, float>) return init(64, repeat, 0, 0);
        else return init(llama_vocab_n_tokens(llama_model_get_vocab(model)), 64, repeat, 0, 0);
    };
    const llama_sampler_ptr chain(llama_sampler_chain_init(llama_sampler_chain_default_params()));
    for (llama_sampler * stage : {penalties(llama_sampler_init_penalties), llama_sampler_init_temp(0), llama_sampler_init_greedy()}) {
        llama_sampler_chain_add(chain.get(), stage);
    }
    Text text = {{785}, {}};
    const llama_context_ptr context = watched_context(model, chain.get(), run, text);
    while (text.tokens.size() < 4) {
        decode(context.get(), {text.tokens.back()});
        text.tokens.push_back(llama_sampler_sample(chain.get(), context.get(), -1));
    }
    text.on_cpu = reported_on_cpu(chain.get());
    return text;
}

// llama.cpp divides by a repeat penalty of 0, which the library would take for off.
static bool keeps_zero_penalty(llama_model * model) {
    const Text ours = write_plainly(model, 0, {Code::Ours});
    return ours.on_cpu && ours.tokens == write_plainly(model, 0, {Code::Upstream}).tokens &&
           ours.tokens != write_plainly(model, 1.01f, {Code::Ours}).tokens && !write_plainly(model, 0, {Code::Ours, Place::Backend}).fused;
}

// Every chain takes the expected routes, and gives the tokens and candidates of llama.cpp's CPU chain.
static bool same(llama_model * model, bool fuses) {
    const std::vector<llama_token> usual = write(model, {}, {Code::Upstream}, 2).tokens;
    const auto top_k = COMMON_SAMPLER_TYPE_TOP_K, temperature = COMMON_SAMPLER_TYPE_TEMPERATURE;
    // What backend sampling does. Penalties reach a backend only in later releases, and only with one output.
    enum Backend { Fused, FusedOrHost, Host, Upstream };
    const struct {
        const char * name;
        bool on_cpu;
        Backend backend;
        std::function<void(Settings &)> set;
        size_t length = 12;
        int outputs = 1;
    } chains[] = {
        {"default", true, Fused, [](Settings &) {}},
        {"several outputs", true, Fused, [](Settings &) {}, 12, 3},
        {"greedy", true, Fused, [](Settings & s) { s.temp = 0; }},
        {"greedy, no top-k", true, Fused, [](Settings & s) { s.temp = 0, s.top_k = 0; }, 3},
        {"drafting", true, Fused, [&](Settings & s) { s.top_k = 10, s.samplers = {top_k}; }},
        {"min-keep", true, Fused, [](Settings & s) { s.min_p = 0.9f, s.min_keep = 5; }},
        {"min-keep, no top-k", true, Upstream, [](Settings & s) { s.top_k = 0, s.top_p = 1, s.min_p = 0.9f, s.min_keep = 5; }, 3},
        {"penalties, drafted", true, Host, [](Settings & s) { s.penalty_present = 1.5f, s.top_k = 4; }, 12, 3},
        {"penalties", true, FusedOrHost, [](Settings & s) { s.penalty_repeat = 1.3f, s.penalty_freq = 0.5f, s.top_k = 4; }},
        {"repeated tokens", true, FusedOrHost, [](Settings & s) { s.penalty_freq = 0.7f, s.penalty_last_n = 8, s.logit_bias = {{777, 14}, {9, 13}}; }},
        {"biases", true, FusedOrHost, [&](Settings & s) { s.logit_bias = {{usual[0], -INFINITY}, {777, 9}}, s.penalty_present = -2; }},
        {"a bias twice", true, Fused, [](Settings & s) { s.logit_bias = {{777, 5}, {777, 5}}; }},
        {"1,200 biases", true, Fused, [](Settings & s) { add_biases(s, 1200); }},
        {"DRY", true, Host, [](Settings & s) { s.dry_multiplier = 5, s.dry_allowed_length = 1, s.top_k = 2, s.logit_bias = {{777, 16}}; }},
        {"temperature first", true, Upstream, [&](Settings & s) { s.samplers = {temperature, top_k}; }},
        {"top-k 600", true, Fused, [](Settings & s) { s.top_k = 600; }, 6},
        {"top-k 5,000", true, Fused, [](Settings & s) { s.top_k = 5000, s.top_p = 1, s.min_p = 0; }, 4},
        {"min-p alone", true, Fused, [](Settings & s) { s.top_k = 0, s.top_p = 1; }, 6},
        {"min-p, then XTC", true, Host, [](Settings & s) { s.top_k = 0, s.top_p = 1, s.min_p = 0.001f, s.xtc_probability = 1, s.xtc_threshold = 0.01f; }, 4},
        {"top-p alone", true, Fused, [](Settings & s) { s.top_k = 0, s.min_p = 0; }, 4},
        {"temperature alone", true, FusedOrHost, [](Settings & s) { s.top_k = 0, s.top_p = 1, s.min_p = 0, s.penalty_present = -9; }, 4},
        {"top-n-sigma", false, Upstream, [](Settings & s) { s.top_n_sigma = 1; }, 2},
        {"reasoning budget", true, Upstream, [&](Settings & s) {
            s.reasoning_budget_start = {usual[0]}, s.reasoning_budget_tokens = 2, s.reasoning_budget_forced = {777};
            set_end(s.reasoning_budget_end, 777);
        }, 6},
        {"grammar", true, Upstream, [](Settings & s) { s.grammar = {COMMON_GRAMMAR_TYPE_USER, R"(root ::= (" " [a-m]+){99})"}; }, 4},
    };

    bool passed = true;
    const auto verdict = [&](const char * name, bool right) {
        printf("%-20s %s\n", name, right ? "same" : "WRONG");
        passed &= right;
    };
    for (const auto & chain : chains) {
        Settings settings;
        chain.set(settings);
        const Text upstream = write(model, settings, {Code::Upstream}, chain.length);
        bool right = true;
        // A kind of chain is logged only once, so the backend goes first: its fallback to the CPU must show.
        if (chain.backend != Upstream && (fuses || chain.backend == Host)) {
            const Text backend = write(model, settings, {Code::Ours, Place::Backend, chain.outputs}, chain.length, &upstream);
            right &= agree(backend, upstream) && (chain.backend == FusedOrHost || backend.fused == (chain.backend == Fused));
            right &= backend.fused || backend.on_cpu;
        }
        const Text host = write(model, settings, {Code::Ours}, chain.length, &upstream);
        verdict(chain.name, right && agree(host, upstream) && host.on_cpu == chain.on_cpu);
    }
    verdict("repeat penalty 0", keeps_zero_penalty(model));

    Settings drafting;
    drafting.top_k = 10, drafting.samplers = {top_k};
    const Text drafted = write(model, drafting, {Code::Ours, Place::Drafter}, 12);
    verdict("backend drafting", drafted.fused == fuses && agree(drafted, write(model, drafting, {Code::Upstream, Place::Drafter}, 12)));
    verdict("switched off", !write(model, {}, {Code::Upstream, Place::Backend}, 1).fused);
    verdict("where it is refused", write(model, {}, {Code::Ours, Place::Backend}, 1).fused == fuses);

    use(Code::Ours);
    const llama_context_ptr context = new_context(model, context_params, 256);
    decode(context.get(), usual);
    verdict("n_probs", probabilities_agree(context.get(), llama_vocab_n_tokens(llama_model_get_vocab(model))));
    return passed;
}

// For a tree whose samplers may have changed. Unless one has, a comparison finds no difference.
static bool follows(llama_model * model) {
    Settings repeating, long_list, greedy;
    greedy.top_k = 0, greedy.temp = 0;
    repeating.penalty_freq = 0.7f, repeating.logit_bias = {{776, 16}, {8, 15}};
    long_list.top_k = 0, long_list.top_p = 1, long_list.min_p = 0.001f;
    bool passed = write_plainly(model, 1.5f, {Code::Ours}).tokens == write_plainly(model, 1.5f, {Code::Upstream}).tokens;
    for (const auto & [settings, length] : {std::pair(long_list, 3), {greedy, 2}, {repeating, 40}}) {
        const Text upstream = write(model, settings, {Code::Upstream}, length);
        passed &= agree(write(model, settings, {Code::Ours}, length, &upstream), upstream);
    }
    const llama_context_ptr context = new_context(model, context_params, 256);
    decode(context.get(), {785});
    const auto rigged = [](llama_context *, int) { return Candidates{{7, 0, 1}}; };
    const auto differs = [](const std::string & line) { return line.find("differs") != line.npos; };
    if (!getenv("GGML_TOPK_COMPARE")) return passed;
    return passed && std::none_of(reports.begin(), reports.end(), differs) && llama_topk_probabilities_or(rigged, 1, 0)(context.get(), -1)[0].id == 7 &&
           llama_topk_next_turn(llama_topk_feature::n_probs, 0, 0) == llama_topk_turn::upstream;
}

// What users ask of a server. tests/llama/speed.py times the same through llama-server.
static const struct {
    const char * name;
    std::function<void(Settings &)> set;
} REQUESTS[] = {
    {"defaults", [](Settings &) {}},
    {"top-p 0.95 alone", [](Settings & s) { s.top_k = 0, s.min_p = 0; }},
    {"temperature alone", [](Settings & s) { s.top_k = 0, s.min_p = 0, s.top_p = 1; }},
    {"min-p 0.05 alone", [](Settings & s) { s.top_k = 0, s.top_p = 1; }},
    {"temperature 0, no top-k", [](Settings & s) { s.top_k = 0, s.temp = 0; }},
    {"repeat penalty over 8,192", [](Settings & s) { s.penalty_repeat = 1.1f, s.penalty_last_n = 8192; }},
    {"1,200 biases", [](Settings & s) { add_biases(s, 1200); }},
    {"DRY", [](Settings & s) { s.dry_multiplier = 0.8f; }},
};

// The model writes a text. At each of its tokens, every request is sampled by both codes, with several seeds.
// For `timing`, each sampler has first seen `history` random tokens.
static bool compare(llama_model * model, int length, int seeds, int history, bool timing) {
    struct Pair {
        common_sampler_ptr samplers[2];
        std::vector<double> us[2];
        int differing = 0;
    };
    const int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));
    std::vector<Pair> pairs(std::size(REQUESTS) * seeds);
    for (size_t i = 0; i < pairs.size(); i++) {
        Settings settings;
        REQUESTS[i / seeds].set(settings);
        for (auto & sampler : pairs[i].samplers) {
            sampler = new_sampler(model, settings, 1 + i % seeds);
            Random random;
            for (int seen = 0; seen < history; seen++) common_sampler_accept(sampler.get(), random.between(0, vocabulary - 1), true);
        }
    }

    Settings endless;
    endless.penalty_repeat = 1.1f;
    for (llama_token id = 0; id < vocabulary; id++) {
        if (llama_vocab_is_eog(llama_model_get_vocab(model), id)) endless.logit_bias.push_back({id, -INFINITY});
    }
    const common_sampler_ptr writer = new_sampler(model, endless);
    const llama_context_ptr context = new_context(model, context_params, length + 32);
    decode(context.get(), common_tokenize(context.get(), "The lighthouse keeper climbed the stairs at dusk, and", false));
    for (int position = 0; position < length; position++) {
        const llama_token next = common_sampler_sample(writer.get(), context.get(), -1);
        common_sampler_accept(writer.get(), next, true);
        for (Pair & pair : pairs) {
            llama_token tokens[2];
            for (int turn = 0; turn < 2; turn++) {
                const int code = turn ^ (position & 1);
                use(Code(code));
                const std::clock_t start = std::clock();
                tokens[code] = common_sampler_sample(pair.samplers[code].get(), context.get(), -1);
                common_sampler_accept(pair.samplers[code].get(), next, true);
                pair.us[code].push_back(1e6 * (std::clock() - start) / CLOCKS_PER_SEC);
            }
            pair.differing += tokens[0] != tokens[1];
        }
        decode(context.get(), {next});
    }

    bool passed = true;
    for (size_t i = 0; i < pairs.size(); i += seeds) {
        int differing = 0;
        for (int seed = 0; seed < seeds; seed++) differing += pairs[i + seed].differing;
        printf("%-26s %d of %d tokens differ", REQUESTS[i / seeds].name, differing, length * seeds);
        if (timing) printf("; upstream %6.0f us, ours %5.0f us", median(pairs[i].us[0]), median(pairs[i].us[1]));
        puts("");
        // Random weights give lists so long and flat that rounding often moves the draw to a neighbour.
        passed &= differing <= length * seeds / (timing ? 2 : 50);
    }
    return passed;
}

int main(int argc, char ** argv) {
    require(argc == 4, "usage: topk-sampling DEVICE MODEL same|misplaced|follows|differ|time");
    ggml_backend_dev_t device = find_device(argv[1]);
    const std::string mode = argv[3];

    // With this, llama.cpp takes the CPU for the output's device and fuses, but the logits are made on the server.
    const llama_model_tensor_buft_override weights[] = {{"^(output|token_embd)\\.weight$", ggml_backend_dev_buffer_type(device)}, {}};
    llama_model_params params = llama_model_default_params();
    if (mode == "misplaced") params.tensor_buft_overrides = weights, params.n_gpu_layers = 0;
    const llama_model_ptr model = load_model(device, argv[2], params);
    llama_log_set([](ggml_log_level level, const char * text, void *) {
        if (llama_topk_is_report(level, text)) reports.insert(text);
        if (level == GGML_LOG_LEVEL_WARN || level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
    }, nullptr);

    if (mode == "follows") return !follows(model.get());
    if (mode == "time") return !compare(model.get(), 100, 1, 8192, true);
    if (mode == "differ") return !compare(model.get(), 1000, 4, 0, false);
    return !same(model.get(), mode == "misplaced" || !is_remote(device));
}
