//! Starting and stopping a trace.

use std::path::Path;

use super::GpuDeviceManager;
use crate::error::Result;
use crate::process::entry::api;

impl GpuDeviceManager {
    /// Starts to write a timeline of all the manager's devices that [Perfetto](https://ui.perfetto.dev)
    /// opens: a track for each stream, an arrow for each wait, and a graph of memory. It ends at
    /// [`stop_trace`](Self::stop_trace) or at release. [`Config::trace`](crate::Config::trace) traces a
    /// whole run.
    ///
    /// `%p` in `path` stands for the process's id. A process's first trace to a path replaces the
    /// file, and later ones continue it.
    ///
    /// ```
    /// # use gpu_device_manager::{Config, GpuDeviceManager};
    /// # let gpu = GpuDeviceManager::new(Config::default());
    /// # let stream = gpu.device(0)?.default_stream()?;
    /// # let folder = tempfile::tempdir()?;
    /// # let path = folder.path().join("trace.json");
    /// gpu.start_trace(&path)?;
    /// stream.alloc_zeroed::<u8>(1 << 20)?;
    /// gpu.stop_trace()?;
    /// assert!(std::fs::read_to_string(&path)?.contains("fill of 1.0 MiB"));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[track_caller]
    pub fn start_trace(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        api("start_trace", || {
            let (file, devices) = self.state.lock().devices.begin_trace(path)?;
            let recorders: Result<Vec<_>> =
                devices.iter().map(|device| device.context.new_recorder(&file)).collect();
            let state = &mut self.state.lock().devices;
            // Another thread may have stopped it meanwhile.
            if state.is_tracing_to(&file) {
                let recorders = recorders.inspect_err(|_| drop(state.stop_trace()))?;
                for (device, recorder) in devices.iter().zip(recorders) {
                    device.context.tracer.set_recorder(Some(recorder));
                    device.memory.allocator.trace();
                }
            }
            Ok(())
        })
    }

    /// Ends the trace, if one is running, and waits for the work that was queued during it. An error
    /// tells that the file is not complete.
    #[track_caller]
    pub fn stop_trace(&self) -> Result<()> {
        api("stop_trace", || {
            let finish = self.state.lock().devices.stop_trace();
            finish()
        })
    }
}
