// Two ggml devices that behave as GPUs do, on the CPU's code: the host cannot touch their memory, and what is queued
// runs only when the host waits.
#pragma once

#include "../ggml/device.h"
#include "ggml-backend-impl.h"
#include "glue/ggml/node.h"

#include <functional>
#include <map>
#include <set>
#include <utility>

namespace stand_in {

// Whether they take the fused indexer and attention, and which card's instructions they claim.
inline bool fuses = true;
inline uint32_t mma = GGML_TOPK_MMA_AMPERE;
// Whether they can map host memory.
inline bool maps = true;
// The batch from which they take over the work of a layer on the CPU.
inline int64_t offload_tokens = 32;

// The copies of a KV cache that the scheduler has sent them.
inline int cache_uploads = 0;

// No address has this bit.
template <typename T> T * flip(T * address) { return (T *) (uintptr_t(address) ^ uintptr_t(1) << 60); }

inline char * bytes_of(const ggml_tensor * tensor, size_t offset) { return flip((char *) tensor->data) + offset; }

inline char * upload_to(const ggml_tensor * tensor, size_t offset) {
    cache_uploads += strstr(tensor->name, "#cache_") && !strstr(tensor->name, "_rot_");
    return bytes_of(tensor, offset);
}

struct Stream {
    static inline std::set<Stream *> all;
    ggml_backend_ptr cpu{ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, nullptr)};
    std::vector<std::function<void()>> queue;

    Stream() {
        void * set_threads = ggml_backend_reg_get_proc_address(ggml_backend_reg_by_name("CPU"), "ggml_backend_set_n_threads");
        reinterpret_cast<ggml_backend_set_n_threads_t>(set_threads)(cpu.get(), 1);
        all.insert(this);
    }
    ~Stream() { wait(), all.erase(this); }

    void wait() {
        for (const auto & work : std::exchange(queue, {})) work();
    }

    static Stream & of(ggml_backend_t backend) { return *static_cast<Stream *>(backend->context); }
};

inline ggml_backend_buffer_t allocate(ggml_backend_buffer_type_t type, size_t size) {
    ggml_backend_buffer_i methods = {};
    methods.free_buffer = [](auto buffer) {
        for (Stream * stream : Stream::all) stream->wait();
        free(buffer->context);
    };
    methods.get_base = [](auto buffer) { return flip(buffer->context); };
    methods.clear = [](auto buffer, uint8_t value) { memset(buffer->context, value, buffer->size); };
    methods.memset_tensor = [](auto, auto * tensor, uint8_t value, size_t at, size_t size) { memset(bytes_of(tensor, at), value, size); };
    methods.set_tensor = [](auto, auto * tensor, auto * data, size_t at, size_t size) { memcpy(upload_to(tensor, at), data, size); };
    methods.get_tensor = [](auto, auto * tensor, auto * data, size_t at, size_t size) { memcpy(data, bytes_of(tensor, at), size); };
    // CUDA's take every tensor of their type for one of their own buffers'.
    static constexpr auto own = [](ggml_backend_buffer_t buffer, ggml_tensor * tensor) {
        require(tensor->buffer->iface.free_buffer == buffer->iface.free_buffer, "a buffer writes only its own kind's tensors");
        return tensor;
    };
    methods.set_tensor_n = [](auto buffer, auto * tensors, auto * data, auto * at, auto * sizes, size_t count) {
        for (size_t i = 0; i < count; i++) ggml_backend_tensor_set(own(buffer, tensors[i]), data[i], at[i], sizes[i]);
    };
    methods.cpy_tensor_n = [](auto buffer, auto * from, auto * to, size_t count) {
        for (size_t i = 0; i < count; i++) ggml_backend_tensor_copy(from[i], own(buffer, to[i]));
        return true;
    };
    return ggml_backend_buffer_init(type, methods, aligned_alloc(256, GGML_PAD(size + 1, 256)), size);
}

// The graph may be gone before it runs, so this queues a copy, with the host's addresses.
inline ggml_status compute(ggml_backend_t backend, ggml_cgraph * graph) {
    const auto copies = std::make_shared<std::map<const ggml_tensor *, ggml_tensor>>();
    const auto copy_of = [&](const ggml_tensor * tensor) {
        const auto [entry, is_new] = copies->emplace(tensor, *tensor);
        if (is_new && !ggml_is_empty(tensor)) {
            require(tensor->buffer->buft->device == backend->device, "a device reads only its own memory");
            entry->second.data = bytes_of(tensor, 0);
        }
        return &entry->second;
    };
    const std::shared_ptr<ggml_context> context(ggml_init({ggml_graph_overhead_custom(graph->n_nodes + 1, false), nullptr, true}), ggml_free);
    ggml_cgraph * queued = ggml_new_graph_custom(context.get(), graph->n_nodes + 1, false);
    for (int i = 0; i < graph->n_nodes; i++) {
        const ggml_tensor * node = graph->nodes[i];
        if (ggml_op_is_empty(node->op) || !(node->flags & GGML_TENSOR_FLAG_COMPUTE)) continue;
        ggml_tensor * copy = copy_of(node);
        for (ggml_tensor *& source : copy->src) source = source ? copy_of(source) : nullptr;
        ggml_graph_add_node(queued, copy);
    }
    Stream & stream = Stream::of(backend);
    stream.queue.push_back([&stream, copies, context, queued] { ggml_backend_graph_compute(stream.cpu.get(), queued); });
    return GGML_STATUS_SUCCESS;
}

inline ggml_backend_t start(ggml_backend_dev_t device, const char *) {
    static ggml_guid guid = {'s', 't', 'a', 'n', 'd', '-', 'i', 'n'};
    ggml_backend_i methods = {};
    methods.get_name = [](auto backend) { return ggml_backend_dev_name(backend->device); };
    methods.free = [](auto backend) { delete &Stream::of(backend), delete backend; };
    methods.synchronize = [](auto backend) { Stream::of(backend).wait(); };
    methods.graph_compute = compute;
    methods.set_tensor_async = [](auto backend, auto * tensor, auto * data, size_t at, size_t size) {
        Stream::of(backend).queue.push_back([=, to = upload_to(tensor, at)] { memcpy(to, data, size); });
    };
    methods.get_tensor_async = [](auto backend, auto * tensor, auto * data, size_t at, size_t size) {
        Stream::of(backend).queue.push_back([=, from = bytes_of(tensor, at)] { memcpy(data, from, size); });
    };
    return new ggml_backend{&guid, methods, device, new Stream};
}

inline bool runs_node(ggml_backend_dev_t, const ggml_tensor * node) {
    const bool is_fused = ggml_topk_is(node, ggml_topk_node::indexer) || ggml_topk_is(node, ggml_topk_node::scores) ||
                          ggml_topk_is(node, ggml_topk_node::attend);
    return (fuses || !is_fused) && ggml_topk_runs_on(ggml_backend_dev_by_name("CPU"), node);
}

inline ggml_topk_mapping map(ggml_backend_dev_t, size_t size) {
    void * host = maps ? aligned_alloc(256, GGML_PAD(size, 256)) : nullptr;
    return {host, flip(host), [](void * host) {
        for (Stream * stream : Stream::all) stream->wait();
        free(host);
    }};
}

// Registers StandIn0 and StandIn1.
inline void add_devices() {
    static ggml_backend_reg registry = {GGML_BACKEND_API_VERSION, {}, nullptr};
    static ggml_backend_device devices[2];
    static ggml_backend_buffer_type types[2];
    registry.iface.get_name = [](auto) { return "StandIn"; };
    registry.iface.get_device_count = [](auto) { return std::size(devices); };
    registry.iface.get_device = [](auto, size_t i) { return &devices[i]; };
    registry.iface.get_proc_address = [](auto, const char * name) {
        static ggml_topk_backend_i methods = {runs_node, map, [](auto) { return mma; }};
        return ggml_topk_proc_address(name, methods);
    };
    for (int i : {0, 1}) {
        types[i].device = &devices[i];
        types[i].iface.get_name = [](auto type) { return ggml_backend_dev_name(type->device); };
        types[i].iface.get_alignment = [](auto) { return size_t(256); };
        types[i].iface.alloc_buffer = allocate;

        devices[i].reg = &registry;
        ggml_backend_device_i & methods = devices[i].iface;
        methods.get_name = methods.get_description = [](auto device) { return device == devices ? "StandIn0" : "StandIn1"; };
        methods.get_memory = [](auto, size_t * free, size_t * total) { *free = *total = size_t(8) << 30; };
        methods.get_type = [](auto) { return GGML_BACKEND_DEVICE_TYPE_GPU; };
        methods.get_props = [](auto device, auto * props) {
            props->name = props->description = ggml_backend_dev_name(device);
            props->type = GGML_BACKEND_DEVICE_TYPE_GPU;
        };
        methods.init_backend = start;
        methods.get_buffer_type = [](auto device) { return &types[device - devices]; };
        methods.supports_buft = [](auto device, auto type) { return type->device == device; };
        methods.supports_op = [](auto device, const ggml_tensor * node) {
            ggml_tensor alone = *node, sources[GGML_MAX_SRC];
            for (int s = 0; s < GGML_MAX_SRC && node->src[s]; s++) (alone.src[s] = &(sources[s] = *node->src[s]))->buffer = nullptr;
            return node->op == GGML_OP_CUSTOM ? runs_node(device, node) : ggml_backend_dev_supports_op(ggml_backend_dev_by_name("CPU"), &alone);
        };
        methods.offload_op = [](auto, const ggml_tensor * node) {
            return (node->op == GGML_OP_MUL_MAT ? node->ne[1] : node->op == GGML_OP_MUL_MAT_ID ? node->ne[2] : 0) >= offload_tokens;
        };
    }
    ggml_backend_register(&registry);
}

} // namespace stand_in
