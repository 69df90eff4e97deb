# As little of a patched llama.cpp from -DLLAMA_DIR=<its folder> as runs a model and its samplers, and our programs.
cmake_minimum_required(VERSION 3.18)
project(ggml-topk-llama-tests C CXX)

foreach (wanted BUILD_SHARED_LIBS LLAMA_BUILD_COMMON GGML_RPC)
    option(${wanted} "" ON)
endforeach()
if (EXISTS "${LLAMA_DIR}/tools/server/server-context.cpp")
    option(LLAMA_BUILD_TOOLS "" ON)
    option(LLAMA_BUILD_SERVER "" ON)
endif()
foreach (extra GGML_OPENMP GGML_CPU_REPACK LLAMA_OPENSSL LLAMA_BUILD_UI LLAMA_USE_PREBUILT_UI)
    option(${extra} "" OFF)
endforeach()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${CMAKE_BINARY_DIR}/bin")
add_subdirectory("${LLAMA_DIR}" llama.cpp EXCLUDE_FROM_ALL)

# The rest of llama-common takes longer to compile than libllama, and is never called here.
set(common common.cpp log.cpp reasoning-budget.cpp sampling.cpp trie.cpp unicode.cpp)
if (NEWEST)
    list(APPEND common json.cpp json-schema.cpp json-schema-to-grammar.cpp arg.cpp fit.cpp preset.cpp speculative.cpp
        jinja/runtime.cpp jinja/value.cpp)
endif()
list(TRANSFORM common PREPEND "${LLAMA_DIR}/common/")
file(GLOB common ${common})
set_property(TARGET llama-common PROPERTY SOURCES ${common})
target_link_options(llama-common PRIVATE LINKER:-z,lazy)
add_link_options(LINKER:--allow-shlib-undefined)

# These take most of the tests' time.
set_property(SOURCE "${LLAMA_DIR}/src/llama-grammar.cpp" TARGET_DIRECTORY llama APPEND PROPERTY COMPILE_OPTIONS -O2)
target_compile_options(ggml-cpu PRIVATE -O2)

# The glue must be standard C++, which is all that MSVC takes.
file(GLOB_RECURSE glue "${LLAMA_DIR}/ggml/src/ggml-topk/ggml-patches/glue/*.cpp")
set_property(SOURCE ${glue} TARGET_DIRECTORY llama APPEND PROPERTY COMPILE_OPTIONS -Wpedantic -Werror)

set(programs sampling sparse tiny)
# These use more of llama.cpp than older releases have.
if (NEWEST)
    list(APPEND programs grammar memory operations pass report)
endif()
foreach (name IN LISTS programs)
    add_executable(topk-${name} ${name}.cpp)
    target_compile_options(topk-${name} PRIVATE -Wall -Wextra -Werror)
    target_include_directories(topk-${name} PRIVATE ../../ggml-patches ../../include)
    target_include_directories(topk-${name} SYSTEM PRIVATE "${LLAMA_DIR}/ggml/src" "${LLAMA_DIR}/common" "${LLAMA_DIR}/src")
    target_link_libraries(topk-${name} PRIVATE llama-common llama)
endforeach()

if (NEWEST)
    set_property(TARGET llama-topk-check PROPERTY EXCLUDE_FROM_ALL OFF)
    target_compile_options(llama-topk-check PRIVATE -Wpedantic -Werror)
    target_link_options(llama-topk-check PRIVATE LINKER:--allow-shlib-undefined)

    add_library(topk-faults SHARED faults.cpp)
    target_compile_options(topk-faults PRIVATE -Wall -Wextra -Werror)
    target_include_directories(topk-faults PRIVATE ../../ggml-patches ../../include)
    target_include_directories(topk-faults SYSTEM PRIVATE "${LLAMA_DIR}/ggml/src")
    target_link_libraries(topk-faults PRIVATE llama)
endif()

# llama.cpp's generator of tiny models, which the crate's tree lacks.
if (EXISTS "${LLAMA_DIR}/tests/test-llama-archs.cpp")
    add_executable(test-llama-archs EXCLUDE_FROM_ALL "${LLAMA_DIR}/tests/test-llama-archs.cpp")
    target_link_libraries(test-llama-archs PRIVATE llama-common llama)
endif()
