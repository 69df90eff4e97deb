//! The one rule for a variable that is on or off, shared by `build.rs` and the library.

pub fn is_on(value: &str) -> bool {
    ["1", "true", "yes", "on"].iter().any(|word| value.eq_ignore_ascii_case(word))
}
