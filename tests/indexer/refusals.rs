//! Bad input gets a status and its cause, and the outputs stay as they were.

use super::{Problem, backends, provide};
use ggml_topk::Status::{self, *};
use ggml_topk::ffi::{self, ggml_topk_exec, ggml_topk_indexer_desc};
use ggml_topk::{Backend, Order};
use std::ffi::CStr;
use std::ptr::{null, null_mut};

type Spoil = fn(&mut ggml_topk_indexer_desc, &mut ggml_topk_exec);

/// The support query sees these too.
const DECLINED: [(Status, &str, Spoil); 23] = [
    (Unsupported, "unknown key type 12", |desc, _| desc.key_type = 12),
    (Unsupported, "head_size is 96", |desc, _| desc.head_size = 96),
    (Unsupported, "page_size is 48", |desc, _| desc.page_size = 48),
    (Unsupported, "block_size is 12", |desc, _| desc.block_size = 12),
    (Unsupported, "block_size is 256", |desc, _| desc.block_size = 256),
    (InvalidArgument, "block_size is set, but the call picks", |desc, _| desc.block_size = 8),
    (Unsupported, "cap of 1000 bytes is too small", |desc, _| {
        (desc.options, desc.block_size, desc.scratch_cap) = (ffi::GGML_TOPK_INDEXER_ALL_SCORES, 8, 1000)
    }),
    (InvalidArgument, "page_count is -1", |desc, _| desc.page_count = -1),
    (InvalidArgument, "sequence_count is -1", |desc, _| desc.sequence_count = -1),
    (Misaligned, "the stride of visible", |desc, _| {
        (desc.visible, desc.visible_strides) = (desc.q.cast(), [9, 0])
    }),
    (Unsupported, "heads is 65", |desc, _| desc.heads = 65),
    (Unsupported, "cap of 100 bytes is too small", |desc, _| desc.scratch_cap = 100),
    (InvalidArgument, "heads is 0", |desc, _| desc.heads = 0),
    (InvalidArgument, "queries is -1", |desc, _| desc.queries = -1),
    (InvalidArgument, "streams is 4294967296", |desc, _| desc.streams = 1 << 32),
    (InvalidArgument, "mask_streams is -1", |desc, _| desc.mask_streams = -1),
    (InvalidArgument, "k is 0", |desc, _| desc.k = 0),
    (InvalidArgument, "k is 41", |desc, _| desc.k = 41),
    (InvalidArgument, "cols is 2147483648", |desc, _| desc.cols = 1 << 31),
    (InvalidArgument, "unknown options 0x8", |desc, _| desc.options = 9),
    (InvalidArgument, "unknown order 3", |desc, _| desc.order = 3),
    (Misaligned, "the stride of mask", |desc, _| desc.mask_strides[0] = 80 + 1),
    (Overflow, "keys overflow", |desc, _| desc.key_strides[0] = 1 << 62),
];
const DECLINED_BY_GPUS: [(Status, &str, Spoil); 2] = [
    (Misaligned, "the stride of q", |desc, _| desc.q_strides[0] = 512 + 4),
    (Misaligned, "the stride of keys", |desc, _| desc.key_strides[0] = 256 + 8),
];
const REFUSED: [(Status, &str, Spoil); 15] = [
    (InvalidArgument, "page_count is 0", |desc, _| desc.pages = desc.q.cast()),
    (NullPointer, "pages is null", |desc, _| desc.page_count = 3),
    (NullPointer, "sequences is null", |desc, _| desc.sequence_count = 3),
    (NullPointer, "visible is null", |desc, _| (desc.sequences, desc.sequence_count) = (desc.q.cast(), 3)),
    (Overlap, "indices and starts overlap", |desc, _| desc.starts = desc.indices),
    (NullPointer, "q is null", |desc, _| desc.q = null()),
    (NullPointer, "keys is null", |desc, _| desc.keys = null()),
    (NullPointer, "weights is null", |desc, _| desc.weights = null()),
    (NullPointer, "indices is null", |desc, _| desc.indices = null_mut()),
    (NullPointer, "values is null", |desc, _| {
        (desc.options, desc.values_stride) = (ffi::GGML_TOPK_INDEXER_ALL_SCORES, 160)
    }),
    (Misaligned, "q is not aligned", |desc, _| desc.q = desc.q.wrapping_byte_add(2)),
    (Overlap, "indices and lengths overlap", |desc, _| desc.lengths = desc.indices),
    (Overlap, "values and mask overlap", |desc, _| desc.values = desc.mask.cast_mut().cast()),
    (Overlap, "the stride of indices", |desc, _| desc.indices_stride = 20 - 4),
    (ScratchTooSmall, "this call needs", |_, exec| exec.scratch_size -= 1),
];

#[test]
fn the_c_api_names_the_cause() {
    let problem = Problem::new(0, [4, 3, 2, 40]);
    for backend in backends() {
        let declined = DECLINED.iter().chain(DECLINED_BY_GPUS.iter().filter(|_| backend != Backend::Cpu));
        for (&(status, cause, spoil), declines) in
            declined.map(|case| (case, true)).chain(REFUSED.iter().map(|case| (case, false)))
        {
            let mut indices = [-7; 30];
            let mut desc = problem.desc(5, &mut indices);
            let mut exec = ggml_topk_exec { backend: backend as u32, ..Default::default() };
            let _scratch = provide(&desc, &mut exec);
            spoil(&mut desc, &mut exec);
            // SAFETY: a refused call follows no pointer of the descriptor.
            let (support, given, message) = unsafe {
                let support = ffi::ggml_topk_indexer_support(&desc, &exec, &mut false);
                (support, ffi::ggml_topk_indexer(&desc, &exec), CStr::from_ptr(ffi::ggml_topk_last_error()))
            };
            assert!(
                given == status as i32 && message.to_string_lossy().contains(cause),
                "{cause}: {given}, {message:?}"
            );
            assert_eq!((support, indices), (if declines { given } else { 0 }, [-7; 30]), "{cause}");
        }
    }
}

#[test]
fn short_slices_are_refused() {
    type Shorten = fn(&mut Problem);
    let spoils: [(&str, Shorten); 10] = [
        ("starts has 5", |problem| problem.starts = Some(vec![1; 5])),
        ("visible has 11", |problem| problem.visible = Some(vec![1; 11])),
        ("pages has 9", |problem| problem.pages = Some((8, vec![1; 9]))),
        ("key_scales has 79", |problem| problem.key_scales = Some(vec![1.0; 79])),
        ("q has 3071", |problem| problem.q.truncate(3071)),
        ("keys has 10240", |problem| problem.keys.truncate(10240)),
        ("weights has 23", |problem| problem.weights.truncate(23)),
        ("mask has 0", |problem| problem.mask = Some(Vec::new())),
        ("lengths has 5", |problem| problem.lengths = Some(vec![1; 5])),
        ("indices has 29", |_| {}),
    ];
    for (cause, spoil) in spoils {
        let (mut problem, mut indices) = (Problem::new(0, [4, 3, 2, 40]), [-7; 29]);
        spoil(&mut problem);
        let indexer = problem.indexer(5, Order::Any, Backend::Cpu);
        let error = indexer.select(&problem.inputs(), &mut indices, None).unwrap_err();
        assert!(error.status() == InvalidArgument && error.to_string().contains(cause), "{error}");
        let error = indexer.streams(4).select(&problem.inputs(), &mut indices, None).unwrap_err();
        assert_eq!((&*error.to_string(), indices), ("4 streams cannot share 6 rows evenly", [-7; 29]));
    }
}
