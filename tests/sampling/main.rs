//! `draft` and `sample` on the CPU and in the emulator.

#[cfg(all(feature = "emu", topk_radix))]
mod emulated;
#[cfg(all(feature = "emu", topk_radix))]
#[path = "../support/machines.rs"]
mod machines;
mod meanings;
#[path = "../support/random.rs"]
mod random;
mod refusals;
mod seeded;

use ggml_topk::reference::Survivor;
use ggml_topk::{Algo, Backend, Batch, Bias, Cell, Host, Penalty, SampleParams, Sampler, is_built};

fn backends() -> impl Iterator<Item = Backend> {
    let emulators = [Backend::Emu32, Backend::Emu64].into_iter().filter(|&emu| is_built(emu, Algo::Radix));
    [Backend::Cpu].into_iter().chain(emulators)
}

fn params(change: impl FnOnce(&mut SampleParams)) -> SampleParams {
    let mut params = SampleParams::default();
    change(&mut params);
    params
}

/// A row's inputs, but for its logits.
#[derive(Clone, Debug, Default)]
struct Request {
    params: SampleParams,
    biases: Vec<Bias>,
    penalties: Vec<Penalty>,
    uniform: f32,
}

/// A row's token, the number of its survivors, and the list of them, with its floats as bits.
type Outcome = (i32, i32, Vec<(i32, u32, u32)>);

impl Request {
    fn expected<T: Cell>(&self, row: &[T], listed: usize) -> Outcome {
        let Self { params, biases, penalties, uniform } = self;
        let (token, survivors) =
            ggml_topk::reference::sample(row, params, biases, penalties, (*uniform).into());
        let padded = survivors.iter().chain(std::iter::repeat(&Survivor::NONE)).take(listed);
        let list = padded.map(|s| (s.id, s.logit.to_bits(), s.probability.to_bits())).collect();
        (token, survivors.len() as i32, list)
    }
}

/// All requests have lists of the same lengths.
fn sample<T: Cell>(sampler: Sampler, input: &[T], requests: &[Request], listed: usize) -> Vec<Outcome> {
    let params: Vec<_> = requests.iter().map(|request| request.params).collect();
    let biases: Vec<_> = requests.iter().flat_map(|request| request.biases.clone()).collect();
    let penalties: Vec<_> = requests.iter().flat_map(|request| request.penalties.clone()).collect();
    let uniforms: Vec<_> = requests.iter().map(|request| request.uniform).collect();
    let rows = requests.len();
    let [mut tokens, mut counts, mut ids] = [rows, rows, rows * listed].map(|size| vec![-7; size]);
    let [mut logits, mut probs] = [0, 1].map(|_| vec![-7f32; rows * listed]);

    let mut batch = Batch::<Host>::new(&params, &mut tokens);
    (batch.biases, batch.penalties, batch.uniforms) =
        (Some(&biases[..]), Some(&penalties[..]), Some(&uniforms[..]));
    (batch.counts, batch.ids) = (Some(&mut counts[..]), Some(&mut ids[..]));
    (batch.logits, batch.probs) = (Some(&mut logits[..]), Some(&mut probs[..]));
    let sampler = sampler.biases(biases.len() / rows).penalties(penalties.len() / rows).listed(listed);
    sampler.sample(input, batch).unwrap_or_else(|error| panic!("{sampler:?}: {error}"));

    let slot = |slot: usize| (ids[slot], logits[slot].to_bits(), probs[slot].to_bits());
    (0..rows)
        .map(|row| (tokens[row], counts[row], (row * listed..).take(listed).map(slot).collect()))
        .collect()
}
