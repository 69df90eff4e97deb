# The library for C and C++ projects, as the target ggml-topk::ggml-topk. Cargo builds it.
cmake_minimum_required(VERSION 3.21)
file(STRINGS Cargo.toml version REGEX "^version = " LIMIT_COUNT 1)
string(REGEX MATCH "[0-9.]+" version "${version}")
project(ggml-topk VERSION ${version} DESCRIPTION "Fast, exact, low-memory top-k" LANGUAGES C)

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)
include(cmake/cargo.cmake)
include(cmake/exports.cmake)

ggml_topk_cargo(archive libraries)
ggml_topk_export(ggml-topk "${archive}")
add_library(ggml-topk::ggml-topk ALIAS ggml-topk)
target_link_libraries(ggml-topk PRIVATE ${libraries})
target_include_directories(ggml-topk INTERFACE "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>"
                                               "$<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>")
set_target_properties(ggml-topk PROPERTIES LINKER_LANGUAGE C VERSION ${PROJECT_VERSION}
                      SOVERSION ${PROJECT_VERSION_MAJOR} INSTALL_RPATH_USE_LINK_PATH ON)

option(GGML_TOPK_INSTALL "ggml-topk: install the library with the project" ${PROJECT_IS_TOP_LEVEL})
if (GGML_TOPK_INSTALL)
    set(package "${CMAKE_INSTALL_LIBDIR}/cmake/ggml-topk")
    install(TARGETS ggml-topk EXPORT ggml-topk)
    install(FILES include/ggml-topk.h include/ggml-topk-tensor.h TYPE INCLUDE)
    install(EXPORT ggml-topk NAMESPACE ggml-topk:: FILE ggml-topk-config.cmake DESTINATION "${package}")
    write_basic_package_version_file(ggml-topk-config-version.cmake COMPATIBILITY SameMajorVersion)
    install(FILES "${PROJECT_BINARY_DIR}/ggml-topk-config-version.cmake" DESTINATION "${package}")

    # The paths are relative to the file, so `cmake --install --prefix` and a later move both work.
    file(RELATIVE_PATH to_include "${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig" "${CMAKE_INSTALL_FULL_INCLUDEDIR}")
    list(TRANSFORM libraries PREPEND -l REGEX "^[^/:]+$")
    get_target_property(type ggml-topk TYPE)
    if (type STREQUAL "STATIC_LIBRARY")
        list(JOIN libraries " " flags)
    else()
        set(flags "")
    endif()
    configure_file(cmake/ggml-topk.pc.in ggml-topk.pc @ONLY)
    install(FILES "${PROJECT_BINARY_DIR}/ggml-topk.pc" DESTINATION "${CMAKE_INSTALL_LIBDIR}/pkgconfig")
endif()
