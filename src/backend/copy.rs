//! Copies and fills, as they cross the seam.

use super::Address;

/// `rows` runs of `width` bytes, a pitch apart on each side.
#[derive(Clone, Copy)]
pub(crate) struct Copy2d {
    pub(crate) dst: Address,
    pub(crate) dst_pitch: usize,
    pub(crate) src: Address,
    pub(crate) src_pitch: usize,
    pub(crate) width: usize,
    pub(crate) rows: usize,
    #[cfg_attr(not(feature = "cuda"), allow(dead_code))]
    pub(crate) route: Route,
}

/// Which sides of a copy are host memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Route {
    Up,
    Down,
    OnDevices,
    OnHost,
}

impl Route {
    pub(crate) const ALL: [Self; 4] = [Self::Up, Self::Down, Self::OnDevices, Self::OnHost];

    #[inline]
    pub(crate) fn new(dst_is_host: bool, src_is_host: bool) -> Self {
        match (dst_is_host, src_is_host) {
            (false, true) => Self::Up,
            (true, false) => Self::Down,
            (false, false) => Self::OnDevices,
            (true, true) => Self::OnHost,
        }
    }
}

impl Copy2d {
    pub(crate) fn contiguous(dst: Address, src: Address, bytes: usize, route: Route) -> Self {
        Self { dst, dst_pitch: bytes, src, src_pitch: bytes, width: bytes, rows: 1, route }
    }

    /// # Safety
    /// The host can reach both sides, and nothing else uses them.
    pub(super) unsafe fn run_on_host(self) {
        for row in 0..self.rows {
            let (from, to) = (self.src + row * self.src_pitch, self.dst + row * self.dst_pitch);
            // SAFETY: as above.
            unsafe { std::ptr::copy(from as *const u8, to as *mut u8, self.width) };
        }
    }
}

/// What a fill repeats. The address is a multiple of its size.
#[derive(Clone, Copy)]
pub(crate) enum Pattern {
    One(u8),
    Two(u16),
    Four(u32),
}
