// What measure.py calls. llama.cpp runs in its process, so that a profiler there sees the kernels.
#pragma once

#include "llama-cpp.h"

struct Session;

extern "C" {

// Loads ggml's backends from `folder`. From then on llama.cpp prints only errors and ggml-topk's lines.
void bench_start(const char * folder);

// `narrowing` divides the widths and the heads.
bool bench_write_model(const char * architecture, int narrowing, const char * path);

// A model on `device`, and a context with flash attention. A `top_k` of 0 keeps the model's. Null on failure.
Session * bench_open(const char * path, const char * device, const char * cache_type, int cells, int batch, int top_k, int threads);
void bench_close(Session * session);

// The compute buffer of the session's device, or the one that is pinned on the host, in MiB.
double bench_buffer(const Session * session, bool on_host);

// Runs `count` random tokens as one batch, and waits. False if that fails, or a logit is not finite.
bool bench_step(Session * session, int count);

bool bench_save(Session * session, const char * path);
bool bench_restore(Session * session, const char * path);

}
