# -DGGML_TOPK=ON in llama.cpp: links the library into libllama, and turns on the hooks of the features that are in.
# Included at the end of llama.cpp's top CMakeLists.txt, where all of its targets exist.

set(topk_glue "${CMAKE_CURRENT_LIST_DIR}")
include("${topk_glue}/../../features.cmake")

if (TARGET ggml-rpc AND NOT "rpc" IN_LIST GGML_TOPK_FEATURES)
    message(FATAL_ERROR "ggml-topk's RPC hook does not fit this tree, so its nodes could be sent to a server: "
                        "configure with -DGGML_RPC=OFF or -DGGML_TOPK=OFF")
endif()
get_directory_property(topk_archive DIRECTORY "${PROJECT_SOURCE_DIR}/ggml/src" DEFINITION topk_cpu_archive)
get_directory_property(topk_includes DIRECTORY "${PROJECT_SOURCE_DIR}/ggml/src" DEFINITION topk_includes)
target_link_libraries(llama PRIVATE ${topk_archive})

list(TRANSFORM GGML_TOPK_GLUE PREPEND "${topk_glue}/")
file(GLOB topk_sources CONFIGURE_DEPENDS ${GGML_TOPK_GLUE})
target_sources(llama PRIVATE ${topk_sources})

# topk.cmake turns on the hooks in ggml's backends.
list(FILTER GGML_TOPK_HOOKED EXCLUDE REGEX "^ggml/src/.*/")
list(REMOVE_DUPLICATES GGML_TOPK_HOOKED)
list(TRANSFORM GGML_TOPK_HOOKED PREPEND "${PROJECT_SOURCE_DIR}/")
foreach (topk_target ggml-base llama llama-common server-context llama-bench)
    if (TARGET ${topk_target})
        set(topk_files SOURCE ${GGML_TOPK_HOOKED} ${topk_sources} TARGET_DIRECTORY ${topk_target})
        set_property(${topk_files} APPEND PROPERTY COMPILE_DEFINITIONS GGML_USE_TOPK)
        set_property(${topk_files} APPEND PROPERTY INCLUDE_DIRECTORIES ${topk_includes} "${PROJECT_SOURCE_DIR}/ggml/src")
    endif()
endforeach()

if ("check" IN_LIST GGML_TOPK_FEATURES AND TARGET llama-common AND LLAMA_BUILD_TOOLS)
    add_executable(llama-topk-check "${topk_glue}/../check/main.cpp")
    target_include_directories(llama-topk-check PRIVATE "${topk_glue}/..")
    target_compile_features(llama-topk-check PRIVATE cxx_std_17)
    target_link_libraries(llama-topk-check PRIVATE llama-common llama)
    if (LLAMA_TOOLS_INSTALL)
        install(TARGETS llama-topk-check RUNTIME)
    endif()
endif()
