//! Matrices in NumPy's `.npy` files. Every error starts with the file's path.

use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, ErrorKind, Read};
use std::panic;
use std::path::{Path, PathBuf};

use anstream::println;
use gpu_device_manager::kernel;
use npyz::{
    AutoSerialize, DType, Deserialize, NpyFile, NpyHeader, Order, TypeChar, WriteOptions,
    WriterBuilder,
};
use tempfile::NamedTempFile;

use crate::common::{Result, about};
use crate::range;
use crate::temporary::Temporary;

/// A type to multiply in.
pub trait Float: kernel::Element<Scalar = Self> + AutoSerialize + From<f32> + Into<f64> {
    fn from_float64(values: Vec<f64>) -> Result<Vec<Self>>;
}

impl Float for f32 {
    fn from_float64(values: Vec<f64>) -> Result<Vec<Self>> {
        range::narrow(values)
    }
}

impl Float for f64 {
    fn from_float64(values: Vec<f64>) -> Result<Vec<Self>> {
        Ok(values)
    }
}

/// A matrix on the host, with its values in the order in which they were stored.
pub struct HostMatrix<T> {
    pub rows: usize,
    pub columns: usize,
    pub is_column_major: bool,
    /// Whether the values were rounded from float64.
    pub is_narrowed: bool,
    pub values: Vec<T>,
}

pub fn read<T: Float>(path: &Path) -> Result<HostMatrix<T>> {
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
            (TypeChar::Float, 4) => read_values::<f32, T>(file, len)?,
            (TypeChar::Float, 8) => T::from_float64(read_values::<f64, f64>(file, len)?)?,
            _ => return Err(format!("holds '{dtype}', not float32 or float64").into()),
        };
        let is_narrowed = dtype.size_field() > size_of::<T>() as u64;
        if is_narrowed {
            println!("note: {} is float64, and is narrowed to float32", path.display());
        }
        Ok(HostMatrix { rows, columns, is_column_major, is_narrowed, values })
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

fn read_values<S: Deserialize, T: From<S>>(file: NpyFile<impl Read>, len: usize) -> Result<Vec<T>> {
    // This grows with what the file holds, whatever its header claims.
    let mut values = Vec::new();
    for value in file.data::<S>()? {
        match value {
            Ok(value) => {
                values.try_reserve(1)?;
                values.push(value.into());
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
    draft: Temporary<NamedTempFile>,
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
            let folder = target.parent().unwrap_or(&target);
            let create = || tempfile::Builder::new().make_in(folder, |path| File::create_new(path));
            let draft =
                Temporary::new(create).map_err(|error| format!("cannot be written: {error}"))?;
            if let Some(old) = old {
                draft.as_file().set_permissions(old.permissions())?;
            }
            Ok(Self { path, target, draft })
        })
    }

    /// Writes a row-major matrix, and moves the file into place.
    pub fn write<T: Float>(self, rows: usize, columns: usize, values: &[T]) -> Result<()> {
        let Self { path, target, draft } = self;
        let write = || -> io::Result<()> {
            let mut writer = WriteOptions::new()
                .default_dtype()
                .shape(&[rows as u64, columns as u64])
                .writer(BufWriter::new(draft.as_file()))
                .begin_nd()?;
            writer.extend(values.iter().copied())?;
            writer.finish()?;
            fs::rename(draft.path(), target)
        };
        about(path, || write().map_err(|error| format!("cannot be written: {error}").into()))
    }
}
