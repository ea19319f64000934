//! Devices: what they are, which one to take, and one that is open.

mod open;
mod selection;

pub(crate) use open::OpenDevice;
pub use selection::Selection;

pub use crate::backend::Properties;
