// What llama.py calls. llama.cpp runs in Python's process, so that a profiler there sees the kernels.
#pragma once

#include "llama-cpp.h"

struct Session;

extern "C" {

// Loads ggml's backends from `folder`. From then on llama.cpp prints only errors and ggml-topk's lines.
void bench_start(const char * folder);

// `narrowing` divides the widths and the heads.
bool bench_write_model(const char * name, int narrowing, int layers, const char * path);

// A `top_k` of 0 keeps the model's.
bool bench_open_model(llama_model ** model, const char * path, const char * device, int top_k, bool cpu_experts);
void bench_close_model(llama_model * model);

// A context with flash attention.
bool bench_open_session(Session ** session, llama_model * model, const char * cache_type, int cells, int batch, int threads);
void bench_close_session(Session * session);

// The compute buffer of the session's device, or the one that is pinned on the host, in MiB.
double bench_buffer(const Session * session, bool on_host);

// Runs `count` random tokens as one batch, and waits. False if that fails, or a logit is not finite.
bool bench_step(Session * session, int count);

bool bench_save(Session * session, const char * path);
// With no path, it only empties the cache.
bool bench_restore(Session * session, const char * path);

}
