//! Top-k.

pub mod answer;
mod case;
mod table;
pub mod widest;

use super::{Op, Options};
use crate::call::{Buffers, Call, Settings};
use crate::device::Device;
use crate::input::{DeviceMatrix, Matrix};
use crate::op::Sweep;
use crate::op::timing::{self, FEW_REPLAYS, Graph, REPLAYS, ROTATED_BYTES};
use answer::Answer;
use anyhow::Result;
use ggml_topk::ffi::{self, ggml_topk_desc};
use itertools::{Itertools, iproduct};
use rayon::prelude::*;
use std::time::Duration;

const SLOW_CALL: Duration = Duration::from_micros(1500);

pub const OP: Op = Op {
    name: "topk",
    cases: table::cases,
    random_case: case::random,
    shapes: "128x200000x2048,512x131072x2048,2048x32768x2048,512x8192x512,\
        1x200000x2048,8x65536x2048,1x24576x512,1x4096x512,1x1048576x2048,\
        1x151936x40,15x151936x8,64x248320x64,4096x256x8,1x128x8",
    least_k: 1,
    columns: "rows,cols,k,us,type,order,data,scratch,algo,length,offset",
    bench,
};

/// Its results are the indices and, if the settings ask for them, the values.
pub fn call<'a>(input: &'a DeviceMatrix, lengths: &[i32], k: usize, settings: Settings) -> Result<Call<'a>> {
    let DeviceMatrix { format, layout, .. } = *input;
    let mut desc = ggml_topk_desc {
        rows: layout.extents.map(|extent| extent as i64),
        input_strides: input.strides(),
        order: settings.order as u32,
        algo: settings.algo as u32,
        ..ggml_topk_desc::packed(format, 0, layout.cols as i64, k.try_into().unwrap_or(i64::MAX))
    };
    let mut buffers = Buffers::new(input.buffer.device, settings, ffi::ggml_topk_scratch_size, &desc)?;
    assert!(lengths.is_empty() || lengths.len() == layout.rows(), "the lengths are none, or one a row");
    desc.lengths = buffers.input("lengths", lengths)?;
    let [indices, values] = buffers.winners(layout.rows(), k)?;
    (desc.indices_stride, desc.values_stride) = (indices.stride, values.stride);
    let describe = move |turn| {
        let (indices, values) = (indices.start(turn), values.start(turn));
        ggml_topk_desc { input: input.first_row(turn), indices, values, ..desc }
    };
    // SAFETY: the input is borrowed for as long as the call.
    Ok(unsafe { buffers.calling(ffi::ggml_backend_topk, describe) })
}

fn bench(sweep: &Sweep, _: &Options) -> Result<()> {
    sweep.for_each_matrix(|matrix, k, data| {
        let (format, rows, cols) = (matrix.format, matrix.layout.rows(), matrix.layout.cols);
        for length in sweep.lengths() {
            let workload = Workload::new(sweep.device, matrix, k, length)?;
            let (length, offset) = (length.iter().join(""), matrix.layout.offset);
            for (&algo, &order) in iproduct!(&sweep.lists.algo, &sweep.lists.order) {
                let row = workload.time(Settings { order, algo, ..sweep.settings }).map(|(us, scratch)| {
                    format!(
                        "{rows},{cols},{k},{us:.2},{format},{order},{data},{scratch},{algo},{length},{offset}"
                    )
                });
                sweep.row(&format!("{rows}x{cols} k{k} {format} {data} {algo} {order}"), row)?;
            }
        }
        Ok(())
    })
}

/// An input to time, on the device, with its answers.
pub struct Workload<'a> {
    matrix: &'a Matrix,
    k: usize,
    answers: Vec<Answer>,
    input: DeviceMatrix<'a>,
    lengths: Vec<i32>,
}

impl<'a> Workload<'a> {
    pub fn new(device: &'a Device, matrix: &'a Matrix, k: usize, length: Option<u32>) -> Result<Self> {
        let (rows, cols) = (matrix.layout.rows(), matrix.layout.cols);
        let live = length.map_or(cols, |length| cols.min(length as usize));
        let answer = |row| Answer::by_partition(matrix.row(row, live).into_iter().zip(0..), k);
        let answers = (0..rows).into_par_iter().map(answer).collect();
        let lengths = length.map_or(Vec::new(), |_| vec![live as i32; rows]);
        let input = matrix.upload(device, timing::copies(matrix.bytes.len(), ROTATED_BYTES))?;
        Ok(Self { matrix, k, answers, input, lengths })
    }

    /// Returns the microseconds and the scratch bytes of a call. Each copy of the input has its own outputs.
    pub fn time(&self, settings: Settings) -> Result<(f64, usize)> {
        let call = |sets| call(&self.input, &self.lengths, self.k, Settings { sets, ..settings });
        let estimated = timing::estimate(&call(1)?)?;
        let launches = timing::launches(estimated, 2);
        let turns = launches.min(self.input.buffer.copies);
        let replays = if estimated > SLOW_CALL { FEW_REPLAYS } else { REPLAYS };
        let call = call(turns)?;
        let us = Graph { launches: launches - launches % turns, turns, warm_ups: 1, replays }.time(&call)?;
        answer::compare(self.matrix, &self.answers.iter().collect_vec(), settings.order, &call.results()?)?;
        Ok((us, call.buffers.exec.scratch_size))
    }
}
