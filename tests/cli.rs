//! The command, as its users run it.

#![cfg(feature = "cli")]

use ggml_topk::{bf16, f16};
use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::path::PathBuf;
use std::process::{Child, Command, Output, Stdio};
use tempfile::TempDir;
use zip::CompressionMethod::{self, Deflated, Stored};

const PROGRAM: &str = env!("CARGO_BIN_EXE_ggml-topk");
const SCORES: [f32; 8] = [0.5, 2.0, -1.0, 2.0, f32::NAN, -0.0, f32::NEG_INFINITY, 0.0];
/// The best three of each half of `SCORES`.
const BY_VALUE: [i32; 6] = [1, 3, 0, 1, 3, 2];

/// A folder to run the command in.
struct Folder(TempDir);

/// A file as NumPy writes it, spelled out so that these tests do not lean on the command's own library.
fn npy(descr: &str, fortran: bool, shape: &str, data: impl IntoIterator<Item = u8>) -> Vec<u8> {
    let order = if fortran { "True" } else { "False" };
    let header =
        format!("{:<181}\n", format!("{{'descr': {descr}, 'fortran_order': {order}, 'shape': {shape}, }}"));
    b"\x93NUMPY\x01\x00\xb6\x00".iter().copied().chain(header.bytes()).chain(data).collect()
}

fn scores(shape: &str) -> Vec<u8> {
    npy("'<f4'", false, shape, SCORES.into_iter().flat_map(f32::to_le_bytes))
}

/// An archive as `numpy.savez` and `numpy.savez_compressed` write it.
fn npz(method: CompressionMethod, arrays: &[(&str, &[u8])]) -> Vec<u8> {
    let mut archive = zip::ZipWriter::new(std::io::Cursor::new(Vec::new()));
    let options = zip::write::SimpleFileOptions::default().compression_method(method).large_file(true);
    for (name, bytes) in arrays {
        archive.start_file(format!("{name}.npy"), options).unwrap();
        archive.write_all(bytes).unwrap();
    }
    archive.finish().unwrap().into_inner()
}

fn outcome(output: Output) -> (Option<i32>, String, String) {
    let text = |bytes: Vec<u8>| String::from_utf8_lossy(&bytes).into_owned();
    (output.status.code(), text(output.stdout), text(output.stderr))
}

/// Each command that reads and writes files. The last has no use for a second output.
fn commands(input: &str, first: &str, second: &str) -> [String; 4] {
    [
        format!("select {input} -k 3 -o {first} --values {second}"),
        format!("draft {input} -k 3 -o {first} --logprobs {second}"),
        format!("sample {input} --seed 1 -o {first} --counts {second}"),
        format!("bench --shape 2x100x3 --data {input} --csv {first}"),
    ]
}

impl Folder {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn with(self, name: &str, bytes: Vec<u8>) -> Self {
        fs::write(self.path(name), bytes).unwrap();
        self
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn command(&self, line: &str) -> Command {
        let mut command = Command::new(PROGRAM);
        command.args(line.split_whitespace()).current_dir(&self.0);
        command
    }

    fn run(&self, line: &str) -> (Option<i32>, String, String) {
        outcome(self.command(line).output().unwrap())
    }

    /// Starts the command, and returns once most of `bytes` have gone into its standard input.
    fn feed(&self, line: &str, bytes: &[u8]) -> Child {
        let mut command = self.command(line);
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        child.stdin.as_mut().unwrap().write_all(bytes).unwrap();
        child
    }

    /// Every name in the folder, with its contents if it is a file.
    fn contents(&self) -> BTreeMap<PathBuf, Option<Vec<u8>>> {
        let paths = fs::read_dir(&self.0).unwrap().map(|entry| entry.unwrap().path());
        paths.map(|path| (path.clone(), fs::read(path).ok())).collect()
    }

    #[track_caller]
    fn succeeds(&self, line: &str) -> String {
        let (code, stdout, stderr) = self.run(line);
        assert_eq!(code, Some(0), "{line}: {stderr}");
        stdout
    }

    /// An error that names `cause`, and no file made or changed.
    #[track_caller]
    fn refuses(&self, line: &str, cause: &str) {
        let (before, (code, _, stderr)) = (self.contents(), self.run(line));
        assert!(matches!(code, Some(1 | 2)), "{line}: exit {code:?}: {stderr}");
        assert!(stderr.contains(cause), "{line}: `{cause}` is not in: {stderr}");
        assert!(self.contents() == before, "{line} changed the folder");
    }

    fn load<T: npyz::Deserialize>(&self, name: &str) -> (Vec<u64>, Vec<T>) {
        let file = npyz::NpyFile::new(fs::File::open(self.path(name)).unwrap()).unwrap();
        (file.shape().to_vec(), file.into_vec().unwrap())
    }
}

#[track_caller]
fn select(input: Vec<u8>, options: &str) -> (Vec<u64>, Vec<i32>) {
    let folder = Folder::new().with("in.npy", input);
    folder.succeeds(&format!("select in.npy -o ids.npy {options}"));
    folder.load("ids.npy")
}

#[test]
fn alone_it_runs_a_checked_selection() {
    let report = Folder::new().succeeds("");
    assert!(report.contains("sort") && report.contains("Every index was checked"), "{report}");
}

#[test]
fn info_names_the_build_and_every_backend() {
    let report = Folder::new().succeeds("info");
    assert!(report.starts_with(ggml_topk::build_info().trim_end()), "{report}");
    for backend in ggml_topk::Backend::ALL {
        assert!(report.contains(&format!("backend {backend}: ")), "{report}");
    }
}

#[test]
fn check_takes_a_filter() {
    let folder = Folder::new();
    assert!(folder.succeeds("check --filter nan-slots").contains("1 passed, 0 failed, 0 skipped"));
    assert!(folder.succeeds("check --backend cpu --filter widest").contains("0 passed, 0 failed, 1 skipped"));
    assert!(folder.succeeds("check --quick").contains(" 0 failed"));
    folder.refuses("check --op draft --filter nan-slots", "no case's name contains");
    folder.refuses("check --filter nonesuch", "no case's name contains `nonesuch`");
}

#[test]
fn a_short_soak_is_exact() {
    let report = Folder::new().succeeds("check --backend cpu --soak 300");
    assert!(report.contains("skipped widest") && report.contains("from 8 streams, all exact"), "{report}");
    for op in ["topk", "draft", "sample", "indexer"] {
        let report = Folder::new().succeeds(&format!("check --backend cpu --soak 20 --op {op}"));
        assert!(report.contains("all exact"), "{report}");
    }
}

#[test]
fn bench_sweeps_the_product_of_its_lists() {
    let folder = Folder::new().with("real.npy", scores("(2, 4)"));
    folder.succeeds(
        "bench --shape 3x100,2x50x7 -k 5 --order any,value --data few,real.npy --length 40 --csv t.csv",
    );
    let table = fs::read_to_string(folder.path("t.csv")).unwrap();
    let rows: Vec<Vec<&str>> = table.lines().map(|line| line.split(',').collect()).collect();
    assert_eq!(rows[0][..5], ["contender", "rows", "cols", "k", "us"]);
    assert_eq!(rows.len(), 1 + 8);
    assert_eq!(rows[1][..4], ["ggml-topk", "3", "100", "5"]);
    assert_eq!(rows[8][5..8], ["f32", "value", "real.npy"]);
    assert!(rows[1..].iter().all(|row| row[4].parse::<f64>().unwrap() > 0.0), "{table}");
}

#[test]
fn bench_refuses_what_it_cannot_time() {
    for (options, cause) in [
        ("--shape 4x100", "add -k K"),
        ("--shape 4x100 -k 0", "k is 0"),
        ("--shape 4x100x101", "k is 101"),
        ("--shape 4by100", "ROWSxCOLS"),
        ("--shape 0x100x1", "a row to time"),
        ("--shape 1x2147483648x1", "2147483647"),
        ("--shape 99999999999999x2000000000x1", "no memory"),
        ("--shape 100000x2000000000x1", "cannot allocate"),
        ("--shape 4x100x1 --data uniform", "unknown data `uniform`"),
        ("--shape 4x100x1 --backend cpu --algo cub", "no `cub` algorithm"),
        ("--shape 4x100x1 --op sort", "invalid value 'sort'"),
    ] {
        Folder::new().refuses(&format!("bench --csv t.csv {options}"), cause);
    }
}

#[test]
fn select_keeps_the_contract() {
    assert_eq!(select(scores("(2, 4)"), "-k 3"), (vec![2, 3], BY_VALUE.into()));
    assert_eq!(select(scores("(2, 4)"), "-k 3 --order index").1, [0, 1, 3, 1, 2, 3]);
    assert_eq!(select(scores("(8,)"), "-k 8"), (vec![8], vec![1, 3, 0, 5, 7, 2, 6, 4]));
    assert_eq!(select(scores("(1, 2, 1, 1, 4)"), "-k 3"), (vec![1, 2, 1, 1, 3], BY_VALUE.into()));
    assert_eq!(select(npy("'<f4'", false, "(0, 4)", []), "-k 3"), (vec![0, 3], vec![]));
}

#[test]
fn select_reads_files_as_they_are_really_saved() {
    let columns = [0, 4, 1, 5, 2, 6, 3, 7].map(|n| SCORES[n]);
    let halves = SCORES.map(f16::from_f32);
    for file in [
        npy("'>f4'", false, "(2, 4)", SCORES.into_iter().flat_map(f32::to_be_bytes)),
        npy("'<f2'", false, "(2, 4)", halves.into_iter().flat_map(f16::to_le_bytes)),
        npy("'>f2'", false, "(2, 4)", halves.into_iter().flat_map(f16::to_be_bytes)),
        npy("'<f8'", false, "(2, 4)", SCORES.map(f64::from).into_iter().flat_map(f64::to_le_bytes)),
        npy("'<f4'", true, "(2, 4)", columns.into_iter().flat_map(f32::to_le_bytes)),
    ] {
        assert_eq!(select(file, "-k 3"), (vec![2, 3], BY_VALUE.into()));
    }

    // In Fortran order, cell [i, j, col] is stored at i + 2j + 6col. Row n of the six peaks at column n.
    let cube = (0..36).map(|at| if at % 2 * 3 + at / 2 % 3 == at / 6 { 1.0f32 } else { 0.0 });
    let file = npy("'<f4'", true, "(2, 3, 6)", cube.flat_map(f32::to_le_bytes));
    assert_eq!(select(file, "-k 1"), (vec![2, 3, 1], vec![0, 1, 2, 3, 4, 5]));
}

#[test]
fn select_takes_lengths_and_gives_values() {
    let wide = npy("'<i8'", false, "(2,)", [2i64, 1 << 32].into_iter().flat_map(i64::to_le_bytes));
    for lengths in [wide, npy("'|u1'", false, "(2, 1)", [2, 200])] {
        let folder = Folder::new().with("in.npy", scores("(2, 4)")).with("l.npy", lengths);
        folder.succeeds("select in.npy -k 3 -o ids.npy --values v.npy --lengths l.npy");
        assert_eq!(folder.load::<i32>("ids.npy").1, [1, 0, -1, 1, 3, 2]);
        let values: Vec<u32> = folder.load::<f32>("v.npy").1.into_iter().map(f32::to_bits).collect();
        assert_eq!(values, [2.0, 0.5, f32::NEG_INFINITY, -0.0, 0.0, f32::NEG_INFINITY].map(f32::to_bits));
    }
}

#[test]
fn select_names_what_is_wrong_with_a_file() {
    let close = [1.0, 1.0 + 1e-12].into_iter().flat_map(f64::to_le_bytes);
    let good = scores("(2, 4)");
    for (file, cause) in [
        (npy("'<f8'", false, "(2,)", close), "add --convert"),
        (npy("'<i4'", false, "(2,)", [0; 8]), "add --convert"),
        (npy("'<i2'", false, "(2,)", [0; 4]), "add --bf16"),
        (npy("'<c8'", false, "(2,)", [0; 16]), "astype(numpy.float32)"),
        (npy("'|V3'", false, "(2,)", [0; 6]), "astype(numpy.float32)"),
        (npy("'|O'", false, "(2,)", [0; 16]), "Python objects"),
        (npy("[('a', '<f4')]", false, "(2,)", [0; 8]), "records"),
        (scores("()"), "scalar"),
        (scores("(2, 0)"), "0 columns"),
        (scores("(2, 5)"), "truncated"),
        (scores("(1000000000000, 1000)"), "truncated"),
        (scores("(4294967296, 4294967296, 4)"), "in.npy"),
        (scores("(0, 2147483648)"), "2147483648 columns"),
        (scores("(-2, 4)"), "damaged"),
        (scores("(2, 4"), "damaged"),
        (good[..good.len() - 1].to_vec(), "truncated"),
        (good[..40].to_vec(), "damaged"),
        (b"\x93NUMPY\x02\x00\xff\xff\xff\xff{".to_vec(), "damaged"),
        (b"PK\x03\x04 an .npz archive".to_vec(), "damaged .npz"),
        (npz(Stored, &[]), "empty archive"),
        (npz(Deflated, &[("a", &scores("(2, 5)"))]), "truncated"),
        (b"0.5,2.0\n".to_vec(), "not a .npy file"),
        (Vec::new(), "not a .npy file"),
    ] {
        Folder::new().with("in.npy", file).refuses("select in.npy -k 1 -o ids.npy --values v.npy", cause);
    }
}

#[test]
fn select_refuses_bad_options_and_keeps_old_outputs() {
    let folder = Folder::new().with("in.npy", scores("(2, 4)")).with("ids.npy", b"old".to_vec());
    let folder = folder.with("three.npy", npy("'<i4'", false, "(3,)", [0; 12]));
    for (options, cause) in [
        ("-k 0", "k is 0"),
        ("-k 5", "k is 5"),
        ("-k 18446744073709551615", "more than the 4 columns"),
        ("-k 1 --lengths three.npy", "3 lengths for 2 rows"),
        ("-k 1 --lengths in.npy", "astype(numpy.int32)"),
        ("-k 1 --lengths absent.npy", "cannot read absent.npy"),
        ("-k 1 --values absent/v.npy", "cannot write absent/v.npy"),
        ("-k 1 --values .", "not a regular file"),
        ("-k 1 --array a", "in.npy is none"),
        ("-k 1 --bf16", "is for 16-bit integers"),
        ("-k 1 --values ./ids.npy", "cannot both"),
        ("-k 1 --order best", "unknown order `best`"),
        ("-k 1 --backend tpu", "unknown backend `tpu`"),
        ("-k 1 --backend musa", "musa"),
        ("-k 1 --backend cpu --algo radix", "no `radix` algorithm"),
    ] {
        folder.refuses(&format!("select in.npy -o ids.npy {options}"), cause);
    }
}

#[test]
fn draft_gives_ids_and_log_probabilities() {
    let folder = Folder::new().with("in.npy", scores("(2, 4)"));
    folder.succeeds("draft in.npy -k 3 -o ids.npy --logprobs lp.npy --temperature 0.001");
    assert_eq!(folder.load::<i32>("ids.npy"), (vec![2, 3], BY_VALUE.into()));
    let (logprobs, half) = (folder.load::<f32>("lp.npy").1, 0.5f32.ln());
    let right = [half, half, half - 1500.0, half, half, f32::NEG_INFINITY];
    assert!(logprobs.iter().zip(right).all(|(&a, b)| a == b || (a / b - 1.0).abs() < 1e-6), "{logprobs:?}");
    folder.refuses("draft in.npy -k 3 -o a.npy --logprobs b.npy --temperature -1", "temperature is -1");
    folder.refuses("draft in.npy -k 5 -o a.npy --logprobs b.npy", "k is 5");
    folder.refuses("draft in.npy -k 3 -o a.npy --logprobs a.npy", "both");
}

#[test]
fn sample_gives_each_row_its_own_random_numbers() {
    let folder = Folder::new()
        .with("in.npy", scores("(2, 4)"))
        .with("flat.npy", npy("'<f4'", false, "(4, 1000)", [0; 16_000]));
    folder.succeeds(
        "sample in.npy -o t.npy --seed 1 --temperature 0 --bias 1=-inf -n 2 --ids ids.npy --counts c.npy",
    );
    assert_eq!(folder.load::<i32>("t.npy"), (vec![2], vec![3, 3]));
    assert_eq!(
        (folder.load::<i32>("c.npy").1, folder.load::<i32>("ids.npy").1),
        (vec![1, 1], vec![3, -1, 3, -1])
    );

    let draw = |seed| {
        folder.succeeds(&format!("sample flat.npy -o t.npy --seed {seed} --top-k -1"));
        folder.load::<i32>("t.npy").1
    };
    let tokens = [draw(1), draw(2)].concat();
    assert!(
        draw(1) == tokens[..4] && std::collections::BTreeSet::from_iter(&tokens).len() == 8,
        "{tokens:?}"
    );
    folder.refuses("sample in.npy -o a.npy --seed 1 --top-p nan", "top_p is NaN");
    folder.refuses("sample in.npy -o a.npy --seed 1 --seen 4=1", "no token 4");
    folder.refuses("sample in.npy -o a.npy --seed 1 --counts a.npy", "both");
}

#[test]
fn bench_times_the_other_ops() {
    let folder = Folder::new();
    for op in ["draft", "sample", "indexer"] {
        folder.succeeds(&format!("bench --op {op} --shape 2x5000 -k 8 --heads 2 --csv {op}.csv"));
        let table = fs::read_to_string(folder.path(&format!("{op}.csv"))).unwrap();
        assert!(
            table.starts_with("contender,rows,cols,k,us,") && table.contains("\nggml-topk,2,5000,8,"),
            "{table}"
        );
    }
}

#[test]
fn every_command_reads_bfloat16_and_converts_on_request() {
    let brain = || SCORES.map(bf16::from_f32).into_iter();
    // These rank as `SCORES` do, as unsigned integers and with 100 taken off.
    let ranks = [101u8, 102, 99, 102, 0, 100, 1, 100];
    let signed = || ranks.into_iter().map(|rank| i64::from(rank) - 100);
    let file = |descr, bytes: Vec<u8>| npy(descr, false, "(2, 4)", bytes);
    for (file, flag) in [
        (file("'<V2'", brain().flat_map(bf16::to_le_bytes).collect()), ""),
        (file("'|V2'", brain().flat_map(bf16::to_le_bytes).collect()), ""),
        (file("'<i2'", brain().flat_map(bf16::to_le_bytes).collect()), "--bf16"),
        (file("'>u2'", brain().flat_map(bf16::to_be_bytes).collect()), "--bf16"),
        (file("'|u1'", ranks.map(|rank| rank + 27).into()), "--convert"),
        (file("'<i2'", signed().flat_map(|n| (n as i16).to_le_bytes()).collect()), "--convert"),
        (file("'>i8'", signed().flat_map(i64::to_be_bytes).collect()), "--convert"),
        (file("'>f8'", signed().flat_map(|n| (n as f64 / 3.0).to_be_bytes()).collect()), "--convert"),
    ] {
        assert_eq!(select(file.clone(), &format!("-k 3 {flag}")).1, BY_VALUE);
        let folder = Folder::new().with("in.npy", file);
        for line in commands("in.npy", "a", "b") {
            if !flag.is_empty() {
                folder.refuses(&line, if flag == "--bf16" { "add --bf16" } else { flag });
            }
            folder.succeeds(&format!("{line} {flag}"));
        }
    }
    let folder =
        Folder::new().with("in.npy", npy("'<V2'", false, "(8,)", brain().flat_map(bf16::to_le_bytes)));
    folder.succeeds("select in.npy -k 3 -o ids.npy --values v.npy");
    assert_eq!(folder.load::<f32>("v.npy").1, [2.0, 2.0, 0.5]);
}

#[test]
fn every_command_reads_archives() {
    let (good, lengths) = (scores("(2, 4)"), npy("'|u1'", false, "(2,)", [2, 4]));
    for method in [Stored, Deflated] {
        assert_eq!(select(npz(method, &[("arr_0", &good)]), "-k 3").1, BY_VALUE);
        let folder = Folder::new().with("in.npz", npz(method, &[("ends", &lengths), ("logits", &good)]));
        for line in commands("in.npz", "a", "b") {
            folder.refuses(&line, "--array NAME. It holds: ends, logits");
            folder.refuses(&format!("{line} --array other"), "It holds: ends, logits");
            folder.succeeds(&format!("{line} --array logits"));
        }
        let line = "select in.npz --array logits -k 3 -o ids.npy --lengths in.npz";
        folder.refuses(line, "--lengths-array NAME");
        folder.succeeds(&format!("{line} --lengths-array ends"));
        assert_eq!(folder.load::<i32>("ids.npy").1, [1, 0, -1, 1, 3, 2]);
    }
    let mut flipped = npz(Stored, &[("a", &good)]);
    let first_cell = flipped.windows(good.len()).position(|bytes| bytes == good).unwrap() + 192;
    flipped[first_cell] ^= 1;
    Folder::new().with("in.npz", flipped).refuses("select in.npz -k 3 -o ids.npy", "checksum");
}

#[test]
fn every_command_reads_standard_input() {
    let columns = [0, 4, 1, 5, 2, 6, 3, 7].into_iter().flat_map(|n| SCORES[n].to_le_bytes());
    let (good, fortran) = (scores("(2, 4)"), npy("'<f4'", true, "(2, 4)", columns));
    let folder = Folder::new();
    let piped = |line: &str, bytes: &[u8]| outcome(folder.feed(line, bytes).wait_with_output().unwrap());
    for file in [npz(Deflated, &[("a", &fortran)]), fortran.clone(), good.clone()] {
        for line in commands("-", "a", "b").iter().rev() {
            assert_eq!(piped(line, &file).0, Some(0), "{line}");
        }
        assert_eq!(folder.load::<i32>("a").1, BY_VALUE);
    }
    let before = folder.contents();
    for file in [&good[..200], &fortran[..200], &scores("(1000000000000, 1000)")] {
        let (code, _, stderr) = piped("select - -k 3 -o a", file);
        assert!(code == Some(1) && stderr.contains("standard input: it is truncated"), "{stderr}");
    }
    assert!(folder.contents() == before);
}

/// More rows than one batch has. Row n peaks at column n % 3, and its length is 3 or, every fifth row, 0.
#[test]
fn batches_join_up() {
    const ROWS: usize = 70_000;
    let cell = |row: usize, col: usize| f32::from(row % 3 == col).to_le_bytes();
    let by_rows = npy("'<f4'", false, "(700, 100, 3)", (0..3 * ROWS).flat_map(|n| cell(n / 3, n % 3)));
    let by_columns = (0..3 * ROWS).flat_map(|n| cell(n % 700 * 100 + n / 700 % 100, n / ROWS));
    let lengths = npy("'|u1'", false, "(70000,)", (0..ROWS).map(|row| if row % 5 == 0 { 0 } else { 3 }));
    let right: Vec<i32> = (0..ROWS as i32).map(|row| if row % 5 == 0 { -1 } else { row % 3 }).collect();
    for file in [npz(Deflated, &[("a", &by_rows)]), npy("'<f4'", true, "(700, 100, 3)", by_columns), by_rows]
    {
        let folder = Folder::new().with("in", file).with("l", lengths.clone());
        folder.succeeds("select in -k 1 -o ids --lengths l");
        assert!(folder.load("ids") == (vec![700, 100, 1], right.clone()));
    }

    // A row's random numbers depend on its place in the file, not on its place in its batch.
    let folder = Folder::new().with("in", npy("'<f4'", false, "(70000, 4)", vec![0; 16 * ROWS]));
    folder.succeeds("sample in -o t --seed 7");
    let uniform = |row: usize| ggml_topk::Generator { seed: 7, step: (row as u64) << 32 }.uniform();
    assert!(folder.load::<i32>("t").1.into_iter().eq((0..ROWS).map(|row| (4.0 * uniform(row)) as i32)));
}

#[cfg(target_os = "linux")]
mod on_linux {
    use super::*;
    use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
    use std::os::unix::process::ExitStatusExt;

    /// Its first half is more than a pipe holds, so a command that has taken that half is at work.
    fn long_input() -> Vec<u8> {
        npy("'<f4'", false, "(200000, 4)", vec![0; 3_200_000])
    }

    #[test]
    fn no_output_may_be_an_input_or_another_output() {
        let folder = Folder::new().with("in.npy", scores("(2, 4)")).with("old", b"old".into());
        let folder = folder.with("l.npy", npy("'|u1'", false, "(2,)", [2, 4]));
        fs::create_dir(folder.path("sub")).unwrap();
        for (target, link) in [("in.npy", "soft"), (".", "here"), ("old", "soft-old"), ("new", "soft-new")] {
            symlink(target, folder.path(link)).unwrap();
        }
        fs::hard_link(folder.path("in.npy"), folder.path("hard")).unwrap();
        fs::hard_link(folder.path("old"), folder.path("hard-old")).unwrap();
        for alias in ["in.npy", "sub/../in.npy", "soft", "hard", "here/in.npy"] {
            let lines = commands("in.npy", alias, "b").into_iter();
            lines
                .chain(commands("in.npy", "a", alias).into_iter().take(3))
                .for_each(|line| folder.refuses(&line, "is an input"));
        }
        folder.refuses("select in.npy -k 1 --lengths l.npy -o here/l.npy", "is an input");
        for line in commands("-", "hard", "b") {
            let redirected =
                folder.command(&line).stdin(fs::File::open(folder.path("in.npy")).unwrap()).output();
            assert!(outcome(redirected.unwrap()).2.contains("is an input"), "{line}");
        }
        for (first, second) in [
            ("new", "sub/../new"),
            ("new", "here/new"),
            ("soft-new", "new"),
            ("old", "soft-old"),
            ("old", "hard-old"),
        ] {
            commands("in.npy", first, second)[..3]
                .iter()
                .for_each(|line| folder.refuses(line, "cannot both"));
        }
    }

    #[test]
    fn outputs_are_replaced_together_or_not_at_all() {
        let folder = Folder::new().with("in.npy", scores("(2, 4)")).with("old", b"old".into());
        for bad in ["newdir/", "newdir/.", "old/", "absent/v", "/dev/full"] {
            let lines = commands("in.npy", bad, "old").into_iter();
            lines
                .chain(commands("in.npy", "old", bad).into_iter().take(3))
                .for_each(|line| folder.refuses(&line, &format!("cannot write {bad}")));
        }

        // The second output turns into a folder during the work, so only its final rename fails.
        let (input, before) = (long_input(), folder.contents());
        for line in
            ["old", "new"].into_iter().flat_map(|first| commands("-", first, "late").into_iter().take(3))
        {
            let mut child = folder.feed(&line, &input[..1_600_000]);
            fs::create_dir(folder.path("late")).unwrap();
            child.stdin.as_mut().unwrap().write_all(&input[1_600_000..]).unwrap();
            let (code, _, stderr) = outcome(child.wait_with_output().unwrap());
            fs::remove_dir(folder.path("late")).unwrap();
            assert!(code == Some(1) && stderr.contains("cannot write late"), "{line}: {stderr}");
            assert!(folder.contents() == before, "{line} changed the folder");
        }
    }

    #[test]
    fn a_replaced_output_keeps_its_mode_and_its_link() {
        for line in commands("in.npy", "link", "b") {
            let folder = Folder::new().with("in.npy", scores("(2, 4)")).with("a", vec![]).with("b", vec![]);
            symlink("a", folder.path("link")).unwrap();
            let modes = [("a", 0o600), ("b", 0o664)];
            for (name, mode) in modes {
                fs::set_permissions(folder.path(name), PermissionsExt::from_mode(mode)).unwrap();
            }
            folder.succeeds(&line);
            let found = |name| fs::metadata(folder.path(name)).unwrap();
            assert!(modes.iter().all(|&(name, mode)| found(name).mode() & 0o777 == mode), "{line}");
            assert!(folder.path("link").is_symlink() && found("a").len() > 0, "{line}");
            assert_eq!(folder.contents().len(), 4, "{line}");
        }
    }

    #[test]
    fn nothing_stays_after_an_interrupt() {
        let folder = Folder::new().with("old", b"old".into());
        let before = folder.contents();
        // A shell starts background jobs with SIGINT ignored, and the command would inherit that.
        // SAFETY: the default action is no handler.
        unsafe { libc::signal(libc::SIGINT, libc::SIG_DFL) };
        for signal in [libc::SIGINT, libc::SIGKILL] {
            for line in commands("-", "old", "new") {
                let mut child = folder.feed(&line, &long_input()[..1_600_000]);
                // SAFETY: the child has not been waited for, so the id is still its own.
                unsafe { libc::kill(child.id() as i32, signal) };
                assert_eq!(child.wait().unwrap().signal(), Some(signal), "{line}");
                assert!(folder.contents() == before, "{line} changed the folder");
            }
        }
    }

    #[test]
    fn devices_and_pipes_are_written_in_place() {
        let folder = Folder::new().with("in.npy", scores("(2, 4)"));
        commands("in.npy", "/dev/null", "/dev/null").iter().for_each(|line| drop(folder.succeeds(line)));
        assert!(!std::path::Path::new("/dev/null").is_file() && folder.contents().len() == 1);
        let piped = folder.command("select in.npy -k 3 -o /dev/stdout").output().unwrap().stdout;
        assert_eq!(folder.with("ids", piped).load::<i32>("ids").1, BY_VALUE);
    }

    #[test]
    fn a_descriptor_is_written_where_it_stands() {
        let folder = Folder::new().with("in.npy", scores("(2, 4)"));
        symlink("/dev/stdout", folder.path("link")).unwrap();
        folder.succeeds("select in.npy -k 3 -o ids");
        let right = [b"first\n", &fs::read(folder.path("ids")).unwrap()[..], b"last\n"].concat();
        let shell = |script: String| {
            let script = format!("top() {{ \"$0\" select in.npy -k 3 \"$@\"; }}; {script}");
            outcome(
                Command::new("sh").args(["-ec", &script, PROGRAM]).current_dir(&folder.0).output().unwrap(),
            )
        };
        let own = ["/dev/stdout", "/dev/fd/1", "/dev/fd/7", "/proc/self/fd/7", "link"];
        let scripts = own.iter().map(|path| format!("exec >log 7>&1; echo first; top -o {path}; echo last"));
        let appending = own.iter().chain(&["/proc/$$/fd/7"]);
        let appending =
            appending.map(|path| format!("echo first >log; exec >>log 7>&1; top -o {path}; echo last"));
        for script in scripts.chain(appending) {
            let (code, _, stderr) = shell(script.clone());
            assert!(code == Some(0) && fs::read(folder.path("log")).unwrap() == right, "{script}: {stderr}");
        }
        // Reading it would wait on this process's own output.
        fs::remove_file(folder.path("link")).unwrap();
        let before = folder.contents();
        for (script, cause) in [
            ("top -o /dev/stdout >>in.npy", "is an input"),
            ("top -o log --values /dev/stdout >>log", "two outputs"),
            ("top -o log --values /dev/fd/3 3>&-", "no such descriptor"),
        ] {
            let (code, _, stderr) = shell(script.into());
            assert!(
                code == Some(1) && stderr.contains(cause) && folder.contents() == before,
                "{script}: {stderr}"
            );
        }
    }

    #[test]
    fn a_switch_is_on_only_by_a_known_word() {
        let folder = Folder::new().with("in.npy", scores("(2, 4)"));
        for (words, on) in [(["1", "true", "YES", "On"], true), (["", "0", "off", "banana"], false)] {
            for word in words {
                let output = folder.command("select in.npy -k 3 -o ids").env("GGML_TOPK_LOG", word).output();
                let (code, _, stderr) = outcome(output.unwrap());
                assert_eq!((code, stderr.contains("ggml-topk: ")), (Some(0), on), "{word}");
            }
        }
    }

    #[test]
    fn long_work_shows_progress() {
        let (folder, input) = (Folder::new(), long_input());
        let mut child = folder.feed("select - -k 1 -o ids", &input[..1_600_000]);
        std::thread::sleep(std::time::Duration::from_millis(2100));
        child.stdin.as_mut().unwrap().write_all(&input[1_600_000..]).unwrap();
        let (code, _, stderr) = outcome(child.wait_with_output().unwrap());
        assert!(code == Some(0) && stderr.contains(" of 200000 rows"), "{stderr}");
    }

    #[test]
    fn a_header_that_claims_gigabytes_is_refused_under_a_memory_cap() {
        let (header, row) = (b"\x93NUMPY\x02\x00\xff\xff\xff\xff{", scores("(2000000000,)"));
        for (file, cause) in [
            (header.to_vec(), "claims 4294967295 bytes"),
            (npz(Deflated, &[("a", header)]), "claims 4294967295 bytes"),
            (row, "truncated"),
        ] {
            let folder = Folder::new().with("in.npy", file);
            for line in commands("in.npy", "a", "b") {
                let script = format!("ulimit -v 3000000 && exec \"$0\" {line} --backend cpu");
                let output =
                    Command::new("sh").args(["-c", &script, PROGRAM]).current_dir(&folder.0).output();
                let (code, _, stderr) = outcome(output.unwrap());
                assert!(code == Some(1) && stderr.contains(cause), "{line}: {code:?}: {stderr}");
            }
        }
    }

    /// The command's peak resident memory, in bytes. It is read while the command waits to write to a pipe.
    fn peak_memory(folder: &Folder, line: &str) -> u64 {
        let mut child = folder.command(line).stdout(Stdio::piped()).spawn().unwrap();
        std::io::Read::read_exact(child.stdout.as_mut().unwrap(), &mut [0]).unwrap();
        let status = fs::read_to_string(format!("/proc/{}/status", child.id())).unwrap();
        assert!(child.wait_with_output().unwrap().status.success(), "{line}");
        let kilobytes = status.split_whitespace().skip_while(|&word| word != "VmHWM:").nth(1).unwrap();
        1024 * kilobytes.parse::<u64>().unwrap()
    }

    #[test]
    fn memory_stays_near_the_size_of_the_file() {
        const BYTES: u64 = 256 << 20;
        for (descr, fortran, shape, k) in [
            ("'<f4'", false, "(256, 262144)", 128),
            ("'<f4'", true, "(256, 262144)", 128),
            ("'<f4'", true, "(2, 33554432)", 16_384),
            ("'<f4'", false, "(67108864,)", 32_768),
            ("'>f4'", false, "(67108864,)", 32_768),
            ("'<f8'", false, "(33554432,)", 32_768),
        ] {
            // The cells are a hole in the file, which reads as zeros.
            let folder = Folder::new().with("in.npy", npy(descr, fortran, shape, []));
            fs::File::options()
                .write(true)
                .open(folder.path("in.npy"))
                .unwrap()
                .set_len(192 + BYTES)
                .unwrap();
            let peak = peak_memory(&folder, &format!("select in.npy -k {k} -o /dev/stdout --backend cpu"));
            assert!(peak < BYTES * 6 / 5, "{descr} {fortran} {shape}: {peak} bytes");
        }
    }
}
