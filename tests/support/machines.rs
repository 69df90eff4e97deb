//! What the tests of kernels in the emulator share.

use ggml_topk::emu::Machine;
use std::collections::BTreeSet;
use std::ffi::CString;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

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

/// Every barrier that a result depends on, as `file:line`.
fn barriers(folders: &[&str]) -> Vec<String> {
    let kernels = Path::new(env!("CARGO_MANIFEST_DIR")).join("kernels");
    let mut sites = Vec::new();
    for entry in folders.iter().flat_map(|folder| kernels.join(folder).read_dir().unwrap()) {
        let (name, path) = entry.map(|entry| (entry.file_name(), entry.path())).unwrap();
        let text = std::fs::read_to_string(path).unwrap();
        let needed = |text: &str| {
            (text.contains("block_sync(") || text.contains("block_any(")) && !text.contains("harmless race")
        };
        let lines = text.lines().zip(1..).filter(|(text, _)| needed(text));
        sites.extend(lines.map(|(_, line)| format!("/{}:{line}", name.display())));
    }
    sites
}

/// `workload`, which another test shows to pass, must fail without each barrier of `folders`, which have at
/// least `fewest`. It may crash or spin then, so each try is a child process that runs the calling test again.
pub fn assert_every_barrier_is_needed(folders: &[&str], fewest: usize, workload: impl Fn(&Skipped)) {
    const SITE: &str = "GGML_TOPK_TEST_SKIPPED_BARRIER";
    if let Ok(site) = std::env::var(SITE) {
        let (file, line) = site.split_once(':').unwrap();
        return workload(&Some((CString::new(file).unwrap(), line.parse().unwrap())));
    }

    let test = std::thread::current().name().unwrap().to_owned();
    let mut sites = barriers(folders);
    assert!(sites.len() >= fewest, "found only {sites:?}");
    sites.retain(|site| {
        let mut child = Command::new(std::env::current_exe().unwrap());
        child.args(["--exact", &test]).env(SITE, site);
        let mut child = child.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        let deadline = Instant::now() + Duration::from_secs(120);
        while child.try_wait().unwrap().is_none() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(10));
        }
        let _ = child.kill();
        child.wait().unwrap().success()
    });
    assert_eq!(sites, [""; 0], "nothing needs these barriers");
}
