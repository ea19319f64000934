//! Matrices in NumPy's `.npy` files. Every error starts with the file's path.

use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, ErrorKind, Read};
use std::panic;
use std::path::{Path, PathBuf};

use npyz::{DType, Deserialize, NpyFile, NpyHeader, Order, TypeChar, WriteOptions, WriterBuilder};
use tempfile::NamedTempFile;

use crate::common::Result;

/// A matrix on the host, with its values in the order in which they were stored.
pub struct HostMatrix {
    pub rows: usize,
    pub columns: usize,
    pub is_column_major: bool,
    pub values: Vec<f32>,
}

fn about<T>(path: &Path, work: impl FnOnce() -> Result<T>) -> Result<T> {
    work().map_err(|cause| format!("{}: {cause}", path.display()).into())
}

pub fn read(path: &Path) -> Result<HostMatrix> {
    about(path, || {
        let mut reader = BufReader::new(File::open(path)?);
        let header = read_header(&mut reader)?;
        let &[rows, columns] = header.shape() else {
            return Err(format!("not a matrix: its shape is {:?}", header.shape()).into());
        };
        let (rows, columns) = (usize::try_from(rows)?, usize::try_from(columns)?);
        let len = rows.checked_mul(columns).ok_or(IMPOSSIBLE_SHAPE)?;
        let is_column_major = header.order() == Order::Fortran;

        let file = NpyFile::with_header(header, reader);
        let DType::Plain(dtype) = file.dtype() else {
            return Err("holds records, not float32 or float64".into());
        };
        let values = match (dtype.type_char(), dtype.size_field()) {
            (TypeChar::Float, 4) => read_values(file, len, |value: f32| value)?,
            (TypeChar::Float, 8) => {
                let values = read_values(file, len, |value: f64| value as f32)?;
                println!("note: {} is float64, and is narrowed to float32", path.display());
                values
            }
            _ => return Err(format!("holds '{dtype}', not float32 or float64").into()),
        };
        Ok(HostMatrix { rows, columns, is_column_major, values })
    })
}

const IMPOSSIBLE_SHAPE: &str = "its header claims more values than any file can hold";

fn read_header(reader: &mut BufReader<File>) -> Result<NpyHeader> {
    // npyz multiplies the dimensions unchecked, which panics in a debug build if they overflow.
    let hook = panic::take_hook();
    panic::set_hook(Box::new(|_| ()));
    let header = panic::catch_unwind(panic::AssertUnwindSafe(|| NpyHeader::from_reader(reader)));
    panic::set_hook(hook);

    header.map_err(|_| IMPOSSIBLE_SHAPE)?.map_err(|error| match error.kind() {
        ErrorKind::UnexpectedEof => "cut off inside its header".into(),
        ErrorKind::InvalidData => {
            let cause = error.to_string();
            format!("not a valid .npy file: {}", cause.lines().next().unwrap_or_default()).into()
        }
        _ => error.into(),
    })
}

fn read_values<T: Deserialize>(
    file: NpyFile<impl Read>,
    len: usize,
    narrow: impl Fn(T) -> f32,
) -> Result<Vec<f32>> {
    // This grows with what the file holds, whatever its header claims.
    let mut values = Vec::new();
    for value in file.data()? {
        match value {
            Ok(value) => {
                values.try_reserve(1)?;
                values.push(narrow(value));
            }
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
                let found = values.len();
                return Err(format!("cut off: it holds {found} of its {len} values").into());
            }
            Err(error) => return Err(error.into()),
        }
    }
    Ok(values)
}

/// A file to be written. Whatever is at its path stays as it is until the new contents are whole.
pub struct Output<'a> {
    path: &'a Path,
    /// `path`, with links followed.
    target: PathBuf,
    draft: NamedTempFile,
}

impl<'a> Output<'a> {
    pub fn create(path: &'a Path) -> Result<Self> {
        about(path, || {
            let target = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
            let old = fs::metadata(&target).ok();
            if old.as_ref().is_some_and(|old| !old.is_file()) {
                return Err("cannot be written: not a regular file".into());
            } else if old.as_ref().is_some_and(|old| old.permissions().readonly()) {
                return Err("cannot be written: it is read-only".into());
            }
            // Unlike tempfile's own, a file that is created this way has ordinary permissions.
            let draft = tempfile::Builder::new()
                .make_in(target.parent().unwrap_or(&target), |path| File::create_new(path))
                .map_err(|error| format!("cannot be written: {error}"))?;
            if let Some(old) = old {
                draft.as_file().set_permissions(old.permissions())?;
            }
            Ok(Self { path, target, draft })
        })
    }

    /// Writes a row-major matrix, and moves the file into place.
    pub fn write(self, rows: usize, columns: usize, values: &[f32]) -> Result<()> {
        let Self { path, target, draft } = self;
        let write = || -> io::Result<()> {
            let mut writer = WriteOptions::new()
                .default_dtype()
                .shape(&[rows as u64, columns as u64])
                .writer(BufWriter::new(draft.as_file()))
                .begin_nd()?;
            writer.extend(values.iter().copied())?;
            writer.finish()?;
            draft.persist(target)?;
            Ok(())
        };
        about(path, || write().map_err(|error| format!("cannot be written: {error}").into()))
    }
}
