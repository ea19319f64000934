//! What identifies a buffer or a stream to a person.
#![allow(unsafe_code)]

use std::fmt;
use std::panic::Location;
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize, Ordering::Relaxed};

use bytesize::ByteSize;
use parking_lot::Mutex;

/// A user's text, in quotes. It is escaped to stay on its line of a log, except with `{:#}`, which is
/// for formats that carry any text.
pub(crate) struct Quoted<'a>(pub(crate) &'a str);

impl fmt::Display for Quoted<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if f.alternate() { write!(f, "\"{}\"", self.0) } else { write!(f, "{:?}", self.0) }
    }
}

/// A name that the user may give. It displays [`Quoted`], after a space, or not at all.
#[derive(Default)]
pub(crate) struct Label {
    is_set: AtomicBool,
    text: Mutex<String>,
}

impl Label {
    pub(crate) fn set(&self, text: &str) {
        text.clone_into(&mut self.text.lock());
        self.is_set.store(true, Relaxed);
    }

    pub(crate) fn get(&self) -> Option<String> {
        self.is_set.load(Relaxed).then(|| self.text.lock().clone())
    }
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.get().map_or(Ok(()), |text| f.write_str(" ").and_then(|()| Quoted(&text).fmt(f)))
    }
}

/// A block's size, label and place of allocation. Reuse rewrites it without taking a lock.
pub(crate) struct Tag {
    bytes: AtomicUsize,
    pub(crate) label: Label,
    place: AtomicPtr<Location<'static>>,
    is_orphan: AtomicBool,
}

impl Tag {
    pub(crate) fn new(bytes: usize, place: &'static Location<'static>) -> Self {
        let place = AtomicPtr::new(ptr::from_ref(place).cast_mut());
        Self { bytes: bytes.into(), label: Label::default(), place, is_orphan: false.into() }
    }

    pub(crate) fn bytes(&self) -> usize {
        self.bytes.load(Relaxed)
    }

    pub(crate) fn resize(&self, bytes: usize) {
        self.bytes.store(bytes, Relaxed);
    }

    /// Notes that a graph or a library needs the block's contents, and that the user has no buffer left to name them.
    pub(crate) fn orphan(&self) {
        self.is_orphan.store(true, Relaxed);
    }

    pub(crate) fn is_orphan(&self) -> bool {
        self.is_orphan.load(Relaxed)
    }

    #[inline]
    pub(crate) fn reuse(&self, place: &'static Location<'static>) {
        self.place.store(ptr::from_ref(place).cast_mut(), Relaxed);
    }

    #[inline]
    pub(crate) fn retire(&self) {
        self.place.store(ptr::null_mut(), Relaxed);
        self.label.is_set.store(false, Relaxed);
        self.is_orphan.store(false, Relaxed);
    }

    /// Where the block was allocated, or `None` while it lies in a cache.
    pub(crate) fn place(&self) -> Option<&'static Location<'static>> {
        // SAFETY: the pointer is null or was made from a `&'static Location`.
        unsafe { self.place.load(Relaxed).as_ref() }
    }
}

impl fmt::Display for Tag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("buffer")?;
        self.label.fmt(f)?;
        write!(f, " of {}", ByteSize(self.bytes() as u64))?;
        self.place().map_or(Ok(()), |place| write!(f, " from {}:{}", place.file(), place.line()))
    }
}
