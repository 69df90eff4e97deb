//! How calls are timed. Every figure is a median, in microseconds a call.

use crate::call::Call;
use anyhow::Result;
use itertools::Itertools;
use std::time::{Duration, Instant};

/// An input larger than this rotates among copies, so that it comes from memory and not from a cache.
const CACHED_BYTES: usize = 16_000_000;
pub const ROTATED_BYTES: usize = 1 << 30;
const GRAPH_TIME: Duration = Duration::from_millis(4);
const MAX_LAUNCHES: usize = 256;
pub const REPLAYS: usize = 15;
/// The replays of a call that takes milliseconds.
pub const FEW_REPLAYS: usize = 7;

/// How many copies an input of `bytes` rotates among, to fill `total_bytes`.
pub fn copies(bytes: usize, total_bytes: usize) -> usize {
    if bytes > CACHED_BYTES { total_bytes.div_ceil(bytes) } else { 1 }
}

/// The time of a graph of one launch. It includes starting the graph, so it overrates a short call.
pub fn estimate(call: &Call) -> Result<Duration> {
    let replay = call.capture(1, 1)?;
    Ok(replay()?.min(replay()?))
}

/// How many launches of the `estimated` time fill a timed graph.
pub fn launches(estimated: Duration, least: usize) -> usize {
    (GRAPH_TIME.div_duration_f64(estimated) as usize).clamp(least, MAX_LAUNCHES)
}

/// A timed graph of back-to-back launches.
pub struct Graph {
    pub launches: usize,
    /// The copies of the input that the launches cycle through.
    pub turns: usize,
    /// Untimed replays, before the timed ones.
    pub warm_ups: usize,
    pub replays: usize,
}

impl Graph {
    /// Poisons the outputs just before the timed replays, so `verify` afterwards checks what was timed.
    pub fn time(&self, call: &Call) -> Result<f64> {
        let replay = call.capture(self.launches, self.turns)?;
        (0..self.warm_ups).try_for_each(|_| replay().map(drop))?;
        call.poison()?;
        Ok(median(self.replays, |_| replay())? / self.launches as f64)
    }
}

/// The device's time for a call that may take milliseconds. The caller verifies the outputs afterwards.
pub fn on_device(call: &Call, turns: usize) -> Result<f64> {
    Graph { launches: launches(estimate(call)?, 1), turns, warm_ups: 0, replays: FEW_REPLAYS }.time(call)
}

/// The host's time for one launch with no graph, the wait for it, and the copy of its first output.
pub fn round_trip(call: &Call, turns: usize) -> Result<f64> {
    median(REPLAYS, |run| {
        let start = Instant::now();
        call.launch(run % turns)?;
        call.read::<i32>(0).map(drop).map(|()| start.elapsed())
    })
}

fn median(runs: usize, run: impl Fn(usize) -> Result<Duration>) -> Result<f64> {
    let mut times: Vec<Duration> = (0..runs).map(run).try_collect()?;
    times.sort();
    Ok(times[runs / 2].as_secs_f64() * 1e6)
}
