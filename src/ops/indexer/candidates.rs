//! Keeps each row to its candidate blocks. Their cells become bits in scratch, which the scorers read as `visible`,
//! so they skip what no row of a group sees. A call with more rows than those bits have room for runs in parts.

use super::abi::{CandidateCall, Candidates, Columns, Form, Operands};
use super::sift::SiftingPlan;
use super::steps::{PiecewisePlan, Steps};
use super::{IndexerBuffers, IndexerShape};
use crate::Backend;
use crate::error::{Result, ensure};
use crate::exec::Exec;
use crate::ops::Plan;
use crate::ops::cache::abi::{Batch, Visibility};
use crate::ops::cache::at;
use crate::span::advance;
use crate::workers::Threads;

pub(super) struct IndexerPlan<S> {
    batch: Batch,
    /// They start the scratch. 0 if there are no candidates.
    bits_bytes: u64,
    /// For what runs at a time: the whole call, or some queries of one stream. That sifts if it can.
    pieces: PiecewisePlan<S>,
    sifting: Option<SiftingPlan>,
}

impl<S: Steps> IndexerPlan<S> {
    pub fn new(
        shape: &IndexerShape,
        steps: S,
        sift: impl Fn(&IndexerShape) -> Option<SiftingPlan>,
    ) -> Result<Self> {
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
        Ok(Self { batch, bits_bytes, pieces: PiecewisePlan::new(&part, steps)?, sifting: sift(&part) })
    }

    fn of_part(&self) -> &dyn Plan<IndexerBuffers> {
        self.sifting.as_ref().map_or(&self.pieces, |sifting| sifting)
    }
}

impl<S: Steps> Plan<IndexerBuffers> for IndexerPlan<S> {
    fn describe(&self) -> String {
        match self.bits_bytes {
            0 => self.of_part().describe(),
            _ => format!("candidates(rows={})+{}", self.pieces.shape.top.rows, self.of_part().describe()),
        }
    }

    fn scratch_size(&self) -> usize {
        self.bits_bytes as usize + self.of_part().scratch_size()
    }

    unsafe fn run(&self, all: &IndexerBuffers, exec: &Exec) -> Result<()> {
        // Workers that cannot wait for each other leave to the first any steps that meet in scratch.
        let alone = exec.backend == Backend::Cpu && !exec.threads.can_wait() && self.scratch_size() > 0;
        if alone && !exec.threads.leads() {
            return Ok(());
        }
        let exec = if alone { Exec { threads: Threads::Own(1), ..*exec } } else { *exec };
        if self.bits_bytes == 0 {
            // SAFETY: the caller's promise.
            return unsafe { self.of_part().run(all, &exec) };
        }
        let rest = Exec { scratch: exec.scratch.wrapping_add(self.bits_bytes as usize), ..exec };
        let (part, Form { batch: step, cols, .. }) = (&self.pieces.shape, self.pieces.shape.form);
        let (bits, pitch) = (exec.scratch.cast::<u32>(), 4 * i64::from(cols.div_ceil(32)));
        for (query, stream) in self.batch.parts(&step) {
            let operands = all.operands.after(&self.batch, query, stream);
            let scoring = part.scoring(&operands, part.slice_of(part.top.rows as u32), Columns::Seen);
            let visibility = Visibility {
                visible: bits,
                visible_strides: [pitch, pitch * i64::from(step.queries)],
                sequences: std::ptr::null(),
                ..operands.visibility
            };
            let (operands, outputs) =
                (Operands { visibility, ..operands }, all.outputs.after(self.batch.row(query, stream)));
            // SAFETY: the caller's promise, the part lies within the batch, and the scratch has its bits.
            unsafe {
                self.pieces.steps.mark(&CandidateCall { scoring, bits }, &exec)?;
                self.of_part().run(&IndexerBuffers { operands, outputs }, &rest)?;
            }
        }
        Ok(())
    }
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
