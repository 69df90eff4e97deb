// A chain's backend sampling as one node of the graph.

#include "glue/ggml/node.h"
#include "glue/sampling/chain.h"

namespace {

using stage = llama_topk_stage;

// A longer list of candidates stays unlisted, where the chain allows that.
constexpr int32_t MOST_LISTED = 1024;

llama_topk_stages backend_stages(const llama_sampler * chain) {
    llama_topk_stages stages = llama_topk_read_chain(chain);
    stages.erase(std::find_if(stages.begin(), stages.end(), [](const stage & s) { return !s.on_backend; }), stages.end());
    return stages;
}

// A chain that the library runs whole.
struct plan {
    ggml_topk_sample_params               params;
    const std::vector<llama_logit_bias> * biases;  // or null
    llama_topk_penalties                  penalty; // zeros if it has none
    llama_sampler *                       dist;
};

std::optional<plan> plan_for(const llama_topk_stages & stages) {
    size_t     next = 0;
    const auto take = [&](stage::kind_t kind) { return next < stages.size() && stages[next].kind == kind ? stages[next++] : stage(); };

    const auto       biases  = take(stage::bias).biases;
    const auto       penalty = take(stage::penalties).penalty;
    llama_topk_match match(stages, next);
    if (penalty.counts) {
        match.params.repeat_penalty    = penalty.repeat;
        match.params.frequency_penalty = penalty.frequency;
        match.params.presence_penalty  = penalty.presence;
    }
    // the library takes a repeat penalty of 0 for off, where llama.cpp divides by it
    if (!match.draws || match.params.repeat_penalty == 0 || ggml_topk_sample_params_check(&match.params) != GGML_TOPK_OK) {
        return {};
    }
    return plan{ match.params, biases, penalty, match.dist };
}

// The input that `dist` fills with its next uniform. It makes one whenever it builds its own nodes, which here are
// left out of the graph.
ggml_tensor * new_uniform(llama_sampler * dist, ggml_context * ctx, ggml_cgraph * graph) {
    llama_sampler_data unused = {};
    ggml_tensor *      tensor = unused.logits = ggml_new_tensor_1d(ctx, GGML_TYPE_F32, 1);
    dist->iface->backend_apply(dist, ctx, graph, &unused);
    while (tensor && !(tensor->flags & GGML_TENSOR_FLAG_INPUT)) {
        tensor = ggml_get_next_tensor(ctx, tensor);
    }
    GGML_ASSERT(tensor && tensor->type == GGML_TYPE_F32 && ggml_nelements(tensor) == 1);
    return tensor;
}

bool apply_sample(llama_sampler * chain, const llama_topk_stages & stages, ggml_context * ctx, ggml_cgraph * graph, llama_sampler_data & data) {
    llama_topk_state & state = llama_topk_state_of(chain);
    const auto         whole = plan_for(stages);
    if (!whole) {
        return false;
    }

    // llama.cpp reads back all that top-k kept. A chain with a temperature of 0 keeps one token.
    const auto    is_cold  = [](const stage & s) { return s.kind == stage::temperature && s.value <= 0; };
    const bool    greedy   = whole->params.temperature <= 0;
    const int64_t n_vocab  = data.logits->ne[0];
    const int32_t top_k    = whole->params.top_k;
    const bool    one      = greedy && (state.allows_unlisted || std::any_of(stages.begin(), stages.end(), is_cold));
    const bool    unlisted = !greedy && state.allows_unlisted && (top_k <= 0 || top_k > MOST_LISTED);
    if (!one && !unlisted && (greedy || top_k <= 0)) {
        return false;
    }
    const int64_t listed = unlisted ? 0 : one ? 1 : std::min<int64_t>(top_k, n_vocab);

    const size_t n_biases    = whole->biases ? whole->biases->size() : 0;
    const size_t n_penalties = std::min<int64_t>(whole->penalty.window, n_vocab);
    const size_t size = sizeof(ggml_topk_node_settings) + n_biases*sizeof(ggml_topk_bias) + n_penalties*sizeof(ggml_topk_penalty);

    // the outputs of one sequence share their settings
    char name[GGML_MAX_NAME];
    snprintf(name, sizeof(name), "topk_settings_%p", (void *) chain);
    ggml_tensor * settings = ggml_get_tensor(ctx, name);
    if (!settings) {
        settings = ggml_set_name(ggml_new_tensor_1d(ctx, GGML_TYPE_I32, size/sizeof(int32_t)), name);
        ggml_set_input(settings);
    }

    ggml_tensor * node = ggml_topk_new_node(ctx, ggml_topk_node::sample, { 1 + 3*listed, 1, 1, 1 }, { data.logits, settings });
    node->op_params[GGML_TOPK_NODE_BIASES]    = (int32_t) n_biases;
    node->op_params[GGML_TOPK_NODE_PENALTIES] = (int32_t) n_penalties;
    if (!ggml_topk_runs_on(state.device, node)) {
        return false;
    }
    node->src[2] = whole->dist ? new_uniform(whole->dist, ctx, graph) : nullptr;
    ggml_set_output(ggml_set_name(node, "topk_sample"));

    state.settings    = settings;
    state.returns_row = unlisted;
    data.sampled      = ggml_topk_part_of(ctx, node, GGML_TYPE_I32, 0, 1);
    if (!unlisted) {
        const size_t token = sizeof(int32_t), list = listed*sizeof(int32_t);
        data.candidates = ggml_topk_part_of(ctx, node, GGML_TYPE_I32, token, listed);
        data.logits     = ggml_topk_part_of(ctx, node, GGML_TYPE_F32, token + list, listed);
        data.probs      = whole->dist ? ggml_topk_part_of(ctx, node, GGML_TYPE_F32, token + 2*list, listed) : nullptr;
    }
    return true;
}

// EAGLE3, MTP and DFlash draft with a small top-k alone on the backend, and read its candidates' own logits.
bool apply_draft(ggml_backend_dev_t device, const llama_topk_stages & stages, ggml_context * ctx, llama_sampler_data & data) {
    constexpr int64_t MOST_DRAFTED = 32;

    const int64_t n_vocab = data.logits->ne[0];
    if (stages.size() != 1 || stages[0].kind != stage::top_k || stages[0].k > std::min(MOST_DRAFTED, n_vocab)) {
        return false;
    }
    ggml_tensor * node = ggml_topk_new_node(ctx, ggml_topk_node::draft, { 2*stages[0].k, 1, 1, 1 }, { data.logits });
    if (!ggml_topk_runs_on(device, node)) {
        return false;
    }

    ggml_set_output(ggml_set_name(node, "topk_draft"));
    data.candidates = ggml_topk_part_of(ctx, node, GGML_TYPE_I32, 0, stages[0].k);
    data.logits     = ggml_get_rows(ctx, ggml_reshape_2d(ctx, data.logits, 1, n_vocab), data.candidates);
    return true;
}

} // namespace

void llama_topk_backend_init(llama_sampler * chain, ggml_backend_buffer_type_t buft) {
    // the CPU's buffer type names no device
    ggml_backend_dev_t device = ggml_backend_buft_get_device(buft);
    llama_topk_state_of(chain).device = device ? device : ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
}

bool llama_topk_backend_apply(llama_sampler * chain, ggml_context * ctx, ggml_cgraph * graph, llama_sampler_data & data) {
    llama_topk_state & state = llama_topk_state_of(chain);
    state.settings    = nullptr;
    state.returns_row = false;

    // an enclosing chain may already have narrowed the row
    const llama_topk_stages stages = backend_stages(chain);
    if (stages.empty() || data.candidates || !ggml_topk_enabled()) {
        return false;
    }
    const bool is_whole = stages.size() == llama_topk_read_chain(chain).size();
    if ((is_whole && apply_sample(chain, stages, ctx, graph, data)) || apply_draft(state.device, stages, ctx, data)) {
        llama_topk_report(chain, "one node on the backend");
        return true;
    }

    // Without a top-k, a backend that leaves some samplers to the host sends it a whole row anyway.
    const bool shortens = std::any_of(stages.begin(), stages.end(), [](const stage & s) { return s.kind == stage::top_k; });
    if (!is_whole && !shortens && state.allows_unlisted) {
        llama_topk_move_to_host(chain);
    } else {
        llama_topk_report(chain, "left to llama.cpp's backend samplers");
    }
    return false;
}

bool llama_topk_backend_set_input(llama_sampler * chain) {
    ggml_tensor * input = llama_topk_state_of(chain).settings;
    if (!input) {
        return false;
    }
    const plan whole = plan_for(backend_stages(chain)).value();

    size_t     offset = 0;
    const auto append = [&](const auto * items, size_t count) {
        ggml_backend_tensor_set(input, items, offset, count*sizeof(*items));
        offset += count*sizeof(*items);
    };

    const ggml_topk_node_settings settings = { whole.params, 0.0f };
    append(&settings, 1);
    if (whole.biases) {
        static_assert(sizeof(llama_logit_bias) == sizeof(ggml_topk_bias), "the layouts differ");
        append(whole.biases->data(), whole.biases->size());
    }
    if (whole.penalty.counts) {
        std::vector<ggml_topk_penalty> counts;
        for (const auto & [id, count] : *whole.penalty.counts) {
            counts.push_back({ id, count });
        }
        counts.resize((ggml_nbytes(input) - offset)/sizeof(ggml_topk_penalty), { -1, 0 });
        append(counts.data(), counts.size());
    }
    if (whole.dist) {
        whole.dist->iface->backend_set_input(whole.dist);
    }
    return true;
}
