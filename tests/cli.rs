//! The command, as its users run it.

#![cfg(feature = "cli")]

use ggml_topk::f16;
use std::fs;
use std::process::Command;
use tempfile::TempDir;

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

impl Folder {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn with(self, name: &str, bytes: Vec<u8>) -> Self {
        fs::write(self.0.path().join(name), bytes).unwrap();
        self
    }

    fn run(&self, line: &str) -> (Option<i32>, String, String) {
        let mut command = Command::new(env!("CARGO_BIN_EXE_ggml-topk"));
        let output = command.args(line.split_whitespace()).current_dir(&self.0).output().unwrap();
        (
            output.status.code(),
            String::from_utf8(output.stdout).unwrap(),
            String::from_utf8(output.stderr).unwrap(),
        )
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
        let files = || {
            let paths = fs::read_dir(&self.0).unwrap().map(|entry| entry.unwrap().path());
            paths.map(|path| (fs::read(&path).unwrap(), path)).collect::<std::collections::BTreeSet<_>>()
        };
        let (before, (code, _, stderr)) = (files(), self.run(line));
        assert!(matches!(code, Some(1 | 2)), "{line}: exit {code:?}: {stderr}");
        assert!(stderr.contains(cause), "{line}: `{cause}` is not in: {stderr}");
        assert!(files() == before, "{line} changed the folder");
    }

    fn load<T: npyz::Deserialize>(&self, name: &str) -> (Vec<u64>, Vec<T>) {
        let file = npyz::NpyFile::new(fs::File::open(self.0.path().join(name)).unwrap()).unwrap();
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
    let table = fs::read_to_string(folder.0.path().join("t.csv")).unwrap();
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
        (npy("'<f8'", false, "(2,)", close), "float64"),
        (npy("'<i4'", false, "(2,)", [0; 8]), "astype(numpy.float32)"),
        (npy("'<c8'", false, "(2,)", [0; 16]), "astype(numpy.float32)"),
        (npy("'|V2'", false, "(2,)", [0; 4]), "astype(numpy.float32)"),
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
        (b"PK\x03\x04 an .npz archive".to_vec(), "not a .npy file"),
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
fn sample_gives_each_row_its_own_stream() {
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
        let table = fs::read_to_string(folder.0.path().join(format!("{op}.csv"))).unwrap();
        assert!(
            table.starts_with("contender,rows,cols,k,us,") && table.contains("\nggml-topk,2,5000,8,"),
            "{table}"
        );
    }
}
