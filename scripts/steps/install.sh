# shellcheck shell=bash disable=SC2154  # scripts/test sets the folders
# The ways to install the library, each used from a project outside the checkout.

# Sets `outside` to a new folder, and `repository` to the URL of a git repository there with the tracked files.
go_outside() {
    unoptimised
    outside=$(mktemp -d)
    trap 'rm -rf "$outside"' EXIT
    repository=file://$outside/ggml-topk
    git init -q -b main "$outside/ggml-topk"
    copy_checkout "$outside/ggml-topk"
    git -C "$outside/ggml-topk" add .
    git -C "$outside/ggml-topk" -c user.name=test -c user.email=test@localhost commit -qm test
}

# cmake_build SOURCE FOLDER OPTIONS...
cmake_build() {
    cmake -S "$1" -B "$2" --log-level=WARNING "${@:3}"
    cmake --build "$2"
}

# installed NAME OPTIONS...: installs the library, moves it to $outside/NAME, and uses it from CMake and pkg-config.
installed() {
    local prefix=$outside/$1 flags
    cmake_build . "$work/cmake" -DCMAKE_INSTALL_LIBDIR=lib -DGGML_TOPK_BACKEND=cpu -DBUILD_SHARED_LIBS=OFF "${@:2}"
    # `sudo make install` builds again, as a user who may have no Rust.
    [[ $(cmake --build "$work/cmake" 2>&1) != *Finished* ]] || fail "cargo ran though nothing had changed"
    cmake --install "$work/cmake" --prefix "$prefix-first"
    mv "$prefix-first" "$prefix"
    cmake_build tests/install "$prefix/found" -DCMAKE_PREFIX_PATH="$prefix"
    LD_LIBRARY_PATH=${runtimes:-} "$prefix/found/select"

    read -ra flags < <(PKG_CONFIG_PATH=$prefix/lib/pkgconfig pkg-config --cflags --libs ggml-topk)
    rustc --edition 2024 --crate-type staticlib --out-dir "$outside" tests/install/neighbour.rs
    cc tests/c/select.c -u NEIGHBOUR "$outside/libneighbour.a" "${flags[@]}" ${LDFLAGS:+"$LDFLAGS"} -o "$prefix/beside"
    LD_LIBRARY_PATH=$prefix/lib:${runtimes:-} "$prefix/beside" | grep -F "the neighbour caught Some(7)"

    local library=$prefix/lib/libggml-topk.a table=--extern-only
    [[ -e $library ]] || library=$prefix/lib/libggml-topk.so table=--dynamic
    nm $table --defined-only -j "$library" | grep -v -e '^$' -e ':$' | LC_ALL=C sort | diff tests/install/symbols.txt - ||
        fail "the $1 library's symbols are not those of tests/install/symbols.txt"
    ! readelf -d "$prefix/beside" "$library" | grep NEEDED |
        grep -vE '\[(ld-linux.*|lib(c|m|dl|pthread|gcc_s|stdc\+\+|cudart|amdhip64|ggml-topk))\.so' ||
        fail "ggml needs none of those libraries"
}

cmake_install() {
    go_outside
    installed static
    installed shared -DBUILD_SHARED_LIBS=ON
}

# The kernels must outlive the hiding of symbols, and a call with no card must reach the runtime.
cmake_gpus() {
    go_outside
    use_cuda 13.0
    local toolkit=$CACHE/cuda-13.0/targets/x86_64-linux
    use_rocm
    export CUDA_VISIBLE_DEVICES=""
    local runtimes=$toolkit/lib:$ROCM/lib
    installed cuda -DGGML_TOPK_BACKEND=cuda -DGGML_TOPK_ARCHITECTURES=75-real -DGGML_TOPK_SELECT=argsort \
        -DCUDAToolkit_ROOT="$toolkit" -DCUDAToolkit_NVCC_EXECUTABLE="$CUDACXX"
    "${CUDACXX%/*}/cuobjdump" --dump-elf-symbols "$outside/cuda/found/select" | grep -c topk_argsort
    # This HIP runtime needs the C++ library that came with it.
    LDFLAGS=-L$ROCM/lib installed hip -DGGML_TOPK_BACKEND=hip -DGGML_TOPK_ARCHITECTURES="gfx906;gfx1100" -DGGML_TOPK_SELECT=argsort
    scripts/amd-kernels "$outside/hip/found/select"
    rm -r "$work/cmake"
}

fetch_content() {
    go_outside
    cmake_build tests/install "$outside/fetched" -G Ninja -DREPOSITORY="$repository"
    "$outside/fetched/select"
}

cargo_install() {
    go_outside
    cd "$outside/ggml-topk" || exit
    cargo package --no-verify --target-dir "$outside/packed"
    tar -xzf "$outside"/packed/package/*.crate -C "$outside"
    cd "$outside" || exit
    for origin in "--git=$repository" "--path=$(echo "$outside"/ggml-topk-*)"; do
        cargo install --locked --root tools "$origin"
        tools/bin/ggml-topk check --quick --filter resident
        cargo new -q --vcs none user
        echo 'fn main() {
            let mut best = [0];
            ggml_topk::TopK::new(1, 3, 1).select(&[1f32, 9.0, 2.0], None, &mut best, None).unwrap();
            assert_eq!(best, [1]);
        }' >user/src/main.rs
        (cd user && cargo add ggml-topk --no-default-features "$origin" && cargo run)
        rm -r tools user
    done
}
