//! Output that fails cleanly: a closed pipe is an error, and files appear whole or not at all.

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use tempfile::NamedTempFile;

pub fn line(text: impl std::fmt::Display) -> Result<()> {
    writeln!(std::io::stdout(), "{text}").context("cannot write to stdout")
}

/// Tells stderr every few seconds how far long work has come.
pub struct Progress {
    total: usize,
    unit: &'static str,
    last: Instant,
}

impl Progress {
    const INTERVAL: Duration = Duration::from_secs(2);

    pub fn new(total: usize, unit: &'static str) -> Self {
        Self { total, unit, last: Instant::now() }
    }

    pub fn reach(&mut self, done: usize) {
        if self.last.elapsed() >= Self::INTERVAL {
            self.last = Instant::now();
            // A closed stderr is no reason to stop the work.
            let _ = writeln!(std::io::stderr(), "... {done} of {} {}", self.total, self.unit);
        }
    }
}

/// A file that takes its name in `commit`, and vanishes otherwise.
pub struct Pending {
    file: NamedTempFile,
    path: PathBuf,
}

impl Pending {
    fn create(path: &Path) -> Result<Self> {
        let create = || {
            // Through a link, the file to replace is its target.
            let path = path.canonicalize().or_else(|_| std::path::absolute(path))?;
            ensure!(path.is_file() || !path.exists(), "it is not a regular file");
            // `File::create_new` gives the permissions of an ordinary file.
            let folder = path.parent().context("it has no folder")?;
            let file = tempfile::Builder::new().make_in(folder, |path| std::fs::File::create_new(path))?;
            Ok(Self { file, path })
        };
        create().with_context(|| format!("cannot write {}", path.display()))
    }
}

/// A file for each path that is given.
pub fn create(paths: &[Option<&PathBuf>]) -> Result<Vec<Option<Pending>>> {
    let files: Vec<_> =
        paths.iter().map(|path| path.map(|path| Pending::create(path)).transpose()).try_collect()?;
    if let Some(path) = files.iter().flatten().map(|file| &file.path).duplicates().next() {
        bail!("two outputs cannot both go to {}", path.display());
    }
    Ok(files)
}

/// Writes every file before it names any.
pub fn commit(files: Vec<Option<Pending>>, contents: impl IntoIterator<Item = Vec<u8>>) -> Result<()> {
    let failure = |path: &Path| format!("cannot write {}", path.display());
    let mut written = Vec::new();
    for (mut pending, bytes) in
        files.into_iter().zip(contents).filter_map(|(file, bytes)| Some((file?, bytes)))
    {
        pending.file.write_all(&bytes).with_context(|| failure(&pending.path))?;
        written.push(pending);
    }
    for Pending { file, path } in written {
        file.persist(&path).with_context(|| failure(&path))?;
    }
    Ok(())
}
