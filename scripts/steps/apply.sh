# shellcheck shell=bash disable=SC2154  # scripts/test sets the folders
# ggml-patches/apply, on published trees and on trees that have changed since.

# Changes of meaning, as FILE|SCRIPT for sed|OUTCOME. The step llama_changed builds them too.
CHANGES=(
    'src/llama-kv-cache.cpp|s/if (p0 > p1) {/if (p0 > p1 + 1) {/|~quick-masks'
    'src/llama-graph.cpp|s/j < n_visible ?/j < n_visible - 1 ?/|~quick-masks'
    'src/llama-memory-hybrid-idx.cpp|s/rep = sq.cells.j + kpool - 1./rep = sq.cells[j]/|~pools'
    'src/llama-kv-cache-msa.cpp|s/if (p0 > p1) {/if (p0 > p1 + 1) {/|~blocks'
    'src/llama-sampler.cpp|s/float(count) \* ctx->penalty_freq/float(count*count) * ctx->penalty_freq/|~sampler -backend-sampler'
    'common/sampling.cpp|/apply reasoning budget first/a for (size_t i = 1; i < cur_p.size; i += 2) { cur_p.data[i].logit = -INFINITY; }|~tools-sampler'
)

# sources FROM NAME: the parts of a tree that have hooks, in $work/NAME. They are quick to copy and to compare.
sources() {
    rm -rf "${work:?}/$2" && mkdir -p "$work/$2"
    (cd "$1" && cp -a --parents -t "$work/$2" CMakeLists.txt cmake common/*.* include src tools/{server,llama-bench}/*.* \
        ggml/{CMakeLists.txt,cmake,include} ggml/src/{*.*,ggml-{cpu,cuda,rpc}/*.*})
}

# fresh: sets `pristine` and `changed` to two copies of the newest tree.
fresh() {
    pristine=$work/pristine changed="$work/a checkout"
    sources "$LLAMA" pristine
    copy "$pristine" "a checkout"
}

# round_trip TREE: every feature goes in, a second run changes nothing, and undoing restores each byte.
round_trip() {
    copy "$1" before
    ggml-patches/apply --check "$1" >/dev/null
    diff -r "$work/before" "$1"
    [[ $(ggml-patches/apply --strict "$1") == "$1 is patched: configure"* ]]
    touch "$work/stamp"
    ggml-patches/apply "$1" >/dev/null
    [[ ! $(find "$1" -type f -newer "$work/stamp") ]] || fail "a second run touched files"
    for _ in 1 2; do ggml-patches/apply --undo "$1" >/dev/null; done
    diff -r "$work/before" "$1"
}

applies_to_releases() {
    for version in "${!TREES[@]}"; do
        need_tree "$version"
        ggml-patches/apply --check "$tree" >"$work/table"
        ! grep -v -E ' in$|^  (scores|sparse-attention|slices|graph-log) .* older than 0.16|^  (shift|quick-masks|pools|blocks|host-cache|overlap|grammar-prefixes|check) .* older than|^  (n-probs|bench-log|check) .* no tools/' "$work/table" ||
            fail "$version lacks a feature"
    done
    ggml-patches/apply --check "$LLAMA" | { ! grep -v ' in$'; } || fail "the newest release lacks a feature"
    fresh
    round_trip "$(realpath --relative-to . "$changed")"
    round_trip "$changed/ggml"
    # As git on Windows checks it out, and with no newline at the end of a file.
    find "$changed" -type f -exec sed -i 's/$/\r/' {} +
    truncate -s -2 "$changed/CMakeLists.txt"
    round_trip "$changed"
    ggml-patches/apply "$changed" >/dev/null
    ! grep -v $'\r$' "$changed/src/llama-sampler.cpp" || fail "a hook has other line endings than its file"
}

applies_after_edits() {
    fresh
    sed -i '1a #include <mutex>' "$changed/tools/server/server-context.cpp"
    sed -i 's/n_top_k/n_picks/g' "$changed/src/models/hy-v4.cpp"
    sed -i '1a set(GGML_TOPK ON)' "$changed/CMakeLists.txt"
    echo "# a comment" >>"$changed/ggml/src/CMakeLists.txt"
    sed -i 's/^bool ggml_cpu_extra_compute_forward(.*/bool\nggml_cpu_extra_compute_forward(\n    ggml_tensor * node, \/\/ (new)\n    ggml_compute_params * job)\n{/' \
        "$changed/ggml/src/ggml-cpu/traits.cpp"
    # Comments and formatting are no change of meaning.
    sed -i 's|if (p0 > p1) {|if( p0>p1 )  /* a "{" */\n{ // }|' "$changed/src/llama-kv-cache.cpp"
    sed -i 's|^    *||; s|// Compute the cumulative|/* two\nlines ; */ //|' "$changed/ggml/src/ggml-cpu/ops.cpp"
    sed -i 's|// Compute the cumulative|/* two\nlines ; */ //|; s|float(count) \* ctx|float(count)*\nctx|' "$changed/src/llama-sampler.cpp"
    # Nor is a change to a function that the glue does not replace.
    sed -i 's/ctx->tau/ctx->tau*2/' "$changed/src/llama-sampler.cpp"
    round_trip "$changed"
    ggml-patches/apply "$changed" | tail -n +2 | { ! grep -v ' in$'; } || fail "an edit without meaning was taken for a change"
    grep -q 'ggml_topk_cpu_compute(job, node)' "$changed/ggml/src/ggml-cpu/traits.cpp"
}

# left_out FEATURE FILE SCRIPT REASON HOOK: after that edit by sed, this feature alone is left out, with that hook too.
left_out() {
    fresh
    sed -i "$3" "$changed/$2" "$pristine/$2"
    expect_failure "left out: $2 $4" ggml-patches/apply --check "$changed"
    expect_failure "  so $(sed -n "/^feature $1:/,/^$/s/^ *cost //p" ggml-patches/hooks.txt)" ggml-patches/apply --check "$changed"
    expect_failure "Nothing was changed" ggml-patches/apply --strict "$changed"
    diff -r "$pristine" "$changed"
    [[ $(ggml-patches/apply "$changed" | awk '/left out:/ { print $1 }') == "$1" ]] || fail "not only $1 was left out"
    ! grep -r "$5" "$changed"/{common,src,tools} || fail "a part of $1 went in"
    grep -q "$5" ggml-patches/hooks.txt
}

leaves_out_what_does_not_fit() {
    left_out n-probs tools/server/server-context.cpp s/populate_token_probs/fill_probs/ "has no function populate_token_probs" \
        llama_topk_probabilities_or
    left_out backend-sampler src/llama-context.cpp s/candidates_count/n_candidates/g "has no sampling.candidates_count" \
        llama_topk_backend_apply
    left_out quick-masks src/llama-kv-cells.h 's/seq_bits/bits_of_seq/g; 1i // was seq_bits' "has no seq_bits" llama_topk_fill_causal_mask

    sed -i '/^#endif .. ggml-topk: end/d' "$changed/src/llama-model.cpp"
    expect_failure "src/llama-model.cpp holds a hook that was edited" ggml-patches/apply --undo "$changed"
    expect_failure "holds neither llama.cpp nor ggml" ggml-patches/apply "$changed/src"
    expect_failure "usage:" ggml-patches/apply --undo "$changed" --build
}

# notices FILE SCRIPT OUTCOME: after that edit by sed, these features are compared (~) or left out (-), and no others.
notices() {
    local outcome
    fresh
    sed -i "$2" "$changed/$1"
    outcome=$(ggml-patches/apply "$changed" | awk '/left out:/ { print "-" $1 } /in, and compared:/ { print "~" $1 }' | xargs)
    [[ $outcome == "$3" ]] || fail "after $2 in $1, the outcome is \"$outcome\" and not \"$3\""
}

notices_changes() {
    for change in "${CHANGES[@]}"; do
        IFS='|' read -r file script outcome <<<"$change"
        notices "$file" "$script" "$outcome"
    done
    # In what a replaced function calls: a method in a header, a function, and a functor.
    notices src/llama-kv-cells.h 's/(y > oy)/(y >= oy)/' "~quick-masks"
    notices src/llama-sampler.cpp 's/constexpr int   nbuckets     = 128/constexpr int nbuckets = 64/' "~sampler -backend-sampler"
    notices ggml/src/ggml-cpu/ops.cpp '/^struct cmp_top_k/,/^};/s/ > / < /' "-top-k ~sparse-attention"
    notices ggml/src/ggml-cpu/ops.cpp 's/ggml_compute_forward_top_k_mask/ggml_compute_forward_picks/' "~sparse-attention"
    notices src/llama-sampler.cpp 's/penalty_freq/frequency/g; 1i /* was penalty_freq */' "-sampler -tools-sampler -grammar-prefixes -backend-sampler"

    # A fork in which no op fits.
    fresh
    sed -i 's/GGML_OP_TOP_K\b/GGML_OP_ARGSORT_THRESH/' "$changed/ggml/include/ggml.h" "$pristine/ggml/include/ggml.h"
    expect_failure "No op fits this tree" ggml-patches/apply "$changed"
    diff -r "$pristine" "$changed"
}

# pull_over PATCHER SCRIPT FILE: patches a clone, pulls that edit by sed over the hooks, then updates and undoes it.
pull_over() {
    local git=(git -c user.name=test -c user.email=test@localhost -c advice.mergeConflict=false)
    fresh
    "${git[@]}" -C "$pristine" init -q
    "${git[@]}" -C "$pristine" add .
    "${git[@]}" -C "$pristine" commit -qm first
    rm -r "$changed"
    git clone -q "$pristine" "$changed"
    "$1" "$changed" >/dev/null
    sed -i "$2" "$pristine/$3"
    "${git[@]}" -C "$pristine" commit -qam second
    "${git[@]}" -C "$changed" pull -q --autostash &>"$work/pull.log"

    copy "$changed" undone
    ggml-patches/apply --undo "$work/undone" >/dev/null
    [[ ! $(git -C "$work/undone" status --porcelain) ]] || fail "undoing left changes"
    ggml-patches/apply --strict "$changed" >/dev/null
    ggml-patches/apply "$pristine" >/dev/null
    diff -r -x .git "$pristine" "$changed"
    [[ ! $(git -C "$changed" ls-files --unmerged) ]] || fail "a conflict is left"
}

updates() {
    pull_over ggml-patches/apply '1i // a comment' tools/server/server-context.cpp
    pull_over ggml-patches/apply '/^llama_token llama_sampler_sample(/a // a comment' src/llama-sampler.cpp
    grep -q conflict "$work/pull.log" || fail "that pull should have met a hook"
}

# What version 2 did to a tree: its hooks, and a copy of the library with other files.
patch_as_version_2() {
    patch -s -p1 -d "$1" <tests/ggml/version-2.diff
    mkdir -p "$1/ggml/src/ggml-topk/ggml-patches/glue"
    touch "$1/ggml/src/ggml-topk/ggml-patches/"{hooks.awk,glue/topk-uploads.h}
}

# tests/ggml/version-1 has that version's `apply` and its patches, unchanged.
upgrades() {
    pull_over patch_as_version_2 '/^llama_token llama_sampler_sample(/a // a comment' src/llama-sampler.cpp
    grep -q conflict "$work/pull.log" || fail "that pull should have met a hook"

    local old=$work/version-1
    rm -rf "$old" && mkdir "$old"
    cp -a tests/ggml/version-1 "$old/ggml-patches"
    pull_over "$old/ggml-patches/apply" '1i // a comment' tools/server/server-context.cpp
    pull_over "$old/ggml-patches/apply" '1a #include <mutex>' tools/server/server-context.cpp
    grep -q conflict "$work/pull.log" || fail "that pull should have met a hook"

    # In an older tree it patched ggml alone. Once its own folder is updated, CMake must say what to do.
    need_tree "$OLDEST"
    copy "$tree/ggml" old-ggml
    "$old/ggml-patches/apply" "$work/old-ggml" >/dev/null
    cp -a ggml-patches "$old"
    rm -rf "$work/old-build"
    expect_failure "An earlier ggml-topk patched this tree" configure "$work/old-ggml" old-build
    ggml-patches/apply --undo "$work/old-ggml" >/dev/null
    diff -r "$tree/ggml" "$work/old-ggml"
}

apply() {
    use_upstream
    for part in applies_to_releases applies_after_edits leaves_out_what_does_not_fit notices_changes updates upgrades; do
        echo "$part"
        $part
    done
}

# The one command, on a tree that is then moved away from a library that is gone.
apply_build() {
    use_upstream
    copy_checkout "$work/gone"
    copy "$LLAMA" whole
    "$work/gone/ggml-patches/apply" "$work/whole" >/dev/null
    rm -rf "$work"/{gone,moved}
    mv "$work/whole" "$work/moved"
    "$work/moved/ggml/src/ggml-topk/ggml-patches/apply" "$work/moved" --build -G Ninja -DCMAKE_BUILD_TYPE=None \
        -DLLAMA_BUILD_{COMMON,TESTS,TOOLS,EXAMPLES,SERVER,APP}=OFF -DBUILD_SHARED_LIBS=OFF | grep 'ggml-topk [0-9f]\|is patched'
    nm "$work/moved/build/src/libllama.a" | grep 'U .*llama_topk_rewrite_graph' || fail "libllama has no hooks"
}
