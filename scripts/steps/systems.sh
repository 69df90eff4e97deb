# shellcheck shell=bash disable=SC2154  # scripts/test sets the folders
# Other processors and systems, as far as they can be checked from Linux.

neon() {
    need_aarch64
    export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
    export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER="qemu-aarch64 -L /usr/aarch64-linux-gnu"
    cargo test --target aarch64-unknown-linux-gnu --no-default-features --features test-portable --lib cpu
    cargo test --target aarch64-unknown-linux-gnu --no-default-features --test cpu -- --skip forked
}

# The staticlib needs no linker, so it is really built for both.
foreign_builds() {
    unoptimised
    for system in x86_64-pc-windows-msvc aarch64-apple-darwin; do
        rustup -q target add $system
        cargo clippy --lib --no-default-features --features detect-cuda --target $system -- -D warnings
        cargo build --lib --no-default-features --target $system
    done
}

# The command, and the DLL that CMake installs, built with MinGW and run under Wine.
windows() {
    go_outside
    need_wine
    local system=x86_64-pc-windows-gnu gcc=x86_64-w64-mingw32-gcc-win32
    local cross=(-DCMAKE_SYSTEM_NAME=Windows -DCMAKE_C_COMPILER="$gcc")
    $gcc -shared tests/install/bcryptprimitives.c -o "$outside/bcryptprimitives.dll"
    cp "$($gcc -print-file-name=libgcc_s_seh-1.dll)" "$outside"
    export WINEPREFIX=$work/wine WINEDEBUG=fixme-all WINEPATH="$outside;$outside/prefix/bin"
    cmake_build . "$work/windows" "${cross[@]}" -DGGML_TOPK_RUST_TARGET=$system
    cmake --install "$work/windows" --prefix "$outside/prefix"
    cmake_build tests/install "$outside/found" "${cross[@]}" -DCMAKE_PREFIX_PATH="$outside/prefix"
    wine "$outside/found/select.exe"
    CARGO_TARGET_X86_64_PC_WINDOWS_GNU_RUNNER=wine cargo run --target $system -- check --filter threads=3
}
