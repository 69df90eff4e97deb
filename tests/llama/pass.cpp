// topk-pass: the graph pass and its editor, on small graphs that are built by hand.
#include "glue/graph/example.h"
#include "stand-in.h"

#include <string>

using namespace topk;

static tensors nodes_of(const ggml_cgraph * graph) { return {graph->nodes, graph->nodes + graph->n_nodes}; }

static int count(const ggml_cgraph * graph, ggml_topk_node kind) {
    return std::count_if(graph->nodes, graph->nodes + graph->n_nodes, [&](const ggml_tensor * node) { return ggml_topk_is(node, kind); });
}

static bool close(const std::vector<float> & a, const std::vector<float> & b) {
    return !a.empty() && std::equal(a.begin(), a.end(), b.begin(), b.end(), [](float x, float y) { return std::abs(x - y) < 1e-2f; });
}

// After `change`, the pass says `summary`, and the result stays ggml's.
static void expect(bool scatter, const std::string & summary, const std::function<void(example &)> & change) {
    example upstream(scatter), ours(scatter);
    change(upstream), change(ours);
    const std::string said = ours.rewrite().summary;
    if (said != summary) printf("%s\n", said.c_str());
    require(said == summary, summary.c_str());
    require(close(upstream.compute(true), ours.compute(false)), "the result is ggml's");
}

static void patterns() {
    const std::string UNKNOWN = "1 left alone (the pattern is not known)", FUSED = "indexers: 1 fused; sparse attention: ";
    for (const bool scatter : {false, true}) {
        expect(scatter, FUSED + "1 fused", [](example &) {});
        expect(scatter, FUSED + UNKNOWN, [](example & e) { e.attention->op_params[5] = 1; });
        expect(scatter, "indexers: " + UNKNOWN + "; sparse attention: 1 fused", [](example & e) { e.scores->op_params[0] = 1; });
        expect(scatter, "indexers: " + UNKNOWN + "; sparse attention: 1 fused", [](example & e) { e.picks->src[1] = e.scores->src[2]; });
        expect(scatter, "indexers: 1 left alone (the model reads the scores); sparse attention: 1 fused", [](example & e) { ggml_set_output(e.scores); });
        expect(scatter, "indexers: 1 fused", [](example & e) { ggml_set_output(e.attention); });
    }
    expect(true, FUSED + UNKNOWN, [](example & e) { e.mask->op_params[15] = 1; });
    expect(false, "indexers: 1 left alone (the model reads the scores); sparse attention: " + UNKNOWN, [](example & e) { e.mask->op_params[0] = 1; });

    example full(false);
    while (ggml_used_mem(full.ctx.get()) + 4 * ggml_tensor_overhead() < ggml_get_mem_size(full.ctx.get())) ggml_dup_tensor(full.ctx.get(), full.picks);
    const tensors before = nodes_of(full.graph);
    require(full.rewrite().fell_short && nodes_of(full.graph) == before, "a full graph stays as it is");

    set_setting("GGML_TOPK_ATTENTION", "gather");
    expect(false, FUSED + "1 gathered", [](example &) {});
    set_setting("GGML_TOPK_ATTENTION", "");
    require(example_agrees(), "the comparison of ops passes");
}

// A layer on the CPU is fused only if the GPUs that would take over its batch run that too.
static void offload() {
    stand_in::add_devices();
    stand_in::fuses = false;
    for (const auto & [op_offload, tokens, attends] : {std::tuple(true, 32, 1), {true, 4, 0}, {false, 4, 1}}) {
        example layer(false);
        ggml_context * ctx = layer.ctx.get();
        ggml_tensor * weights = ggml_reshape_2d(ctx, layer.scores->src[0], 128, 16);
        ggml_backend_buffer_set_usage(weights->view_src->buffer, GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
        ggml_graph_clear(layer.graph);
        ggml_build_forward_expand(layer.graph, ggml_mul_mat(ctx, weights, ggml_new_tensor_2d(ctx, GGML_TYPE_F32, 128, 4)));
        ggml_build_forward_expand(layer.graph, layer.result);

        batch facts;
        facts.devices = {find_device("StandIn0"), find_device("CPU")};
        facts.op_offload = op_offload;
        stand_in::offload_tokens = tokens;
        rewrite(ctx, layer.graph, facts);
        require(count(layer.graph, ggml_topk_node::attend) == attends, "the pass follows ggml's rule for offloading");
    }
}

// a -> b -> c -> view -> d
struct Chain {
    ggml_context_ptr owner{ggml_init({1 << 20, nullptr, true})};
    ggml_context * ctx = owner.get();
    ggml_cgraph * graph = ggml_new_graph(ctx);
    ggml_tensor * input = ggml_new_tensor_1d(ctx, GGML_TYPE_F32, 8), * other = ggml_dup_tensor(ctx, input);
    ggml_tensor * a = ggml_neg(ctx, input), * b = ggml_add(ctx, a, other), * c = ggml_abs(ctx, b);
    ggml_tensor * view = ggml_view_1d(ctx, c, 4, 16), * d = ggml_sqr(ctx, view), * later = ggml_sqrt(ctx, a);

    Chain() {
        ggml_set_input(input), ggml_set_input(other);
        ggml_build_forward_expand(graph, d), ggml_build_forward_expand(graph, later);
    }
};

static void editing() {
    for (const bool released : {false, true}) {
        Chain chain;
        graph_editor editor(chain.ctx, chain.graph);
        ggml_tensor * heir = ggml_exp(chain.ctx, chain.a);
        editor.replace(chain.c, heir);
        if (released) editor.release(chain.other);
        require(editor.commit() && nodes_of(chain.graph) == tensors{chain.a, heir, chain.view, chain.d, chain.later}, "an heir takes its node's place");
        require(chain.view->src[0] == heir && chain.view->view_src == heir && editor.readers(chain.a) == 2, "and its readers");
        require(editor.contains(chain.other) != released && chain.c->src[0] == chain.b, "only a released input leaves, and no node is overwritten");
    }
    Chain swapped;
    graph_editor swapper(swapped.ctx, swapped.graph);
    swapper.replace(swapped.a, ggml_sub(swapped.ctx, swapped.other, swapped.input));
    require(swapper.commit() && swapped.graph->leafs[0] == swapped.input, "leaves keep their order");

    Chain cast;
    ggml_tensor * halves = ggml_cast(cast.ctx, cast.a, GGML_TYPE_F16), * reader = ggml_repeat(cast.ctx, cast.a, halves);
    reader->src[1] = halves;
    ggml_build_forward_expand(cast.graph, reader);
    graph_editor uncaster(cast.ctx, cast.graph);
    uncaster.replace(reader, ggml_dup(cast.ctx, cast.a));
    require(uncaster.commit() && !uncaster.contains(halves), "a cast leaves with its last reader");

    const std::function<ggml_tensor *(Chain &)> WRONG[] = {
        [](Chain & chain) { return ggml_exp(chain.ctx, chain.later); },
        [](Chain & chain) { return ggml_cast(chain.ctx, chain.a, GGML_TYPE_F16); },
        [](Chain & chain) { return ggml_concat(chain.ctx, chain.a, chain.a, 0); },
        [](Chain & chain) { return ggml_exp(chain.ctx, ggml_topk_part_of(chain.ctx, chain.a, GGML_TYPE_F32, 4, 8)); },
    };
    for (const auto & wrong : WRONG) {
        Chain chain;
        const tensors before = nodes_of(chain.graph);
        graph_editor editor(chain.ctx, chain.graph);
        editor.replace(chain.c, wrong(chain));
        require(!editor.commit(), "a later source, another layout and a view out of bounds are refused");
        require(nodes_of(chain.graph) == before && chain.view->src[0] == chain.c && chain.view->view_src == chain.c, "and change nothing");
    }
}

int main() {
    find_device("CPU");
    editing();
    patterns();
    offload();
    printf("the pass keeps its promises\n");
}
