//! A cache that is read through a working set. `ggml-topk check` adds every option of the lists, and real GPUs.

use super::{Problem, on_every_backend};
use crate::random::{Random, seeds};
use ggml_topk::ffi::{self, ggml_topk_cells, ggml_topk_exec, ggml_topk_gather_desc};
use ggml_topk::{Attention, Backend, Heads, KeyType, List, NewRows, Status, WorkingSet};
use std::collections::BTreeSet;

const ROW_BYTES: usize = 64;

/// Bytes at a multiple of 16.
struct Aligned(Vec<u128>);

impl Aligned {
    fn new(bytes: usize) -> Self {
        Self(vec![0; bytes.div_ceil(16)])
    }

    fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: any bytes are numbers.
        unsafe { self.0.align_to_mut().1 }
    }
}

/// Rows of 32 halves, each filled with one byte.
struct Cached {
    backend: Backend,
    cache: Vec<u8>,
    state: Aligned,
    lines: Aligned,
    capacity: usize,
}

impl Cached {
    fn new(backend: Backend, cols: usize, capacity: usize) -> Self {
        let cache = (0..cols * ROW_BYTES).map(|at| (at / ROW_BYTES) as u8).collect();
        let state = Aligned::new(WorkingSet::state_size(capacity, cols).unwrap());
        Self { backend, cache, state, lines: Aligned::new(capacity * ROW_BYTES), capacity }
    }

    fn attention(&self, rows: usize) -> Attention {
        Attention::new(rows, KeyType::F16, 32, 32).backend(self.backend)
    }

    /// Checks each pick's line, and returns how many cells crossed the link.
    fn fetch(&mut self, picks: &[i32], forget: bool) -> ggml_topk::Result<u64> {
        let (cols, mut lines, attention) =
            (self.cache.len() / ROW_BYTES, vec![0; picks.len()], self.attention(1));
        let before = if forget { 0 } else { self.state.0[0] as u64 };
        let mut list: List = List::new(picks, picks.len(), &self.cache[..], cols);
        let mut set = WorkingSet::new(self.state.bytes(), self.lines.bytes(), self.capacity, cols);
        (list.on_host, set.forget) = (true, forget);
        attention.fetch(set, &[list], &mut lines)?;
        for (&pick, line) in picks.iter().zip(lines) {
            let right = self.cache.chunks(ROW_BYTES).nth(pick as usize);
            assert_eq!(self.lines.bytes().chunks(ROW_BYTES).nth(line as usize), right, "pick {pick}");
        }
        Ok(self.state.0[0] as u64 - before)
    }

    fn store(&mut self, cells: &[i64], byte: u8) {
        let (rows, cols, attention) =
            (vec![byte; cells.len() * ROW_BYTES], self.cache.len() / ROW_BYTES, self.attention(cells.len()));
        let set = WorkingSet::new(self.state.bytes(), self.lines.bytes(), self.capacity, cols);
        attention
            .store(set, NewRows { rows: &rows, row_bytes: ROW_BYTES, cells, cache: &mut self.cache })
            .unwrap();
        let mut stored = cells.iter().filter_map(|&cell| self.cache.chunks(ROW_BYTES).nth(cell as usize));
        assert!(stored.all(|row| row == [byte; ROW_BYTES]));
    }
}

fn fetch_in_turns(backend: Backend) {
    let cells = |range: std::ops::Range<i32>| range.collect::<Vec<_>>();
    let mut cached = Cached::new(backend, 2000, 900);
    let mut fetch = |picks: &[i32]| cached.fetch(picks, false).unwrap();
    assert_eq!(fetch(&[cells(0..300), cells(0..300), vec![-1, 2000]].concat()), 300, "a cell crosses once");
    assert_eq!([fetch(&cells(300..600)), fetch(&cells(600..900))], [300; 2]);
    assert_eq!([fetch(&cells(0..300)), fetch(&cells(0..300)), fetch(&cells(600..900))], [0; 3]);
    assert_eq!(fetch(&cells(900..1200)), 300);
    assert_eq!(fetch(&[cells(0..300), cells(600..1200)].concat()), 0, "the least recently used were evicted");

    cached.store(&[5, 5, 400, -1, 2000, 700], 0xee);
    assert_eq!(cached.fetch(&[cells(0..300), cells(600..1200)].concat(), false).unwrap(), 2);
    cached.cache.reverse();
    cached.state.bytes().fill(0x77);
    assert_eq!(cached.fetch(&cells(0..300), true).unwrap(), 300);
}

#[test]
fn only_rows_that_are_new_or_long_unused_cross_the_link() {
    on_every_backend(fetch_in_turns);
}

#[cfg(all(feature = "emu", topk_radix))]
#[test]
fn removing_any_barrier_is_caught() {
    use crate::machines::{assert_every_barrier_is_needed, assert_reached, machine};
    assert_every_barrier_is_needed(&["host-cache"], 7, |skipped| {
        for (seed, backend) in
            [(0, Backend::Emu32), (1, Backend::Emu64), (2, Backend::Emu32), (3, Backend::Emu32)]
        {
            let mut machine = machine(seed, 3, 256, 48);
            machine.skipped_barrier.clone_from(skipped);
            let reached = machine.run(|| fetch_in_turns(backend));
            if skipped.is_none() {
                assert_reached(&reached, &["forget", "claim", "fill", "store", "eviction"]);
            }
        }
    });
}

#[test]
fn a_list_that_cannot_fit_is_refused() {
    let error = Cached::new(Backend::Cpu, 9, 2).fetch(&[0, 1, 2], false).unwrap_err();
    assert_eq!(error.status(), Status::InvalidArgument);
    assert!(error.to_string().contains("capacity is 2, but the lists can name 3 cells"), "{error}");
}

#[test]
fn a_call_of_no_streams_writes_nothing_though_its_queries_would_not_fit() {
    on_every_backend(|backend| {
        let (mut cached, mut keys, mut mask) =
            (Cached::new(backend, 9, 1), Aligned::new(2 * ROW_BYTES), [7u16; 2]);
        keys.bytes().fill(7);
        let mut cells =
            ggml_topk_cells { streams: 0, ..ggml_topk_cells::packed(KeyType::F16, [32; 2], 1, 2, 9, 1) };
        let (list, set, picks) = (&mut cells.lists[0], &mut cells.working_set, [3, 4]);
        (list.options, list.picks, list.keys) =
            (ffi::GGML_TOPK_LIST_ON_HOST, picks.as_ptr(), cached.cache.as_ptr().cast());
        (set.capacity, set.cols) = (1, 9);
        (set.state, set.keys) = (cached.state.0.as_mut_ptr().cast(), cached.lines.0.as_mut_ptr().cast());
        let (gathered_keys, gathered_mask) = (keys.0.as_mut_ptr().cast(), mask.as_mut_ptr().cast());
        let desc =
            ggml_topk_gather_desc { gathered_keys, gathered_mask, ..ggml_topk_gather_desc::packed(cells, 1) };
        let exec = ggml_topk_exec { backend: backend as u32, ..Default::default() };
        // SAFETY: the buffers have room even for one stream.
        assert_eq!(unsafe { ffi::ggml_topk_gather(&desc, &exec) }, ffi::GGML_TOPK_OK);
        assert_eq!((&*keys.bytes(), mask), (&[7; 2 * ROW_BYTES][..], [7; 2]), "{backend}");
    });
}

#[test]
fn preloaded_rows_do_not_cross_again_unless_they_are_written() {
    on_every_backend(|backend| {
        let mut cached = Cached::new(backend, 200, 90);
        cached.state.bytes().fill(0x77);
        cached.lines.bytes()[..60 * ROW_BYTES].copy_from_slice(&cached.cache[..60 * ROW_BYTES]);
        let mut preload = |preloaded| {
            let mut set = WorkingSet::new(cached.state.bytes(), cached.lines.bytes(), 90, 200);
            (set.forget, set.preloaded) = (true, preloaded);
            let new = NewRows { rows: &[][..], row_bytes: 0, cells: &[7, 59, 60][..], cache: &mut [][..] };
            Attention::new(3, KeyType::F16, 32, 32).backend(backend).store(set, new)
        };
        assert!(preload(91).unwrap_err().to_string().contains("preloaded is 91"));
        preload(60).unwrap();
        cached.cache[7 * ROW_BYTES] = 0xee;
        assert_eq!(cached.fetch(&(0..90).collect::<Vec<_>>(), false).unwrap(), 2 + 30);
    });
}

#[test]
fn a_head_that_picks_its_own_cells_fetches_only_its_own_rows() {
    const COLS: usize = 50;
    on_every_backend(|backend| {
        let mut cached = Cached::new(backend, 2 * COLS, 6);
        let attention = cached.attention(1).kv_heads(2);
        let mut fetch_after = |written: i64, picks: [[i32; 2]; 2], heads| {
            let Cached { cache, state, lines: keys, .. } = &mut cached;
            let (before, mut lines) = (state.0[0] as u64, [0; 4]);
            let mut set = WorkingSet::new(state.bytes(), keys.bytes(), 6, COLS);
            set.heads = 2;
            let (rows, cells) = (&vec![0xee; 2 * ROW_BYTES][..], &[written][..]);
            attention.store(set, NewRows { rows, row_bytes: rows.len(), cells, cache })?;

            let mut list: List = List::new(picks.as_flattened(), 2, &cache[..], COLS);
            let mut set = WorkingSet::new(state.bytes(), keys.bytes(), 6, COLS);
            (list.on_host, list.picks_by_kv_head, set.heads) = (true, true, heads);
            attention.fetch(set, &[list], &mut lines)?;
            for (slot, line) in lines.into_iter().enumerate() {
                let row = 2 * picks[slot / 2][slot % 2] as usize + slot / 2;
                assert_eq!(
                    keys.bytes().chunks(ROW_BYTES).nth(line as usize),
                    cache.chunks(ROW_BYTES).nth(row)
                );
            }
            Ok::<_, ggml_topk::Error>(state.0[0] as u64 - before)
        };
        assert_eq!(fetch_after(50, [[3, 49], [7, 49]], 2).unwrap(), 4);
        assert_eq!(
            fetch_after(-1, [[3, 7], [7, 49]], 2).unwrap(),
            1,
            "only the other head had picked cell 7"
        );
        assert_eq!(fetch_after(49, [[3, 49], [7, 49]], 2).unwrap(), 2, "a store drops every head's line");
        let error = fetch_after(-1, [[0; 2]; 2], 3).unwrap_err().to_string();
        assert!(error.contains("the working set has 3 heads, but a query has picks for 2"), "{error}");
    });
}

#[test]
fn attention_is_right_in_slices_and_a_prompt_fetches_a_cell_once() {
    for seed in seeds(9) {
        let random = &mut Random::new(seed);
        let (sizes, kind) =
            (random.pick(&[[576, 512], [128, 128]]), random.pick(&[KeyType::F16, KeyType::Q8_0]));
        let (whole, prompt) = (seed % 3 == 0, seed % 3 == 1);
        let rows = if prompt { 50 } else { 5 };
        let problem = Problem::new(random, kind, sizes, [rows, 3, 4]);
        let capacity = match seed % 3 {
            0 => problem.cols,
            1 => problem.cols.div_ceil(3).max(4),
            _ => 4 + random.below(8),
        };
        on_every_backend(|backend| {
            let mut state = Aligned::new(WorkingSet::state_size(capacity, problem.cols).unwrap());
            let [mut keys, mut values] = sizes.map(|size| Aligned::new(capacity * kind.row_size(size)));
            let (mut list, mut result) = (problem.list(), vec![f32::NAN; rows * 3 * sizes[1]]);
            let mut set = WorkingSet::new(state.bytes(), keys.bytes(), capacity, problem.cols);
            (list.on_host, set.values) = (true, list.values.and(Some(values.bytes())));
            let heads = Heads::<f32>::new(&problem.q, 3, Problem::SCALE);
            problem.attention(backend).attend_through(set, &[list], &heads, &mut result).unwrap();
            assert!(problem.is_result(&result), "seed {seed} on {backend}");

            let live = (0..rows).flat_map(|row| problem.slots(row)).flatten();
            let distinct: BTreeSet<_> = live.map(|cell| cell.key.as_ptr()).collect();
            let once = whole || prompt && backend != Backend::Cpu;
            assert!(!once || state.0[0] as u64 == distinct.len() as u64, "seed {seed} on {backend}");
        });
    }
}
