# Works out the new text of a checkout's files, for `apply`. It first takes out all hooks, of any version, and then
# adds those of hooks.txt. It writes only to STAGE:
#
#   changed, 1, 2, ...   "NUMBER PATH" for each file that differs, and the new texts
#   table, partial       each feature's outcome, and a file that exists if one was left out
#   features.cmake       the features that are in
#
# With MODE=strip it prints STAGE/stashed, which is a version of FILE, without its hooks.
# Files are named by their paths in llama.cpp. This is POSIX awk, where a function's last parameters are its locals.

BEGIN {
    RS = "\001"  # no source has this byte, so one read gives a whole file
    OPEN = "ggml-topk: begin"
    CLOSE = "ggml-topk: end"
    mode = ENVIRON["MODE"]
    stage = ENVIRON["STAGE"]
    read_released()
    if (mode == "strip") {
        load(ENVIRON["FILE"], stage "/stashed")
        printf "%s", text_of(ENVIRON["FILE"])
        exit
    }

    count = split(contents(stage "/hooked"), hooked, "\n")
    for (number = 1; number < count; number++) exists(hooked[number])
    if (mode != "undo") add_features()
    if (failure) {
        printf "%s", failure > "/dev/stderr"
        exit 1
    }

    printf "" > (stage "/changed")
    for (name in size) {
        if ((text = text_of(name)) == contents(path_of(name))) continue
        printf "%s", text > (stage "/" ++number)
        close(stage "/" number)
        print number, path_of(name) > (stage "/changed")
    }
}

# Files: line[name, 1..size[name]], with the hooks to add in before[name, n].

function contents(path,   text) {
    if ((getline text < path) <= 0) text = ""
    close(path)
    return text
}

function path_of(name) { return name ~ /^ggml\// ? ENVIRON["GGML"] substr(name, 5) : ENVIRON["CHECKOUT"] "/" name }

function exists(name) { return name in size || load(name, stage "/upstream/" name) || load(name, path_of(name)) }

function load(name, path,   text, lines, count, n, inside) {
    if ((text = contents(path)) == "") return 0
    count = split(text, lines, "\n")
    ending[name] = lines[1] ~ /\r$/ ? "\r" : ""
    size[name] = 0
    for (n = 1; n <= count; n++) {
        if (index(lines[n], OPEN) && inside++) break
        if (!inside) line[name, ++size[name]] = lines[n]
        if (index(lines[n], CLOSE)) inside = 0
    }
    undo_released(name)

    if (text ~ /\n<<<<<<< /) {
        failure = failure name " has a merge conflict: resolve it first.\n"
    } else if (inside || text_of(name) ~ /GGML_USE_TOPK|GGML_TOPK_LIBRARY|build_scores_top_k|\/ggml-topk\.cmake/) {
        failure = failure name " holds a hook that was edited: take it out, or restore the file with `git checkout`.\n"
    }
    return 1
}

function text_of(name,   n, text, part) {
    for (n = 1; n <= size[name]; n++) {
        part = part before[name, n] line[name, n] (n < size[name] ? "\n" : "")
        # Joining a few lines at a time keeps a long file quick.
        if (n % 100 == 0) { text = text part; part = "" }
    }
    return text part
}

function bare(text) {
    sub(/\r$/, "", text)
    return text
}

# The first version's patches: each change is a run of added lines, and the line that they replaced, if any.

function read_released(   lines, count, n, name) {
    count = split(contents(ENVIRON["PATCHES"] "/released.diff"), lines, "\n")
    for (n = 1; n <= count; n++) {
        if (lines[n] ~ /^file /) name = substr(lines[n], 6)
        if (lines[n] == "@@") run_file[++runs] = name
        if (lines[n] ~ /^-/) run_old[runs] = substr(lines[n], 2)
        if (lines[n] ~ /^\+/) run_new[runs, ++run_size[runs]] = substr(lines[n], 2)
    }
}

function undo_released(name,   run, at, n, gone) {
    for (run = 1; run <= runs; run++) {
        if (run_file[run] != name) continue
        for (at = 1; at <= size[name] && !is_run(name, at, run); at++);
        if (at > size[name]) continue
        gone = run_size[run]
        if (run in run_old) {
            line[name, at++] = run_old[run] ending[name]
            gone--
        }
        size[name] -= gone
        for (n = at; n <= size[name]; n++) line[name, n] = line[name, n + gone]
    }
}

function is_run(name, at, run,   n) {
    for (n = 1; n <= run_size[run]; n++) {
        if (at + n - 1 > size[name] || bare(line[name, at + n - 1]) != run_new[run, n]) return 0
    }
    return 1
}

# Features. `outcome` is empty for as long as the current one fits.

function add_features(   lines, count, n, verb, rest) {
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
        } else if (!outcome) {
            outcome = follow(verb, rest)
        }
    }
    end_feature()
    printf "%s", table > (stage "/table")
    print "set(GGML_TOPK_FEATURES" features_in ")" > (stage "/features.cmake")
    if (outcomes["build"] != "in") failure = failure "The build is " outcomes["build"] "\n"
}

function head(text, separator) { return index(text, separator) ? substr(text, 1, index(text, separator) - 1) : text }
function tail(text, separator) { return index(text, separator) ? substr(text, index(text, separator) + length(separator)) : "" }

function end_feature(   n) {
    if (!feature) return
    if (!outcome) {
        for (n = 1; n <= pending; n++) before[pending_at[n]] = before[pending_at[n]] pending_text[n]
        features_in = features_in " " feature
        outcome = "in"
    }
    if (outcome ~ /^left out/) printf "" > (stage "/partial")
    table = table sprintf("  %-16s  %-45s  %s\n", feature, purpose, outcome)
    outcomes[feature] = outcome
    outcome = ""
    pending = 0
}

function misfit(reason) { return "left out: " file " " reason }

# Follows one line of hooks.txt, and returns the outcome if that line settles it.
function follow(verb, rest,   words, count, n, text) {
    count = split(rest, words, " ")
    if (verb == "where") {
        if (!exists(words[1])) return "not applicable: there is no " words[1]
        if (count > 1 && !index(text_of(words[1]), words[2])) return "not applicable: there is no " words[2]
    } else if (verb == "requires") {
        if (outcomes[rest] ~ /^not/) return outcomes[rest]
        if (outcomes[rest] != "in") return "left out: it needs " rest
    } else if (verb == "file") {
        if (!exists(file = rest)) return misfit("is missing")
    } else if (verb == "needs") {
        text = text_of(file)
        for (n = 1; n <= count; n++) if (text !~ ("[^A-Za-z0-9_]" words[n] "[^A-Za-z0-9_]")) return misfit("has no " words[n])
    } else if (verb == "include") {
        header = rest
    } else if (verb == "append") {
        gsub(/ \| /, "\n", rest)
        insert(size[file], rest)
    } else if (verb == "member") {
        if (!find_struct(head(rest, ": "))) return misfit("has no struct " head(rest, ": "))
        return add_hook("start", head(rest, ": "), tail(rest, ": "))
    } else if (verb == "start" || verb == "end" || verb == "only") {
        if ((text = find_function(head(rest, ": ")))) return misfit(text)
        return verb == "only" ? check_calls(head(rest, ": "), tail(rest, ": ")) : add_hook(verb, head(rest, ": "), tail(rest, ": "))
    } else {
        failure = failure "hooks.txt has an unknown word: " verb "\n"
    }
    return ""
}

# Queues `text` to go before line `at` of the current file, between the marks by which it is found again.
function insert(at, text) {
    text = file ~ /\.(txt|cmake|in)$/ ? "# " OPEN "\n" text "\n# " CLOSE "\n" \
                                      : "#ifdef GGML_USE_TOPK // " OPEN "\n" text "\n#endif // " CLOSE "\n"
    gsub(/\n/, ending[file] "\n", text)
    # To append to a file that lacks its last newline, add an empty line to go before, and no newline after the hook.
    if (at == size[file] && line[file, at] != "") {
        line[file, at = ++size[file]] = ""
        sub(/\n$/, "", text)
    }
    pending_at[++pending] = file SUBSEP at
    pending_text[pending] = text
}

# Functions. They are found by name, and their extent by its indentation.

function code(n,   text) {
    text = bare(line[file, n])
    gsub(/\/\*([^*]|\*[^\/])*\*\/|\/\/.*/, "", text)
    sub(/[ \t]+$/, "", text)
    return text
}

function indent(n) {
    match(line[file, n], /^[ \t]*/)
    return substr(line[file, n], 1, RLENGTH)
}

# Sets the lines `signature`, `opening` and `closing`, and `parameters`. Or returns why it cannot.
function find_function(name,   n, last, text, found) {
    for (n = 1; n <= size[file]; n++) {
        if (!index(line[file, n], name) || code(n) !~ ("^([A-Za-z0-9_:<>,*& \t]*[ \t*&])?" name " *\\(")) continue
        text = code(last = n)
        while (text !~ /[{;]/ && last < size[file]) text = text " " code(++last)
        if (text !~ /\)[a-z \t]*[{]$/ || text ~ /;/) continue
        found++
        signature = n
        opening = last
        parameters = tail(text, "(")
        sub(/\)[^)]*$/, "", parameters)
    }
    if (found != 1) return found ? "defines " name " more than once" : "has no function " name
    for (closing = opening + 1; closing <= size[file]; closing++) if (code(closing) == indent(signature) "}") return ""
    return "has no end to " name
}

# Sets the lines `signature`, `opening` and `closing`, if there is such a struct.
function find_struct(name) {
    for (opening = 1; opening <= size[file]; opening++) if (index(line[file, opening], name) && code(opening) == "struct " name " {") break
    for (closing = signature = opening; closing <= size[file]; closing++) if (code(closing) == "};") return 1
    return 0
}

# The name of the only parameter of that type, or "".
function parameter_of(type,   list, count, n, found) {
    count = split(parameters, list, ",")
    for (n = 1; n <= count; n++) {
        sub(/[ \t]*(=.*)?$/, "", list[n])
        if ((" " list[n]) !~ ("[ \t]" type "[ \t*&]+[A-Za-z_][A-Za-z0-9_]*$")) continue
        if (found) return ""
        sub(/.*[ \t*&]/, "", list[n])
        found = list[n]
    }
    return found
}

function add_hook(place, name, statement,   type, at, n, body) {
    while (match(statement, /<<[a-z0-9_]+>>/)) {
        type = substr(statement, RSTART + 2, RLENGTH - 4)
        if (!parameter_of(type)) return misfit("has no single " type " among the parameters of " name)
        gsub("<<" type ">>", parameter_of(type), statement)
    }

    # The header goes above the declaration that holds the function, and above that declaration's comment.
    for (at = signature; at > 1 && (line[file, at] !~ /^[A-Za-z]/ || code(at) ~ /:$/); at--);
    while (at > 1 && bare(line[file, at - 1]) != "" && code(at - 1) !~ /^#|[;{}]$/) at--
    if (header) insert(at, "#include \"" header "\"")

    for (body = opening + 1; body < closing && code(body) ~ /^(#|$)/; body++);
    at = place == "start" ? opening + 1 : closing
    for (n = body; place == "end" && n < closing; n++) if (code(n) ~ ("^" indent(body) "return[ ;]")) at = n
    insert(at, indent(body) statement)
    return ""
}

function check_calls(name, rest,   callee, n) {
    callee = head(rest, " ")
    for (n = opening; n < closing; n++) {
        if (index(code(n), callee "(") && code(n) !~ (callee "\\( *(" tail(rest, " ") ") *,")) return misfit("has a new " callee " in " name)
    }
    return ""
}
