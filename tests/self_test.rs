//! The known-answer test passes on an emulated card, and fails on one that is broken.
#![cfg(all(feature = "emu", topk_radix))]

#[path = "support/cards.rs"]
mod cards;

use ggml_topk::emu::Machine;
use ggml_topk::ffi::*;
use ggml_topk::{Backend, MmaKind};
use std::ffi::{CStr, CString};

fn self_test(op: u32, backend: u32, machine: &Machine, scratch_size: usize) -> (ggml_topk_status, String) {
    let (mut scratch, mut status) = (vec![0u128; scratch_size / 16], GGML_TOPK_OK);
    let exec =
        ggml_topk_exec { backend, scratch: scratch.as_mut_ptr().cast(), scratch_size, ..Default::default() };
    // SAFETY: the scratch is host memory of that size, and the message is terminated.
    unsafe {
        machine.run(|| status = ggml_topk_self_test(op, &exec));
        (status, CStr::from_ptr(ggml_topk_last_error()).to_string_lossy().into())
    }
}

fn card(multiprocessors: u32, max_threads: u32, shared_kb: u32) -> Machine {
    let mut machine = Machine::default();
    (machine.multiprocessors, machine.max_threads, machine.shared_bytes) =
        (multiprocessors, max_threads, shared_kb << 10);
    machine
}

const BYTES: usize = GGML_TOPK_SELF_TEST_BYTES as usize;

#[test]
fn every_op_passes_in_its_scratch() {
    let others = cards::OTHER_CARDS.map(|(mma, backend, shared_kb)| {
        let mut machine = card(60, 512, shared_kb);
        machine.mma = Some(mma);
        (backend as u32, machine)
    });
    let from_sm_80 = [card(132, 1024, 227), card(28, 1024, 99)].map(|card| (GGML_TOPK_BACKEND_EMU32, card));
    for (backend, machine) in from_sm_80.into_iter().chain(others) {
        for op in GGML_TOPK_OP_TOP_K..=GGML_TOPK_OP_HOST_CACHE {
            let (status, message) = self_test(op, backend, &machine, BYTES);
            assert_eq!(status, GGML_TOPK_OK, "op {op} on {machine:?}: {message}");
        }
    }
}

#[test]
fn attention_meets_the_kernels_of_small_and_large_batches() {
    let mut scratch = vec![0u128; BYTES / 16];
    let (backend, scratch) = (GGML_TOPK_BACKEND_EMU32, scratch.as_mut_ptr().cast());
    let exec = ggml_topk_exec { backend, scratch, scratch_size: BYTES, ..Default::default() };
    // SAFETY: the scratch is host memory of that size.
    let test = || assert_eq!(unsafe { ggml_topk_self_test(GGML_TOPK_OP_ATTEND, &exec) }, GGML_TOPK_OK);
    let reached = card(28, 1024, 99).run(test);
    for kernel in ["attendwide", "attend512", "attend256", "attend128", "onewarp256", "onewarp128"] {
        assert!(reached.contains(kernel), "{kernel} is not among {reached:?}");
    }
}

#[test]
fn a_wrong_answer_fails() {
    let source = include_str!("../kernels/host-cache/evict.h");
    let line = source.lines().zip(1..).filter(|line| line.0.contains("block_sync()")).last().unwrap().1;
    let mut broken = card(8, 256, 64);
    broken.skipped_barrier = Some((CString::new("/evict.h").unwrap(), line));
    let (status, message) = self_test(GGML_TOPK_OP_HOST_CACHE, GGML_TOPK_BACKEND_EMU32, &broken, BYTES);
    assert!(
        status == GGML_TOPK_ERROR_DEVICE && message.contains("where the CPU gives"),
        "{status}: {message}"
    );
}

#[test]
fn bad_arguments_are_refused() {
    let status = |op, backend, bytes| self_test(op, backend, &Machine::default(), bytes).0;
    assert_eq!(status(99, GGML_TOPK_BACKEND_EMU32, BYTES), GGML_TOPK_ERROR_INVALID_ARGUMENT);
    assert_eq!(status(0, GGML_TOPK_BACKEND_CPU, BYTES), GGML_TOPK_ERROR_INVALID_ARGUMENT);
    assert_eq!(status(0, GGML_TOPK_BACKEND_EMU32, BYTES - 16), GGML_TOPK_ERROR_SCRATCH_TOO_SMALL);
}

#[test]
fn each_mma_has_its_constant() {
    let kinds = [
        (MmaKind::None, GGML_TOPK_MMA_NONE),
        (MmaKind::Turing, GGML_TOPK_MMA_TURING),
        (MmaKind::Ampere, GGML_TOPK_MMA_AMPERE),
        (MmaKind::Hopper, GGML_TOPK_MMA_HOPPER),
        (MmaKind::Rdna3, GGML_TOPK_MMA_RDNA3),
        (MmaKind::Rdna4, GGML_TOPK_MMA_RDNA4),
        (MmaKind::Cdna, GGML_TOPK_MMA_CDNA),
    ];
    for (kind, constant) in kinds {
        let backend = if kind == MmaKind::Cdna { Backend::Emu64 } else { Backend::Emu32 };
        let (exec, mut given) = (ggml_topk_exec { backend: backend as u32, ..Default::default() }, 99);
        let mut machine = Machine::default();
        machine.mma = Some(kind);
        // SAFETY: two references.
        machine.run(|| assert_eq!(unsafe { ggml_topk_mma(&exec, &mut given) }, GGML_TOPK_OK));
        assert_eq!(given, constant);
    }
}
