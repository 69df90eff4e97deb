//! Store and fetch on a cache in host memory, in turns. No fetched row may be stale.

use crate::call::{Buffers, Settings, succeed};
use crate::device::Device;
use crate::op::{Case, pick, size};
use anyhow::{Result, ensure};
use ggml_topk::ffi::{
    self, ggml_topk_cells, ggml_topk_fetch_desc, ggml_topk_store_desc, ggml_topk_working_set,
};
use ggml_topk::{KeyType, WorkingSet};
use itertools::{Itertools, izip};
use rand::Rng;

const TURNS: usize = 8;

pub fn case(seed: u64, most_picks: usize) -> Case {
    let name = format!("store and fetch host seed={seed}.");
    Case::new(name, TURNS, move |device| run(device, seed, most_picks))
}

fn run(device: &Device, seed: u64, most_picks: usize) -> Result<()> {
    let rng = &mut crate::input::rng(seed);
    let (kind, key_size, k) = (pick(rng, KeyType::ALL), pick(rng, &[32, 128, 576]), size(rng, most_picks));
    let (bytes, capacity, cols, count) =
        (kind.row_size(key_size), k * size(rng, 3), k * size(rng, 6), size(rng, k));
    let mut cache = (0..cols * bytes).map(|_| rng.random::<u8>()).collect_vec();

    let mut cells = ggml_topk_cells::packed(kind, [key_size as i64; 2], 1, 1, cols as i64, k as i64);
    cells.lists[0].options = ffi::GGML_TOPK_LIST_ON_HOST;
    // The state starts as garbage.
    let options = ffi::GGML_TOPK_WORKING_SET_FORGET;
    cells.working_set =
        ggml_topk_working_set { options, capacity: capacity as i64, cols: cols as i64, ..Default::default() };
    let mut fetch =
        ggml_topk_fetch_desc { size: size_of::<ggml_topk_fetch_desc>() as u32, cells, ..Default::default() };
    let mut buffers = Buffers::new(device, Settings::default(), ffi::ggml_topk_fetch_scratch_size, &fetch)?;
    let (list, set) = (&mut fetch.cells.lists[0], &mut fetch.cells.working_set);
    (list.keys, list.picks) = (buffers.input("host keys", &cache)?, buffers.input("picks", &vec![0i32; k])?);
    set.state = buffers.input("state", &vec![0xffu8; WorkingSet::state_size(capacity, cols)?])?;
    set.keys = buffers.input("keys", &vec![0u8; capacity * bytes])?;
    let store = ggml_topk_store_desc {
        size: size_of::<ggml_topk_store_desc>() as u32,
        count: count as i64,
        row_bytes: bytes as i64,
        rows: buffers.input("rows", &vec![0u8; count * bytes])?,
        cells: buffers.input("cells", &vec![0i64; count])?,
        cache: list.keys.cast_mut(),
        cache_stride: ffi::GGML_TOPK_PACKED,
        working_set: ggml_topk_working_set { options: 0, ..*set },
    };
    fetch.lines = buffers.input("lines", &vec![0i32; k])?;

    for turn in 0..TURNS {
        let picks = (0..k).map(|_| rng.random_range(-1..=cols as i32)).collect_vec();
        buffers.write("picks", &picks)?;
        // SAFETY: every buffer is one of `buffers`.
        succeed(unsafe { ffi::ggml_topk_fetch(&fetch, &buffers.exec) })?;
        fetch.cells.working_set.options = 0;
        let keys = buffers.read::<u8>("keys")?;
        for (&pick, line) in izip!(&picks, buffers.read::<i32>("lines")?) {
            let row = |rows: &'_ [u8], row: i32| rows.chunks(bytes).nth(row as usize).map(<[u8]>::to_vec);
            ensure!(row(&keys, line) == row(&cache, pick), "in turn {turn}, line {line} is not cell {pick}");
        }

        // A cell that is named twice gets the same row twice.
        let written = (0..count).map(|_| i64::from(pick(rng, &picks))).collect_vec();
        let row = |cell: i64| (0..bytes).map(move |at| (at as i64 + 7 * cell + 31 * turn as i64) as u8);
        buffers.write("cells", &written)?;
        buffers.write("rows", &written.iter().flat_map(|&cell| row(cell)).collect_vec())?;
        // SAFETY: as above.
        succeed(unsafe { ffi::ggml_topk_store(&store, &buffers.exec) })?;
        for cell in written {
            if let Some(old) = cache.chunks_mut(bytes).nth(cell as usize) {
                old.iter_mut().set_from(row(cell));
            }
        }
    }
    ensure!(buffers.read::<u8>("host keys")? == cache, "the cache does not hold what was stored");
    buffers.check_guards()
}
