// The emulator's tensor cores, with the fragments of NVIDIA's. Only warps of 32 lanes have them.
#pragma once

namespace ggml_topk {
namespace {

#if TOPK_EMULATED_WARP == 32
#define TOPK_HAS_TENSOR_CORES

// Atomic. Returns what the word held.
TOPK_DEVICE u32 global_add(u32* word, u32 amount) { return shared_add(word, amount); }

// Whether any of the four warps of a warpgroup votes yes. Here each warp multiplies alone, and so votes
// alone.
TOPK_DEVICE bool warpgroup_any(bool vote, emu::Site site = {}) { return warp_ballot(vote, site); }

// Adds the product of 16 x 16 and 16 x 8 halves to 16 x 8 floats. Each word is a pair of neighbours in a sum.
TOPK_DEVICE void warp_multiply(float (&sums)[4], const Quad& left, u32 right_low, u32 right_high,
                               emu::Site site = {}) {
    // The rows of the left matrix, and then the columns of the right.
    static thread_local float vectors_of_warps[32][24][16];
    auto& vectors = vectors_of_warps[thread_index() / WARP];
    const u32 quad = thread_index() % WARP / 4, pair = thread_index() % 4 * 2;
    const auto put = [&](u32 vector, u32 at, u32 word) {
        for (u32 i = 0; i < 2; ++i) vectors[vector + quad][at + pair + i] = float_from_half(word >> 16 * i);
    };
    for (u32 i = 0; i < 4; ++i) put(i % 2 * 8, i / 2 * 8, left.word[i]);
    put(16, 0, right_low);
    put(16, 8, right_high);
    emu::exchange(0, site);
    for (u32 at = 0; at < 16; ++at)
        for (u32 i = 0; i < 4; ++i) sums[i] += vectors[i / 2 * 8 + quad][at] * vectors[16 + pair + i % 2][at];
    emu::exchange(0, site);
}

// Four 8 x 8 matrices of halves. Lane 8m + r names row r of matrix m, and each quad receives one row of each.
TOPK_DEVICE Quad warp_load_matrices(const char* row, emu::Site site = {}) {
    const u32* rows = emu::exchange(row - shared_memory(), site);
    Quad quad;
    for (u32 i = 0; i < 4; ++i)
        memcpy(&quad.word[i],
               shared_memory() + rows[8 * i + thread_index() % WARP / 4] + thread_index() % 4 * 4, 4);
    return quad;
}

#define TOPK_HAS_WARPGROUPS
constexpr bool HAS_WARPGROUPS = true;

// Comes between a thread's writes to a tile and the barrier before `warpgroup_multiply` reads it.
TOPK_DEVICE void publish_tile() {}

// The product of 16 x 128 halves and 64 rows of a tile. Four warps call it together, with the same rows.
// It replaces the sums, unless it ADDS.
template <bool ADDS = false>
TOPK_DEVICE void warpgroup_multiply(float (&sums)[8][4], const Quad (&left)[8], const char* tile,
                                    emu::Site site = {}) {
    if (!ADDS) memset(sums, 0, sizeof sums);
    for (u32 i = 0; i < 64; ++i) {
        const auto right = [&](u32 octet) {
            const char* row = tile + tile_offset(i / 8 * 8 + thread_index() % WARP / 4, octet);
            return reinterpret_cast<const u32*>(row)[thread_index() % 4];
        };
        warp_multiply(sums[i / 8], left[i % 8], right(i % 8 * 2), right(i % 8 * 2 + 1), site);
    }
}

// Calls `use(i, sums)` for two such products with one tile. The second runs while the first is used.
template <class Use>
TOPK_DEVICE void warpgroup_multiply_both(const Quad (&left)[2][8], const char* tile, Use use) {
    for (u32 i = 0; i < 2; ++i) {
        float sums[8][4];
        warpgroup_multiply(sums, left[i], tile);
        use(i, sums);
    }
}

// Asks for at least 32 bytes in L2, at no cost to the caller's loads. Only code with warpgroups has it.
TOPK_DEVICE void prefetch_run(const char*, u32) {}

// Starts an aligned copy, which has landed for this thread once it has called `await_copies`.
template <u32 BYTES> TOPK_DEVICE void copy_async(void* shared, const void* global) {
    emu::copy_later(shared, global, BYTES);
}

// The same for bytes that nobody reads again, which L2 evicts first.
template <u32 BYTES> TOPK_DEVICE void copy_once(void* shared, const void* global) {
    copy_async<BYTES>(shared, global);
}

TOPK_DEVICE void await_copies() { emu::end_copy_group(), emu::finish_copies(0); }

TOPK_DEVICE u32 warp_or(u32 bits, emu::Site site = {}) {
    const u32* all = emu::exchange(bits, site);
    for (u32 lane = 0; lane < WARP; ++lane) bits |= all[lane];
    return bits;
}

// Reads shared memory here, where the compiler would put the load off until its result is needed.
TOPK_DEVICE Quad load_now(const Quad* shared) { return *shared; }

TOPK_DEVICE float warp_read_across(float value, u32 distance, emu::Site site = {}) {
    return float_from(warp_read(bits_of(value), thread_index() % WARP ^ distance, site));
}

#endif

} // namespace
} // namespace ggml_topk
