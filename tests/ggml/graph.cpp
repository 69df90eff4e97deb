// Top-k in real graphs. DEVICE is a name, or an RPC server's HOST:PORT. For each "rows cols k" line of stdin:
//
//   topk-graph DEVICE repeat          rows full of ties give the contract's bytes, ten times over
//   topk-graph DEVICE values          they give the right values, which is all that an unpatched ggml promises
//   topk-graph CPU declined           misaligned rows fall back to ggml, with one warning in all
//   topk-graph HOST:PORT local        the client keeps a custom node, which holds an address, off the wire
//   topk-graph DEVICE time            times ggml_top_k with the library and without
//   topk-graph DEVICE time-argsort    the same for ggml_argsort_top_k
//   topk-graph DEVICE full            runs with 32 MB of the device's memory free
#include "winners.h"

#include <iostream>
#include <string>

struct Shape {
    int64_t rows, cols, k;
};

using Op = ggml_tensor * (*) (ggml_context *, ggml_tensor *, int);

constexpr int MANY_TIES = 16384;

static std::vector<float> bell(Shape shape, int step) {
    Random random;
    std::vector<float> scores(shape.rows * shape.cols);
    for (float & score : scores) score = random.bell(step);
    return scores;
}

// Copies of one op on one input.
struct Selection : Graph {
    ggml_tensor * output = nullptr;

    Selection(ggml_backend_dev_t device, Shape shape, const std::vector<float> & scores, Op op = ggml_top_k, int copies = 1)
        : Graph(device) {
        ggml_tensor * input = ggml_new_tensor_2d(context.get(), GGML_TYPE_F32, shape.cols, shape.rows);
        for (int copy = 0; copy < copies; copy++) {
            ggml_build_forward_expand(nodes, output = op(context.get(), input, int(shape.k)));
        }
        allocate();
        ggml_backend_tensor_set(input, scores.data(), 0, ggml_nbytes(input));
    }
};

static void repeat(ggml_backend_dev_t device, Shape shape) {
    const auto scores = bell(shape, MANY_TIES);
    Selection graph(device, shape, scores);
    graph.compute();
    require(holds_winners(graph.output, scores, Promise::IndexOrder), "the result keeps the contract");
    const auto first = download<int32_t>(graph.output);
    const std::vector<int32_t> garbage(first.size(), -1);
    for (int run = 1; run < 10; run++) {
        ggml_backend_tensor_set(graph.output, garbage.data(), 0, ggml_nbytes(graph.output));
        graph.compute();
        require(download<int32_t>(graph.output) == first, "every run gives the same bytes");
    }
    const std::string_view bytes(reinterpret_cast<const char *>(first.data()), ggml_nbytes(graph.output));
    printf("10 identical runs, with hash %016llx\n", static_cast<unsigned long long>(std::hash<std::string_view>()(bytes)));
}

static void values(ggml_backend_dev_t device, Shape shape) {
    const auto scores = bell(shape, MANY_TIES);
    Selection graph(device, shape, scores);
    graph.compute();
    require(holds_winners(graph.output, scores, Promise::Values), "the result is right");
    printf("right\n");
}

static void declined(ggml_backend_dev_t device, Shape shape) {
    static int warnings = 0;
    ggml_log_set([](ggml_log_level, const char * text, void *) { warnings += strstr(text, "ggml-topk declined") != nullptr; }, nullptr);
    const auto scores = bell(shape, MANY_TIES);
    Graph graph(device);
    ggml_tensor * room = ggml_new_tensor_1d(graph.context.get(), GGML_TYPE_F32, scores.size() + 1);
    ggml_tensor * input = ggml_view_2d(graph.context.get(), room, shape.cols, shape.rows, shape.cols * sizeof(float), 2);
    ggml_tensor * output = ggml_top_k(graph.context.get(), input, int(shape.k));
    ggml_build_forward_expand(graph.nodes, output);
    graph.allocate();
    ggml_backend_tensor_set(input, scores.data(), 0, ggml_nbytes(input));
    graph.compute();
    require(holds_winners(output, scores, Promise::Values) && warnings == 1, "the result is right, and one warning was given");
    printf("right\n");
}

static void stays_local(ggml_backend_dev_t device, Shape shape) {
    Graph graph(device);
    ggml_tensor * input = ggml_new_tensor_2d(graph.context.get(), GGML_TYPE_F32, shape.cols, shape.rows);
    ggml_tensor * custom = ggml_custom_4d(graph.context.get(), GGML_TYPE_I32, shape.k, shape.rows, 1, 1, &input, 1, nullptr, 1, nullptr);
    require(ggml_backend_dev_supports_op(device, ggml_top_k(graph.context.get(), input, int(shape.k))), "the device takes top-k");
    require(!ggml_backend_dev_supports_op(device, custom), "the device refuses a custom node");
    printf("refused\n");
}

static void compare(ggml_backend_dev_t device, Shape shape, Op op, Promise promise) {
    const auto scores = bell(shape, 1);
    const int copies = scores.size() > 500000 ? 8 : 100;
    const auto time = [&](bool ours) {
        set_setting("GGML_TOPK_DISABLE", ours ? "0" : "1");
        Selection graph(device, shape, scores, op, copies);
        const double us = graph.median_us(9) / copies;
        require(holds_winners(graph.output, scores, ours ? promise : Promise::Values), "the result is right");
        return us;
    };
    const double ours = time(true), upstream = time(false);
    printf("ours %8.1f us, upstream %8.1f us: %5.2fx\n", ours, upstream, upstream / ours);
}

static void nearly_full(ggml_backend_dev_t device, Shape shape) {
    require(ggml_backend_dev_type(device) == GGML_BACKEND_DEVICE_TYPE_GPU, "the device has memory of its own");
    const auto scores = bell(shape, 1);
    // The warm-up loads the kernels. Its pool goes with it.
    Selection(device, shape, scores).compute();
    Selection graph(device, shape, scores);

    constexpr size_t MB = 1 << 20;
    std::vector<ggml_backend_buffer_ptr> ballast;
    size_t free, total;
    for (ggml_backend_dev_memory(device, &free, &total); free > 32 * MB; ggml_backend_dev_memory(device, &free, &total)) {
        ballast.emplace_back(ggml_backend_alloc_buffer(graph.backend.get(), std::clamp(free - 32 * MB, MB, 4096 * MB)));
        require(ballast.back() != nullptr, "the card can be filled");
    }
    printf("with %.1f MB free: ", double(free) / MB);
    fflush(stdout);
    graph.compute();
    require(holds_winners(graph.output, scores, Promise::Values), "the result is right");
    printf("ran\n");
}

int main(int argc, char ** argv) {
    require(argc == 3, "usage: topk-graph DEVICE repeat|values|declined|local|time|time-argsort|full <shapes");
    ggml_backend_dev_t device = find_device(argv[1]);
    const std::string mode = argv[2];
    for (Shape shape; std::cin >> shape.rows >> shape.cols >> shape.k;) {
        printf("%4d x %-7d k %-4d  ", int(shape.rows), int(shape.cols), int(shape.k));
        if (mode == "repeat") {
            repeat(device, shape);
        } else if (mode == "values") {
            values(device, shape);
        } else if (mode == "declined") {
            declined(device, shape);
        } else if (mode == "local") {
            stays_local(device, shape);
        } else if (mode == "time") {
            compare(device, shape, ggml_top_k, Promise::IndexOrder);
        } else if (mode == "time-argsort") {
            // ggml's CPU backend keeps its own argsort, with its own ties.
            compare(device, shape, ggml_argsort_top_k, is_cpu(device) ? Promise::Values : Promise::ValueOrder);
        } else {
            require(mode == "full", "the mode is known");
            nearly_full(device, shape);
        }
        fflush(stdout);
    }
}
