# A function's fingerprint is a hash of its tokens, and of those of every function, macro and constant that it reaches
# in the given files. Names are not resolved: `a.size()` reaches every function there that is called size.

function read_fingerprints(   lines, count, n) {
    count = split(contents(ENVIRON["PATCHES"] "/fingerprints.txt"), lines, "\n")
    for (n = 1; n <= count; n++) known[head(lines[n], " ")] = lines[n] " "
}

function has_changed(name,   files, count, n, fingerprint) {
    count = split(file " " callees, files, " ")
    for (n = 1; n <= count; n++) if (exists(files[n])) index_file(files[n])
    split("", reached)
    low = high = 0
    digest(name, files, count)
    # Older releases lack some functions. In a later one, a missing function was renamed.
    fingerprint = (file, name) in definition ? sprintf("%06x%06x", low, high) : "missing-in-" int(ggml_version() / 1000)
    if (mode == "fingerprints") print name, fingerprint
    return mode != "fingerprints" && !index(known[name], " " fingerprint " ")
}

function number_of(word,   n, sum) {
    if (word in numbers) return numbers[word]
    if (!("a" in byte)) for (n = 1; n < 256; n++) byte[sprintf("%c", n)] = n
    for (n = 1; n <= length(word); n++) sum = (sum * 257 + byte[substr(word, n, 1)]) % 268435399
    return numbers[word] = sum
}

function tokenise(text, tokens) {
    gsub(/[^A-Za-z0-9_ \t]/, " & ", text)
    return split(text, tokens, " ")
}

function digest(name, files, file_count,   f, tokens, count, n) {
    if (reached[name]++) return
    for (f = 1; f <= file_count; f++) {
        count = (files[f], name) in definition ? tokenise(definition[files[f], name], tokens) : 0
        for (n = 1; n <= count; n++) {
            low = (low * 31337 + number_of(tokens[n])) % 16777213
            high = (high * 65599 + number_of(tokens[n])) % 16777199
            if (tokens[n] in is_value || (tokens[n] in is_function && tokens[n + 1] ~ /^[(<{,)]$/)) digest(tokens[n], files, file_count)
        }
    }
}

function define(source, name, text, kind,   last) {
    definition[source, name] = definition[source, name] " " text
    last = name
    if (sub(/.*::/, "", last)) definition[source, last] = definition[source, last] " " text
    if (kind == "function") is_function[last]; else is_value[last]
}

# Cuts a file into declarations at its semicolons and braces. The braces of a namespace or a class hold more of them.
function index_file(source,   n, rest, item, depth, mark, name, scope) {
    if (indexed[source]++) return
    code_of(source)
    for (n = 1; n <= size[source]; n++) {
        for (rest = clean[source, n]; sub(/\\$/, "", rest) && n < size[source];) rest = rest " " clean[source, ++n]
        if (rest ~ /^[ \t]*#/) {
            if (sub(/^[ \t]*#[ \t]*define[ \t]+/, "", rest) && match(rest, /^[A-Za-z0-9_]+/)) define(source, substr(rest, 1, RLENGTH), rest, "value")
            item = item (depth ? " " rest : "")
            continue
        }
        for (item = item " "; depth ? match(rest, /[{}]/) : match(rest, /[{};]/);) {
            mark = substr(rest, RSTART, 1)
            item = item substr(rest, 1, RSTART)
            rest = substr(rest, RSTART + 1)
            if (mark == "{" && !depth) {
                name = function_name(item)
                if (!name && item !~ /=|enum/ && match(item, /(namespace|class|struct|extern)[ \t]+[A-Za-z0-9_]*/)) {
                    scope = tail(substr(item, RSTART, RLENGTH), " ")
                    item = ""
                    continue
                }
            }
            depth += (mark == "{") - (mark == "}" && depth)
            if (depth) continue
            if (name) define(source, name == "operator" ? scope : name, item, "function")
            else if (match(item, /const(expr)?[ \t][^=(]*=/)) define(source, last_name(substr(item, 1, RSTART + RLENGTH - 2)), item, "value")
            item = name = ""
        }
        item = item rest
    }
}

function last_name(text) {
    sub(/(\[.*\])?[ \t]*$/, "", text)
    return match(text, /[A-Za-z0-9_:~]+$/) ? substr(text, RSTART) : ""
}

# The name in `text`, if that is the head of a function.
function function_name(text) {
    sub(/template[ \t]*<[^>]*>/, "", text)
    return index(text, "(") && head(text, "(") !~ /=/ ? last_name(head(text, "(")) : ""
}
