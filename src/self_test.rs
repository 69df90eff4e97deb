//! A known-answer test of an op on a GPU: small seeded calls, whose outputs must be the CPU's.

use crate::KeyType::{F16, Q8_0};
use crate::error::{Result, ensure};
use crate::exec::Exec;
use crate::ffi::*;
use crate::gpu::abi::Device;
use crate::gpu::{self, Gpu};
use crate::ops::{Op, Plan, check_and_run};
use crate::{Backend, Format, KeyType, SampleParams, f16};
use std::ops::Range;

/// The room for a call's arrays. The rest of the scratch is the call's own.
const ARRAY_BYTES: usize = 4 << 20;

/// A call's arrays, at the same offsets on the host and on the device.
struct Arrays {
    host: Vec<u128>,
    /// Where a descriptor finds them.
    base: *mut u8,
    used: usize,
    /// With how far a number of each may be off. At 0 the bits must agree.
    outputs: Vec<(Range<usize>, f32)>,
}

impl Arrays {
    /// `item` gets random bits, which depend only on the item's place.
    fn input<T, P>(&mut self, count: i64, item: impl Fn(u32) -> T) -> *mut P {
        let (start, bytes) = (self.used, count as usize * size_of::<T>());
        self.used = (start + bytes).next_multiple_of(256);
        assert!(self.used <= ARRAY_BYTES);
        if self.base == self.host.as_mut_ptr().cast() {
            for at in (start..start + bytes).step_by(size_of::<T>()) {
                let bits = (at as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
                let bits = (bits ^ bits >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 32;
                // SAFETY: the place is aligned, and within `host`.
                unsafe { self.base.add(at).cast::<T>().write(item(bits as u32)) };
            }
        }
        self.base.wrapping_add(start).cast()
    }

    fn output<P>(&mut self, words: i64, tolerance: f32) -> *mut P {
        self.outputs.push((self.used / 4..self.used / 4 + words as usize, tolerance));
        self.input(words, |_| u32::MAX)
    }

    /// Rows of small integers, whose sums of products are exact in any order. `q8_0` scales them by 2^-4.
    fn cache<P>(&mut self, kind: KeyType, numbers: i64) -> *mut P {
        let block = |bits: u32| {
            let mut block: [u8; 34] =
                std::array::from_fn(|at| small(bits.rotate_left(at as u32)) as i8 as u8);
            block[..2].copy_from_slice(&f16::from_f32(0.0625).to_le_bytes());
            block
        };
        match kind {
            Q8_0 => self.input(numbers / 32, block),
            _ => self.input(numbers, |bits| f16::from_f32(small(bits))),
        }
    }
}

fn small(bits: u32) -> f32 {
    (bits & 7) as f32 - 4.0
}

/// Many tie, and some are NaN.
fn logit(bits: u32) -> f32 {
    if bits.is_multiple_of(997) { f32::NAN } else { (bits >> 20) as f32 / 256.0 }
}

/// # Safety
/// As for `trial`.
unsafe fn trials<C: Copy, D: Descriptor>(
    exec: &Exec,
    describe: fn(&mut Arrays, C) -> D,
    cases: &[C],
) -> Result<()> {
    // SAFETY: the caller's promise.
    cases.iter().try_for_each(|&case| unsafe { trial(exec, |arrays| describe(arrays, case)) })
}

/// # Safety
/// `exec` has `GGML_TOPK_SELF_TEST_BYTES` of scratch. `describe` takes every buffer from its argument.
unsafe fn trial<D: Descriptor>(exec: &Exec, describe: impl Fn(&mut Arrays) -> D) -> Result<()> {
    let mut arrays =
        Arrays { host: vec![0; ARRAY_BYTES / 16], base: std::ptr::null_mut(), used: 0, outputs: Vec::new() };
    arrays.base = arrays.host.as_mut_ptr().cast();
    let (op, on_host) = describe(&mut arrays).parse()?;
    let (host, used, outputs) = (arrays.base, arrays.used, std::mem::take(&mut arrays.outputs));
    (arrays.base, arrays.used) = (exec.scratch, 0);
    let (_, on_device) = describe(&mut arrays).parse()?;

    let (real, cpu) = (Gpu::open(exec)?, Exec::new(Backend::Cpu));
    let (scratch, scratch_size) = (exec.scratch.wrapping_add(used), exec.scratch_size - used);
    let (target, own) = (gpu::target(exec.backend), Exec { scratch, scratch_size, ..*exec });
    // SAFETY: both copies of the arrays have `used` bytes, and the device's scratch follows its copy.
    unsafe {
        let blank = std::slice::from_raw_parts(host.cast::<u32>(), used / 4).to_vec();
        let plan = op.plan_cpu(cpu.threads)?;
        crate::api::with_scratch(plan.scratch_size(), |scratch| {
            check_and_run(&op, &plan, &on_host, &Exec { scratch, scratch_size: usize::MAX, ..cpu }, false)
        })?;
        // A card of one SM would get the kernels of a large batch.
        for sms in [real.device.sms, 1] {
            let mut given = blank.clone();
            target.copy(exec.scratch, given.as_ptr().cast(), used, true, exec)?;
            let gpu = Gpu { device: Device { sms, ..real.device }, ..real };
            check_and_run(&op, &op.plan_gpu(gpu)?, &on_device, &own, false)?;
            target.copy(given.as_mut_ptr().cast(), exec.scratch, used, false, exec)?;
            for (at, tolerance) in
                outputs.iter().flat_map(|(words, tolerance)| words.clone().map(|at| (at, *tolerance)))
            {
                let (given, right) = (given[at], *host.cast::<u32>().add(at));
                let close =
                    tolerance > 0.0 && (f32::from_bits(given) - f32::from_bits(right)).abs() <= tolerance;
                ensure!(
                    given == right || close,
                    Device,
                    "{} gave {given:#x} where the CPU gives {right:#x}",
                    op.describe()
                );
            }
        }
    }
    Ok(())
}

fn top_k(arrays: &mut Arrays, [rows, cols, k]: [i64; 3]) -> ggml_topk_desc {
    let (input, indices) = (arrays.input(rows * cols, logit), arrays.output(rows * k, 0.0));
    let order = if k > 100 { GGML_TOPK_ORDER_INDEX } else { GGML_TOPK_ORDER_VALUE };
    ggml_topk_desc { input, indices, order, ..ggml_topk_desc::packed(Format::F32, rows, cols, k) }
}

fn draft(arrays: &mut Arrays, [rows, cols, k]: [i64; 3]) -> ggml_topk_draft_desc {
    let (input, ids, logprobs) =
        (arrays.input(rows * cols, logit), arrays.output(rows * k, 0.0), arrays.output(rows * k, 1e-3));
    ggml_topk_draft_desc { input, ids, logprobs, ..ggml_topk_draft_desc::packed(Format::F32, rows, cols, k) }
}

fn sample(arrays: &mut Arrays, [rows, cols, top_k]: [i64; 3]) -> ggml_topk_sample_desc {
    let mut params = SampleParams::default();
    (params.top_k, params.top_p, params.temperature) = (top_k as i32, 0.9, 0.8);
    ggml_topk_sample_desc {
        input: arrays.input(rows * cols, logit),
        params: arrays.input(rows, |_| params),
        uniforms: arrays.input(rows, |bits| (bits >> 8) as f32 / (1 << 24) as f32),
        tokens: arrays.output(rows, 0.0),
        counts: arrays.output(rows, 0.0),
        ..ggml_topk_sample_desc::packed(Format::F32, rows, cols)
    }
}

fn indexer(
    arrays: &mut Arrays,
    (kind, [heads, queries, cols]): (KeyType, [i64; 3]),
) -> ggml_topk_indexer_desc {
    const K: i64 = 64;
    ggml_topk_indexer_desc {
        q: arrays.input(queries * heads * 128, small),
        keys: arrays.cache(kind, cols * 128),
        weights: arrays.input(queries * heads, small),
        visible: arrays.input(queries * cols / 32, |bits| bits | bits << 1),
        indices: arrays.output(queries * K, 0.0),
        order: GGML_TOPK_ORDER_INDEX,
        ..ggml_topk_indexer_desc::packed(kind, heads, queries, cols, K)
    }
}

fn among_candidates(arrays: &mut Arrays) -> ggml_topk_indexer_desc {
    let picking = indexer(arrays, (F16, [2, 4, 1024]));
    let candidates = arrays.input(4 * 30, |bits| (bits % 128) as i32);
    ggml_topk_indexer_desc { candidates, candidate_count: 30, candidate_size: 8, ..picking }
}

fn block_maxima(arrays: &mut Arrays) -> ggml_topk_indexer_desc {
    let picking = indexer(arrays, (F16, [2, 4, 1024]));
    let (options, values) = (GGML_TOPK_INDEXER_ALL_SCORES, arrays.output(4 * 8, 0.0));
    ggml_topk_indexer_desc { options, values, block_size: 128, ..picking }
}

/// Each query has about 100 picks.
fn cells(arrays: &mut Arrays, kind: KeyType, sizes: [i64; 2], queries: i64) -> ggml_topk_cells {
    const COLS: i64 = 256;
    let [key_size, value_size] = sizes;
    let mut cells = ggml_topk_cells::packed(kind, sizes, 1, queries, COLS, 110);
    let list = &mut cells.lists[0];
    (list.picks, list.keys) =
        (arrays.input(queries * list.k, |bits| (bits % 280) as i32 - 9), arrays.cache(kind, COLS * key_size));
    if key_size == value_size {
        list.values = arrays.cache(kind, COLS * value_size);
    }
    cells
}

fn attend(arrays: &mut Arrays, (kind, sizes): (KeyType, [i64; 4])) -> ggml_topk_attend_desc {
    let [key_size, value_size, queries, heads] = sizes;
    let q = arrays.input(queries * heads * key_size, small);
    let result = arrays.output(queries * heads * value_size, 1e-2);
    let cells = cells(arrays, kind, [key_size, value_size], queries);
    ggml_topk_attend_desc { q, result, ..ggml_topk_attend_desc::packed(cells, heads, 0.02) }
}

/// With `heads`, through a working set that holds one query's picks. Two heads take the place of the two queries.
fn gather(arrays: &mut Arrays, (kind, heads): (KeyType, Option<i64>)) -> ggml_topk_gather_desc {
    let mut cells = cells(arrays, kind, [576, 512], 2);
    let k = cells.lists[0].k;
    if let Some(heads) = heads {
        let (list, set) = (&mut cells.lists[0], &mut cells.working_set);
        (cells.kv_heads, cells.queries, list.cols) = (heads, 2 / heads, list.cols / heads);
        (list.options, list.pick_strides[0]) = (GGML_TOPK_LIST_ON_HOST, GGML_TOPK_PACKED);
        (set.options, set.capacity) = (GGML_TOPK_WORKING_SET_FORGET, heads * k);
        (set.cols, set.heads) = (list.cols, heads);
        (set.state, set.keys) = (arrays.input(4096, |_| 0xffu8), arrays.cache(kind, set.capacity * 576));
    }
    let (gathered_keys, gathered_mask) = (arrays.output(k * 576, 0.0), arrays.output(k, 0.0));
    ggml_topk_gather_desc { gathered_keys, gathered_mask, ..ggml_topk_gather_desc::packed(cells, k) }
}

fn store(arrays: &mut Arrays) -> ggml_topk_store_desc {
    let state = arrays.input(256, |_| 0u8);
    let working_set = ggml_topk_working_set { capacity: 1, cols: 8, state, ..Default::default() };
    let sizes = ggml_topk_store_desc { count: 1, row_bytes: 1024, cache_stride: 1024, ..Default::default() };
    let (rows, cells, cache) =
        (arrays.input(256, |bits| bits), arrays.input(1, |_| 5i64), arrays.output(8 * 256, 0.0));
    ggml_topk_store_desc { rows, cells, cache, working_set, ..sizes }
}

/// # Safety
/// `exec` has scratch in its backend's memory.
pub(crate) unsafe fn run(op: u32, exec: &Exec) -> Result<()> {
    ensure!(exec.backend != Backend::Cpu, InvalidArgument, "the CPU is what a self-test compares with");
    exec.scratch_span(GGML_TOPK_SELF_TEST_BYTES as usize)?;
    const LOGITS: [[i64; 3]; 3] = [[1, 100_000, 40], [3, 30_000, 0], [40, 256, 8]];
    const ATTENDED: [[i64; 4]; 3] = [[576, 512, 2, 64], [256, 256, 4, 12], [128, 128, 4, 16]];
    // SAFETY: the caller's promise, and the size was just checked.
    unsafe {
        match op {
            GGML_TOPK_OP_TOP_K => trials(exec, top_k, &[[1, 100_000, 2048], [8, 4096, 512], LOGITS[2]]),
            GGML_TOPK_OP_DRAFT => trials(exec, draft, &[LOGITS[0], LOGITS[2]]),
            GGML_TOPK_OP_SAMPLE => trials(exec, sample, &LOGITS),
            GGML_TOPK_OP_INDEXER => {
                trials(exec, indexer, &[(F16, [64, 1, 2048]), (Q8_0, [4, 1, 2048])])?;
                trials(exec, indexer, &[(F16, [4, 40, 1024]), (Q8_0, [64, 6, 1024])])?;
                trial(exec, block_maxima)?;
                trial(exec, among_candidates)
            }
            GGML_TOPK_OP_ATTEND => {
                trials(exec, attend, &ATTENDED.map(|sizes| (F16, sizes)))?;
                trials(exec, attend, &ATTENDED.map(|sizes| (Q8_0, sizes)))
            }
            GGML_TOPK_OP_GATHER => trials(exec, gather, &[(F16, None), (Q8_0, None)]),
            GGML_TOPK_OP_HOST_CACHE => {
                trials(exec, gather, &[(F16, Some(1)), (Q8_0, Some(2))])?;
                trial(exec, store)
            }
            _ => Err(crate::Error::new(crate::Status::InvalidArgument, format!("unknown op {op}"))),
        }
    }
}
