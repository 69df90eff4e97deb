//! What llama.cpp's `set_input_kpool` writes, byte for byte, but with bits for its mask. llama.cpp lists every pool
//! for each batch. While a graph is reused its lists stay, so here a batch pays for the pools that it changes.

use super::bits::{Bits, fill_range};
use super::{Span, completes};

#[repr(C)]
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub struct Member {
    pub position: i32,
    pub cell: u32,
}

/// llama.cpp's layout of one sequence.
#[repr(C)]
pub struct PooledSequence {
    /// Its cells, in order.
    pub members: Span<Member>,
    /// The first of those in each pool.
    pub pools: Span<u32>,
    /// For each pool. It is pooled in this batch if that equals the batch's generation.
    pub marks: Span<u32>,
    /// Of its stream, in the cache.
    pub first_row: usize,
    pub pool_size: usize,
    pub in_batch: bool,
    /// The position from which it was edited since the last batch, or `i32::MAX`.
    pub edited: i32,
}

/// A sequence in the last batch's lists.
#[repr(C)]
pub struct Listed {
    pub in_batch: bool,
    pub start: usize,
    pub pools: usize,
}

#[repr(C)]
pub struct PooledToken {
    pub sequence: usize,
    /// The cell counts only if pools follow the order of cells.
    pub member: Member,
}

#[repr(C)]
pub struct PooledBatch {
    pub sequences: Span<PooledSequence>,
    pub tokens: Span<PooledToken>,
    /// Otherwise a pool is a run of positions.
    pub by_order: bool,
    pub generation: u32,
    /// The pools that are marked.
    pub new_pools: usize,
    /// What pads a list of cells.
    pub no_cell: i32,
}

#[repr(C)]
pub struct PoolInputs {
    /// For each pool of the batch's sequences: the row of its pooled key, and its cells.
    pub rows: Span<i32>,
    pub cells: Span<i32>,
    /// For each token: the pools that it sees, and its cells past the last of them.
    pub visible: Bits,
    pub tails: Span<i32>,
    /// For each pool that the graph pools: the rows that it reads, and the one that it writes.
    pub new_members: Span<i32>,
    pub new_rows: Span<i64>,
}

impl PooledSequence {
    fn pool(&self, first: u32) -> &[Member] {
        &self.members[first as usize..][..self.pool_size]
    }

    fn row(&self, member: &Member) -> usize {
        self.first_row + member.cell as usize
    }

    /// A pooled key lies in the row of the pool's last member.
    fn pooled_row(&self, first: u32) -> usize {
        self.row(&self.pool(first)[self.pool_size - 1])
    }

    fn end(&self, first: u32) -> i32 {
        self.pool(first)[self.pool_size - 1].position
    }

    fn first_at(&self, position: i32) -> Option<&Member> {
        let place = self.members.partition_point(|member| member.position < position);
        self.members.get(place).filter(|member| member.position == position)
    }

    /// Writes the cells of `own`'s tail, latest first. Returns the number of pools that it sees.
    fn fill_tail(&self, own: Member, by_order: bool, tail: &mut [i32]) -> usize {
        if by_order {
            let seen = &self.members[..self.members.partition_point(|member| *member <= own)];
            let unpooled = seen.iter().rev().take(seen.len() % self.pool_size);
            tail.iter_mut().zip(unpooled).for_each(|(slot, member)| *slot = member.cell as i32);
            return seen.len() / self.pool_size;
        }
        let length = (own.position - self.members[0].position + 1) as usize % self.pool_size;
        for (back, slot) in tail[..length].iter_mut().enumerate() {
            *slot = self.first_at(own.position - back as i32).map_or(*slot, |member| member.cell as i32);
        }
        self.pools.partition_point(|&first| self.end(first) <= own.position)
    }
}

/// For each sequence, a number of first pools among which none is marked.
fn count_unmarked(batch: &PooledBatch) -> Vec<usize> {
    // Marked pools are nearly always the last of their sequence.
    let marked =
        |own: &PooledSequence| own.marks.iter().rev().take_while(|&&mark| mark == batch.generation).count();
    let at_ends = batch.sequences.iter().map(marked).sum::<usize>() == batch.new_pools;
    batch.sequences.iter().map(|own| if at_ends { own.pools.len() - marked(own) } else { 0 }).collect()
}

/// Cuts `listed` down to the pools that are still as the last batch had them. False if it has lost any.
fn keep_unchanged(sequences: &[PooledSequence], unmarked: &[usize], listed: &mut [Listed]) -> bool {
    let mut only_grew = true;
    for ((sequence, &unmarked), was) in sequences.iter().zip(unmarked).zip(listed) {
        // A pool that two sequences share is marked for only one of them.
        let unedited = sequence.pools.partition_point(|&first| sequence.end(first) < sequence.edited);
        only_grew &= was.pools <= unmarked.min(unedited);
        was.pools = was.pools.min(unmarked).min(unedited);
    }
    only_grew
}

fn note_taken_rows(sequences: &[PooledSequence], listed: &[Listed], only_grew: bool, taken: &mut [u8]) {
    if !only_grew {
        taken.fill(0);
    }
    for (sequence, kept) in sequences.iter().zip(listed) {
        for &first in &sequence.pools[if only_grew { kept.pools } else { 0 }..] {
            if let Some(taken) = taken.get_mut(sequence.pooled_row(first)) {
                *taken = 1;
            }
        }
    }
}

fn list_new_pools(batch: &PooledBatch, unmarked: &[usize], taken: &[u8], to: &mut PoolInputs) {
    let pool_size = to.new_members.len() / to.new_rows.len();
    let mut entries = to.new_members.chunks_exact_mut(pool_size).zip(&mut *to.new_rows);
    for (own, &unmarked) in batch.sequences.iter().zip(unmarked) {
        for pool in (unmarked..own.pools.len()).filter(|&pool| own.marks[pool] == batch.generation) {
            let first = own.pools[pool];
            let (members, row) = entries.next().expect("room for a new pool");
            members.iter_mut().zip(own.pool(first)).for_each(|(to, member)| *to = own.row(member) as i32);
            *row = own.pooled_row(first) as i64;
        }
    }
    // The graph pools a fixed number. The rest each write one of the first rows that hold no pooled key.
    for ((members, row), free) in entries.zip((0..taken.len()).filter(|&row| taken[row] == 0)) {
        members.fill(free as i32);
        *row = free as i64;
    }
}

/// Returns where the last sequence's pools end.
fn list_pools(
    sequences: &[PooledSequence],
    listed: &mut [Listed],
    rows: &mut [i32],
    cells: &mut [i32],
) -> usize {
    let mut start = 0;
    for (sequence, was) in sequences.iter().zip(listed) {
        let pools = if sequence.in_batch { &*sequence.pools } else { &[] };
        let kept = if was.in_batch && was.start == start { was.pools } else { 0 };
        for (pool, &first) in pools.iter().enumerate().skip(kept) {
            rows[start + pool] = sequence.pooled_row(first) as i32;
            let list = &mut cells[(start + pool) * sequence.pool_size..];
            list.iter_mut().zip(sequence.pool(first)).for_each(|(to, member)| *to = member.cell as i32);
        }
        *was = Listed { in_batch: sequence.in_batch, start, pools: sequence.pools.len() };
        start += pools.len();
    }
    start
}

/// `listed` and `taken` are what the last batch left for this one: all zeros if its lists are gone. `taken` says whether
/// each of the first rows holds a pooled key, for at least as many as there are pools, old and new.
#[unsafe(no_mangle)]
pub extern "C" fn ggml_topk_glue_fill_pools(
    batch: PooledBatch,
    mut listed: Span<Listed>,
    mut taken: Span<u8>,
    mut to: PoolInputs,
) -> bool {
    completes(|| {
        let PooledBatch { sequences, tokens, .. } = &batch;
        let unmarked = count_unmarked(&batch);
        let only_grew = keep_unchanged(sequences, &unmarked, &mut listed);
        note_taken_rows(sequences, &listed, only_grew, &mut taken);
        list_new_pools(&batch, &unmarked, &taken, &mut to);
        let end = list_pools(sequences, &mut listed, &mut to.rows, &mut to.cells);

        // No token sees the padding, but ggml scores it, so it names a row that holds numbers.
        let first = &sequences[tokens[0].sequence];
        let member = first.first_at(tokens[0].member.position).expect("a token's cell");
        to.rows[end..].fill(first.row(member) as i32);
        to.cells[end * first.pool_size..].fill(batch.no_cell);

        let tails = to.tails.chunks_exact_mut(first.pool_size - 1);
        for ((token, tail), row) in tokens.iter().zip(tails).zip(to.visible.rows()) {
            tail.fill(batch.no_cell);
            let seen = sequences[token.sequence].fill_tail(token.member, batch.by_order, tail);
            fill_range(row, listed[token.sequence].start..listed[token.sequence].start + seen);
        }
    })
}
