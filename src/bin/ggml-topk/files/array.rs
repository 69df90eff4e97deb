//! A NumPy array's bytes, a few rows at a time: from a `.npy` file, a `.npz` archive or standard input.

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use memmap2::Mmap;
use npyz::{DType, Endianness, NpyHeader, Order, TypeChar, TypeStr};
use std::borrow::Cow;
use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::path::Path;
use zip::ZipArchive;

/// NumPy itself refuses a header of more than 10,000 bytes.
const MAX_HEADER_BYTES: u64 = 1 << 17;

pub struct Array<'a> {
    pub shape: Vec<u64>,
    pub cell: TypeStr,
    pub cell_bytes: usize,
    pub cells: usize,
    /// In Fortran order, the cells from one element to the next along each axis.
    fortran_strides: Option<Vec<u64>>,
    data: Data<'a>,
}

enum Data<'a> {
    /// The cells start at this offset.
    Mapped(Mmap, usize),
    /// It stands at the next row.
    Sequential(&'a mut dyn Read),
}

pub fn failure(path: &Path) -> String {
    format!("cannot read {}", if path == Path::new("-") { "standard input".as_ref() } else { path }.display())
}

/// Opens an array for the length of `work`. In an archive it is the one that the option `flag` has `named`.
pub fn with<T>(
    path: &Path,
    (flag, named): (&str, Option<&str>),
    work: impl FnOnce(Array) -> Result<T>,
) -> Result<T> {
    let failure = || failure(path);
    let file = (path != Path::new("-")).then(|| File::open(path)).transpose().with_context(failure)?;
    let mut reader = file.as_ref().map_or(Box::new(io::stdin()) as Box<dyn Read>, |file| Box::new(file));
    let regular = file.as_ref().filter(|_| path.is_file());
    let mut magic = Vec::new();
    (&mut reader).take(2).read_to_end(&mut magic).with_context(failure)?;
    let mut reader = magic.chain(reader);
    if magic != b"PK" {
        ensure!(named.is_none(), "{flag} names an array of a .npz archive, and {} is none", path.display());
        let size = regular.map(File::metadata).transpose()?.map(|metadata| metadata.len());
        return work(Array::open(&mut reader, size, regular).with_context(failure)?);
    }
    // An archive's index is at its end, so one from a pipe has to be stored first.
    let file = regular.map_or_else(|| spool(&mut reader), File::try_clone).with_context(failure)?;
    let mut archive = ZipArchive::new(file).context("it is a damaged .npz archive").with_context(failure)?;
    let index = choose(&archive, flag, named).with_context(failure)?;
    let mut member = archive.by_index(index).with_context(failure)?;
    let size = member.size();
    work(Array::open(&mut member, Some(size), None).with_context(failure)?)
}

fn choose(archive: &ZipArchive<File>, flag: &str, named: Option<&str>) -> Result<usize> {
    let names = archive.file_names().map(|name| name.strip_suffix(".npy").unwrap_or(name)).collect_vec();
    ensure!(!names.is_empty(), "it is an empty archive");
    let found =
        named.map_or((names.len() == 1).then_some(0), |named| names.iter().position(|&name| name == named));
    found.with_context(|| format!("choose an array with {flag} NAME. It holds: {}", names.join(", ")))
}

/// Copies what is left of `reader` to a temporary file that has no name.
fn spool(reader: &mut dyn Read) -> io::Result<File> {
    let mut file = tempfile::tempfile()?;
    io::copy(reader, &mut file).map(|_| file)
}

fn map(file: &File) -> io::Result<Mmap> {
    // SAFETY: the command never writes an input, and docs/cli.md asks the same of other programs.
    unsafe { Mmap::map(file) }
}

/// Reads the header and no further. Also returns its size.
fn read_header(reader: &mut dyn Read) -> Result<(NpyHeader, usize)> {
    let mut reader = reader.take(MAX_HEADER_BYTES);
    let mut start = [0; 12];
    reader.read_exact(&mut start)?;
    // From version 2 on, the header's length has 32 bits, and npyz would allocate whatever it claims.
    if let [0x93, _, _, _, _, _, 2..=255, _, a, b, c, d] = start {
        let claimed = u32::from_le_bytes([a, b, c, d]);
        ensure!(u64::from(claimed) <= reader.limit(), "the header claims {claimed} bytes");
    }
    Ok((NpyHeader::from_reader(start.chain(&mut reader))?, (MAX_HEADER_BYTES - reader.limit()) as usize))
}

impl<'a> Array<'a> {
    /// `size` is what `reader` holds, if that is known, and `file` has the same bytes, if there is one.
    fn open(reader: &'a mut dyn Read, size: Option<u64>, file: Option<&File>) -> Result<Self> {
        let (header, offset) =
            read_header(reader).context("it is not a .npy file, or its header is damaged")?;
        let DType::Plain(cell) = header.dtype() else { bail!("it holds records: save one field of them") };
        let cell_bytes = cell.num_bytes().context("it holds Python objects: save an array of numbers")?;
        let shape = header.shape().to_vec();
        let cells = shape.iter().fold(1u64, |cells, &extent| cells.saturating_mul(extent));
        let needed = cells.saturating_mul(cell_bytes as u64);
        let ensure_holds = |given: u64| {
            let whole = needed <= given;
            ensure!(whole, "it is truncated: the shape {shape:?} needs {needed} bytes, not {given}");
            Ok(())
        };
        ensure!(size.is_some() || needed < isize::MAX as u64, "no file holds the shape {shape:?}");
        size.map_or(Ok(()), |size| ensure_holds(size.saturating_sub(offset as u64)))?;

        // With at most one axis longer than 1, the two orders are the same.
        let fortran =
            header.order() == Order::Fortran && shape.iter().filter(|&&extent| extent > 1).count() > 1;
        // Cells that may need a copy are read in sequence, so that only the copy takes memory.
        let is_score = matches!(cell.type_char(), TypeChar::Float | TypeChar::RawData) && cell_bytes <= 4;
        let in_place = is_score && cell.endianness() != Endianness::Big && offset.is_multiple_of(4);
        let data = match file {
            Some(file) if fortran || in_place => Data::Mapped(map(file)?, offset),
            None if fortran => Data::Mapped(map(&spool(reader)?)?, 0),
            _ => Data::Sequential(reader),
        };
        if let Data::Mapped(map, offset) = &data {
            ensure_holds(map.len().saturating_sub(*offset) as u64)?;
        }
        let fortran_strides = fortran.then(|| header.strides().to_vec());
        Ok(Self { shape, cell, cell_bytes, cells: cells as usize, fortran_strides, data })
    }

    /// The extent of the last axis.
    pub fn cols(&self) -> usize {
        self.shape.last().map_or(1, |&cols| cols as usize)
    }

    /// The little-endian cells of `rows`, in C order. Each call must start where the last one ended.
    pub fn read(&mut self, rows: Range<usize>) -> Result<Cow<'_, [u8]>> {
        let (size, row_bytes) = (self.cell_bytes, self.cols() * self.cell_bytes);
        let (bytes, is_last) = (rows.len() * row_bytes, rows.end * self.cols() == self.cells);
        let mut cells = match (&mut self.data, &self.fortran_strides) {
            (Data::Mapped(map, offset), None) => {
                return Ok(map[*offset + rows.start * row_bytes..][..bytes].into());
            }
            (Data::Mapped(map, offset), Some(strides)) => {
                let gather = match size {
                    1 => gather::<1>,
                    2 => gather::<2>,
                    4 => gather::<4>,
                    8 => gather::<8>,
                    _ => bail!("its cells have {size} bytes"),
                };
                let mut cells = reserve(bytes)?;
                cells.resize(bytes, 0);
                gather(map, *offset, &self.shape, strides, rows, &mut cells);
                cells
            }
            (Data::Sequential(reader), _) => {
                let mut cells = reserve(bytes)?;
                let given = reader.take(bytes as u64).read_to_end(&mut cells)?;
                ensure!(given == bytes, "it is truncated in row {}", rows.start + given / row_bytes);
                if is_last {
                    // An archive compares its checksum only when it is read to the end.
                    io::copy(reader, &mut io::sink())?;
                }
                cells
            }
        };
        if self.cell.endianness() == Endianness::Big {
            cells.chunks_exact_mut(size).for_each(<[u8]>::reverse);
        }
        Ok(cells.into())
    }
}

/// An empty vector with room for `bytes`, or an error where `Vec::with_capacity` would abort.
fn reserve(bytes: usize) -> Result<Vec<u8>> {
    let mut room = Vec::new();
    room.try_reserve_exact(bytes).with_context(|| format!("cannot allocate {bytes} bytes")).map(|()| room)
}

/// Copies rows out of an array in Fortran order. It goes column by column, as the file does.
fn gather<const SIZE: usize>(
    map: &Mmap,
    offset: usize,
    shape: &[u64],
    strides: &[u64],
    rows: Range<usize>,
    to: &mut [u8],
) {
    let mut axes = shape.iter().zip(strides).map(|(&extent, &stride)| (extent as usize, stride as usize));
    let Some((cols, col_stride)) = axes.next_back().filter(|_| !to.is_empty()) else { return };
    let step = |(cell, row), (extent, stride): (usize, usize)| (cell + row % extent * stride, row / extent);
    let first_cells: Vec<usize> = rows.map(|row| axes.clone().rfold((0, row), step).0).collect();
    let (from, to) = (map[offset..].as_chunks::<SIZE>().0, to.as_chunks_mut::<SIZE>().0);
    // A map and a copy of much of it would take too much memory, so then the map's pages are given back as it goes.
    let (is_large, cols_per_release) = (8 * to.len() > from.len(), ((16 << 20) / (col_stride * SIZE)).max(1));
    for col in 0..cols {
        if is_large && col % cols_per_release == 0 {
            #[cfg(unix)]
            // SAFETY: the map is shared and read-only, so a page comes back with the same bytes.
            let _ = unsafe { map.unchecked_advise(memmap2::UncheckedAdvice::DontNeed) };
        }
        for (row, first) in first_cells.iter().enumerate() {
            to[row * cols + col] = from[first + col * col_stride];
        }
    }
}
