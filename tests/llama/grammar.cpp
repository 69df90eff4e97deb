// Sampling under a grammar, against llama.cpp's own code in one process.
//
//   topk-grammar MODEL GRAMMARS same   with random chains and logits, both give the same candidates and tokens
//   topk-grammar MODEL GRAMMARS time   the processor time of a token, refused or not, with the model's logits
//
// GRAMMARS is llama.cpp's folder of that name.
#include "common.h"
#include "glue/sampling/hooks.h"
#include "json-schema-to-grammar.h"
#include "model.h"
#include "sampling.h"

#include <cmath>
#include <ctime>
#include <fstream>
#include <map>
#include <numeric>
#include <sstream>

using Settings = common_params_sampling;
using Grammars = std::map<std::string, std::string>;

static std::string from_schema(const std::string & schema) { return json_schema_to_grammar(common_json::parse(schema), true); }

static Grammars grammars_in(const std::string & folder) {
    Grammars all;
    for (const char * name : {"arithmetic", "c", "chess", "english", "japanese", "json", "json_arr", "list"}) {
        all[name] = (std::stringstream() << std::ifstream(folder + "/" + name + ".gbnf").rdbuf()).str();
    }
    const std::string record = R"({"type": "object", "required": ["age", "mood", "tags", "day"], "additionalProperties": false,
        "properties": {"age": {"type": "integer", "minimum": 3}, "mood": {"enum": ["calm", "très las", "快乐"]},
                       "tags": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2}, "day": {"type": "string", "format": "date"}}})";
    const std::string tool = R"({"type": "object", "required": ["name", "arguments"], "additionalProperties": false,
        "properties": {"name": {"enum": ["get_weather", "search"]}, "arguments": {"type": "object", "required": ["city"],
                       "properties": {"city": {"type": "string", "maxLength": 9}}}}})";
    all["schema"] = from_schema(record);
    std::string call = from_schema(tool);
    all["tool call"] = call.replace(call.find("root ::="), 4, "call") + "\nroot ::= (\"<tool_call>\" call \"</tool_call>\")+";
    all["lazy"] = R"(root ::= "e" [a-z]* ("{" [0-9]+ "} ")+)";
    all["tokens"] = R"(root ::= (<[785]> "ab" | <[1000-1040,9]> [x-z] | "1" !<[11]> "2")+)";
    all["bytes"] = R"(root ::= ("\U0001F9A9" | "\u0F68" [^\x00-\x7F] | [^é] "\u2C8A")+)";
    all["few"] = R"(root ::= (" yes" | " no" | "\n" [0-9])+)";
#ifdef LLAMA_USE_LLGUIDANCE
    const std::string start = "%llguidance {}\nstart: ";
    all["llguidance json"] = start + R"(%json {"type": "object"})";
    all["llguidance schema"] = start + "%json " + record;
    all["llguidance tool call"] = start + "(\"<tool_call>\" call \"</tool_call>\")+\ncall: %json " + tool;
    all["llguidance few"] = start + R"((" yes" | " no" | "\n" /[0-9]/)+)";
#endif
    return all;
}

static void use_upstream(bool upstream) { set_setting("GGML_TOPK_DISABLE", upstream ? "1" : "0"); }

static Settings under(const std::string & name, const std::string & grammar) {
    Settings settings;
    settings.seed = 1;
    settings.grammar = {COMMON_GRAMMAR_TYPE_USER, grammar};
    settings.grammar_lazy = name == "lazy";
    if (settings.grammar_lazy) settings.grammar_triggers = {{COMMON_GRAMMAR_TRIGGER_TYPE_PATTERN, "^[^e]*(e[a-z]*)$"}};
    return settings;
}

static void vary(Settings & s, Random & random) {
    const auto one_of = [&](std::initializer_list<float> values) { return values.begin()[random.between(0, values.size() - 1)]; };
    s.seed = random.between(0, 1 << 20);
    s.top_k = one_of({40, 40, 3, 300, 0});
    s.top_p = one_of({0.95f, 0.5f, 1});
    s.min_p = s.top_k ? one_of({0.05f, 0}) : 0.02f;
    s.min_keep = one_of({0, 0, 4});
    s.temp = one_of({0.8f, 0.8f, 2, 0});
    s.penalty_repeat = one_of({1, 1, 1.5f});
    s.dry_multiplier = one_of({0, 0, 2});
    s.xtc_probability = one_of({0, 0, 0.5f});
    if (random.between(0, 3) == 0) s.logit_bias = {{220, 9}, {16, -INFINITY}};
}

static bool same(llama_model * model, llama_context * context, const Grammars & grammars) {
    const llama_vocab * vocab = llama_model_get_vocab(model);
    decode(context, {0});
    Random random;
    bool passed = true;
    for (const auto & [name, grammar] : grammars) {
        int tokens = 0, wrong = 0;
        for (const float spread : {1.0f, 6.0f, 25.0f}) {
            Settings settings = under(name, grammar);
            vary(settings, random);
            // A budget of two tokens opens at the first one, and then forces its end.
            const bool reasons = name == "lazy" && spread == 6;
            if (reasons) {
                settings.reasoning_budget_tokens = 2;
                settings.reasoning_budget_start = {7};
                settings.reasoning_budget_end = {settings.reasoning_budget_forced = {8, 9}};
            }
            const common_sampler_ptr samplers[] = {common_sampler_ptr(common_sampler_init(model, settings)), common_sampler_ptr(common_sampler_init(model, settings))};
            for (int i = 0; i < 2 && reasons; i++) common_sampler_accept(samplers[i].get(), 7, true);
            llama_token drawn[2] = {LLAMA_TOKEN_NULL, LLAMA_TOKEN_NULL};
            for (int length = 0; length < 9 && !llama_vocab_is_eog(vocab, drawn[1]); length++, tokens++) {
                // The dither keeps logits from tying.
                std::generate_n(llama_get_logits_ith(context, -1), llama_vocab_n_tokens(vocab), [&] { return spread * (random.bell() + random.between(0, 1 << 20) * 1e-9f); });
                const bool grammar_first = random.between(0, 2) == 0;
                for (const bool upstream : {false, true}) {
                    use_upstream(upstream);
                    drawn[upstream] = common_sampler_sample(samplers[upstream].get(), context, -1, grammar_first);
                }
                const llama_token_data_array & theirs = *common_sampler_get_candidates(samplers[1].get(), false);
                // llama.cpp lets a character begin that no token may end.
                if (!std::isfinite(theirs.data[theirs.selected].logit)) break;
                require(!reasons || length != 3 || drawn[0] == 9, "the budget forces its tokens");
                wrong += drawn[0] != drawn[1] || !llama_topk_agree(*common_sampler_get_candidates(samplers[0].get(), false), theirs);
                for (const auto & sampler : samplers) common_sampler_accept(sampler.get(), drawn[1], true);
            }
        }
        printf("%-10s %d of %d tokens differ\n", name.c_str(), wrong, tokens);
        passed &= tokens > 0 && wrong == 0;
    }
    return passed;
}

// A grammar of another kind, as llguidance's is: it is offered few tokens when most are legal, and finds a lone one too.
static bool foreign(llama_context * context) {
    struct Rule {
        int period;
        size_t offered;
    };
    llama_sampler_i methods = {};
    methods.apply = [](llama_sampler * self, llama_token_data_array * tokens) {
        Rule & rule = *static_cast<Rule *>(self->ctx);
        rule.offered += tokens->size;
        for (size_t i = 0; i < tokens->size; i++) tokens->data[i].logit -= tokens->data[i].id % rule.period == 1 ? 0 : INFINITY;
    };
    use_upstream(false);
    const llama_sampler_ptr chain(llama_sampler_chain_init(llama_sampler_chain_default_params()));
    for (llama_sampler * stage : {llama_sampler_init_top_k(5), llama_sampler_init_dist(1)}) llama_sampler_chain_add(chain.get(), stage);
    const auto finds = [&](Rule rule, size_t most_offered) {
        llama_sampler grammar = {&methods, &rule};
        std::vector<llama_token_data> cur;
        llama_token_data_array result;
        return llama_topk_sample(chain.get(), &grammar, context, -1, cur, result) && result.data[result.selected].id % rule.period == 1 &&
               rule.offered <= most_offered;
    };
    return finds({2, 0}, 64) && finds({1 << 20, 0}, 1 << 18);
}

static bool time(llama_model * model, llama_context * context, const Grammars & grammars) {
    const auto mean = [](const std::vector<double> & all) { return std::accumulate(all.begin(), all.end(), 0.0) / all.size(); };
    bool passed = true;
    printf("| microseconds | refused tokens | upstream | ours | our median | all tokens | upstream | ours |\n|---|--:|--:|--:|--:|--:|--:|--:|\n");
    for (const std::string name : {"json", "schema", "tool call", "few", "llguidance json", "llguidance schema", "llguidance tool call", "llguidance few"}) {
        if (!grammars.count(name)) continue;
        std::vector<double> refused[2], all[2];
        for (uint32_t seed = 1; seed <= 8; seed++) {
            Settings settings = under(name, grammars.at(name));
            settings.seed = seed;
            const common_sampler_ptr samplers[] = {common_sampler_ptr(common_sampler_init(model, settings)), common_sampler_ptr(common_sampler_init(model, settings))};
            llama_memory_clear(llama_get_memory(context), false);
            decode(context, common_tokenize(context, "Call a tool for the weather in Oslo, and answer in JSON.\n", false));
            llama_token drawn[2] = {LLAMA_TOKEN_NULL, LLAMA_TOKEN_NULL};
            for (int length = 0; length < 24 && !llama_vocab_is_eog(llama_model_get_vocab(model), drawn[1]); length++) {
                const llama_token first_draw = llama_sampler_sample(llama_sampler_ptr(llama_sampler_clone(common_sampler_get(samplers[1].get()))).get(), context, -1);
                for (const bool upstream : {length % 2 == 1, length % 2 == 0}) {
                    use_upstream(upstream);
                    const std::clock_t start = std::clock();
                    drawn[upstream] = common_sampler_sample(samplers[upstream].get(), context, -1);
                    all[upstream].push_back(1e6 * (std::clock() - start) / CLOCKS_PER_SEC);
                }
                for (int code = 0; code < 2 && drawn[1] != first_draw; code++) refused[code].push_back(all[code].back());
                passed &= drawn[0] == drawn[1];
                for (const auto & sampler : samplers) common_sampler_accept(sampler.get(), drawn[1], true);
                decode(context, {drawn[1]});
            }
        }
        require(!refused[0].empty(), "the grammar refuses some tokens");
        printf("| %s | %zu | %.0f | %.0f | %.0f | %zu | %.0f | %.0f |\n", name.c_str(), refused[0].size(), mean(refused[1]), mean(refused[0]),
               median(refused[0]), all[0].size(), mean(all[1]), mean(all[0]));
    }
    return passed;
}

int main(int argc, char ** argv) {
    require(argc == 4, "usage: topk-grammar MODEL GRAMMARS same|time");
    const llama_model_ptr model = load_model(find_device("CPU"), argv[1]);
    context_params.n_ctx = 256;
    const llama_context_ptr context(llama_init_from_model(model.get(), context_params));
    const Grammars grammars = grammars_in(argv[2]);
    if (strcmp(argv[3], "time") == 0) return !time(model.get(), context.get(), grammars);
    return !(same(model.get(), context.get(), grammars) && foreign(context.get()));
}
