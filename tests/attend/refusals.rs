//! Bad input gets a status and its cause, and the result stays as it was.

use super::{Problem, on_every_backend};
use crate::random::Random;
use ggml_topk::Status::{self, *};
use ggml_topk::ffi::{self, ggml_topk_attend_desc, ggml_topk_exec, ggml_topk_gather_desc};
use ggml_topk::{Backend, Heads, KeyType};
use std::ffi::CStr;
use std::ptr::{null, null_mut};

type Spoil = fn(&mut ggml_topk_attend_desc);

/// The support query sees these too.
const DECLINED: [(Status, &str, Spoil); 16] = [
    (Unsupported, "unknown key type 12", |desc| desc.cells.key_type = 12),
    (Unsupported, "key_size is 570", |desc| desc.cells.key_size = 570),
    (Unsupported, "key_size is 1056", |desc| desc.cells.key_size = 1056),
    (InvalidArgument, "cannot be the start of keys", |desc| desc.cells.value_size = 608),
    (InvalidArgument, "heads is 0", |desc| desc.heads = 0),
    (InvalidArgument, "multiple of kv_heads, 3", |desc| desc.cells.kv_heads = 3),
    (InvalidArgument, "scale is 0.0", |desc| desc.scale = 0.0),
    (InvalidArgument, "scale is NaN", |desc| desc.scale = f32::NAN),
    (InvalidArgument, "queries is -1", |desc| desc.cells.queries = -1),
    (InvalidArgument, "cols is 2147483648", |desc| desc.cells.lists[0].cols = 1 << 31),
    (InvalidArgument, "k is -3", |desc| desc.cells.lists[1].k = -3),
    (InvalidArgument, "unknown options 0x4", |desc| desc.cells.lists[0].options = 4),
    (Unsupported, "page_size is 48", |desc| desc.cells.lists[0].page_size = 48),
    (InvalidArgument, "page_count is -1", |desc| desc.cells.lists[0].page_count = -1),
    (Overflow, "keys overflow", |desc| desc.cells.lists[0].key_strides[0] = 1 << 62),
    (Overlap, "a stride of result", |desc| desc.result_strides[0] = 2048 - 16),
];
const DECLINED_BY_GPUS: [(Status, &str, Spoil); 3] = [
    (Unsupported, "gather instead", |desc| desc.cells.value_size = 64),
    (Misaligned, "the stride of q", |desc| desc.q_strides[0] = 2304 + 4),
    (Misaligned, "the stride of keys", |desc| desc.cells.lists[0].key_strides[0] = 1152 + 8),
];
const REFUSED: [(Status, &str, Spoil); 9] = [
    (NullPointer, "q is null", |desc| desc.q = null()),
    (NullPointer, "result is null", |desc| desc.result = null_mut()),
    (NullPointer, "keys is null", |desc| desc.cells.lists[0].keys = null()),
    (NullPointer, "picks is null", |desc| desc.cells.lists[0].picks = null()),
    (InvalidArgument, "values is set", |desc| desc.cells.lists[0].values = desc.q),
    (InvalidArgument, "blocks is 0", |desc| desc.cells.lists[0].block_cells = desc.q.cast()),
    (NullPointer, "pages is null", |desc| desc.cells.lists[0].page_count = 3),
    (InvalidArgument, "page_count is 0", |desc| desc.cells.lists[0].pages = desc.q.cast()),
    (Overlap, "result and sinks overlap", |desc| desc.sinks = desc.result.cast()),
];

fn problem() -> Problem {
    Problem::new(&mut Random::new(0), KeyType::F16, [576, 512], [2, 4, 20])
}

fn last_error() -> String {
    // SAFETY: the library's strings are terminated.
    unsafe { CStr::from_ptr(ffi::ggml_topk_last_error()) }.to_string_lossy().into()
}

#[test]
fn the_c_api_names_the_cause() {
    let problem = problem();
    on_every_backend(|backend| {
        let declined = DECLINED.iter().chain(DECLINED_BY_GPUS.iter().filter(|_| backend != Backend::Cpu));
        let cases = declined.map(|case| (case, true)).chain(REFUSED.iter().map(|case| (case, false)));
        for (&(status, cause, spoil), declines) in cases {
            let (mut result, mut scratch) = (vec![-7.0f32; 2 * 4 * 512], vec![0u128; 1 << 16]);
            let mut cells = ffi::ggml_topk_cells::packed(KeyType::F16, [576, 512], 1, 2, 29, 20);
            cells.options = ffi::GGML_TOPK_CELLS_VALUES_IN_KEYS;
            cells.lists[0].picks = problem.picks.as_ptr();
            cells.lists[0].keys = problem.caches[0].as_ptr().cast();
            let mut desc = ggml_topk_attend_desc::packed(cells, 4, 1.0);
            (desc.q, desc.result) = (problem.q.as_ptr().cast(), result.as_mut_ptr().cast());
            spoil(&mut desc);
            let (scratch_size, scratch) = (16 * scratch.len(), scratch.as_mut_ptr().cast());
            let exec =
                ggml_topk_exec { backend: backend as u32, scratch, scratch_size, ..Default::default() };
            // SAFETY: a refused call follows no pointer of the descriptor.
            let [support, given] =
                unsafe { [ffi::ggml_topk_attend_support(&desc, &exec), ffi::ggml_topk_attend(&desc, &exec)] };
            assert!(
                given == status as i32 && last_error().contains(cause),
                "{cause}: {given}, {}",
                last_error()
            );
            assert_eq!(support, if declines { given } else { ffi::GGML_TOPK_OK }, "{cause}");
            assert!(result.iter().all(|&number| number == -7.0), "{cause}");
        }
    });
}

#[test]
fn a_descriptor_whose_init_failed_is_refused() {
    let cells = ffi::ggml_topk_cells::packed(KeyType::F16, [128; 2], 1, 0, 1, 1);
    let (mut attend, mut gather) =
        (ggml_topk_attend_desc::packed(cells, 1, 1.0), ggml_topk_gather_desc::packed(cells, 1));
    let (exec, sizes) = (ggml_topk_exec::default(), [size_of_val(&attend), size_of_val(&gather)]);
    // SAFETY: each pointer comes from a reference, and there are no queries, so no buffers either.
    unsafe {
        let calls = |attend: &_, gather: &_| {
            [ffi::ggml_topk_attend(attend, &exec), ffi::ggml_topk_gather(gather, &exec)]
        };
        assert_eq!(calls(&attend, &gather), [ffi::GGML_TOPK_OK; 2]);
        assert_ne!(
            ffi::ggml_topk_attend_desc_init(&mut attend, sizes[0], 1, 128, 128, 0, 1, 0, 1, 1, 1.0),
            0
        );
        assert_ne!(ffi::ggml_topk_gather_desc_init(&mut gather, sizes[1], 1, 100, 128, 1, 0, 1, 1), 0);
        assert!(!calls(&attend, &gather).contains(&ffi::GGML_TOPK_OK));
    }
}

#[test]
fn short_slices_are_named() {
    let (problem, mut result) = (problem(), vec![0.0f32; 2 * 4 * 512]);
    for name in ["picks", "keys", "mask", "q", "result"] {
        let short = |own: &str| usize::from(own == name);
        let mut list = problem.list();
        (list.picks, list.keys) = (Some(&problem.picks[short("picks")..]), &list.keys[short("keys")..]);
        list.mask = Some(&problem.mask[short("mask")..]);
        let heads = Heads::<f32>::new(&problem.q[short("q")..], 4, 1.0);
        let error = problem
            .attention(Backend::Cpu)
            .attend(&[list], &heads, &mut result[short("result")..])
            .unwrap_err();
        assert!(error.to_string().contains(&format!("{name} has ")), "{error}");
    }
}

#[test]
#[cfg(all(feature = "emu", topk_radix))]
fn a_gpu_with_too_little_shared_memory_says_to_gather() {
    let (problem, mut result) = (problem(), vec![0.0f32; 2 * 4 * 512]);
    let heads = Heads::<f32>::new(&problem.q, 4, 1.0);
    crate::machines::machine(0, 8, 256, 28).run(|| {
        let error =
            problem.attention(Backend::Emu32).attend(&[problem.list()], &heads, &mut result).unwrap_err();
        assert!(error.status() == Unsupported && error.to_string().contains("gather instead"), "{error}");
    });
}
