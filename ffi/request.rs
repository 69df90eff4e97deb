//! What the sampler reads for each row. These lie in the backend's memory, and are read when the work runs.

/// One row's settings, with llama.cpp's meanings. `ggml_topk_sample_params_init` turns them all off.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
#[repr(C)]
pub struct SampleParams {
    /// Keeps the best k tokens. 0 or less is off.
    pub top_k: i32,
    /// Keeps the fewest tokens whose probability, at temperature 1, reaches p. 1 or more is off.
    pub top_p: f32,
    /// Keeps the tokens that are at least p times as likely as the best, at temperature 1. 0 or less is off.
    pub min_p: f32,
    /// Top-p and min-p keep at least this many tokens, and always one.
    pub min_keep: i32,
    /// Divides the logits before the draw. 0 or less is greedy.
    pub temperature: f32,
    /// Divides a penalised token's positive logit, and multiplies any other. 1 and 0 are off.
    pub repeat_penalty: f32,
    /// Is then subtracted, times the token's count.
    pub frequency_penalty: f32,
    /// Is then subtracted once.
    pub presence_penalty: f32,
}

impl Default for SampleParams {
    /// Everything off, at temperature 1.
    fn default() -> Self {
        Self {
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            min_keep: 0,
            temperature: 1.0,
            repeat_penalty: 1.0,
            frequency_penalty: 0.0,
            presence_penalty: 0.0,
        }
    }
}

/// A term to add to a logit; `llama_logit_bias` has the same layout.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C)]
pub struct Bias {
    /// Ignored if it is not a token of the row, so -1 pads a list.
    pub id: i32,
    /// -inf bans the token.
    pub bias: f32,
}

/// A token to penalise.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Penalty {
    /// Ignored if it is not a token of the row, so -1 pads a list.
    pub id: i32,
    /// How often it has appeared. Ignored unless it is positive.
    pub count: i32,
}

/// A place in a sequence of uniforms. Each call draws from it and adds one to `step`, so a graph does not
/// repeat its draw.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Generator {
    /// Names the sequence.
    pub seed: u64,
    /// The draws that were made.
    pub step: u64,
}
