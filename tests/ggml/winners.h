// Checks a top-k node's result against its scores, in time linear in them.
#pragma once

#include "device.h"

#include <cmath>

enum class Promise {
    Values,      // ggml's own: any of the tied cells, in any order
    IndexOrder,  // the lowest index wins a tie
    ValueOrder,  // the same, best first
};

// `scores` has packed rows and no NaN.
inline bool holds_winners(const ggml_tensor * output, const std::vector<float> & scores, Promise promise) {
    const auto indices = download<int32_t>(output);
    const int64_t rows = ggml_nrows(output), cols = scores.size() / rows;
    for (int64_t row = 0; row < rows; row++) {
        const float * cells = &scores[row * cols];
        const auto beats = [&](int32_t a, int32_t b) {
            return cells[a] > cells[b] || (promise != Promise::Values && cells[a] == cells[b] && a < b);
        };
        const int32_t * first = &indices[row * output->nb[1] / sizeof(int32_t)];
        const int32_t * last = first + output->ne[0];

        std::vector<bool> won(cols);
        for (const int32_t * index = first; index < last; index++) {
            if (*index < 0 || *index >= cols || won[*index]) return false;
            won[*index] = true;
        }
        const int32_t worst = *std::max_element(first, last, beats);
        for (int32_t cell = 0; cell < cols; cell++) {
            if (beats(cell, worst) && !won[cell]) return false;
        }
        if (promise == Promise::IndexOrder && !std::is_sorted(first, last)) return false;
        if (promise == Promise::ValueOrder && !std::is_sorted(first, last, beats)) return false;
    }
    return true;
}

// Picks made from scores that were rounded another way may swap only within this share of a row's largest score.
constexpr double ROUNDING = 0x1p-10;

// By how much the best cell left out beats the worst pick, as a share of the row's largest score in size: the most
// over the rows. Infinite unless the picks are distinct cells. If `dropping`, the picks at -inf must be -1 instead.
inline double worst_miss(const std::vector<int32_t> & picks, const std::vector<float> & scores, int64_t rows, bool dropping) {
    const int64_t k = picks.size() / rows, cols = scores.size() / rows;
    double worst = 0;
    for (int64_t row = 0; row < rows; row++) {
        const float * cells = &scores[row * cols];
        std::vector<char> won(cols);
        float lowest = INFINITY, left_out = -INFINITY, size = 0;
        for (int64_t slot = row * k; slot < (row + 1) * k; slot++) {
            const int32_t pick = picks[slot];
            const bool dropped = dropping && pick == -1;
            if (!dropped && (pick < 0 || pick >= cols || won[pick]++ || (dropping && cells[pick] == -INFINITY))) return INFINITY;
            lowest = std::min(lowest, dropped ? -INFINITY : cells[pick]);
        }
        for (int64_t cell = 0; cell < cols; cell++) {
            if (std::isnan(cells[cell])) return INFINITY;
            if (!won[cell] && cells[cell] > left_out) left_out = cells[cell];
            // Scores from 1e30 up keep a block, and those as far down hide one.
            if (std::abs(cells[cell]) < 1e29f) size = std::max(size, std::abs(cells[cell]));
        }
        if (left_out > lowest) worst = std::max(worst, (double(left_out) - lowest) / size);
    }
    return worst;
}
