// The inputs of a graph that the pass has rewritten.
#pragma once

#include "glue/graph/pass.h"
#include "glue/private/comparison.h"
#include "glue/private/hooks.h"
#include "llama-batch.h"

#include <functional>

namespace topk {

template <typename T>
Span<T> span_of(const std::vector<T> & items) { return { const_cast<T *>(items.data()), items.size() }; }

template <typename T>
Span<T> span_of(const ggml_tensor * tensor) { return { (T *) tensor->data, (size_t) ggml_nelements(tensor) }; }

// Ends the program, since the graph has been built for what `input` used to hold.
[[noreturn]] void cannot_follow(const char * what, const ggml_tensor * input);

// Stands around llama.cpp's own inputs. llama.cpp fills a mask as ever, and this packs it into bits, unless a hook has
// filled the bits itself. A mask that has left the graph lies in pageable memory, which such a hook never touches.
class graph_inputs : public llm_graph_input_i {
public:
    graph_inputs(std::vector<llm_graph_input_ptr> upstream, rewriting done) : done(std::move(done)), upstream(std::move(upstream)) {}

    const rewriting done;

    // Null if the pass did not see that graph.
    static const graph_inputs * of(const llm_graph_result & graph) {
        return graph.inputs.empty() ? nullptr : dynamic_cast<const graph_inputs *>(graph.inputs[0].get());
    }

    // What a hook keeps from one batch to the next. It is emptied if that hook missed a batch.
    struct memory {
        std::vector<Listed>  sequences;
        std::vector<uint8_t> taken;
    };
    using filler = std::function<bool(Bits, memory &)>;

    void set_input(const llama_ubatch * ubatch) override;
    bool can_reuse(const llm_graph_params & params) override;

    // For a hook on the function of llama.cpp's that fills `mask` and `others`. `fill` does the same, and may fail.
    // Returns true if that function need not run.
    static bool stand_in(llama_topk_feature feature, const ggml_tensor * mask, const tensors & others, const filler & fill);

private:
    // What a hook wrote into a tensor that llama.cpp then writes too.
    struct claim {
        llama_topk_feature  feature;
        const ggml_tensor * tensor;
        std::string         bytes;
    };

    // For an input that has left the graph, and that llama.cpp fills all the same.
    void give_memory(ggml_tensor * input);

    std::vector<llm_graph_input_ptr>     upstream;
    std::vector<ggml_backend_buffer_ptr> buffers;

    // Of the batch that is being set.
    const llama_ubatch * ubatch = nullptr;
    tensors              filled_bits;
    std::vector<claim>   claims;

    std::map<const ggml_tensor *, memory> memories, last_memories; // by mask
};

// Tells the pass of MiniMax M3's blocks, if that batch has any.
void describe_blocks(const llama_model & model, const llm_graph_params & params, batch & batch);

// Has that table filled for each batch, after llama.cpp's own inputs, if a layer has taken it.
void add_block_lister(const llm_graph_params & params, int block_size);

} // namespace topk
