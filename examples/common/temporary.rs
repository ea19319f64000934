//! Temporary files and folders that are also removed on Ctrl-C and SIGTERM, when no destructor runs.

use std::io;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

struct Registry {
    paths: Vec<PathBuf>,
    is_watching: bool,
}

fn registry() -> MutexGuard<'static, Registry> {
    static REGISTRY: Mutex<Registry> =
        Mutex::new(Registry { paths: Vec::new(), is_watching: false });
    REGISTRY.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Wraps one of `tempfile`'s types, which removes its path when it is dropped.
pub struct Temporary<T> {
    // Fields drop in this order, so the path is registered for as long as it exists.
    inner: T,
    _registered: Registered,
}

struct Registered(PathBuf);

impl<T: AsRef<Path>> Temporary<T> {
    /// A signal that arrives during `create` takes effect after it.
    pub fn new(create: impl FnOnce() -> io::Result<T>) -> io::Result<Self> {
        let mut registry = registry();
        if !registry.is_watching {
            #[cfg(unix)]
            watch_signals()?;
            registry.is_watching = true;
        }
        let inner = create()?;
        let path = inner.as_ref().to_owned();
        registry.paths.push(path.clone());
        Ok(Self { inner, _registered: Registered(path) })
    }
}

impl<T> Deref for Temporary<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.inner
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        registry().paths.retain(|path| *path != self.0);
    }
}

#[cfg(unix)]
fn watch_signals() -> io::Result<()> {
    use signal_hook::consts::{SIGINT, SIGTERM};

    let mut signals = signal_hook::iterator::Signals::new([SIGINT, SIGTERM])?;
    let watch = move || {
        for signal in &mut signals {
            // The lock is held until the process ends, so nothing new is created.
            let registry = registry();
            for path in &registry.paths {
                _ = std::fs::remove_file(path).or_else(|_| std::fs::remove_dir_all(path));
            }
            _ = signal_hook::low_level::emulate_default_handler(signal);
        }
    };
    std::thread::Builder::new().name("signals".into()).spawn(watch).map(drop)
}
