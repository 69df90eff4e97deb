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
    undo_version_1(name)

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

# Sets clean[name, n] to each line without its comments. A literal becomes \002 and its hash. Returns the whole text
# in that form.
function code_of(name,   n, rest, kept, literal, in_comment, part) {
    if (name in whole_code) return whole_code[name]
    for (n = 1; n <= size[name]; n++) {
        rest = (in_comment ? "/*" : "") bare(line[name, n])
        for (kept = in_comment = ""; match(rest, /\/[\/*]|"([^"\\]|\\.)*"|'([^'\\]|\\.[0-9a-fA-F]*)'/);) {
            kept = kept substr(rest, 1, RSTART - 1)
            literal = substr(rest, RSTART, RLENGTH)
            rest = substr(rest, RSTART + RLENGTH)
            if (literal == "//") {
                rest = ""
            } else if (literal == "/*") {
                in_comment = !index(rest, "*/")
                rest = in_comment ? "" : " " tail(rest, "*/")
            } else {
                kept = kept "\002" number_of(literal)
            }
        }
        kept = kept rest
        sub(/[ \t]+$/, "", kept)
        part = part (clean[name, n] = kept) "\n"
        if (n % 100 == 0) { whole_code[name] = whole_code[name] part; part = "" }
    }
    return whole_code[name] = whole_code[name] part
}
