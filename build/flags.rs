//! Which of the user's compiler flags reach the kernels. Fast math never does: it would flush subnormals and delete
//! the test for NaN.

use crate::{Result, setting};
use std::env;

/// nvcc's own options for inexact arithmetic. All but the first take a value.
const INEXACT_NVCC: [&str; 5] = ["use_fast_math", "ftz", "prec-div", "prec-sqrt", "fmad"];

/// Those of gcc, clang and MSVC, with their exact twins. They may stand inside a flag, as in `-Xcompiler=-g,-Ofast`.
const INEXACT: [(&str, &str); 5] = [
    ("-ffast-math", "-fno-fast-math"),
    ("-ffinite-math-only", "-fno-finite-math-only"),
    ("-funsafe-math-optimizations", "-fno-unsafe-math-optimizations"),
    ("-Ofast", "-O3"),
    ("fp:fast", "fp:precise"),
];

/// Hides `CXXFLAGS` and its forms for one target from `cc`, which would pass them on. They are meant for a host's
/// compiler, and neither nvcc nor a GPU target takes all of a distribution's.
pub fn hide_host_flags() {
    for (name, _) in env::vars_os().filter(|(name, _)| name.to_string_lossy().contains("CXXFLAGS")) {
        // SAFETY: no other thread runs yet.
        unsafe { env::remove_var(name) };
    }
}

/// The flags in an environment variable, less fast math. The variable is cleared, since a compiler may read it too.
pub fn take(variable: &str) -> Result<Vec<String>> {
    let mut text = setting(variable).unwrap_or_default();
    // SAFETY: no other thread runs yet.
    unsafe { env::remove_var(variable) };
    if cfg!(windows) {
        text = text.replace('\\', "/");
    }
    for (inexact, exact) in INEXACT {
        text = text.replace(inexact, exact);
    }

    let mut words = shlex::split(&text).ok_or(format!("{variable} has an unclosed quote"))?.into_iter();
    let mut flags = Vec::new();
    while let Some(flag) = words.next() {
        let option = flag.trim_start_matches('-');
        if INEXACT_NVCC[1..].contains(&option) {
            words.next();
        } else if !INEXACT_NVCC.iter().any(|&name| option.split('=').next() == Some(name)) {
            flags.push(flag);
        }
    }
    Ok(flags)
}
