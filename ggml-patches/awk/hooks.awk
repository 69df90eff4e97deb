# Puts hooks into the current `file`. A function is found by name, and its extent by its indentation.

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

function code(n) { return clean[file, n] }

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
    if (match(statement, / ->( |$)/)) {
        type = substr(statement, RSTART + 3)
        statement = "if (" (type ~ /topk/ ? "auto topk = " : "") substr(statement, 1, RSTART - 1) ") { return" type "; }"
    } else {
        statement = (place == "shadow" ? "const auto " : "") statement ";"
    }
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
    at = place == "end" ? closing : opening + 1
    for (n = body; place == "end" && n < closing; n++) if (code(n) ~ ("^" indent(body) "return[ ;]")) at = n
    insert(at, indent(body) statement)
    return ""
}
