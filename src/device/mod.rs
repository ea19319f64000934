//! Devices: what they are, which one to take, and one that is open.

mod open;
mod recorder;
mod selection;

pub(crate) use open::OpenDevice;
pub(crate) use recorder::{Arrow, Recorder, Slice, Timer};
pub use selection::Selection;

pub use crate::backend::Properties;
