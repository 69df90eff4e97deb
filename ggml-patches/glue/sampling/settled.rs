//! When a search for the tokens that a grammar allows may stop.

use super::Span;
use crate::SampleParams;

/// llama.cpp sums and compares in single precision. Within this share of a boundary, nothing is settled.
const MARGIN: f64 = 1e-4;

/// Whether the cuts leave the same tokens of `legal`, which is sorted best first, whichever of `unseen` more
/// tokens are legal too. Those have logits of at most `bound`.
#[unsafe(no_mangle)]
pub extern "C" fn ggml_topk_glue_is_settled(
    cuts: &SampleParams,
    legal: Span<f32>,
    unseen: usize,
    bound: f32,
) -> bool {
    let missing =
        if cuts.top_k > 0 { unseen.min((cuts.top_k as usize).saturating_sub(legal.len())) } else { unseen };
    if missing == 0 || legal.is_empty() {
        return missing == 0;
    }
    let mass = |logit: f32| f64::from(logit - legal[0]).exp();
    let total: f64 = legal.iter().map(|&logit| mass(logit)).sum();
    let least = cuts.min_keep.max(1) as usize;

    // The survivors if top-p must reach this mass. `None` if they may include an unseen token.
    let survivors = |wanted: f64| {
        let mut sum = 0.0;
        let top_p = legal.iter().position(|&logit| {
            sum += mass(logit);
            cuts.top_p < 1.0 && sum >= wanted
        });
        let floor = f64::from(cuts.min_p);
        let min_p = (mass(bound) < floor * (1.0 - MARGIN))
            .then(|| legal.partition_point(|&logit| mass(logit) >= floor * (1.0 - MARGIN)));
        top_p
            .map(|last| last + 1)
            .into_iter()
            .chain(min_p)
            .min()
            .map(|count| count.max(least))
            .filter(|&count| count <= legal.len())
    };
    let p = f64::from(cuts.top_p);
    let fewest = survivors(total * (p - MARGIN));
    fewest.is_some() && fewest == survivors((total + missing as f64 * mass(bound)) * (p + MARGIN))
}
