# -DGGML_TOPK=ON in llama.cpp: links the library into libllama, and turns on the hooks of the features that are in.
# Included at the end of llama.cpp's top CMakeLists.txt, where all of its targets exist.

set(topk_glue "${CMAKE_CURRENT_LIST_DIR}")
include("${topk_glue}/../../features.cmake")

if (TARGET ggml-rpc AND NOT "rpc" IN_LIST GGML_TOPK_FEATURES)
    message(FATAL_ERROR "ggml-topk's RPC hook does not fit this tree, so its nodes could be sent to a server: "
                        "configure with -DGGML_RPC=OFF or -DGGML_TOPK=OFF")
endif()
get_directory_property(topk_archive DIRECTORY "${PROJECT_SOURCE_DIR}/ggml/src" DEFINITION topk_cpu_archive)
target_link_libraries(llama PRIVATE ${topk_archive})

# If `feature` is in, turns on its hooks in the HOOKED files of `target`, and adds its GLUE sources to that target.
function(ggml_topk_llama_feature feature target)
    cmake_parse_arguments(PARSE_ARGV 2 arg "" "" "HOOKED;GLUE")
    if (NOT feature IN_LIST GGML_TOPK_FEATURES OR NOT TARGET ${target})
        return()
    endif()
    list(TRANSFORM arg_HOOKED PREPEND "${PROJECT_SOURCE_DIR}/")
    list(TRANSFORM arg_GLUE PREPEND "${topk_glue}/")
    if (arg_GLUE)
        target_sources(${target} PRIVATE ${arg_GLUE})
    endif()
    set(sources SOURCE ${arg_HOOKED} ${arg_GLUE} TARGET_DIRECTORY ${target})
    set_property(${sources} APPEND PROPERTY COMPILE_DEFINITIONS GGML_USE_TOPK)
    set_property(${sources} APPEND PROPERTY INCLUDE_DIRECTORIES
                 "${topk_glue}" "${topk_glue}/../../include" "${PROJECT_SOURCE_DIR}/ggml/src")
endfunction()

ggml_topk_llama_feature(llama            llama          GLUE topk-llama.cpp)
ggml_topk_llama_feature(sparse-attention llama          HOOKED src/llama-model.cpp
                        GLUE topk-graph.cpp topk-graph-candidates.cpp topk-graph-indexer.cpp topk-graph-match.cpp topk-graph-attention.cpp)
ggml_topk_llama_feature(slices           llama          HOOKED src/llama-context.cpp)
ggml_topk_llama_feature(mask-bits        llama          HOOKED src/llama-kv-cache.cpp src/llama-graph.cpp
                        GLUE topk-bits.cpp topk-graph-masks.cpp)
ggml_topk_llama_feature(pools            llama          HOOKED src/llama-memory-hybrid-idx.cpp src/llama-context.cpp
                        GLUE topk-graph-pools.cpp)
ggml_topk_llama_feature(sampler          llama          HOOKED src/llama-sampler.cpp GLUE topk-chain.cpp topk-sampling-host.cpp)
ggml_topk_llama_feature(backend-sampler  llama          HOOKED src/llama-context.cpp GLUE topk-sampling-backend.cpp)
ggml_topk_llama_feature(report           llama          HOOKED src/llama.cpp)
ggml_topk_llama_feature(tools-sampler    llama-common   HOOKED common/sampling.cpp)
ggml_topk_llama_feature(tools-log        llama-common   HOOKED common/log.cpp)
ggml_topk_llama_feature(n-probs          server-context HOOKED tools/server/server-context.cpp)

# The graph pass packs only the masks that a hook fills.
foreach (topk_feature mask-bits pools)
    if (topk_feature IN_LIST GGML_TOPK_FEATURES)
        string(TOUPPER "GGML_TOPK_${topk_feature}" topk_macro)
        string(REPLACE "-" "_" topk_macro "${topk_macro}")
        set_property(SOURCE "${topk_glue}/topk-graph.cpp" TARGET_DIRECTORY llama APPEND PROPERTY COMPILE_DEFINITIONS ${topk_macro})
    endif()
endforeach()
