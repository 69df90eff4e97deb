//! What a row's settings mean. `kernels/sample/request.h` is its twin.

use super::math;
use crate::error::{Result, ensure};
use crate::{Generator, SampleParams};

impl SampleParams {
    /// Refuses a NaN, as the CPU backend does. A GPU call cannot see its settings, so check them first.
    pub fn check(&self) -> Result<()> {
        for (name, value) in [
            ("top_p", self.top_p),
            ("min_p", self.min_p),
            ("temperature", self.temperature),
            ("repeat_penalty", self.repeat_penalty),
            ("frequency_penalty", self.frequency_penalty),
            ("presence_penalty", self.presence_penalty),
        ] {
            ensure!(!value.is_nan(), InvalidArgument, "{name} is NaN");
        }
        Ok(())
    }

    /// The most tokens that top-k leaves. Greedy is top-k 1.
    pub(super) fn limit(&self, cols: u32) -> u32 {
        let k = if self.temperature > 0.0 { self.top_k } else { 1 };
        if k > 0 { cols.min(k as u32) } else { cols }
    }

    /// What divides the logits.
    pub(super) fn divisor(&self) -> f32 {
        if self.temperature > 0.0 { self.temperature.min(f32::MAX) } else { 1.0 }
    }

    pub(super) fn has_top_p(&self) -> bool {
        self.top_p < 1.0
    }

    /// The lowest logit that min-p keeps, rounded as llama.cpp rounds it.
    pub(super) fn min_logit(&self, top: f32) -> f32 {
        if self.min_p > 0.0 { top + math::log(self.min_p.min(2.0).into()) as f32 } else { f32::MIN }
    }

    pub(super) fn least_kept(&self) -> usize {
        self.min_keep.max(1) as usize
    }

    pub(super) fn draws_by_id(&self) -> bool {
        self.top_k <= 0 && !self.has_top_p()
    }

    pub(super) fn penalised(&self, logit: f32, count: i32) -> f32 {
        let repeat = if self.repeat_penalty == 0.0 { 1.0 } else { self.repeat_penalty };
        let scaled = std::hint::select_unpredictable(logit <= 0.0, logit * repeat, logit / repeat);
        if count > 0 {
            scaled - (count as f32 * self.frequency_penalty + self.presence_penalty)
        } else {
            logit
        }
    }
}

impl Generator {
    /// The number, from 0 to below 1, that the next call draws with.
    pub fn uniform(&self) -> f64 {
        (math::mix(math::mix(self.seed, 1), self.step) >> 11) as f64 / (1u64 << 53) as f64
    }
}
