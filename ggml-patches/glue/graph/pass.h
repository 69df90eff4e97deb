// One pass over every model's graph. Unlike a backend's fusion it runs before allocation, so a tensor that it drops
// takes no memory. Each step matches a pattern, asks route.rs for its route, and builds a replacement for the editor.
// Nothing in this folder knows llama.cpp's types.
#pragma once

#include "glue/cache/buffers.h"
#include "glue/graph/editor.h"
#include "glue/rust.h"

#include <map>
#include <optional>
#include <string>
#include <tuple>

namespace topk {

// What a graph does not say of its batch.
struct batch {
    std::vector<ggml_backend_dev_t> devices; // the scheduler's, with the CPU last
    int64_t tokens      = 1;
    int64_t most_tokens = 1;     // of the batch for which memory was reserved
    int     sequences   = 1;     // of the context
    int     pool_size   = 0;     // if the indexers pick pools of cells, and only a slice of their pooling is reserved
    bool    op_offload  = true;  // GPUs may take over large batches of the layers on the CPU
    bool    causal      = true;
    bool    new_masks   = false; // llama.cpp fills them by rules that we do not know
    bool    biased      = false; // masks hold more than 0 and -inf

    int     block_size      = 0;     // if the indexers pick blocks of positions
    int64_t block_slots     = 0;     // the most cells that a block has
    int64_t stream_tokens   = 0;     // each stream has nodes of its own, and memory was reserved for this many tokens of each
    bool    keeps_one_block = false; // a query's bias favours no more

    // Generation is, with its drafts and slots.
    bool is_small() const { return tokens <= MIN_SLICE_QUERIES; }
};

// An input mask, and the input of one bit a cell that the library's nodes read in its place.
struct packed_mask {
    ggml_tensor * mask, * bits; // bits: I32 [words, queries, 1, streams]
    bool          in_graph;     // some node still reads the mask
};

// An input with at most one term in each row that is not 0, and the inputs that the graph reads in its place.
struct sparse_input {
    ggml_tensor * dense;
    ggml_tensor * places, * terms; // I32 and F32 [1, rows]
};

// The cells of each block of positions, which attention reads in place of a mask for each KV head.
struct block_table {
    ggml_tensor * block_of_cell = nullptr; // llama.cpp's input: I32 [cells, streams]
    ggml_tensor * cells         = nullptr; // I32 [slots, blocks, streams], padded with -1
    ggml_tensor * mask          = nullptr; // the input that says which cells a query sees
    bool          used          = false;   // some layer has taken it
};

struct pinned_node {
    ggml_tensor *      node;
    ggml_backend_dev_t device;
};

struct rewriting {
    std::string               summary; // for the log. Empty if the graph has none of the patterns
    bool                      fell_short      = false; // for want of room, or since a replacement was not valid
    bool                      pools_in_slices = false;
    std::vector<packed_mask>  masks           = {};
    std::vector<sparse_input> sparse_inputs   = {};
    block_table               blocks          = {};
    std::vector<pinned_node>  pinned          = {};
    std::vector<sparse_cache> caches          = {};    // only for a whole batch
};

rewriting rewrite(ggml_context * ctx, ggml_cgraph * graph, const batch & batch);

// The rest is what the steps share.

// The sources of GGML_OP_TOP_K_MASK, which older releases lack.
enum { MASK_BASE, MASK_PICKS, MASK_SCORES, MASK_BLOCKS, MASK_EXTRA };

// The parameter of GGML_OP_MUL_MAT that says what its matrix is.
constexpr int PRODUCT_HINT = 1;

// Whether `node` has only the sources and parameters that its op had in the trees that we know. A step leaves any other alone.
bool is_known(const ggml_tensor * node);

inline bool is(const ggml_tensor * node, ggml_op op) { return node->op == op && is_known(node); }

inline ggml_op top_k_mask_op() {
    static const ggml_op op = ggml_topk_op_named("TOP_K_MASK");
    return op;
}

inline bool is_top_k_mask(const ggml_tensor * node) { return is(node, top_k_mask_op()); }

inline bool is_copy(const ggml_tensor * node) {
    return (is(node, GGML_OP_CONT) || is(node, GGML_OP_CPY)) && ggml_are_same_shape(node, node->src[0]);
}

// Whether `input` is one of llama.cpp's masks that hold only 0 and -inf.
bool is_plain_mask(const ggml_tensor * input);

// The cache that `tensor` is a copy of, in whatever type, or else `tensor`.
ggml_tensor * uncopied(ggml_tensor * tensor);

// Adds `source` to those of the new `node` unless it is there, and returns its place.
uint8_t add_source(ggml_tensor * node, ggml_tensor * source);

// The devices that may run a layer's nodes.
struct layer_devices {
    ggml_backend_dev_t              own;
    bool                            is_cpu;
    std::vector<ggml_backend_dev_t> helpers; // the GPUs that take over this batch of a layer on the CPU

    // Whether the library's node `ours` may stand in for `theirs`. It must not keep a batch from a helper.
    bool take(const ggml_tensor * ours, const ggml_tensor * theirs) const;

    // That of the least known GPU among them.
    Card card() const;
};

class graph_pass : public graph_editor {
public:
    graph_pass(ggml_context * ctx, ggml_cgraph * graph, const topk::batch & batch) : graph_editor(ctx, graph), batch(batch) {}

    const topk::batch & batch;
    size_t              place = 0; // of the node that a step is given

    std::map<const ggml_tensor *, int>      copied_readers; // of an indexer: those that will read a copy of it
    std::unordered_set<const ggml_tensor *> live_picks;     // the top-k that will give -1 for a score of -inf
    std::map<const ggml_tensor *, int64_t>  windows;        // by their masks: the most cells that a causal query sees
    std::vector<packed_mask>                masks;          // these three may name inputs that no step took
    std::vector<sparse_input>               sparse_inputs;
    block_table                             blocks;

    // Of the layer at `place`.
    layer_devices devices() const;

    // Returns make(), which is called once for each `source`, `purpose` and `part`. Layers must share what they
    // derive from an input, since each view of it is uploaded on its own.
    template <typename Make>
    ggml_tensor * shared(const ggml_tensor * source, const char * purpose, int64_t part, Make make) {
        ggml_tensor *& made = derived[{ source, purpose, part }];
        return made ? made : made = make();
    }

    // Scratch in the compute buffer, where llama.cpp counts it, for a node to take as a source. The size does not follow
    // the batch, because a tensor that outgrows its reservation makes ggml plan the buffer again.
    ggml_tensor * new_scratch(size_t bytes);

    // The same for a layer with many such nodes, which share one. A result between two would push the second further on.
    ggml_tensor * layer_scratch();

    // Queries `first` to `first + count` of `tensor`, whose queries lie along `axis`.
    ggml_tensor * slice(ggml_tensor * tensor, int axis, int64_t first, int64_t count);

    // Concatenates make(first, count) over slices of `step` queries. Joining halves copies far less than appending.
    template <typename Make>
    ggml_tensor * join_slices(int axis, int64_t first, int64_t count, int64_t step, Make make) {
        if (count <= step) {
            need_room();
            return make(first, count);
        }
        const int64_t half = (count + step - 1)/step/2*step;
        ggml_tensor * low  = join_slices(axis, first, half, step, make);
        return ggml_set_name(ggml_concat(ctx, low, join_slices(axis, first + half, count - half, step, make), axis), low->name);
    }

    // The input that has a bit for each cell of the input `mask`.
    ggml_tensor * bits_of(ggml_tensor * mask);

    // Makes the rows of the input `dense` from `first_row` on, in the shape of `like`, from one place and one term a row.
    ggml_tensor * expand(ggml_tensor * dense, ggml_tensor * like, int64_t first_row);

    // `picks`, with -1 in place of those whose score is -inf.
    ggml_tensor * drop_masked(ggml_tensor * picks, ggml_tensor * scores);

private:
    // The last product with weights before `place`, or null.
    const ggml_tensor * last_product() const;

    std::map<std::tuple<const ggml_tensor *, std::string, int64_t>, ggml_tensor *> derived;
};

// The steps, in their order. Each returns nothing if `node` is not its business.
using step_result = std::optional<Outcome>;
step_result rewrite_candidates(graph_pass & pass, ggml_tensor * node);
step_result rewrite_indexer(graph_pass & pass, ggml_tensor * node);
step_result rewrite_block_scores(graph_pass & pass, ggml_tensor * node);
step_result rewrite_attention(graph_pass & pass, ggml_tensor * node);
step_result rewrite_compressed_attention(graph_pass & pass, ggml_tensor * node);
step_result rewrite_dense_attention(graph_pass & pass, ggml_tensor * node);
step_result rewrite_pooling(graph_pass & pass, ggml_tensor * node);

// These follow their commit, in this order.
void                     use_working_sets(graph_pass & pass);
void                     pack_masks(graph_pass & pass);
std::vector<pinned_node> pin_readers(const graph_pass & pass);

} // namespace topk
