# Finds a Rust that can build the crate, and runs cargo. Shared by this project and by a patched ggml.

set(GGML_TOPK_SELECT "auto" CACHE STRING "ggml-topk: the algorithms to compile (auto, cub, radix, argsort, ggml)")
set(GGML_TOPK_RUST_TARGET "" CACHE STRING "ggml-topk: cargo's --target, for a cross build")
get_filename_component(topk_crate "${CMAKE_CURRENT_LIST_DIR}" DIRECTORY)

# Sets `result` to a version that Cargo.toml states.
function(ggml_topk_manifest_version key result)
    file(STRINGS "${topk_crate}/Cargo.toml" line REGEX "^${key} = " LIMIT_COUNT 1)
    string(REGEX MATCH "[0-9.]+" version "${line}")
    set(${result} ${version} PARENT_SCOPE)
endfunction()

function(ggml_topk_find_cargo)
    ggml_topk_manifest_version(rust-version least)
    set(needed "ggml-topk needs Rust ${least} or later")
    set(install "curl --proto '=https' -sSf https://sh.rustup.rs | sh")
    if (CMAKE_HOST_WIN32)
        set(install "winget install Rustlang.Rustup")
    endif()

    find_program(GGML_TOPK_CARGO cargo HINTS "$ENV{CARGO_HOME}/bin" "$ENV{HOME}/.cargo/bin" "$ENV{USERPROFILE}/.cargo/bin"
                 NO_CMAKE_FIND_ROOT_PATH)
    if (NOT GGML_TOPK_CARGO)
        message(FATAL_ERROR "${needed}, and cargo was not found. Install it with:\n  ${install}")
    endif()
    # A script of another name may stand in for cargo, and need not know its options.
    get_filename_component(name "${GGML_TOPK_CARGO}" NAME_WE)
    if (NOT name STREQUAL "cargo")
        return()
    endif()

    execute_process(COMMAND "${GGML_TOPK_CARGO}" --version WORKING_DIRECTORY "${topk_crate}"
                    RESULT_VARIABLE status OUTPUT_VARIABLE answer ERROR_VARIABLE complaint)
    string(REGEX MATCH "[0-9]+\\.[0-9.]+" version "${answer}")
    if (NOT status EQUAL 0 OR (version AND version VERSION_LESS least))
        get_filename_component(folder "${GGML_TOPK_CARGO}" DIRECTORY)
        if (EXISTS "${folder}/rustup" OR EXISTS "${folder}/rustup.exe")
            set(install "rustup update stable && rustup default stable")
        endif()
        string(STRIP "${GGML_TOPK_CARGO} says: ${answer}${complaint}" found)
        # The next run must look again, and may find a newer one elsewhere.
        unset(GGML_TOPK_CARGO CACHE)
        message(FATAL_ERROR "${needed}, and ${found}\nMend that with:\n  ${install}")
    endif()
endfunction()

# Adds `target`, which builds the crate in `folder` with a cargo FEATURE and an ENVIRONMENT, and sets `result` to the
# staticlib. Cargo runs only when a source or a setting has changed, so another user can install what was built.
function(ggml_topk_add_cargo target folder result)
    cmake_parse_arguments(PARSE_ARGV 3 arg "" "FEATURE" "ENVIRONMENT")
    # Cargo's name for it. CMake's prefix is no guide: on Windows ggml clears that.
    set(file libggml_topk.a)
    if (CMAKE_STATIC_LIBRARY_SUFFIX STREQUAL ".lib")
        set(file ggml_topk.lib)
    endif()
    get_filename_component(archive "${folder}/${GGML_TOPK_RUST_TARGET}/release/${file}" ABSOLUTE)

    set(command ${CMAKE_COMMAND} -E env ${arg_ENVIRONMENT} GGML_TOPK_SELECT=${GGML_TOPK_SELECT} "${GGML_TOPK_CARGO}"
                build --lib --release --locked --no-default-features "--features=${arg_FEATURE}" --target-dir "${folder}")
    if (GGML_TOPK_RUST_TARGET)
        list(APPEND command --target ${GGML_TOPK_RUST_TARGET})
    endif()
    file(GENERATE OUTPUT "${folder}.command" CONTENT "${command}\n")

    set(sources src/* ffi/* ggml-patches/*.rs kernels/* build/*.rs build/*.flags)
    list(TRANSFORM sources PREPEND "${topk_crate}/")
    file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${sources})
    # Cargo may find nothing to do, or restore an older archive with its old time.
    add_custom_command(OUTPUT "${archive}" COMMAND ${command} COMMAND ${CMAKE_COMMAND} -E touch "${archive}"
        DEPENDS ${sources} "${topk_crate}/build.rs" "${topk_crate}/Cargo.toml" "${topk_crate}/Cargo.lock" "${folder}.command"
        WORKING_DIRECTORY "${topk_crate}" COMMENT "Building ${target}" VERBATIM)
    add_custom_target(${target} ALL DEPENDS "${archive}")
    set(${result} "${archive}" PARENT_SCOPE)
endfunction()

ggml_topk_find_cargo()
