//! Refusals: each has a status and a message that names the cause, and writes nothing.

use ggml_topk::ffi::*;
use ggml_topk::{Algo, Backend, Flags, Format, Order, SCRATCH_ALIGNMENT, Status, TopK, is_built};
use std::ffi::{CStr, c_char};
use std::ptr::{null, null_mut};

const UNTOUCHED: i32 = -7;
const INPUT: [f32; 12] = [1.0, 5.0, 3.0, 2.0, 0.0, -1.0, 9.0, 8.0, 4.0, 4.0, 4.0, 4.0];

fn text(pointer: *const c_char) -> String {
    // SAFETY: the library's strings are terminated, and this one is copied at once.
    unsafe { CStr::from_ptr(pointer) }.to_str().unwrap().into()
}

#[track_caller]
fn assert_refused(status: ggml_topk_status, expected: Status, cause: &str) {
    let message = text(ggml_topk_last_error());
    assert_eq!(status, expected as i32, "`{cause}`: {message}");
    assert!(message.contains(cause), "`{cause}` is not in: {message}");
}

/// Makes a call once `change` has had its way. Returns the status, and the words of both outputs.
fn attempt(
    change: impl FnOnce(&mut ggml_topk_desc, &mut ggml_topk_exec),
) -> (ggml_topk_status, [i32; 6], [i32; 6]) {
    let (lengths, mut indices, mut values) = ([4; 3], [UNTOUCHED; 6], [UNTOUCHED; 6]);
    let mut desc = ggml_topk_desc {
        order: GGML_TOPK_ORDER_VALUE,
        input: INPUT.as_ptr().cast(),
        lengths: lengths.as_ptr(),
        indices: indices.as_mut_ptr(),
        values: values.as_mut_ptr().cast(),
        ..ggml_topk_desc::packed(Format::F32, 3, 4, 2)
    };
    let mut exec = ggml_topk_exec::default();
    let mut bytes = 0;
    // SAFETY: three references.
    assert_eq!(unsafe { ggml_topk_scratch_size(&desc, &exec, &mut bytes) }, GGML_TOPK_OK);
    let mut scratch = vec![0u128; bytes / 16 + 2];
    (exec.scratch, exec.scratch_size) = (scratch.as_mut_ptr().cast(), bytes);

    change(&mut desc, &mut exec);
    // SAFETY: a change either keeps the buffers whole, or is one that the library refuses.
    let status = unsafe { ggml_backend_topk(&desc, &exec) };
    (status, indices, values)
}

#[track_caller]
fn refuses(expected: Status, cause: &str, change: impl FnOnce(&mut ggml_topk_desc, &mut ggml_topk_exec)) {
    let (status, indices, values) = attempt(change);
    assert_refused(status, expected, cause);
    assert_eq!([indices, values], [[UNTOUCHED; 6]; 2], "{cause}");
}

#[test]
fn the_unchanged_call_succeeds() {
    let values = [5.0f32, 3.0, 9.0, 8.0, 4.0, 4.0].map(|value| value.to_bits() as i32);
    assert_eq!(attempt(|_, _| ()), (GGML_TOPK_OK, [1, 2, 2, 3, 0, 1], values));
}

#[test]
fn sizes_out_of_range() {
    use Status::{InvalidArgument, Overflow};
    for k in [0, -1, i64::MIN, 5, (1 << 32) + 2, i64::MAX] {
        refuses(InvalidArgument, &format!("k is {k}"), |desc, _| desc.k = k);
    }
    for cols in [0, -4, 1 << 31, (1 << 32) + 4] {
        refuses(InvalidArgument, &format!("cols is {cols}"), |desc, _| desc.cols = cols);
    }
    refuses(InvalidArgument, "negative", |desc, _| desc.rows = [-3, -1, 1]);
    refuses(Overflow, "product of rows", |desc, _| desc.rows = [i64::MAX; 3]);
    refuses(Overflow, "product of rows", |desc, _| desc.rows = [1 << 32, 1 << 32, 1]);
    refuses(Overflow, "input", |desc, _| desc.rows[0] = i64::MAX);
    refuses(Overflow, "input", |desc, _| desc.input_strides[0] = 1 << 62);
    refuses(Overflow, "input", |desc, _| desc.input_strides[0] = i64::MIN);
    refuses(Overflow, "indices", |desc, _| desc.indices_stride = i64::MIN);
    refuses(Overflow, "values", |desc, _| desc.values_stride = i64::MAX - 3);
}

#[test]
fn stray_enumerators() {
    use Status::InvalidArgument;
    refuses(InvalidArgument, "unknown type 3", |desc, _| desc.input_type = 3);
    refuses(InvalidArgument, "unknown order 3", |desc, _| desc.order = 3);
    refuses(InvalidArgument, "unknown algorithm 4", |desc, _| desc.algo = 4);
    refuses(InvalidArgument, "unknown backend 99", |_, exec| exec.backend = 99);
    refuses(InvalidArgument, "unknown flags 0x100", |_, exec| exec.flags = 0x101);
    refuses(InvalidArgument, "worker is 2", |_, exec| (exec.worker, exec.workers) = (2, 2));
    refuses(InvalidArgument, "worker is 1", |_, exec| exec.worker = 1);
}

#[test]
fn null_and_misaligned_buffers() {
    use Status::{Misaligned, NullPointer};
    refuses(NullPointer, "input is null", |desc, _| desc.input = null());
    refuses(NullPointer, "indices is null", |desc, _| desc.indices = null_mut());
    refuses(NullPointer, "scratch is null", |_, exec| exec.scratch = null_mut());
    refuses(Misaligned, "input", |desc, _| desc.input = desc.input.wrapping_byte_add(2));
    refuses(Misaligned, "lengths", |desc, _| desc.lengths = desc.lengths.wrapping_byte_add(1));
    refuses(Misaligned, "indices", |desc, _| desc.indices = desc.indices.wrapping_byte_add(2));
    refuses(Misaligned, "values", |desc, _| desc.values = desc.values.wrapping_byte_add(3));
    refuses(Misaligned, "scratch", |_, exec| exec.scratch = exec.scratch.wrapping_byte_add(8));
    refuses(Misaligned, "stride of input", |desc, _| desc.input_strides[0] = 14);
    refuses(Misaligned, "stride of indices", |desc, _| desc.indices_stride = 9);
}

#[test]
fn overlapping_buffers_and_short_scratch() {
    use Status::{Overlap, ScratchTooSmall};
    refuses(Overlap, "indices and values", |desc, _| desc.values = desc.indices.cast());
    refuses(Overlap, "indices and input", |desc, _| desc.input = desc.indices.cast());
    refuses(Overlap, "and lengths", |desc, _| desc.lengths = desc.values.cast());
    refuses(Overlap, "scratch and input", |desc, exec| desc.input = exec.scratch);
    refuses(Overlap, "stride of indices is 4", |desc, _| desc.indices_stride = 4);
    refuses(Overlap, "stride of values is 0", |desc, _| desc.values_stride = 0);
    refuses(ScratchTooSmall, "this call needs", |_, exec| exec.scratch_size -= 1);
}

#[test]
fn what_was_not_built() {
    for (&backend, &algo) in Backend::ALL.iter().flat_map(|b| Algo::ALL.iter().map(move |a| (b, a))) {
        assert_eq!(ggml_topk_is_built(backend as u32, algo as u32), is_built(backend, algo));
        if !is_built(backend, algo) {
            let name = if is_built(backend, Algo::Auto) { algo.name() } else { backend.name() };
            refuses(Status::NotBuilt, name, |desc, exec| {
                (desc.algo, exec.backend) = (algo as u32, backend as u32)
            });
        }
    }
    assert!(!is_built(Backend::Cpu, Algo::Cub) && !ggml_topk_is_built(99, 0));
}

#[test]
fn no_rows_need_no_buffers() {
    for rows in [[0, 1, 1], [i64::MAX, i64::MAX, 0]] {
        let desc = ggml_topk_desc { rows, ..ggml_topk_desc::packed(Format::F32, 0, 4, 2) };
        // SAFETY: two references.
        assert_eq!(unsafe { ggml_backend_topk(&desc, &ggml_topk_exec::default()) }, GGML_TOPK_OK);
    }
}

#[test]
fn a_struct_of_another_version_is_refused_with_advice() {
    for change in [|_| 0, |_| u32::MAX, |size| size - 8, |size| size + 8] {
        for cause in ["sizeof(ggml_topk_desc)", "recompile"] {
            refuses(Status::InvalidArgument, cause, |desc, _| desc.size = change(desc.size));
        }
        refuses(Status::InvalidArgument, "sizeof(ggml_topk_exec)", |_, exec| exec.size = change(exec.size));
    }
}

#[test]
fn the_structs_and_answers_themselves() {
    let (mut desc, exec) = (ggml_topk_desc::packed(Format::F32, 3, 4, 2), ggml_topk_exec::default());
    let (size, askew, mut bytes) = (size_of_val(&desc), (&raw const desc).wrapping_byte_add(1), 77);
    // SAFETY: each pointer is valid, null or misaligned.
    unsafe {
        assert_refused(ggml_backend_topk(null(), &exec), Status::NullPointer, "ggml_topk_desc");
        assert_refused(ggml_backend_topk(&desc, null()), Status::NullPointer, "ggml_topk_exec");
        assert_refused(ggml_backend_topk(askew, &exec), Status::Misaligned, "ggml_topk_desc");
        assert_refused(ggml_topk_scratch_size(&desc, &exec, null_mut()), Status::NullPointer, "bytes");
        assert_refused(
            ggml_topk_scratch_size(null(), &exec, &mut bytes),
            Status::NullPointer,
            "ggml_topk_desc",
        );
        assert_refused(
            ggml_topk_desc_init(null_mut(), size, 0, 3, 4, 2),
            Status::NullPointer,
            "ggml_topk_desc",
        );
        assert_refused(ggml_topk_desc_init(&mut desc, 8, 0, 1, 1, 1), Status::InvalidArgument, "sizeof");
        assert_refused(ggml_topk_desc_init(&mut desc, size, 0, 1, 1, 2), Status::InvalidArgument, "k is 2");
    }
    assert_eq!((bytes, desc.cols), (77, 4));
}

#[test]
fn a_failed_init_leaves_a_descriptor_that_every_call_refuses() {
    macro_rules! check {
        ($init:ident, $query:ident, $entry:ident, ($($good:expr),+), $(($($bad:expr),+)),+) => {
            // SAFETY: zeros are a valid descriptor, and a refused call follows no pointer.
            unsafe {
                let (mut desc, exec) = (std::mem::zeroed(), ggml_topk_exec::default());
                let (size, good) = (size_of_val(&desc), |desc: *mut _, size| $init(desc, size, $($good),+));
                for bad in [&(|desc| good(desc, 8)) as &dyn Fn(_) -> _, $(&|desc| $init(desc, size, $($bad),+)),+] {
                    assert_eq!((good(&raw mut desc, size), $query(&desc, &exec, &mut 0)), (GGML_TOPK_OK, GGML_TOPK_OK));
                    assert_ne!(bad(&raw mut desc), GGML_TOPK_OK);
                    assert_refused($query(&desc, &exec, &mut 0), Status::InvalidArgument, "status of its init");
                    assert_refused($entry(&desc, &exec), Status::InvalidArgument, "status of its init");
                }
            }
        };
    }
    check!(
        ggml_topk_desc_init,
        ggml_topk_scratch_size,
        ggml_backend_topk,
        (0, 8, 4096, 2048),
        (0, 1, 1000, 2048),
        (9, 1, 9, 1)
    );
    check!(
        ggml_topk_draft_desc_init,
        ggml_topk_draft_scratch_size,
        ggml_topk_draft,
        (0, 8, 99, 9),
        (0, 1, 8, 9),
        (9, 1, 9, 1)
    );
    check!(
        ggml_topk_sample_desc_init,
        ggml_topk_sample_scratch_size,
        ggml_topk_sample,
        (0, 8, 99),
        (0, 1, 0),
        (9, 1, 9)
    );
    check!(
        ggml_topk_indexer_desc_init,
        ggml_topk_indexer_scratch_size,
        ggml_topk_indexer,
        (1, 4, 8, 99, 9),
        (1, 4, 1, 8, 9),
        (5, 4, 1, 9, 1)
    );
}

#[test]
fn each_thread_has_its_own_last_error() {
    refuses(Status::InvalidArgument, "k is 0", |desc, _| desc.k = 0);
    assert_eq!(std::thread::spawn(|| text(ggml_topk_last_error())).join().unwrap(), "");
}

#[test]
fn the_safe_api() {
    let refuses = |top: TopK, lengths: &[i32], slots: [usize; 2], expected: Status, cause: &str| {
        let (mut indices, mut values) = (vec![UNTOUCHED; slots[0]], vec![7.0; slots[1]]);
        let error = top.select(&INPUT, Some(lengths), &mut indices, Some(&mut values)).unwrap_err();
        assert_eq!(error.status(), expected, "{error}");
        assert!(error.to_string().contains(cause), "`{cause}` is not in: {error}");
        assert!(indices.iter().all(|&index| index == UNTOUCHED) && values.iter().all(|&value| value == 7.0));
    };
    let (good, invalid) = (TopK::new(3, 4, 2), Status::InvalidArgument);
    refuses(good, &[4; 2], [6, 6], invalid, "lengths has 2");
    refuses(good, &[4; 3], [5, 6], invalid, "indices has 5");
    refuses(good, &[4; 3], [6, 5], invalid, "values has 5");
    for (top, expected, cause) in [
        (TopK::new(3, 4, 0), invalid, "k is 0"),
        (TopK::new(3, 4, usize::MAX), invalid, "more than the 4 columns"),
        (TopK::new(3, usize::MAX, 2), invalid, "over the limit"),
        (TopK::new(3, 5, 2), invalid, "input has 12"),
        (TopK::new(usize::MAX, 4, 2), Status::Overflow, "overflows"),
        (good.row_stride(5), invalid, "input has 12"),
        (good.row_stride(usize::MAX), invalid, "input has 12"),
        (good.backend(Backend::Cuda), invalid, "host memory"),
        (good.algo(Algo::Argsort), Status::NotBuilt, "argsort"),
    ] {
        refuses(top, &[4; 3], [6, 6], expected, cause);
    }
}

#[test]
fn the_constants_are_the_enumerators() {
    let statuses = [
        (GGML_TOPK_ERROR_INVALID_ARGUMENT, Status::InvalidArgument),
        (GGML_TOPK_ERROR_NULL_POINTER, Status::NullPointer),
        (GGML_TOPK_ERROR_MISALIGNED, Status::Misaligned),
        (GGML_TOPK_ERROR_OVERFLOW, Status::Overflow),
        (GGML_TOPK_ERROR_OVERLAP, Status::Overlap),
        (GGML_TOPK_ERROR_SCRATCH_TOO_SMALL, Status::ScratchTooSmall),
        (GGML_TOPK_ERROR_NOT_BUILT, Status::NotBuilt),
        (GGML_TOPK_ERROR_UNSUPPORTED, Status::Unsupported),
        (GGML_TOPK_ERROR_NO_DEVICE, Status::NoDevice),
        (GGML_TOPK_ERROR_DEVICE, Status::Device),
        (GGML_TOPK_ERROR_INTERNAL, Status::Internal),
    ];
    assert!(statuses.iter().all(|&(constant, status)| constant == status as i32));
    let messages: std::collections::HashSet<_> =
        (0..=12).map(|code| text(ggml_topk_status_message(code))).collect();
    assert_eq!(messages.len(), statuses.len() + ["success", "unknown status"].len());

    fn named<T: TryFrom<u32, Error = ggml_topk::Error> + ToString>(constants: &[u32]) -> Vec<String> {
        assert!(T::try_from(constants.len() as u32).is_err(), "an enumerator has no constant");
        constants.iter().map(|&constant| T::try_from(constant).unwrap().to_string()).collect()
    }
    let gpus = [GGML_TOPK_BACKEND_CUDA, GGML_TOPK_BACKEND_HIP, GGML_TOPK_BACKEND_MUSA];
    let hosts = [GGML_TOPK_BACKEND_CPU, GGML_TOPK_BACKEND_EMU32, GGML_TOPK_BACKEND_EMU64];
    assert_eq!(named::<Backend>(&[gpus, hosts].concat()), ["cuda", "hip", "musa", "cpu", "emu32", "emu64"]);
    let formats = [GGML_TOPK_TYPE_F32, GGML_TOPK_TYPE_F16, GGML_TOPK_TYPE_BF16];
    assert_eq!(named::<Format>(&formats), ["f32", "f16", "bf16"]);
    let orders = [GGML_TOPK_ORDER_ANY, GGML_TOPK_ORDER_VALUE, GGML_TOPK_ORDER_INDEX];
    assert_eq!(named::<Order>(&orders), ["any", "value", "index"]);
    let algos = [GGML_TOPK_ALGO_AUTO, GGML_TOPK_ALGO_RADIX, GGML_TOPK_ALGO_ARGSORT, GGML_TOPK_ALGO_CUB];
    assert_eq!(named::<Algo>(&algos), ["auto", "radix", "argsort", "cub"]);
    let flags = [
        (GGML_TOPK_FLAG_NO_CLUSTERS, Flags::NO_CLUSTERS),
        (GGML_TOPK_FLAG_NO_DEPENDENT_LAUNCH, Flags::NO_DEPENDENT_LAUNCH),
        (GGML_TOPK_FLAG_PLAIN_ROUTE, Flags::PLAIN_ROUTE),
        (GGML_TOPK_FLAG_NO_WARPGROUPS, Flags::NO_WARPGROUPS),
    ];
    assert!(flags.iter().all(|&(constant, flag)| Flags::try_from(constant) == Ok(flag)));
    assert_eq!(GGML_TOPK_SCRATCH_ALIGNMENT as usize, SCRATCH_ALIGNMENT);
}
