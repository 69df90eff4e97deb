# The first version's patches: each change is a run of added lines, and the line that they replaced, if any.

function read_version_1(   lines, count, n, name) {
    count = split(contents(ENVIRON["PATCHES"] "/migrate/version-1.diff"), lines, "\n")
    for (n = 1; n <= count; n++) {
        if (lines[n] ~ /^file /) name = substr(lines[n], 6)
        if (lines[n] == "@@") run_file[++runs] = name
        if (lines[n] ~ /^-/) run_old[runs] = substr(lines[n], 2)
        if (lines[n] ~ /^\+/) run_new[runs, ++run_size[runs]] = substr(lines[n], 2)
    }
}

function undo_version_1(name,   run, at, n, gone) {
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
