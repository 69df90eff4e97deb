# Follows hooks.txt. `outcome` is empty for as long as the current feature fits.

function add_features(   lines, count, n, verb, rest) {
    read_fingerprints()
    count = split(contents(ENVIRON["PATCHES"] "/hooks.txt"), lines, "\n")
    for (n = 1; n <= count; n++) {
        rest = lines[n]
        if (rest ~ /^ *(#|$)/) continue
        sub(/^ +/, "", rest)
        verb = head(rest, " ")
        rest = tail(rest, " ")
        if (verb == "feature") {
            end_feature()
            feature = head(rest, ": ")
            purpose = tail(rest, ": ")
        } else if (verb == "cost") {
            cost = rest
        } else if (!outcome) {
            outcome = follow(verb, rest)
        }
    }
    end_feature()
    if (changed_features) table = table "A feature that is compared runs beside llama.cpp's own code at first and now and then, and gives way\nto it at the first difference. The log then says so.\n"
    if (any_left_out) table = table "The rest works. To regain what is left out, update ggml-topk and apply it again, or use an earlier llama.cpp.\n"
    printf "%s", table > (stage "/table")
    print "set(GGML_TOPK_FEATURES" features_in ")\nset(GGML_TOPK_HOOKED" hooked_in ")\nset(GGML_TOPK_GLUE" glue_in ")" > (stage "/features.cmake")
    printf "%s#define GGML_TOPK_CHANGED_FEATURES \"%s \"\n", macros, changed_features > (stage "/features.h")
    if (outcomes["build"] != "in") failure = failure "The build is " outcomes["build"] "\n"
    else if (outcomes["cpu"] != "in" && outcomes["gpu"] != "in") failure = failure table "No op fits this tree, which may be a fork of ggml that ggml-topk does not serve.\n"
}

function end_feature(   n, macro) {
    if (!feature) return
    if (outcome ~ /^left out/ && since && ggml_version() < version_number(since)) outcome = "not applicable: this ggml is older than " since
    outcomes[feature] = outcome ? outcome : "in"
    macro = toupper(feature)
    gsub(/-/, "_", macro)
    macros = macros "#define GGML_TOPK_HAS_" macro (outcome ? " 0\n" : " 1\n")
    if (!outcome) {
        for (n = 1; n <= pending; n++) before[pending_at[n]] = before[pending_at[n]] pending_text[n]
        for (n = 1; n <= pending; n++) hooked_in = hooked_in " " head(pending_at[n], SUBSEP)
        glue_in = glue_in glue
        features_in = features_in " " feature
        changed_features = changed_features (change ? " " feature : "")
        outcome = change ? "in, and compared: " change : "in"
    }
    table = table sprintf("  %-16s  %-42s  %s\n", feature, purpose, outcome)
    if (outcome ~ /^left out/) {
        table = table sprintf("  %-16s  %-42s  so %s\n", "", "", cost)
        printf "" > (stage "/partial")
        any_left_out = 1
    }
    outcome = change = cost = since = compares = callees = header = glue = ""
    pending = 0
}

function version_number(text) { return head(text, ".") * 1000 + tail(text, ".") }

function ggml_version(   text) {
    text = exists("ggml/CMakeLists.txt") ? text_of("ggml/CMakeLists.txt") : ""
    # A tree that does not say is taken for a new one.
    if (text !~ /GGML_VERSION_MINOR [0-9]/) return 1e9
    return head(tail(text, "GGML_VERSION_MAJOR "), ")") * 1000 + head(tail(text, "GGML_VERSION_MINOR "), ")")
}

function misfit(reason) { return "left out: " file " " reason }

# Follows one line of hooks.txt, and returns the outcome if that line settles it.
function follow(verb, rest,   words, count, n, text) {
    count = split(rest, words, " ")
    if (verb == "where") {
        if (!exists(rest)) return "not applicable: there is no " rest
    } else if (verb == "since") {
        since = rest
    } else if (verb == "requires") {
        if (outcomes[rest] ~ /^not/) return outcomes[rest]
        if (outcomes[rest] != "in") return "left out: it needs " rest
    } else if (verb == "file") {
        if (!exists(file = rest)) return misfit("is missing")
    } else if (verb == "needs") {
        text = code_of(file)
        for (n = 1; n <= count; n++) if (text !~ ("[^A-Za-z0-9_]" words[n] "[^A-Za-z0-9_]")) return misfit("has no " words[n])
    } else if (verb == "compares") {
        compares = 1
    } else if (verb == "calls") {
        callees = rest
    } else if (verb == "replaces") {
        for (n = 1; n <= count && !change; n++) if (has_changed(words[n])) change = words[n] ", or something that it calls, has changed"
        if (change && !compares) return "left out: " change
    } else if (verb == "compile") {
        glue = " " rest
    } else if (verb == "include") {
        header = "glue/" rest
    } else if (verb == "append") {
        gsub(/ \| /, "\n", rest)
        insert(size[file], rest)
    } else if (verb == "start" || verb == "end" || verb == "shadow") {
        code_of(file)
        return (text = find_function(head(rest, ": "))) ? misfit(text) : add_hook(verb, head(rest, ": "), tail(rest, ": "))
    } else {
        failure = failure "hooks.txt has an unknown word: " verb "\n"
    }
    return ""
}
