//! Keeps each row to its candidate blocks. Their cells become bits in scratch, which the scorers read as `visible`,
//! so they skip what no row of a group sees. A call with more rows than those bits have room for runs in parts.

use super::abi::{CandidateCall, Candidates, Columns, Form, Operands};
use super::steps::{self, Steps};
use super::{IndexerBuffers, IndexerShape, sift};
use crate::Backend;
use crate::error::{Result, ensure};
use crate::exec::Exec;
use crate::ops::cache::abi::{Batch, Visibility};
use crate::ops::cache::at;
use crate::ops::{Plan, for_log, plan_of};
use crate::span::advance;
use crate::workers::Threads;

/// What runs at a time, which is the whole call or some queries of one stream, and the bytes of its bits. They start
/// the scratch, and are 0 if there are no candidates.
fn part_of(shape: &IndexerShape, steps: impl Steps) -> Result<(IndexerShape, usize)> {
    let (Form { batch, cols, .. }, cap) = (shape.form, shape.scratch_cap);
    let (mut part, mut bits_bytes) = (*shape, 0);
    if shape.has_candidates && batch.rows() > 0 {
        let row_bytes = 4 * u64::from(cols.div_ceil(32));
        let most = (cap / 2 / 256 * 256 / row_bytes).min(steps.row_limits().most.into()) as u32;
        ensure!(most > 0, Unsupported, "a scratch cap of {cap} bytes is too small for {cols} bits");
        // Streams that share their masks would share these bits too.
        if batch.rows() > most.into() || batch.mask_streams < batch.streams {
            let queries = batch.queries.div_ceil(batch.queries.div_ceil(most));
            part.form.batch = Batch { queries, streams: 1, mask_streams: 1, ..batch };
            part.top = shape.top.with_rows(queries);
        }
        bits_bytes = (part.top.rows * row_bytes).next_multiple_of(256);
        part.scratch_cap -= bits_bytes;
    }
    Ok((part, bits_bytes as usize))
}

/// A part sifts if it can.
fn best<'a, B>(sifting: &'a Option<impl Plan<B>>, pieces: &'a impl Plan<B>) -> &'a dyn Plan<B> {
    sifting.as_ref().map_or(pieces, |sifting| sifting)
}

pub(super) fn plan(shape: &IndexerShape, steps: impl Steps) -> Result<impl Plan<IndexerBuffers>> {
    let (part, bits_bytes) = part_of(shape, steps)?;
    let pieces = steps::plan(part, steps)?;
    let sifting = steps.rounding().and_then(|planner| sift::plan(part, planner));
    let scratch_size = bits_bytes + best(&sifting, &pieces).scratch_size();
    let name = for_log(|| match bits_bytes {
        0 => best(&sifting, &pieces).describe(),
        _ => format!("candidates(rows={})+{}", part.top.rows, best(&sifting, &pieces).describe()),
    });
    // SAFETY: the promise of `Plan::run`, each part lies within the batch, and the scratch has its bits.
    Ok(plan_of(name, scratch_size, move |all: &IndexerBuffers, exec| unsafe {
        // Workers that cannot wait for each other leave to the first any steps that meet in scratch.
        let alone = exec.backend == Backend::Cpu && !exec.threads.can_wait() && scratch_size > 0;
        if alone && !exec.threads.leads() {
            return Ok(());
        }
        let exec = if alone { Exec { threads: Threads::Own(1), ..*exec } } else { *exec };
        if bits_bytes == 0 {
            return best(&sifting, &pieces).run(all, &exec);
        }
        let rest = Exec { scratch: exec.scratch.wrapping_add(bits_bytes), ..exec };
        let (Form { batch, cols, .. }, step) = (shape.form, part.form.batch);
        let (bits, pitch) = (exec.scratch.cast::<u32>(), 4 * i64::from(cols.div_ceil(32)));
        for (query, stream) in batch.parts(&step) {
            let operands = all.operands.after(&batch, query, stream);
            let scoring = part.scoring(&operands, part.slice_of(part.top.rows as u32), Columns::Seen);
            let visibility = Visibility {
                visible: bits,
                visible_strides: [pitch, pitch * i64::from(step.queries)],
                sequences: std::ptr::null(),
                ..operands.visibility
            };
            steps.mark(&CandidateCall { scoring, bits }, &exec)?;
            let (operands, outputs) =
                (Operands { visibility, ..operands }, all.outputs.after(batch.row(query, stream)));
            best(&sifting, &pieces).run(&IndexerBuffers { operands, outputs }, &rest)?;
        }
        Ok(())
    }))
}

impl Operands {
    /// Those from this query of this stream on.
    fn after(&self, batch: &Batch, query: u32, stream: u32) -> Self {
        let Candidates { blocks, count, size } = self.candidates;
        let blocks = advance(blocks, batch.row(query, stream), 4 * i64::from(count));
        Self {
            candidates: Candidates { blocks, count, size },
            q: at(self.q, [0, query, stream], self.q_strides),
            weights: at(self.weights, [query, stream], self.weight_strides),
            cache: self.cache.after(stream),
            visibility: self.visibility.after(batch, query, stream),
            ..*self
        }
    }
}
