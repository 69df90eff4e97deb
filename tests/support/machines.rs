//! What the tests of kernels in the emulator share.

use ggml_topk::emu::Machine;
use std::collections::BTreeSet;
use std::ffi::CString;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

/// The file and the line of a barrier that the emulator leaves out.
pub type Skipped = Option<(CString, u32)>;

pub fn machine(seed: u64, multiprocessors: u32, max_threads: u32, shared_kb: u32) -> Machine {
    let mut machine = Machine::default();
    machine.seed = seed;
    machine.multiprocessors = multiprocessors;
    machine.max_threads = max_threads;
    machine.max_blocks = 4 * multiprocessors;
    machine.shared_bytes = shared_kb << 10;
    machine
}

pub fn assert_reached(reached: &BTreeSet<String>, names: &[&str]) {
    let missed: Vec<_> = names.iter().filter(|&&name| !reached.contains(name)).collect();
    assert!(missed.is_empty(), "no call reached {missed:?}");
}

/// Every barrier that a result depends on, and every wait for the previous kernel.
fn barriers(folders: &[&str]) -> Vec<(CString, u32)> {
    let kernels = Path::new(env!("CARGO_MANIFEST_DIR")).join("kernels");
    let mut sites = Vec::new();
    for entry in folders.iter().flat_map(|folder| kernels.join(folder).read_dir().unwrap()) {
        let (name, path) = entry.map(|entry| (entry.file_name(), entry.path())).unwrap();
        let text = std::fs::read_to_string(path).unwrap();
        let needed = |text: &str| {
            [
                "block_sync(",
                "block_any(",
                "named_barrier(",
                "named_barrier_count(",
                "warp_sync(",
                "await_previous_kernel(",
            ]
            .iter()
            .any(|call| text.contains(call))
                && !["harmless race", "only a fence"].iter().any(|excuse| text.contains(excuse))
        };
        let lines = text.lines().zip(1..).filter(|(text, _)| needed(text));
        sites.extend(lines.map(|(_, line)| (CString::new(format!("/{}", name.display())).unwrap(), line)));
    }
    sites
}

/// `workload` must fail without each barrier of `folders`, which have at least `fewest`.
pub fn assert_every_barrier_is_needed(folders: &[&str], fewest: usize, workload: impl Fn(&Skipped)) {
    let sites = barriers(folders);
    assert!(sites.len() >= fewest, "found only {sites:?}");
    // The control runs in the same sandbox, but its line has no barrier.
    workload(&Some((sites[0].0.clone(), 1)));

    let is_caught = |site: &(CString, u32)| {
        let Err(panic) = catch_unwind(AssertUnwindSafe(|| workload(&Some(site.clone())))) else {
            return false;
        };
        // A timeout shows nothing about the barrier.
        !panic.downcast_ref::<String>().is_some_and(|message| message.contains("the sandbox"))
    };
    let missed: Vec<_> = sites.iter().filter(|site| !is_caught(site)).collect();
    assert!(missed.is_empty(), "no test needs the barriers at {missed:?}");
}
