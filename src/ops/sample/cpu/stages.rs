//! Top-k, top-p, min-p and the draw, on logits that have had their biases and penalties.

use super::masses::{key_of, logit_of, reach, reach_in_order, total};
use super::{Memory, Request};
use crate::ops::sample::math::{Scale, share};
use crate::ops::sample::reference::Survivor;
use crate::ops::topk::cpu::{Bits, Divide, Filter, Keyed, Pool, WORD};
use fearless_simd::prelude::*;
use fearless_simd_macros::simd;
use std::cmp::{Reverse, max_by_key, min_by_key};

/// Keeps every token that may survive: all but NaN and -inf.
const VALID: Divide = Divide { key: -<f32 as Keyed>::INFINITY, ties: 0 };

fn at_least(logit: f32) -> Divide {
    Divide { key: (key_of(logit.to_bits() as i32) - 1).max(VALID.key), ties: 0 }
}

fn stricter(a: Divide, b: Divide) -> Divide {
    max_by_key(a, b, |divide| (divide.key, Reverse(divide.ties)))
}

fn looser(a: Divide, b: Divide) -> Divide {
    min_by_key(a, b, |divide| (divide.key, Reverse(divide.ties)))
}

/// What is known of a row once top-k is done.
struct Survey {
    top: f32,
    /// Keeps what `min_keep` protects.
    protected: Divide,
    /// The mass that top-p must reach.
    nucleus: Option<u64>,
    /// Keeps every survivor, and perhaps tokens that top-p will drop.
    bound: Divide,
}

pub struct Stages<'a, S> {
    pub simd: S,
    pub request: &'a Request<'a>,
    /// Whether top-p and min-p are known to leave fewer tokens than `min_keep`, which then decides alone.
    pub kept_alone: bool,
}

impl<S: Simd> Stages<'_, S> {
    /// The arguments are as `Request::load` leaves them.
    #[simd]
    pub fn run(&self, _: S, mut memory: Memory, shortlisted: Option<usize>) {
        let (cols, limit) = (self.request.shape.logits.cols as usize, self.limit() as usize);
        let shortlisted = shortlisted.or_else(|| {
            (limit < cols).then(|| (memory.select(memory.row.as_ptr().cast::<f32>(), limit), limit).1)
        });
        let pooled = match shortlisted {
            Some(len) => self.pool_shortlist(memory, len),
            None => self.pool_row(memory),
        };
        match pooled {
            Some((spare, pool, survey)) => self.draw(pool, spare, survey),
            None => self.request.write(-1, 0, std::iter::empty()),
        }
    }

    fn limit(&self) -> u32 {
        self.request.params.limit(self.request.shape.logits.cols)
    }

    /// `items` are the tokens that top-k leaves, and `logit` reads one.
    #[inline(always)]
    fn survey(&self, top: f32, protected: Divide, items: &[i32], logit: impl Fn(i32) -> f32) -> Survey {
        if self.kept_alone {
            return Survey { top, protected, nucleus: None, bound: stricter(protected, VALID) };
        }
        let params = &self.request.params;
        let (mut bound, mut nucleus) = (at_least(params.min_logit(top)), None);
        if params.has_top_p() {
            let scale = Scale::new(top, 1.0, self.limit());
            let all = total(self.simd, items, logit, &scale);
            let target = share(all, params.top_p.into());
            // Tokens this light cannot add up to the mass that top-p drops, so the others reach the target.
            bound = stricter(bound, at_least(scale.logit_under((all - target) / items.len() as u64)));
            nucleus = Some(target);
        }
        Survey { top, protected, nucleus, bound: stricter(looser(bound, protected), VALID) }
    }

    /// Returns spare room, a pool that holds the survivors, and the survey. `None` if no token is valid.
    #[inline(always)]
    fn pool_shortlist<'m>(
        &self,
        memory: Memory<'m>,
        len: usize,
    ) -> Option<(&'m mut [i32], Pool<'m>, Survey)> {
        let (simd, (row, mut pool)) = (self.simd, memory.into_pool(len));
        for (key, &id) in pool.keys.iter_mut().zip(&pool.indices[..len]) {
            *key = key_of(row[id as usize]);
        }
        if len > self.limit() as usize {
            pool.keep_best(simd, self.limit() as usize);
        }
        let best = pool.keys[..pool.len].iter().copied().max().filter(|&key| key > VALID.key)?;
        let protected = match self.request.params.least_kept() {
            1 => Divide { key: best, ties: 1 },
            least => pool.divide(simd, least.min(pool.len)),
        };
        let survey = self.survey(logit_of(best), protected, &pool.keys[..pool.len], logit_of);
        pool.keep(simd, survey.bound);
        Some((row, pool, survey))
    }

    /// The same with top-k off.
    #[inline(always)]
    fn pool_row<'m>(&self, mut memory: Memory<'m>) -> Option<(&'m mut [i32], Pool<'m>, Survey)> {
        let (simd, cols) = (self.simd, self.request.shape.logits.cols as usize);
        let least = self.request.params.least_kept().min(cols);
        memory.select(memory.row.as_ptr().cast::<f32>(), least);
        let (row, mut pool) = memory.into_pool(0);
        let keys = pool.indices[..least].iter().map(|&id| key_of(row[id as usize]));
        let (best, last) = (keys.clone().max().filter(|&key| key > VALID.key)?, keys.clone().min()?);
        let protected = Divide { key: last, ties: keys.filter(|&key| key == last).count() };
        let survey = self.survey(logit_of(best), protected, &row[..cols], |bits| f32::from_bits(bits as u32));

        let (lanes, Divide { key, ties }) = (S::i32s::LEN, survey.bound);
        let filter = Filter::new::<f32>(key - i32::from(ties > 0));
        row[cols..].fill(f32::NAN.to_bits() as i32);
        for (n, word) in row[..cols.next_multiple_of(WORD)].as_chunks::<WORD>().0.iter().enumerate() {
            if !i32::any_passing(simd, word, filter) {
                continue;
            }
            let mut ids = S::i32s::from_fn(simd, |lane| lane as i32) + (n * WORD) as i32;
            for cells in word.chunks_exact(lanes) {
                let bits = S::i32s::from_slice(simd, cells);
                let passing = filter.passing(bits);
                f32::keys(bits).compress(passing).store_slice(&mut pool.keys[pool.len..][..lanes]);
                ids.compress(passing).store_slice(&mut pool.indices[pool.len..][..lanes]);
                pool.len += passing.to_bitmask().count_ones() as usize;
                ids += lanes as i32;
            }
        }
        if ties > 0 {
            pool.keep(simd, survey.bound);
        }
        Some((row, pool, survey))
    }

    #[inline(always)]
    fn draw(&self, mut pool: Pool, spare: &mut [i32], survey: Survey) {
        let (simd, Request { params, uniform, shape, .. }) = (self.simd, self.request);
        if let Some(nucleus) = survey.nucleus {
            let scale = Scale::new(survey.top, 1.0, self.limit());
            let end = reach(simd, &pool.keys[..pool.len], spare, &scale, &|all| nucleus.min(all));
            // The pool may end before the nucleus does, with tokens that have no mass.
            if end.total >= nucleus {
                pool.keep(simd, looser(end.divide, survey.protected));
            }
        }

        let (keys, scale) = (&pool.keys[..pool.len], Scale::new(survey.top, params.divisor(), self.limit()));
        let target = |all| share(all, *uniform);
        let (place, total) = if params.draws_by_id() {
            reach_in_order(simd, keys, spare, &scale, &target)
        } else {
            let drawn = reach(simd, keys, spare, &scale, &target);
            let mut tied = (0..keys.len()).filter(|&place| keys[place] == drawn.divide.key);
            (tied.nth(drawn.divide.ties - 1).expect("the ties were counted"), drawn.total)
        };
        let (token, count) = (pool.indices[place], pool.len);

        let listed = count.min(shape.listed as usize);
        if (1..count).contains(&listed) {
            pool.keep_best(simd, listed);
        }
        self.request.write(
            token,
            count,
            best_first(&pool, &mut spare[..listed]).map(|place| {
                Survivor::new(pool.indices[place], logit_of(pool.keys[place]), params, &scale, total)
            }),
        );
    }
}

/// The first places of the pool, as many as `places` has room for.
fn best_first(pool: &Pool, places: &mut [i32]) -> impl Iterator<Item = usize> {
    places.iter_mut().zip(0..).for_each(|(place, n)| *place = n);
    places.sort_unstable_by_key(|&place| -(i64::from(pool.keys[place as usize]) << 32) + i64::from(place));
    places.iter().map(|&place| place as usize)
}
