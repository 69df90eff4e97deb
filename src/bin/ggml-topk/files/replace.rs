//! Output files, which are replaced all together or not at all.
//!
//! Results collect in files that have no name, so nothing stays behind however the command dies.

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use same_file::Handle;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Seek, Write};
use std::path::{Path, PathBuf};
use tempfile::TempPath;

/// An output that nobody sees before `commit`.
pub struct Pending<'a> {
    contents: File,
    path: &'a Path,
    destination: Destination,
}

enum Destination {
    /// A regular file to make or replace.
    File(PathBuf),
    /// A device, a pipe or another process's descriptor, which is opened and appended to.
    InPlace,
    /// One of our own descriptors. Opening its file again would lose the place that the shell writes at next.
    #[cfg(unix)]
    Descriptor(std::os::fd::RawFd),
}

impl Destination {
    /// Follows links. The file itself need not exist, even at the end of one.
    fn of(path: &Path) -> Result<Self> {
        let exists = match fs::metadata(path) {
            Ok(found) if found.is_dir() => bail!("it is a folder, not a regular file"),
            Ok(found) if !found.is_file() => return Ok(Self::InPlace),
            Err(error) if error.kind() != ErrorKind::NotFound => bail!(error),
            found => found.is_ok(),
        };
        // `file_name` overlooks a trailing `/` or `/.`.
        let is_last =
            |name: &&std::ffi::OsStr| path.as_os_str().as_encoded_bytes().ends_with(name.as_encoded_bytes());
        let name = path.file_name().filter(is_last).context("it names a folder, not a regular file")?;
        let folder = Path::new(".").join(folder(path)).canonicalize()?;
        if folder == Path::new("/dev/fd") || folder.starts_with("/proc") && folder.ends_with("fd") {
            ensure!(exists, "no such descriptor is open");
            #[cfg(unix)]
            if folder.starts_with("/dev") || folder.starts_with(fs::canonicalize("/proc/self")?) {
                return Ok(Self::Descriptor(name.to_string_lossy().parse()?));
            }
            return Ok(Self::InPlace);
        }
        fs::read_link(path)
            .map_or_else(|_| Ok(Self::File(folder.join(name))), |link| Self::of(&folder.join(link)))
    }
}

impl Pending<'_> {
    pub fn write(&self, bytes: &[u8]) -> Result<()> {
        (&self.contents).write_all(bytes).with_context(|| failure(self.path))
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

fn failure(path: &Path) -> String {
    format!("cannot write {}", path.display())
}

fn folder(file: &Path) -> &Path {
    file.parent().unwrap_or(file)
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
    let find = |path: &'a PathBuf| Destination::of(path).map(|to| (path, to)).with_context(|| failure(path));
    // All are found before any file is opened, whose descriptor an output might name.
    let outputs: Vec<_> = outputs.into_iter().map(find).try_collect()?;
    let regular = outputs.iter().filter_map(|(path, destination)| match destination {
        Destination::File(target) => Some(target),
        _ => path.is_file().then_some(path),
    });
    let targets = regular.collect_vec();
    for (n, target) in targets.iter().enumerate() {
        let (name, meets) = (target.display(), |other: &Path| is_same(target, other));
        ensure!(!inputs.iter().any(|input| meets(input)), "{name} is an input, and cannot be an output");
        ensure!(!targets[..n].iter().any(|other| meets(other)), "two outputs cannot both go to {name}");
    }
    let pending = |(path, destination): (&'a PathBuf, _)| {
        let contents = match &destination {
            Destination::File(target) => tempfile::tempfile_in(folder(target)),
            _ => tempfile::tempfile(),
        };
        Ok(Pending { contents: contents.with_context(|| failure(path))?, path, destination })
    };
    outputs.into_iter().map(pending).collect()
}

/// Publishes every output, or leaves every regular file as it was. It must be the command's last act.
pub fn commit(files: &[Pending]) -> Result<()> {
    let mut replaced = Vec::new();
    // The others go first: a write to one cannot be undone, and it may wait for a reader, so Ctrl-C must still work.
    for file in files {
        let in_place = match file.destination {
            Destination::File(ref target) => {
                replaced.push((file, &**target));
                continue;
            }
            Destination::InPlace => File::options().append(true).open(file.path),
            #[cfg(unix)]
            Destination::Descriptor(number) => {
                // SAFETY: it was open before `begin`, and the command closes only what it opened since.
                unsafe { std::os::fd::BorrowedFd::borrow_raw(number) }.try_clone_to_owned().map(File::from)
            }
        };
        in_place.and_then(|mut to| file.copy_to(&mut to)).with_context(|| failure(file.path))?;
    }
    ignore_interrupts();
    let mut staged = Vec::new();
    for (file, target) in replaced {
        staged.push((file, target, file.stage(target).with_context(|| failure(file.path))?));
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
        replace().with_context(|| failure(file.path))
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
