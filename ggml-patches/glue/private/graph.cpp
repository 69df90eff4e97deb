#include "ggml-topk-features.h"
#include "glue/graph/example.h"
#include "glue/private/inputs.h"
#include "glue/report.h"
#include "llama-context.h"
#include "llama-memory.h"
#include "llama-model.h"

#include <mutex>
#include <set>
#include <utility>

namespace {

std::mutex                           mutex;
std::set<const ggml_backend_sched *> lost_plans;

uint32_t most_tokens(const llama_cparams & cparams) { return std::min(cparams.n_ctx, cparams.n_ubatch); }

// ggml's ops do not change while it runs, so one comparison is enough.
bool ops_agree() {
    constexpr auto    FEATURE = llama_topk_feature::sparse_attention;
    static const bool agree   = !llama_topk_is_compared(FEATURE) || topk::example_agrees();
    llama_topk_note_comparison(FEATURE, agree);
    return agree;
}

} // namespace

bool llama_topk_rewrites(const llama_model & model) { return model.hparams.indexer_top_k > 0 && ggml_topk_enabled() && ops_agree(); }

bool llama_topk_runs_in(ggml_backend_buffer_type_t type) {
    return ggml_backend_buft_is_host(type) || ggml_topk_backend_of(ggml_backend_buft_get_device(type)).runs_node;
}

void llama_topk_rewrite_graph(const llama_model & model, const llm_graph_params & params) {
    // With auto_fa, llama.cpp builds the graph only to see whether the devices have ggml's flash attention.
    if (params.cparams.auto_fa || !llama_topk_rewrites(model)) {
        return;
    }
    topk::batch batch;
    for (int i = 0; i < ggml_backend_sched_get_n_backends(params.sched); i++) {
        batch.devices.push_back(ggml_backend_get_device(ggml_backend_sched_get_backend(params.sched, i)));
    }
    batch.tokens      = params.ubatch.n_tokens;
    batch.most_tokens = most_tokens(params.cparams);
    batch.sequences   = (int) params.cparams.n_seq_max;
    batch.op_offload  = params.cparams.op_offload;
    batch.causal      = params.cparams.causal_attn;
    batch.new_masks   = !GGML_TOPK_HAS_QUICK_MASKS || llama_topk_is_compared(llama_topk_feature::quick_masks);
    batch.biased      = model.hparams.use_alibi;
#if GGML_TOPK_HAS_POOLS
    batch.pool_size   = (int) model.hparams.indexer_kpool;
#endif
#if GGML_TOPK_HAS_BLOCKS
    topk::describe_blocks(model, params, batch);
#endif

    llm_graph_result & graph = *params.res;
    topk::rewriting    done  = topk::rewrite(graph.get_ctx(), graph.get_gf(), batch);
    if (done.fell_short) {
        llama_topk_log_once(GGML_LOG_LEVEL_WARN, "a batch may need more memory than was reserved: " + done.summary);
    }
    for (const auto & [node, device] : done.pinned) {
        const auto place = std::find(batch.devices.begin(), batch.devices.end(), device) - batch.devices.begin();
        ggml_backend_sched_set_tensor_backend(params.sched, node, ggml_backend_sched_get_backend(params.sched, (int) place));
    }
    if (done.pools_in_slices) {
        const std::lock_guard<std::mutex> lock(mutex);
        lost_plans.insert(params.sched);
    }

    // llama.cpp turns off a fused op of its own if one of these nodes is not on its layer's device.
    const auto is_gone = [&](const auto & node) { return !ggml_hash_contains(&graph.get_gf()->visited_hash_set, node.tensor); };
    graph.fused_nodes.erase(std::remove_if(graph.fused_nodes.begin(), graph.fused_nodes.end(), is_gone), graph.fused_nodes.end());

    graph.add_input(std::make_unique<topk::graph_inputs>(std::exchange(graph.inputs, {}), std::move(done)));
#if GGML_TOPK_HAS_BLOCKS
    topk::add_block_lister(params, batch.block_size);
#endif
}

void llama_topk_report_graph(const llama_context & context, const llm_graph_result & graph, uint32_t n_tokens, bool only_tried) {
    const auto * inputs = topk::graph_inputs::of(graph);
    if (inputs && !only_tried && n_tokens >= most_tokens(context.get_cparams()) && !inputs->done.summary.empty()) {
        llama_topk_log_once(GGML_LOG_LEVEL_INFO, inputs->done.summary);
    }
}

void llama_topk_restore_plan(llama_context & context) {
    if (const std::lock_guard<std::mutex> lock(mutex); !lost_plans.erase(context.get_sched()) || !context.get_memory()) {
        return;
    }
    const llama_cparams & cparams = context.get_cparams();
    const uint32_t        tokens  = most_tokens(cparams);
    context.graph_reserve(tokens, cparams.n_seq_max, std::min(tokens, cparams.n_outputs_max), context.get_memory()->init_full().get());
}

void llama_topk_reserve_small_batch(llama_context & context, uint32_t n_tokens, uint32_t n_seqs, const llama_memory_context_i * memory, bool only_tried) {
    const llama_cparams & cparams = context.get_cparams();
    const uint32_t        tokens  = uint32_t(topk::MIN_SLICE_QUERIES)/n_seqs*n_seqs;
    if (context.get_model().hparams.indexer_top_k > 0 && !only_tried && tokens > n_seqs && tokens < n_tokens && ggml_topk_enabled()) {
        context.graph_reserve(tokens, n_seqs, std::min(tokens, cparams.n_outputs_max), memory);
    }
}

void llama_topk_add_nodes(uint32_t & n_nodes, const llama_model & model, uint32_t n_ubatch) {
    // An allowance for a slice of a layer's scores and one of its attention, or for two of a shift. The editor stops a
    // step that would overrun it.
    constexpr int64_t SLICE_NODES = 32;
    if (model.hparams.indexer_top_k > 0 && ggml_topk_enabled()) {
        // Each node enlarges the tables that ggml clears for every graph, so recurrent layers get none.
        const int64_t layers = std::count_if(model.layers.begin(), model.layers.end(), [](const llama_layer & layer) { return !layer.ssm_a; });
        // Beside a window, a non-causal batch is gathered in smaller slices.
        n_nodes += (uint32_t) (layers*topk::ggml_topk_glue_most_slices(n_ubatch)*(model.hparams.n_swa > 0 ? 2 : 1)*SLICE_NODES);
    }
}
