#include "glue/private/inputs.h"
#include "glue/report.h"
#include "llama-context.h"
#include "llama-model.h"

#include <utility>

namespace {

// A context is made on one thread, from its memory to its first graph.
thread_local bool                                           deferring = false;
thread_local std::vector<std::weak_ptr<topk::cache_group>> deferred;

std::string mebibytes(size_t bytes) { return std::to_string((bytes + (1 << 19)) >> 20) + " MiB"; }

bool can_move_caches(const llama_model & model) {
    const auto is_patched = [](const llama_device & device) { return ggml_topk_backend_of(device.dev).runs_node != nullptr; };
    return llama_topk_rewrites(model) && ggml_topk_setting_attention.get() != GGML_TOPK_ATTEND_NEVER && !model.devices.empty() &&
           std::all_of(model.devices.begin(), model.devices.end(), is_patched);
}

std::vector<topk::sparse_cache> sparse_caches(llama_context & context) {
    const topk::graph_inputs * inputs = topk::graph_inputs::of(*context.get_gf_res_reserve());
    return inputs ? inputs->done.caches : std::vector<topk::sparse_cache>();
}

} // namespace

std::shared_ptr<void> llama_topk_defer_caches(const llama_model & model, const llama_cparams & cparams) {
    deferred.clear();
    if (!cparams.offload_kqv && can_move_caches(model)) {
        // These are the context's own. Its graphs would otherwise attend on the CPU.
        const_cast<llama_cparams &>(cparams).offload_kqv = true;
        // A draft layer runs for every drafted token, and its cache is small.
        deferring = cparams.ctx_type != LLAMA_CONTEXT_TYPE_MTP;
    }
    return { nullptr, [](void *) { deferring = false; } };
}

ggml_backend_buffer_t llama_topk_deferred_buffer(ggml_context * ctx, ggml_backend_buffer_type_t type, bool no_alloc, const char * name) {
    const bool defers = deferring && std::string_view(name) == "kv cache" && !ggml_backend_buft_is_host(type);
    return defers ? topk::cache_group::defer(ctx, type, no_alloc, deferred.emplace_back()) : nullptr;
}

void llama_topk_place_caches(llama_context & context, const llama_memory_context_i * memory) {
    const auto groups = std::exchange(deferred, {});
    if (groups.empty() || groups[0].expired()) {
        return;
    }
    const llama_cparams & cparams = context.get_cparams();
    const uint32_t        tokens  = std::min(cparams.n_ctx, cparams.n_ubatch);
    context.graph_reserve(tokens, cparams.n_seq_max, std::min(tokens, cparams.n_outputs_max), memory, true);

    // If no layer's attention can be served, -nkvo must still free the card, as llama.cpp's does.
    std::vector<topk::sparse_cache> sparse = sparse_caches(context);
    if (std::all_of(sparse.begin(), sparse.end(), [](const topk::sparse_cache & cache) { return cache.kind == topk::sparse_cache::scored; })) {
        sparse.clear();
        const_cast<llama_cparams &>(cparams).offload_kqv = false;
    }

    size_t on_device = 0, mapped = 0, unmappable = 0, read_whole = 0;
    for (const auto & each : groups) {
        topk::cache_group & group = *each.lock();
        group.place(sparse);
        on_device += group.on_device, mapped += group.mapped, unmappable += group.unmappable, read_whole += group.read_whole;
    }
    if (context.get_model().no_alloc()) {
        return;
    }
    llama_topk_log_once(GGML_LOG_LEVEL_INFO, "-nkvo: " + mebibytes(mapped) + " of KV cache are mapped from host memory, and " +
                                             mebibytes(on_device) + " stay on the GPU");
    for (const auto & [bytes, why] : { std::pair(unmappable, "could not be pinned or mapped"), std::pair(read_whole, "are read whole by this graph") }) {
        if (bytes > 0) {
            llama_topk_log_once(GGML_LOG_LEVEL_WARN, "-nkvo: " + mebibytes(bytes) + " of KV cache " + why +
                                                     ", so the CPU reads them for a token, and a prompt uploads them");
        }
    }
}

void llama_topk_count_caches(std::map<ggml_backend_buffer_type_t, size_t> & bytes,
                             const std::vector<std::pair<ggml_context_ptr, ggml_backend_buffer_ptr>> & buffers) {
    for (const auto & each : buffers) {
        if (const topk::cache_group * group = topk::cache_group::of(each.second.get())) {
            bytes[ggml_backend_buffer_get_type(each.second.get())] = group->on_device;
            bytes[ggml_backend_cpu_buffer_type()] += group->mapped + group->unmappable + group->read_whole;
        }
    }
}

void llama_topk_advise_nkvo(llama_context & context, bool only_tried) {
    constexpr int64_t WORTH_A_LINE = int64_t(512) << 20;

    int64_t freed = 0, staging = 0;
    for (const topk::sparse_cache & cache : only_tried ? std::vector<topk::sparse_cache>() : sparse_caches(context)) {
        if (cache.kind != topk::sparse_cache::read_whole && !topk::host_cache::of(cache.keys) && !ggml_backend_buffer_is_host(cache.keys->buffer)) {
            freed += cache.bytes();
            for (const topk::working_set & set : cache.working_sets) {
                freed -= cache.bytes_of(set);
            }
            staging = std::max<int64_t>(staging, std::min(cache.bytes(), ggml_topk_staging_bytes()));
        }
    }
    if (freed - staging >= WORTH_A_LINE && context.get_cparams().ctx_type != LLAMA_CONTEXT_TYPE_MTP && can_move_caches(context.get_model())) {
        llama_topk_log_once(GGML_LOG_LEVEL_INFO, "-nkvo would free about " + mebibytes(freed - staging) +
                                                 " of GPU memory, by keeping the sparse KV cache in host memory");
    }
}
