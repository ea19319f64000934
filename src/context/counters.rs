//! What a device counts of its work, for its statistics.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::backend::Route;

/// Aligned so that writing them does not slow the reading of what lies beside them.
#[derive(Default)]
#[repr(align(128))]
pub(crate) struct Counters {
    pub(crate) copied: CopiedBytes,
    /// The waits between streams that were inserted.
    pub(crate) waits: AtomicU64,
}

/// The bytes that copies have moved, by route.
#[derive(Default)]
pub(crate) struct CopiedBytes([AtomicU64; Route::ALL.len()]);

impl CopiedBytes {
    #[inline]
    pub(crate) fn add(&self, route: Route, bytes: u64) {
        self.0[route as usize].fetch_add(bytes, Relaxed);
    }

    pub(crate) fn get(&self, route: Route) -> u64 {
        self.0[route as usize].load(Relaxed)
    }

    /// The routes that anything has taken, with their bytes.
    pub(crate) fn totals(&self) -> Vec<(Route, u64)> {
        let totals = Route::ALL.into_iter().map(|route| (route, self.get(route)));
        totals.filter(|&(_, bytes)| bytes > 0).collect()
    }
}
