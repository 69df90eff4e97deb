// The memory of KV caches under -nkvo. A group of them has none until a graph has shown how each is read.
#pragma once

#include "ggml-cpp.h"
#include "glue/ggml/node.h"

#include <memory>
#include <vector>

namespace topk {

// Of a part of each row that is read alone. In deepseek41 the indexer has one, and attention another.
struct working_set {
    ggml_topk_line line;
    int64_t        capacity;
    ggml_tensor *  memory = nullptr; // once its cache is mapped
};

// A cache of which a token needs few rows, or whose attention could have needed few.
struct sparse_cache {
    enum kind_t { attended, scored, read_whole } kind;

    ggml_tensor *            keys, * values; // whole caches. `values` may be null
    std::vector<working_set> working_sets;

    size_t bytes() const { return ggml_nbytes(keys) + (values ? ggml_nbytes(values) : 0); }
    size_t bytes_of(const working_set & set) const { return set.line.layout(set.capacity, ggml_nrows(keys)).size; }
};

// Keys and values in host memory. A mapped one passes for its device's own memory, so the layer stays on that device.
struct host_cache {
    ggml_topk_mapping        memory       = {};
    std::vector<working_set> working_sets = {};    // if it is mapped
    bool                     stale        = false; // something other than a store node has written to it
    const ggml_tensor *      values       = nullptr;

    bool is_mapped() const { return !working_sets.empty(); }

    static inline std::atomic<int> count = 0; // in the process

    // The one that `tensor` lies in, or is a view of. Else null.
    static host_cache * of(const ggml_tensor * tensor);
};

// The caches of one context of tensors, which llama.cpp takes for one buffer of a device.
class cache_group {
public:
    // With `no_alloc`, memory is only counted.
    static ggml_backend_buffer_t defer(ggml_context * ctx, ggml_backend_buffer_type_t type, bool no_alloc, std::weak_ptr<cache_group> & group);
    static cache_group *         of(ggml_backend_buffer_t buffer);

    // Puts those of `sparse` that are its own in host memory, and the rest on the device. With no `sparse`, all are
    // on the host. Throws if memory runs out.
    void place(const std::vector<sparse_cache> & sparse);

    size_t on_device = 0, mapped = 0, unmappable = 0, read_whole = 0; // bytes

private:
    ggml_context *                       ctx      = nullptr;
    ggml_backend_buffer_t                buffer   = nullptr;
    bool                                 no_alloc = false;
    ggml_context_ptr                     working_sets;
    std::vector<ggml_backend_buffer_ptr> parts;

    host_cache * place_on_host(const sparse_cache & cache, bool map);
    void         bind(ggml_backend_buffer_t part, const std::vector<ggml_tensor *> & tensors);
};

// Empties the stale working sets among those that `graph` is about to use, and notes those that it will leave stale.
void refresh_working_sets(ggml_backend_sched_t sched, const ggml_cgraph * graph);

} // namespace topk
