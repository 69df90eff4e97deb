#include "glue/cache/buffers.h"

#include "ggml-backend-impl.h"

#include <new>
#include <stdexcept>

namespace topk {
namespace {

host_cache & cache_in(ggml_backend_buffer_t buffer) { return *static_cast<host_cache *>(buffer->context); }

char * on_host(ggml_backend_buffer_t buffer, const ggml_tensor * tensor, size_t offset) {
    const ggml_topk_mapping & memory = cache_in(buffer).memory;
    return (char *) memory.host + ((uintptr_t) tensor->data - (uintptr_t) memory.device) + offset;
}

char * to_write(ggml_backend_buffer_t buffer, const ggml_tensor * tensor, size_t offset) {
    cache_in(buffer).stale = true;
    return on_host(buffer, tensor, offset);
}

void free_host_cache(ggml_backend_buffer_t buffer) {
    cache_in(buffer).memory.free(cache_in(buffer).memory.host);
    delete &cache_in(buffer);
    host_cache::count--;
}

// A mapped cache is no host buffer to ggml, so every write from the host comes through these.
ggml_backend_buffer_t new_host_cache(ggml_backend_buffer_type_t type, ggml_topk_mapping memory, size_t size) {
    ggml_backend_buffer_i methods = {};
    methods.free_buffer   = free_host_cache;
    methods.get_base      = [](auto buffer) { return cache_in(buffer).memory.device; };
    methods.get_tensor    = [](auto buffer, auto * tensor, auto * to, size_t at, size_t bytes) { memcpy(to, on_host(buffer, tensor, at), bytes); };
    methods.set_tensor    = [](auto buffer, auto * tensor, auto * from, size_t at, size_t bytes) { memcpy(to_write(buffer, tensor, at), from, bytes); };
    methods.memset_tensor = [](auto buffer, auto * tensor, uint8_t value, size_t at, size_t bytes) { memset(to_write(buffer, tensor, at), value, bytes); };
    methods.cpy_tensor    = [](auto buffer, auto * from, auto * to) {
        ggml_backend_tensor_get(from, to_write(buffer, to, 0), 0, ggml_nbytes(from));
        return true;
    };
    methods.clear = [](auto buffer, uint8_t value) {
        cache_in(buffer).stale = true;
        memset(cache_in(buffer).memory.host, value, buffer->size);
    };
    host_cache::count++;
    return ggml_backend_buffer_init(type, methods, new host_cache{ memory }, size);
}

ggml_topk_mapping pageable(size_t size) {
    static constexpr std::align_val_t ALIGNMENT{ 256 };
    void * start = operator new(size, ALIGNMENT);
    return { start, start, [](void * host) { operator delete(host, ALIGNMENT); } };
}

size_t size_in(ggml_backend_buffer_type_t type, const std::vector<ggml_tensor *> & tensors) {
    size_t size = 0;
    for (const ggml_tensor * tensor : tensors) {
        size += tensor->view_src ? 0 : GGML_PAD(ggml_backend_buft_get_alloc_size(type, tensor), ggml_backend_buft_get_alignment(type));
    }
    return size;
}

void free_group(ggml_backend_buffer_t buffer) { delete static_cast<std::shared_ptr<cache_group> *>(buffer->context); }

} // namespace

host_cache * host_cache::of(const ggml_tensor * tensor) {
    ggml_backend_buffer_t buffer = !tensor ? nullptr : tensor->view_src ? tensor->view_src->buffer : tensor->buffer;
    return buffer && buffer->iface.free_buffer == free_host_cache ? &cache_in(buffer) : nullptr;
}

cache_group * cache_group::of(ggml_backend_buffer_t buffer) {
    return buffer && buffer->iface.free_buffer == free_group ? static_cast<std::shared_ptr<cache_group> *>(buffer->context)->get() : nullptr;
}

ggml_backend_buffer_t cache_group::defer(ggml_context * ctx, ggml_backend_buffer_type_t type, bool no_alloc, std::weak_ptr<cache_group> & handle) {
    ggml_backend_buffer_i methods = {};
    methods.free_buffer = free_group;
    methods.clear       = [](auto buffer, uint8_t value) {
        for (const auto & part : of(buffer)->parts) {
            ggml_backend_buffer_clear(part.get(), value);
        }
    };
    const auto group = std::make_shared<cache_group>();
    handle          = group;
    group->ctx      = ctx;
    group->no_alloc = no_alloc;
    group->buffer   = ggml_backend_buffer_init(type, methods, new std::shared_ptr<cache_group>(group), 0);
    for (ggml_tensor * tensor = ggml_get_first_tensor(ctx); tensor; tensor = ggml_get_next_tensor(ctx, tensor)) {
        tensor->buffer = group->buffer;
    }
    return group->buffer;
}

void cache_group::bind(ggml_backend_buffer_t part, const std::vector<ggml_tensor *> & tensors) {
    if (!part) {
        throw std::runtime_error("failed to allocate buffer for kv cache");
    }
    parts.emplace_back(part);
    size_t offset = 0;
    for (ggml_tensor * tensor : tensors) {
        // A view comes after its tensor, which may lie in another part.
        tensor->buffer = !no_alloc ? nullptr : tensor->view_src ? tensor->view_src->buffer : part;
        if (!no_alloc && tensor->view_src) {
            ggml_backend_view_init(tensor);
        } else if (!no_alloc) {
            ggml_backend_tensor_alloc(part, tensor, (char *) ggml_backend_buffer_get_base(part) + offset);
        }
        offset += size_in(part->buft, { tensor });
    }
    ggml_backend_buffer_clear(part, 0);
}

// Null if it cannot be mapped.
host_cache * cache_group::place_on_host(const sparse_cache & cache, bool map) {
    const auto   tensors = cache.values ? std::vector{ cache.keys, cache.values } : std::vector{ cache.keys };
    const auto   type    = map ? buffer->buft : ggml_backend_cpu_buffer_type();
    const size_t size    = no_alloc ? 0 : size_in(type, tensors);

    // A byte shows whether the device maps at all.
    const auto              mapper = ggml_topk_backend_of(type->device).map;
    const ggml_topk_mapping memory = !map ? pageable(size) : mapper ? mapper(type->device, std::max<size_t>(size, 1)) : ggml_topk_mapping{};
    if (memory.host) {
        bind(new_host_cache(type, memory, size), tensors);
    }
    return host_cache::of(cache.keys);
}

void cache_group::place(const std::vector<sparse_cache> & sparse) {
    size_t sets = 0;
    for (const sparse_cache & cache : sparse) {
        sets += cache.working_sets.size();
    }
    working_sets.reset(ggml_init({ (sets + 1)*ggml_tensor_overhead(), nullptr, true }));
    std::vector<ggml_tensor *> kept;
    for (const sparse_cache & cache : sparse) {
        if (cache.keys->buffer != buffer || (cache.values && cache.values->buffer != buffer)) {
            continue;
        }
        if (host_cache * placed = cache.kind == sparse_cache::read_whole ? nullptr : place_on_host(cache, true)) {
            placed->working_sets = cache.working_sets;
            placed->values       = cache.values;
            for (working_set & set : placed->working_sets) {
                set.memory = ggml_new_tensor_1d(working_sets.get(), GGML_TYPE_I8, cache.bytes_of(set));
                kept.push_back(ggml_format_name(set.memory, "%s (working set)", cache.keys->name));
            }
            mapped += cache.bytes();
        } else if (cache.kind != sparse_cache::scored) {
            place_on_host(cache, false);
            (cache.kind == sparse_cache::read_whole ? read_whole : unmappable) += cache.bytes();
        }
    }
    for (ggml_tensor * tensor = ggml_get_first_tensor(ctx); tensor; tensor = ggml_get_next_tensor(ctx, tensor)) {
        if (tensor->buffer == buffer) {
            kept.push_back(tensor);
        }
    }
    const auto   type = sparse.empty() ? ggml_backend_cpu_buffer_type() : buffer->buft;
    const size_t size = size_in(type, kept);
    (sparse.empty() ? read_whole : on_device) += size;
    bind(ggml_backend_buft_alloc_buffer(type, no_alloc ? 0 : size), kept);
    buffer->size = no_alloc ? 0 : on_device + mapped + unmappable + read_whole;
}

void refresh_working_sets(ggml_backend_sched_t sched, const ggml_cgraph * graph) {
    for (int i = 0; host_cache::count > 0 && i < graph->n_nodes; i++) {
        const ggml_tensor * node  = graph->nodes[i];
        host_cache *        cache = node->view_src ? host_cache::of(node) : nullptr;
        if (!cache || !cache->is_mapped()) {
            continue;
        }
        // A graph with another kind of write uses no working set of that cache.
        if (!ggml_topk_is(node, ggml_topk_node::store) && !ggml_topk_is_view(node)) {
            cache->stale = true;
        } else if (cache->stale) {
            ggml_backend_sched_synchronize(sched);
            for (const auto & [line, capacity, memory] : cache->working_sets) {
                ggml_backend_tensor_memset(memory, 0, 0, line.layout(capacity, ggml_nrows(node->view_src)).keys);
            }
            cache->stale = false;
        }
    }
}

} // namespace topk
