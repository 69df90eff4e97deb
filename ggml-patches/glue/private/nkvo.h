// The hooks by which -nkvo moves only a sparse model's sparse caches to the host, and leaves their layers on the card.
#pragma once

#include "ggml-cpp.h"

#include <map>
#include <memory>
#include <vector>

struct llama_context;
struct llama_cparams;
struct llama_memory_context_i;
struct llama_model;

// If this context is to have such caches, has llama.cpp create its memory as for the card. KV caches then get no
// memory yet, for as long as the result lives.
std::shared_ptr<void> llama_topk_defer_caches(const llama_model & model, const llama_cparams & cparams);

// A buffer for the tensors of `ctx` if they are deferred, and else null.
ggml_backend_buffer_t llama_topk_deferred_buffer(ggml_context * ctx, ggml_backend_buffer_type_t type, bool no_alloc, const char * name);

// Builds the graph of a whole batch, and gives each deferred cache the memory that suits how it is read.
void llama_topk_place_caches(llama_context & context, const llama_memory_context_i * memory);

// Corrects llama.cpp's count of those `buffers`, so that --fit charges each byte to where it lies.
void llama_topk_count_caches(std::map<ggml_backend_buffer_type_t, size_t> & bytes,
                             const std::vector<std::pair<ggml_context_ptr, ggml_backend_buffer_ptr>> & buffers);

void llama_topk_refresh_working_sets(ggml_backend_sched_t sched, const ggml_cgraph * graph);

// Logs what -nkvo would free, if that is much.
void llama_topk_advise_nkvo(llama_context & context, bool only_tried);
