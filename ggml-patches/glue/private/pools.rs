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
    pub in_batch: bool,
    /// The position from which it was edited since the last batch, or `i32::MAX`.
    pub edited: i32,
}

/// A sequence in the last batch's lists.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Listed {
    pub in_batch: bool,
    pub start: usize,
    pub pools: usize,
}

/// What the last batch left for this one. All zeros if its lists are gone.
#[repr(C)]
pub struct PoolMemory {
    pub sequences: Span<Listed>,
    /// Whether each of the first rows holds a pooled key. At least as many as there are pools, old and new.
    pub taken: Span<u8>,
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
    pub pool_size: usize,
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

struct Sequence<'a> {
    members: &'a [Member],
    pools: &'a [u32],
    marks: &'a [u32],
    first_row: usize,
    size: usize,
    in_batch: bool,
    /// The pools before the first marked one, and those that are still as the last batch had them.
    unmarked: usize,
    kept: usize,
}

impl<'a> Sequence<'a> {
    fn pool(&self, first: u32) -> &'a [Member] {
        &self.members[first as usize..][..self.size]
    }

    fn row(&self, member: &Member) -> usize {
        self.first_row + member.cell as usize
    }

    /// A pooled key lies in the row of the pool's last member.
    fn pooled_row(&self, first: u32) -> usize {
        self.row(&self.pool(first)[self.size - 1])
    }

    fn end(&self, first: u32) -> i32 {
        self.pool(first)[self.size - 1].position
    }

    fn first_at(&self, position: i32) -> Option<&'a Member> {
        let place = self.members.partition_point(|member| member.position < position);
        self.members.get(place).filter(|member| member.position == position)
    }

    /// Writes the cells of `own`'s tail, latest first. Returns the number of pools that it sees.
    fn fill_tail(&self, own: Member, by_order: bool, tail: &mut [i32]) -> usize {
        if by_order {
            let seen = &self.members[..self.members.partition_point(|member| *member <= own)];
            let unpooled = seen.iter().rev().take(seen.len() % self.size);
            tail.iter_mut().zip(unpooled).for_each(|(slot, member)| *slot = member.cell as i32);
            return seen.len() / self.size;
        }
        let length = (own.position - self.members[0].position + 1) as usize % self.size;
        for (back, slot) in tail[..length].iter_mut().enumerate() {
            *slot = self.first_at(own.position - back as i32).map_or(*slot, |member| member.cell as i32);
        }
        self.pools.partition_point(|&first| self.end(first) <= own.position)
    }
}

fn list_new_pools(
    sequences: &[Sequence],
    generation: u32,
    taken: &[u8],
    members: &mut [i32],
    rows: &mut [i64],
) {
    let mut entries = members.chunks_exact_mut(members.len() / rows.len()).zip(rows);
    for sequence in sequences {
        for pool in
            (sequence.unmarked..sequence.pools.len()).filter(|&pool| sequence.marks[pool] == generation)
        {
            let (first, (members, row)) =
                (sequence.pools[pool], entries.next().expect("room for a new pool"));
            members
                .iter_mut()
                .zip(sequence.pool(first))
                .for_each(|(to, member)| *to = sequence.row(member) as i32);
            *row = sequence.pooled_row(first) as i64;
        }
    }
    // The graph pools a fixed number. The rest each write one of the first rows that hold no pooled key.
    for ((members, row), free) in entries.zip((0..taken.len()).filter(|&row| taken[row] == 0)) {
        members.fill(free as i32);
        *row = free as i64;
    }
}

fn note_taken_rows(sequences: &[Sequence], listed: &[Listed], taken: &mut [u8]) {
    let only_grew = sequences.iter().zip(listed).all(|(sequence, was)| sequence.kept == was.pools);
    if !only_grew {
        taken.fill(0);
    }
    for sequence in sequences {
        for &first in &sequence.pools[if only_grew { sequence.kept } else { 0 }..] {
            if let Some(taken) = taken.get_mut(sequence.pooled_row(first)) {
                *taken = 1;
            }
        }
    }
}

/// Returns where the last sequence's pools end.
fn list_pools(sequences: &[Sequence], listed: &mut [Listed], rows: &mut [i32], cells: &mut [i32]) -> usize {
    let mut start = 0;
    for (sequence, was) in sequences.iter().zip(listed) {
        let pools = if sequence.in_batch { sequence.pools } else { &[] };
        let kept = if was.in_batch && was.start == start { sequence.kept } else { 0 };
        for (pool, &first) in pools.iter().enumerate().skip(kept) {
            rows[start + pool] = sequence.pooled_row(first) as i32;
            let list = &mut cells[(start + pool) * sequence.size..];
            list.iter_mut().zip(sequence.pool(first)).for_each(|(to, member)| *to = member.cell as i32);
        }
        *was = Listed { in_batch: sequence.in_batch, start, pools: sequence.pools.len() };
        start += pools.len();
    }
    start
}

/// # Safety
/// The spans are valid, and those of `last` and `to` are apart from all others.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ggml_topk_glue_fill_pools(
    batch: PooledBatch,
    last: PoolMemory,
    to: PoolInputs,
) -> bool {
    let size = batch.pool_size;
    // SAFETY: the caller's promise.
    completes(|| unsafe {
        let (given, listed, taken) =
            (batch.sequences.items(), last.sequences.items_mut(), last.taken.items_mut());
        // Marked pools are nearly always the last of their sequence.
        let marked = |from: &PooledSequence| {
            from.marks.items().iter().rev().take_while(|&&mark| mark == batch.generation).count()
        };
        let at_ends = given.iter().map(marked).sum::<usize>() == batch.new_pools;
        let borrow = |(from, was): (&PooledSequence, &Listed)| {
            let (members, pools, marks) = (from.members.items(), from.pools.items(), from.marks.items());
            let (first_row, in_batch) = (from.first_row, from.in_batch);
            let unmarked = if at_ends { pools.len() - marked(from) } else { 0 };
            let sequence = Sequence { members, pools, marks, first_row, size, in_batch, unmarked, kept: 0 };
            // A pool that two sequences share is marked for only one of them.
            let unedited = pools.partition_point(|&first| sequence.end(first) < from.edited);
            Sequence { kept: was.pools.min(unmarked).min(unedited), ..sequence }
        };
        let sequences: Vec<_> = given.iter().zip(&*listed).map(borrow).collect();
        let (tokens, rows, cells) = (batch.tokens.items(), to.rows.items_mut(), to.cells.items_mut());
        note_taken_rows(&sequences, listed, taken);
        list_new_pools(
            &sequences,
            batch.generation,
            taken,
            to.new_members.items_mut(),
            to.new_rows.items_mut(),
        );
        let end = list_pools(&sequences, listed, rows, cells);

        // No token sees the padding, but ggml scores it, so it names a row that holds numbers.
        let first = &sequences[tokens[0].sequence];
        rows[end..]
            .fill(first.row(first.first_at(tokens[0].member.position).expect("a token's cell")) as i32);
        cells[end * size..].fill(batch.no_cell);

        let tails = to.tails.items_mut().chunks_exact_mut(size - 1);
        for ((token, tail), row) in tokens.iter().zip(tails).zip(to.visible.rows()) {
            tail.fill(batch.no_cell);
            let seen = sequences[token.sequence].fill_tail(token.member, batch.by_order, tail);
            fill_range(row, listed[token.sequence].start..listed[token.sequence].start + seen);
        }
    })
}
