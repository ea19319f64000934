//! Logs and traces, and the names that they and errors give to users' objects.

mod file;
mod nvtx;
mod recorder;
mod tag;
pub(crate) mod track;

pub(crate) use file::{TraceFile, trace_time};
pub(crate) use nvtx::NvtxRange;
pub(crate) use recorder::{Arrow, Recorder, Slice, Timer};
pub(crate) use tag::{Label, Quoted, Tag};

/// Sends logs to standard error, filtered by `RUST_LOG`; without it, warnings and errors.
///
/// The library installs no logger by itself. This does nothing if the program already has one.
pub fn init_logging() {
    let filter = env_logger::Env::default().default_filter_or("warn");
    _ = env_logger::Builder::from_env(filter).try_init();
}
