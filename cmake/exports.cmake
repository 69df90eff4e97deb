# Cargo's staticlib shows thousands of Rust's symbols, which clash with those of another Rust library.

# Adds the library `name`: what `archive` holds, with only the header's functions showing.
function(ggml_topk_export name archive)
    set(header "${PROJECT_SOURCE_DIR}/include/ggml-topk.h")
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${header}")
    file(READ "${header}" text)
    string(REGEX REPLACE "//[^\n]*" "" text "${text}")
    string(REGEX MATCHALL "ggml_[a-z_]+\\(" symbols "${text}")
    list(TRANSFORM symbols REPLACE "\\(" "")
    if (APPLE)
        list(TRANSFORM symbols PREPEND _)
    endif()
    list(JOIN symbols "\n" lines)

    if (WIN32)
        # Only a DLL can hide symbols there.
        file(CONFIGURE OUTPUT exports.def CONTENT "EXPORTS\n${lines}\n")
        file(CONFIGURE OUTPUT empty.c CONTENT "typedef int empty;\n")
        add_library(${name} SHARED "${PROJECT_BINARY_DIR}/exports.def" "${PROJECT_BINARY_DIR}/empty.c")
        target_link_libraries(${name} PRIVATE "${archive}")
        set_property(TARGET ${name} PROPERTY LINK_DEPENDS "${archive}")
    else()
        # One object of all that those functions reach, in which every other symbol is local.
        file(CONFIGURE OUTPUT exports.txt CONTENT "${lines}\n")
        list(TRANSFORM symbols PREPEND "-Wl,-u," OUTPUT_VARIABLE roots)
        set(link ${CMAKE_C_COMPILER} -r -nostdlib ${roots} "${archive}" -o ggml-topk.o)
        if (APPLE)
            set(commands COMMAND ${link} -Wl,-exported_symbols_list,exports.txt)
        else()
            # Unless they are stripped, the weak references of dropped code come out strong.
            set(commands COMMAND ${link} -Wl,--gc-sections,--force-group-allocation
                         COMMAND ${CMAKE_OBJCOPY} --keep-global-symbols=exports.txt --strip-unneeded
                                 --remove-section=.llvm* ggml-topk.o)
        endif()
        add_custom_command(OUTPUT ggml-topk.o ${commands} DEPENDS "${archive}" "${PROJECT_BINARY_DIR}/exports.txt" VERBATIM)
        add_library(${name} "${PROJECT_BINARY_DIR}/ggml-topk.o")
    endif()
    add_dependencies(${name} ggml-topk-cargo)
endfunction()
