//! Output files, which are replaced all together or not at all.
//!
//! Results collect in files that have no name, so nothing stays behind however the command dies.

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use same_file::Handle;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Seek};
use std::path::{Path, PathBuf};
use tempfile::TempPath;

/// An output that nobody sees before `commit`.
pub struct Pending<'a> {
    pub contents: File,
    path: &'a Path,
    /// The regular file to make or replace. `None` for a device or a pipe, which is written in place.
    target: Option<PathBuf>,
}

impl<'a> Pending<'a> {
    fn new(path: &'a Path) -> Result<Self> {
        let target = match fs::metadata(path) {
            Ok(found) if found.is_dir() => bail!("it is a folder, not a regular file"),
            Ok(found) if !found.is_file() => None,
            Err(error) if error.kind() != ErrorKind::NotFound => bail!(error),
            // `/dev/stdout` can lead to a file that has no name to replace.
            Ok(_) => Some(resolve(path)?).filter(|target| target.exists()),
            Err(_) => Some(resolve(path)?),
        };
        let folder = target.as_deref().map_or_else(std::env::temp_dir, |target| folder(target).into());
        Ok(Self { contents: tempfile::tempfile_in(folder)?, path, target })
    }

    pub fn failure(&self) -> String {
        format!("cannot write {}", self.path.display())
    }

    fn copy_to(&self, to: &mut File) -> io::Result<()> {
        (&self.contents).rewind()?;
        io::copy(&mut &self.contents, to).map(drop)
    }

    /// Copies the contents to a hidden file beside `target`, with the owner and mode of what is there now.
    fn stage(&self, target: &Path) -> io::Result<TempPath> {
        // `File::create_new` gives a new output the mode of an ordinary file.
        let mut staged = tempfile::Builder::new().make_in(folder(target), |path| File::create_new(path))?;
        if let Ok(old) = fs::metadata(target) {
            #[cfg(unix)]
            {
                use std::os::unix::fs::{MetadataExt, fchown};
                // Either may be forbidden to this user, who may still replace the file.
                let _ = [fchown(&staged, None, Some(old.gid())), fchown(&staged, Some(old.uid()), None)];
            }
            staged.as_file().set_permissions(old.permissions())?;
        }
        self.copy_to(staged.as_file_mut())?;
        staged.as_file().sync_all().map(|()| staged.into_temp_path())
    }
}

fn folder(file: &Path) -> &Path {
    file.parent().unwrap_or(file)
}

/// The path without links or `..`. The file itself need not exist, even at the end of a link.
fn resolve(path: &Path) -> Result<PathBuf> {
    // `file_name` overlooks a trailing `/` or `/.`.
    let is_last =
        |name: &&std::ffi::OsStr| path.as_os_str().as_encoded_bytes().ends_with(name.as_encoded_bytes());
    let name = path.file_name().filter(is_last).context("it names a folder, not a regular file")?;
    let folder = Path::new(".").join(folder(path)).canonicalize()?;
    fs::read_link(path).map_or_else(|_| Ok(folder.join(name)), |link| resolve(&folder.join(link)))
}

/// Whether the file `target` is also `other`, which may be `-`. It sees through hard links too.
fn is_same(target: &Path, other: &Path) -> bool {
    // Only regular files are opened, because opening a pipe would wait for its writer.
    let open = |path: &Path| path.is_file().then(|| Handle::from_path(path).ok()).flatten();
    let handle = if other == Path::new("-") { Handle::stdin().ok() } else { open(other) };
    target == other || handle.is_some() && handle == open(target)
}

/// Refuses an output that cannot be written, or that is an input or another output by any path.
pub fn begin<'a>(
    outputs: impl IntoIterator<Item = &'a PathBuf>,
    inputs: &[&Path],
) -> Result<Vec<Pending<'a>>> {
    let new =
        |path: &'a PathBuf| Pending::new(path).with_context(|| format!("cannot write {}", path.display()));
    let files: Vec<_> = outputs.into_iter().map(new).try_collect()?;
    let targets = files.iter().filter_map(|file| file.target.as_deref()).collect_vec();
    for (n, target) in targets.iter().enumerate() {
        let name = target.display();
        ensure!(
            !inputs.iter().any(|input| is_same(target, input)),
            "{name} is an input, and cannot be an output"
        );
        ensure!(
            !targets[..n].iter().any(|other| is_same(target, other)),
            "two outputs cannot both go to {name}"
        );
    }
    Ok(files)
}

/// Publishes every output, or leaves every regular file as it was. It must be the command's last act.
pub fn commit(files: &[Pending]) -> Result<()> {
    // These go first: a write to one cannot be undone, and it may wait for a reader, so Ctrl-C must still work.
    for file in files.iter().filter(|file| file.target.is_none()) {
        let device = File::options().write(true).open(file.path);
        device.and_then(|mut device| file.copy_to(&mut device)).with_context(|| file.failure())?;
    }
    ignore_interrupts();
    let mut staged = Vec::new();
    for (file, target) in files.iter().filter_map(|file| Some((file, file.target.as_deref()?))) {
        staged.push((file, target, file.stage(target).with_context(|| file.failure())?));
    }
    // Each target that has been touched, with its old file. Dropping that file deletes it.
    let mut undo: Vec<(&Path, Option<TempPath>)> = Vec::new();
    let count = staged.len();
    let outcome = staged.into_iter().enumerate().try_for_each(|(n, (file, target, new))| {
        let replace = || {
            // Two new names can still be one file, where the file system ignores case.
            ensure!(!undo.iter().any(|done| is_same(target, done.0)), "another output went there");
            // Nothing can fail after the last rename, so that one needs no way back.
            if n + 1 < count {
                undo.push((target, set_aside(target)?));
            }
            Ok(new.persist(target).map_err(io::Error::from)?)
        };
        replace().with_context(|| file.failure())
    });
    for (target, old) in undo.into_iter().filter(|_| outcome.is_err()) {
        // If the way back fails too, the old file survives under its hidden name.
        let _ = match old {
            Some(old) => old.keep().map_err(io::Error::from).and_then(|old| fs::rename(old, target)),
            None => fs::remove_file(target),
        };
    }
    outcome
}

/// Moves `target`, if it exists, to a hidden name.
fn set_aside(target: &Path) -> io::Result<Option<TempPath>> {
    if !target.exists() {
        return Ok(None);
    }
    let hidden = tempfile::NamedTempFile::new_in(folder(target))?.into_temp_path();
    fs::rename(target, &hidden).map(|()| Some(hidden))
}

/// Lets the command finish, since dying from here on would leave hidden files or only some outputs.
fn ignore_interrupts() {
    #[cfg(unix)]
    let signals = [libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGQUIT];
    #[cfg(not(unix))]
    let signals = [libc::SIGINT, libc::SIGTERM];
    for signal in signals {
        // SAFETY: ignoring a signal installs no handler.
        unsafe { libc::signal(signal, libc::SIG_IGN) };
    }
}
