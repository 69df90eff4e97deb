//! What llama.cpp's `set_input_kpool` writes, byte for byte, but with bits for its mask.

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
        self.pools.partition_point(|&first| self.pool(first)[self.size - 1].position <= own.position)
    }
}

fn list_new_pools(sequences: &[Sequence], generation: u32, members: &mut [i32], rows: &mut [i64]) {
    let mut entries = members.chunks_exact_mut(members.len() / rows.len()).zip(rows);
    for sequence in sequences {
        for (&first, _) in sequence.pools.iter().zip(sequence.marks).filter(|(_, mark)| **mark == generation)
        {
            let (members, row) = entries.next().expect("room for a new pool");
            members
                .iter_mut()
                .zip(sequence.pool(first))
                .for_each(|(to, member)| *to = sequence.row(member) as i32);
            *row = sequence.pooled_row(first) as i64;
        }
    }
    // The graph pools a fixed number. The rest each write one of the first rows that hold no pooled key.
    if entries.len() > 0 {
        let mut taken =
            vec![false; entries.len() + sequences.iter().map(|sequence| sequence.pools.len()).sum::<usize>()];
        for sequence in sequences {
            for &first in sequence.pools {
                if let Some(taken) = taken.get_mut(sequence.pooled_row(first)) {
                    *taken = true;
                }
            }
        }
        for ((members, row), free) in entries.zip((0..taken.len()).filter(|&row| !taken[row])) {
            members.fill(free as i32);
            *row = free as i64;
        }
    }
}

/// Returns where each sequence's pools begin, and then where the last one's end.
fn list_pools(sequences: &[Sequence], rows: &mut [i32], cells: &mut [i32]) -> Vec<usize> {
    let mut starts = vec![0];
    for sequence in sequences {
        let start = starts[starts.len() - 1];
        let pools = if sequence.in_batch { sequence.pools } else { &[] };
        let lists = cells[start * sequence.size..].chunks_exact_mut(sequence.size);
        for ((&first, row), list) in pools.iter().zip(&mut rows[start..]).zip(lists) {
            *row = sequence.pooled_row(first) as i32;
            list.iter_mut().zip(sequence.pool(first)).for_each(|(to, member)| *to = member.cell as i32);
        }
        starts.push(start + pools.len());
    }
    starts
}

/// # Safety
/// The spans are valid, and those of `to` are apart from all others.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ggml_topk_glue_fill_pools(batch: PooledBatch, to: PoolInputs) -> bool {
    let size = batch.pool_size;
    // SAFETY: the caller's promise.
    completes(|| unsafe {
        let borrow = |from: &PooledSequence| Sequence {
            members: from.members.items(),
            pools: from.pools.items(),
            marks: from.marks.items(),
            first_row: from.first_row,
            size,
            in_batch: from.in_batch,
        };
        let sequences: Vec<_> = batch.sequences.items().iter().map(borrow).collect();
        let (tokens, rows, cells) = (batch.tokens.items(), to.rows.items_mut(), to.cells.items_mut());
        list_new_pools(&sequences, batch.generation, to.new_members.items_mut(), to.new_rows.items_mut());
        let starts = list_pools(&sequences, rows, cells);

        // No token sees the padding, but ggml scores it, so it names a row that holds numbers.
        let (end, first) = (starts[sequences.len()], &sequences[tokens[0].sequence]);
        rows[end..]
            .fill(first.row(first.first_at(tokens[0].member.position).expect("a token's cell")) as i32);
        cells[end * size..].fill(batch.no_cell);

        let tails = to.tails.items_mut().chunks_exact_mut(size - 1);
        for ((token, tail), row) in tokens.iter().zip(tails).zip(to.visible.rows()) {
            tail.fill(batch.no_cell);
            let seen = sequences[token.sequence].fill_tail(token.member, batch.by_order, tail);
            fill_range(row, starts[token.sequence]..starts[token.sequence] + seen);
        }
    })
}
