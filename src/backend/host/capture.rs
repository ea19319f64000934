//! The work that a capture holds back.

use parking_lot::Mutex;

use super::check::Detector;
use super::worker::Work;
use crate::backend::RawAccess;

/// What a capture has recorded, from all its streams, in the order of issue.
#[derive(Default)]
pub(super) struct CapturedWork {
    pub(super) steps: Mutex<(Vec<Work>, Vec<RawAccess>)>,
    /// Looks for races between the capture's branches, which a GPU runs side by side.
    pub(super) detector: Mutex<Detector>,
}
