# -DGGML_TOPK=ON: builds this crate with cargo and links it into ggml's backends.
# Included at the end of ggml/src/CMakeLists.txt, where all of them exist.

if (CMAKE_VERSION VERSION_LESS 3.18)
    message(FATAL_ERROR "GGML_TOPK needs CMake 3.18 or later")
endif()

get_filename_component(topk_crate "${CMAKE_CURRENT_LIST_DIR}/../.." ABSOLUTE)
set(topk_includes "${topk_crate}" "${topk_crate}/ggml-patches" "${topk_crate}/include")

# `apply` writes this file into its copy of the crate. Version 0.1.0 made no copy, and had other hooks.
include("${topk_crate}/features.cmake" OPTIONAL RESULT_VARIABLE topk_found)
if (NOT topk_found)
    get_filename_component(topk_checkout "${PROJECT_SOURCE_DIR}" DIRECTORY)
    if (NOT EXISTS "${topk_checkout}/include/llama.h")
        set(topk_checkout "${PROJECT_SOURCE_DIR}")
    endif()
    message(FATAL_ERROR "An earlier ggml-topk patched this tree. Update it with:\n"
                        "  \"${topk_crate}/ggml-patches/apply\" \"${topk_checkout}\"")
endif()

include("${topk_crate}/cmake/rust.cmake")
if (CMAKE_CROSSCOMPILING AND NOT GGML_TOPK_RUST_TARGET)
    message(FATAL_ERROR "GGML_TOPK in a cross build needs GGML_TOPK_RUST_TARGET: see `rustup target list`")
endif()

# What Rust's standard library needs.
if (WIN32)
    set(topk_system_libraries ntdll userenv ws2_32 dbghelp)
else()
    set(topk_system_libraries Threads::Threads ${CMAKE_DL_LIBS})
endif()

# Defines the imported library `name`: the crate with a cargo FEATURE, built in an ENVIRONMENT, needing a RUNTIME.
function(ggml_topk_add_archive name)
    cmake_parse_arguments(PARSE_ARGV 1 arg "" "FEATURE" "ENVIRONMENT;RUNTIME")
    ggml_topk_add_cargo(${name}-cargo "${CMAKE_CURRENT_BINARY_DIR}/${name}" archive
                        FEATURE "glue,${arg_FEATURE}" ENVIRONMENT ${arg_ENVIRONMENT})
    get_filename_component(file "${archive}" NAME)

    add_library(${name} STATIC IMPORTED GLOBAL)
    set_target_properties(${name} PROPERTIES IMPORTED_LOCATION "${archive}" IMPORTED_LINK_INTERFACE_LANGUAGES CXX)
    # Ninja follows the file, and so compiles ggml while cargo runs.
    if (NOT CMAKE_GENERATOR MATCHES "Ninja")
        add_dependencies(${name} ${name}-cargo)
    endif()

    set(dependencies ${arg_RUNTIME} ${topk_system_libraries})
    foreach (dependency IN LISTS dependencies)
        target_link_libraries(${name} INTERFACE $<LINK_ONLY:${dependency}>)
    endforeach()

    if (NOT BUILD_SHARED_LIBS)
        install(FILES "${archive}" TYPE LIB)
        set(GGML_TOPK_DEPENDENCIES "${dependencies}" CACHE INTERNAL "for ggml-config.cmake")
    elseif (APPLE)
        target_link_options(${name} INTERFACE "LINKER:-load_hidden,${archive}")
    elseif (NOT WIN32)
        # Each backend keeps its copy to itself: they are different builds.
        target_link_options(${name} INTERFACE "LINKER:--exclude-libs,${file},--gc-sections")
    endif()
endfunction()

# Links `archive` into `backend`, and turns on the hooks in the patched sources that follow. Only those recompile.
function(ggml_topk_hook backend archive)
    list(TRANSFORM ARGN PREPEND "${CMAKE_CURRENT_SOURCE_DIR}/")
    set_property(SOURCE ${ARGN} TARGET_DIRECTORY ${backend} APPEND PROPERTY COMPILE_DEFINITIONS GGML_USE_TOPK)
    set_property(SOURCE ${ARGN} TARGET_DIRECTORY ${backend} APPEND PROPERTY INCLUDE_DIRECTORIES ${topk_includes})
    target_link_libraries(${backend} PRIVATE ${archive})
    set(topk_backends ${topk_backends} ${backend} PARENT_SCOPE)
endfunction()

if (TARGET ggml-cuda AND "gpu" IN_LIST GGML_TOPK_FEATURES)
    find_package(CUDAToolkit REQUIRED)
    get_target_property(topk_architectures ggml-cuda CUDA_ARCHITECTURES)
    if (NOT topk_architectures)
        set(topk_architectures OFF)
    endif()
    string(REPLACE ";" "," topk_architectures "${topk_architectures}")
    get_directory_property(topk_nvcc DIRECTORY ggml-cuda DEFINITION CMAKE_CUDA_COMPILER)
    get_directory_property(topk_host DIRECTORY ggml-cuda DEFINITION CMAKE_CUDA_HOST_COMPILER)
    get_directory_property(topk_flags DIRECTORY ggml-cuda DEFINITION CMAKE_CUDA_FLAGS)

    # Like ggml's own kernels, ours get nvcc's host compiler unless CMake names one, whatever CXX is.
    set(topk_environment --unset=CXX "CUDACXX=${topk_nvcc}" "CUDAHOSTCXX=${topk_host}" "CUDAFLAGS=${topk_flags}"
                         "GGML_TOPK_CUDA_ARCHITECTURES=${topk_architectures}")
    if (GGML_CUDA_CCCL_VERSION)
        FetchContent_GetProperties(CCCL SOURCE_DIR topk_cccl)
        string(JOIN "$<SEMICOLON>" topk_cccl "${topk_cccl}/cub" "${topk_cccl}/thrust" "${topk_cccl}/libcudacxx/include")
        list(APPEND topk_environment "GGML_TOPK_CCCL_INCLUDE=${topk_cccl}")
    endif()

    if (GGML_STATIC)
        set(topk_cudart CUDA::cudart_static)
    else()
        set(topk_cudart CUDA::cudart)
    endif()
    ggml_topk_add_archive(ggml-topk-cuda FEATURE cuda ENVIRONMENT ${topk_environment} RUNTIME ${topk_cudart})
    ggml_topk_hook(ggml-cuda ggml-topk-cuda ggml-cuda/ggml-cuda.cu)
endif()

if (TARGET ggml-hip AND "gpu" IN_LIST GGML_TOPK_FEATURES)
    get_directory_property(topk_is_hipcc DIRECTORY ggml-hip DEFINITION CXX_IS_HIPCC)
    if (topk_is_hipcc)
        set(topk_clang "${CMAKE_CXX_COMPILER}")
        set(topk_flags "${CMAKE_CXX_FLAGS}")
        # ggml's ROCM_PATH is /usr on Windows, where it finds HIP by HIP_PATH. The package lies in lib/cmake/hip.
        get_directory_property(topk_rocm DIRECTORY ggml-hip DEFINITION hip_DIR)
        get_filename_component(topk_rocm "${topk_rocm}/../../.." ABSOLUTE)
        get_directory_property(topk_architectures DIRECTORY ggml-hip DEFINITION GPU_TARGETS)
    else()
        get_directory_property(topk_clang DIRECTORY ggml-hip DEFINITION CMAKE_HIP_COMPILER)
        get_directory_property(topk_flags DIRECTORY ggml-hip DEFINITION CMAKE_HIP_FLAGS)
        get_directory_property(topk_rocm DIRECTORY ggml-hip DEFINITION CMAKE_HIP_COMPILER_ROCM_ROOT)
        get_target_property(topk_architectures ggml-hip HIP_ARCHITECTURES)
    endif()
    string(REPLACE ";" "," topk_architectures "${topk_architectures}")

    find_library(GGML_TOPK_HIP_RUNTIME amdhip64 HINTS "${topk_rocm}/lib" REQUIRED)
    ggml_topk_add_archive(ggml-topk-hip FEATURE hip RUNTIME "${GGML_TOPK_HIP_RUNTIME}" ENVIRONMENT
        "HIPCXX=${topk_clang}" "HIPFLAGS=${topk_flags}" "ROCM_PATH=${topk_rocm}"
        "GGML_TOPK_HIP_ARCHITECTURES=${topk_architectures}")
    ggml_topk_hook(ggml-hip ggml-topk-hip ggml-cuda/ggml-cuda.cu)
endif()

if (TARGET ggml-musa AND "gpu" IN_LIST GGML_TOPK_FEATURES)
    get_directory_property(topk_musa DIRECTORY ggml-musa DEFINITION MUSA_PATH)
    get_directory_property(topk_architectures DIRECTORY ggml-musa DEFINITION MUSA_ARCHITECTURES)
    list(FILTER topk_architectures EXCLUDE REGEX "^[12].$")
    string(REPLACE ";" "," topk_architectures "${topk_architectures}")
    if (topk_architectures)
        if (GGML_STATIC)
            set(topk_static _static)
        endif()
        find_library(GGML_TOPK_MUSA_RUNTIME musart${topk_static} HINTS "${topk_musa}/lib" REQUIRED)
        ggml_topk_add_archive(ggml-topk-musa FEATURE musa RUNTIME "${GGML_TOPK_MUSA_RUNTIME}" ENVIRONMENT
            "MUSA_PATH=${topk_musa}" "MUSAFLAGS=${CMAKE_CXX_FLAGS}" "GGML_TOPK_MUSA_ARCHITECTURES=${topk_architectures}")
        ggml_topk_hook(ggml-musa ggml-topk-musa ggml-cuda/ggml-cuda.cu)
    else()
        message(WARNING "ggml-topk cannot serve the 128-lane warps of MUSA before 31: ggml-musa keeps ggml's top-k")
    endif()
endif()

# A static program can hold only one archive. A shared CPU backend gets its own, so that it loads with no GPU runtime.
set(topk_cpu_archive ggml-topk-cpu)
foreach (topk_vendor cuda hip musa)
    if (TARGET ggml-topk-${topk_vendor} AND NOT BUILD_SHARED_LIBS)
        set(topk_cpu_archive ggml-topk-${topk_vendor})
    endif()
endforeach()
if (topk_cpu_archive STREQUAL "ggml-topk-cpu")
    ggml_topk_add_archive(ggml-topk-cpu)
endif()
foreach (topk_backend IN LISTS GGML_AVAILABLE_BACKENDS)
    if (topk_backend MATCHES "^ggml-cpu" AND TARGET ${topk_backend} AND "cpu" IN_LIST GGML_TOPK_FEATURES)
        ggml_topk_hook(${topk_backend} ${topk_cpu_archive} ggml-cpu/traits.cpp ggml-cpu/ggml-cpu.cpp)
    endif()
endforeach()

if (TARGET ggml-rpc)
    ggml_topk_hook(ggml-rpc "" ggml-rpc/ggml-rpc.cpp)
endif()

ggml_topk_manifest_version(version topk_version)
list(JOIN topk_backends ", " topk_backends)
list(JOIN GGML_TOPK_FEATURES ", " topk_features)
message(STATUS "ggml-topk ${topk_version} is on in: ${topk_backends}")
message(STATUS "ggml-topk features: ${topk_features}")
