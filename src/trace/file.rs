//! A file in the JSON array form of Chrome's Trace Event Format.
//!
//! Each write puts the closing bracket back, so the file is whole also if the process is killed. A
//! process's first trace to a path replaces the file. Later ones, of any manager, continue it.

use std::collections::BTreeMap;
use std::fmt;
use std::fs::{File, TryLockError};
use std::io::{self, Seek, SeekFrom, Write};
use std::path::{self, Path, PathBuf};
use std::sync::{Arc, LazyLock};
use std::time::Instant;

use parking_lot::Mutex;

use crate::error::{Error, ErrorKind, Result};

const END: &[u8] = b"\n]\n";
/// Events wait in memory until they come to this many bytes, or until a flush.
const BUFFERED_BYTES: usize = 64 << 10;

/// The microseconds since the process first asked, which all its traces count from.
pub(super) fn trace_time() -> f64 {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    START.elapsed().as_secs_f64() * 1e6
}

pub(crate) struct TraceFile {
    path: PathBuf,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    /// Open and locked while there are users.
    file: Option<File>,
    users: usize,
    /// The bytes before the closing bracket.
    length: u64,
    has_events: bool,
    buffered: Vec<u8>,
    failure: Option<Error>,
}

impl State {
    fn open(&mut self, path: &Path) -> io::Result<()> {
        let file = File::options().write(true).create(true).truncate(false).open(path)?;
        // Some of the file systems of clusters have no locks, which is no reason to refuse them.
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            let cause = "another process is tracing to it; %p in the path gives each its own file";
            return Err(io::Error::other(cause));
        }
        let is_as_we_left_it = file.metadata()?.len() == self.length + END.len() as u64;
        if self.length == 0 || self.failure.is_some() || !is_as_we_left_it {
            file.set_len(0)?;
            *self = Self { buffered: b"[".to_vec(), ..Self::default() };
        }
        self.write(&file)?;
        self.file = Some(file);
        Ok(())
    }

    fn write(&mut self, mut file: &File) -> io::Result<()> {
        let mut bytes = std::mem::take(&mut self.buffered);
        bytes.extend(END);
        file.seek(SeekFrom::Start(self.length))?;
        // The format allows an array that is left open, but not half an event.
        file.write_all(&bytes).inspect_err(|_| _ = file.set_len(self.length))?;
        self.length += (bytes.len() - END.len()) as u64;
        Ok(())
    }
}

impl TraceFile {
    /// `%p` in `path` stands for the process's id.
    pub(crate) fn open(path: &Path) -> Result<Arc<Self>> {
        static FILES: Mutex<BTreeMap<PathBuf, Arc<Mutex<State>>>> = Mutex::new(BTreeMap::new());
        let expand = |text: &str| text.replace("%p", &std::process::id().to_string()).into();
        let path = path.to_str().map_or_else(|| path.to_owned(), expand);
        let absolute = path::absolute(&path).map_err(|cause| failure(&path, cause))?;
        let state = FILES.lock().entry(absolute).or_default().clone();
        let mut locked = state.lock();
        if locked.users == 0 {
            locked.open(&path).map_err(|cause| failure(&path, cause))?;
        }
        locked.users += 1;
        drop(locked);
        log::info!("tracing to {}", path.display());
        Ok(Arc::new(Self { path, state }))
    }

    /// Adds an event, which is a JSON object.
    pub(super) fn push(&self, event: fmt::Arguments<'_>) {
        let mut state = self.state.lock();
        let separator = if std::mem::replace(&mut state.has_events, true) { "," } else { "" };
        // Writing to a vector cannot fail.
        _ = write!(state.buffered, "{separator}\n{event}");
        if state.buffered.len() >= BUFFERED_BYTES {
            drop(state);
            _ = self.flush();
        }
    }

    /// Writes what is buffered, and gives the first failure that the trace has had. After one, events
    /// are dropped.
    pub(crate) fn flush(&self) -> Result<()> {
        let state = &mut *self.state.lock();
        if state.failure.is_none()
            && !state.buffered.is_empty()
            && let Some(file) = state.file.take()
        {
            if let Err(cause) = state.write(&file) {
                self.note(state, cause);
            }
            state.file = Some(file);
        }
        state.buffered.clear();
        state.failure.clone().map_or(Ok(()), Err)
    }

    /// Ends the trace here, as something is missing from it.
    pub(super) fn fail(&self, cause: &Error) {
        _ = self.flush();
        self.note(&mut self.state.lock(), cause.clone());
    }

    fn note(&self, state: &mut State, cause: impl std::error::Error + Send + Sync + 'static) {
        if state.failure.is_none() {
            let error = state.failure.insert(failure(&self.path, cause));
            log::error!("{error}");
        }
    }
}

fn failure(path: &Path, cause: impl std::error::Error + Send + Sync + 'static) -> Error {
    Error::from(ErrorKind::Trace { path: path.to_owned(), cause: cause.to_string() })
        .caused_by(cause)
}

impl Drop for TraceFile {
    fn drop(&mut self) {
        _ = self.flush();
        let mut state = self.state.lock();
        state.users -= 1;
        if state.users == 0 {
            // Closing is not enough while a process that is being started has inherited the file.
            _ = state.file.take().map(|file| file.unlock());
        }
    }
}
