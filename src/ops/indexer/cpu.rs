//! The indexer's steps on the CPU. Workers share the columns of a piece, so one query keeps them all busy.

use super::HEAD_SIZE;
use super::abi::{Carry, Scoring};
use super::pieces::Appetite;
use super::steps::Steps;
use crate::error::Result;
use crate::exec::Exec;
use crate::ops::topk::{Buffers, Shape};
use crate::ops::{Op, Plan};
use crate::span::advance;
use crate::workers::{Threads, Workers};
use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch};
use std::slice;

/// The keys that are decoded at once, and stay in the first cache while every query meets them.
const TILE: usize = 32;
/// The products of a head and a key that pay for starting a thread.
const DOTS_PER_THREAD: u64 = 1 << 16;

type Vector = [f32; HEAD_SIZE];

pub(super) struct Cpu {
    pub threads: Threads,
}

impl Steps for Cpu {
    fn uses_tensor_cores(&self) -> bool {
        false
    }

    fn appetite(&self) -> Appetite {
        Appetite { rows: 32, most_rows: 32 }
    }

    fn selection_bytes(&self, shape: &Shape) -> Result<usize> {
        Ok(shape.plan_cpu(self.threads)?.scratch_size())
    }

    unsafe fn score(&self, scoring: &Scoring, exec: &Exec) -> Result<()> {
        let Scoring { heads, queries, streams, cols, .. } = *scoring;
        let dots = u64::from(heads * queries * streams) * u64::from(cols);
        let workers = Workers::new(exec.threads.available(dots / DOTS_PER_THREAD), 0)?;
        // SAFETY: the caller's promise, and each tile has one worker.
        unsafe {
            workers.run(exec.threads, &|worker| {
                for stream in 0..streams {
                    let tiles = workers.deal(worker, cols.into(), TILE as u64);
                    tiles.for_each(|tile| score_tile(scoring, stream, tile.start as u32));
                }
            });
        }
        exec.threads.wait();
        Ok(())
    }

    unsafe fn select(&self, shape: &Shape, buffers: &Buffers, exec: &Exec) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { shape.plan_cpu(exec.threads)?.run(buffers, exec) }.map(|()| exec.threads.wait())
    }

    unsafe fn carry(&self, carry: &Carry, exec: &Exec) -> Result<()> {
        let workers = Workers::new(exec.threads.available(1), 0)?;
        let rows = |worker| workers.deal(worker, carry.rows.into(), 1).flatten();
        // SAFETY: the caller's promise, and each row has one worker.
        unsafe {
            workers.run(exec.threads, &|worker| rows(worker).for_each(|row| carry_row(carry, row as u32)))
        };
        exec.threads.wait();
        Ok(())
    }
}

/// # Safety
/// As for `Steps::score`. No other thread has this tile.
#[inline(never)]
unsafe fn score_tile(scoring: &Scoring, stream: u32, first: u32) {
    // SAFETY: the caller's promise.
    dispatch!(Level::new(), simd => unsafe { score_tile_with(simd, scoring, stream, first) });
}

/// # Safety
/// As for `score_tile`.
#[inline(always)]
unsafe fn score_tile_with<S: Simd>(simd: S, scoring: &Scoring, stream: u32, first: u32) {
    let Scoring { operands: from, key_type, heads, queries, .. } = *scoring;
    let (source, first_col) = (scoring.first_stream + stream, scoring.first_col + first);
    let keys = advance(from.keys, source, from.key_strides[1]);
    let masks = advance(from.mask, source % scoring.mask_streams, from.mask_strides[1]);
    // A key is decoded when a query first sees it.
    let mut decoded: [Option<Vector>; TILE] = [const { None }; TILE];
    for query in 0..queries {
        let row = stream * queries + query;
        let q = advance(advance(from.q, source, from.q_strides[2]), query, from.q_strides[1]);
        let weights =
            advance(advance(from.weights, source, from.weight_strides[1]), query, from.weight_strides[0]);
        let mask = advance(masks, query, from.mask_strides[0]);
        let scores = advance(scoring.scores, row, scoring.scores_stride).cast_mut();
        // SAFETY: the caller's promise; the mask and the keys are read only below the length.
        unsafe {
            let length = advance(from.lengths, row, 4).as_ref().map_or(u32::MAX, |&n| n.max(0) as u32);
            let weights = slice::from_raw_parts(weights, heads as usize);
            let head = |head: usize| &*advance(q, head as u64, from.q_strides[0]).cast::<Vector>();
            let scores = slice::from_raw_parts_mut(
                scores.add(first as usize),
                TILE.min((scoring.cols - first) as usize),
            );
            for ((score, key), col) in scores.iter_mut().zip(&mut decoded).zip(first_col..) {
                *score = match col < length {
                    true => advance(mask, col, 2)
                        .as_ref()
                        .map_or(0.0, |&term| crate::f16::from_bits(term).to_f32()),
                    false => f32::NEG_INFINITY,
                };
                if *score != f32::NEG_INFINITY {
                    let key = match key {
                        Some(key) => key,
                        None => key.insert(key_type.decode(slice::from_raw_parts(
                            advance(keys, col, from.key_strides[0]),
                            key_type.size(),
                        ))),
                    };
                    *score += weigh(simd, key, weights, head);
                }
            }
        }
    }
}

/// The sum over heads of weight x max(q . key, 0). Four heads share each load of the key.
#[inline(always)]
fn weigh<'a, S: Simd>(simd: S, key: &Vector, weights: &[f32], head: impl Fn(usize) -> &'a Vector) -> f32 {
    let mut score = 0.0;
    for (group, weights) in weights.chunks(4).enumerate() {
        let heads = [0, 1, 2, 3].map(|i| head(4 * group + i.min(weights.len() - 1)));
        let mut sums = [S::f32s::splat(simd, 0.0); 4];
        for at in (0..HEAD_SIZE).step_by(S::f32s::LEN) {
            let key = S::f32s::from_slice(simd, &key[at..][..S::f32s::LEN]);
            for (sum, head) in sums.iter_mut().zip(heads) {
                *sum = key.mul_add(S::f32s::from_slice(simd, &head[at..][..S::f32s::LEN]), *sum);
            }
        }
        for (sum, weight) in sums.into_iter().zip(weights) {
            score += weight * sum.reduce_sum().max(0.0);
        }
    }
    score
}

/// # Safety
/// As for `Steps::carry`. No other thread has this row.
unsafe fn carry_row(carry: &Carry, row: u32) {
    let Carry { k, first_col, next_col, .. } = *carry;
    let scores = advance(carry.scores, row, carry.scores_stride);
    let (row, to) = (row as usize, carry.to.after(row.into()));
    let (first, carried) = (row * k as usize, if carry.earlier.is_null() { 0 } else { k as i32 });
    // SAFETY: the caller's promise.
    unsafe {
        for slot in 0..k as usize {
            // A score that is carried on moves towards the front of its row, over one that was read already.
            let position = *carry.positions.add(first + slot);
            let value = if position < 0 { f32::NEG_INFINITY } else { *scores.add(position as usize) };
            *to.indices.add(slot) = match position {
                _ if position < 0 || carry.drop_masked && value == f32::NEG_INFINITY => -1,
                _ if position < carried => *carry.earlier.add(first + position as usize),
                _ => position - carried + first_col as i32,
            };
            if !to.values.is_null() {
                *to.values.add(slot) = value;
            }
        }
        if !carry.lengths.is_null() {
            let length = (*carry.lengths.add(row)).max(0) as u32;
            *carry.next_lengths.add(row) = (length.min(k) + length.saturating_sub(next_col)) as i32;
        }
    }
}
