# shellcheck shell=bash disable=SC2034,SC2154  # scripts/test sets `root`, and the steps use what is set here
# What the steps share.

# Sets `work`, where steps keep their files, and the environment of every step that builds.
use_checkout() {
    cd "$root" || exit
    need_system
    CARGO_TARGET_DIR=$(realpath -m "${CARGO_TARGET_DIR:-target}")
    work=$CARGO_TARGET_DIR/checks logs=$CARGO_TARGET_DIR/checks
    export CARGO_TARGET_DIR CARGO_PROFILE_DEV_DEBUG=false CARGO_PROFILE_DEV_INCREMENTAL=true
    export GGML_TOPK_WERROR=1
    strict=(-Wall -Wextra -Wpedantic -Werror -I"$root/include")
}

# need_for_both_lanes SUITE: what two lanes would race to install, or sudo may ask for a password to install.
need_for_both_lanes() {
    need_aarch64
    need_llama
    need_python
    if command -v micromamba >/dev/null || [[ $1 ]]; then
        need_cuda 13.0
        need_rocm
    fi
    [[ $1 != release ]] || need_wine
}

# For the second lane, whose Rust has little to do.
unoptimised() {
    export CARGO_TARGET_DIR=$work/cargo CARGO_PROFILE_DEV_OPT_LEVEL=0 CARGO_PROFILE_RELEASE_OPT_LEVEL=0
}

# copy_checkout FOLDER: the tracked files alone. Their times and `target` are kept, so a second run compiles little.
copy_checkout() {
    mkdir -p "$1"
    find "$1" -mindepth 1 -maxdepth 1 ! -name target ! -name .git -exec rm -rf {} +
    git ls-files -z | xargs -0 cp -p --parents -t "$1"
}

# expect_failure MESSAGE COMMAND...
expect_failure() {
    local output
    ! output=$("${@:2}" 2>&1) || fail "this should have failed: ${*:2}"
    [[ $output == *"$1"* ]] || fail "${*:2} should have said \"$1\", and said: $output"
}

# serve LOG COMMAND...: starts a server on a free loopback port, waits until it listens, and sets `address`.
# It stops when the step ends.
serve() {
    local port
    port=$(python3 -c 'import socket; s = socket.socket(); s.bind(("127.0.0.1", 0)); print(s.getsockname()[1])')
    "${@:2}" --host 127.0.0.1 --port "$port" >"$1" 2>&1 &
    servers+=($!) address=127.0.0.1:$port
    trap 'kill "${servers[@]}" 2>/dev/null || true' EXIT
    for _ in {1..300}; do
        (: <"/dev/tcp/127.0.0.1/$port") 2>/dev/null && return
        kill -0 $! 2>/dev/null || break
        sleep 0.1
    done
    fail "$2 did not start: $(<"$1")"
}
