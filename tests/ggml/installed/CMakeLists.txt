# An outside project that knows only of an installed ggml.
cmake_minimum_required(VERSION 3.18)
project(ggml-user C CXX)

find_package(ggml REQUIRED)
add_executable(topk-graph ../graph.cpp)
target_compile_features(topk-graph PRIVATE cxx_std_17)
target_link_libraries(topk-graph PRIVATE ggml::ggml)
if (GGML_CUDA)
    # Patched or not, ggml's package names cuBLAS only with GGML_STATIC.
    target_link_libraries(ggml::ggml-cuda INTERFACE CUDA::cublas CUDA::cublasLt)
endif()
