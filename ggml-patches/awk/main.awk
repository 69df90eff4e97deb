# Works out the new text of a checkout's files, for `apply`. It first takes out all hooks, of any version, and then
# adds those of hooks.txt. It writes only to STAGE:
#
#   changed, 1, 2, ...   "NUMBER PATH" for each file that differs, and the new texts
#   table, partial       each feature's outcome, and a file that exists if one was left out
#   features.cmake, .h   the features that are in, their files, and those for which llama.cpp's code has changed
#
# With MODE=strip it prints STAGE/stashed, which is a version of FILE, without its hooks. With MODE=fingerprints it
# prints "FUNCTION FINGERPRINT" for each function that a feature replaces.
# Files are named by their paths in llama.cpp. This is POSIX awk, where a function's last parameters are its locals.

BEGIN {
    RS = "\001"  # no source has this byte, so one read gives a whole file
    OPEN = "ggml-topk: begin"
    CLOSE = "ggml-topk: end"
    mode = ENVIRON["MODE"]
    stage = ENVIRON["STAGE"]
    read_version_1()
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
    if (mode == "fingerprints") exit

    printf "" > (stage "/changed")
    for (name in size) {
        if ((text = text_of(name)) == contents(path_of(name))) continue
        printf "%s", text > (stage "/" ++number)
        close(stage "/" number)
        print number, path_of(name) > (stage "/changed")
    }
}

function head(text, separator) { return index(text, separator) ? substr(text, 1, index(text, separator) - 1) : text }
function tail(text, separator) { return index(text, separator) ? substr(text, index(text, separator) + length(separator)) : "" }
