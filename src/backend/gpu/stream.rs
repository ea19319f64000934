//! Streams, and the graphs that they capture.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;

use super::backlog::Backlog;
use super::context::{Capturing, Object, PrimaryContext};
use super::event::GpuEvent;
use super::kernels::OwnKernels;
use super::module::GpuFunction;
use super::vendor::cuda::{copy_matrix, launch, legacy_stream, stream_context};
use super::vendor::driver::{
    CAPTURE_RELAXED, LaunchAttribute, Raw, STREAM_LEGACY, STREAM_NON_BLOCKING, STREAM_PER_THREAD,
};
use super::vendor::status::cu;
use super::{capture, copy, foreign, wait};
use crate::backend::{
    Address, Arguments, Attributes, Copy3d, Function, Grid, Pattern, RawEvent, RawGraph,
    RawPartition, RawStream, Route, StreamState, own,
};
use crate::error::{Error, Result};

/// For this long a wait asks whether the stream is idle, which is the quickest. After that it goes by an
/// event, as other threads may keep the stream busy for ever.
const WITHOUT_EVENT: Duration = Duration::from_micros(200);

pub(super) struct GpuStream {
    context: Arc<PrimaryContext>,
    kernels: Arc<OwnKernels>,
    pub(super) raw: Object<c_void>,
    /// Tells streams apart, as the driver reuses its handles.
    pub(super) serial: u64,
    is_owned: bool,
    capturing: Mutex<Option<Capturing>>,
    backlog: Backlog,
    partition: Option<Arc<dyn RawPartition>>,
}

impl GpuStream {
    fn new(kernels: &Arc<OwnKernels>, raw: Raw, is_owned: bool) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let serial = NEXT.fetch_add(1, Relaxed);
        Self {
            context: kernels.context.clone(),
            kernels: kernels.clone(),
            raw: Object(raw),
            serial,
            is_owned,
            capturing: Mutex::new(None),
            backlog: Backlog::default(),
            partition: None,
        }
    }

    pub(super) fn create(kernels: &Arc<OwnKernels>, priority: i32) -> Result<Self> {
        let mut raw = ptr::null_mut();
        let flags = STREAM_NON_BLOCKING;
        // SAFETY: `raw` is writable.
        let create = || unsafe {
            cu!(kernels.context.api, cuStreamCreateWithPriority(&raw mut raw, flags, priority))
        };
        kernels.context.call(create)?;
        Ok(Self::new(kernels, raw, true))
    }

    /// Takes over a stream that `partition` has created.
    pub(super) fn of_partition(
        kernels: &Arc<OwnKernels>,
        raw: Raw,
        partition: Arc<dyn RawPartition>,
    ) -> Self {
        let mut stream = Self::new(kernels, raw, true);
        stream.partition = Some(partition);
        stream
    }

    /// The multiprocessors that its kernels keep to, unless they have all.
    pub(super) fn processors(&self) -> Option<u32> {
        self.partition.as_ref().map(|partition| partition.processors())
    }

    /// # Safety
    /// As for [`RawStream::launch`]. `parameters` point to the kernel's arguments.
    #[inline(always)]
    pub(super) unsafe fn launch_with(
        &self,
        function: &dyn Function,
        grid: &Grid,
        parameters: &[*const u8],
        attributes: &[LaunchAttribute],
    ) -> Result<()> {
        let function = own::<GpuFunction>(function).raw.0;
        let stream = self.raw.0;
        self.make_room()?;
        let _entered = self.context.enter_to_queue()?;
        // SAFETY: as above.
        self.context.check(unsafe {
            launch(self.context.api, function, grid, parameters, attributes, stream)
        }?)
    }

    pub(super) unsafe fn borrow(kernels: &Arc<OwnKernels>, raw: Raw) -> Result<Self> {
        let context = &kernels.context;
        if raw.addr() == STREAM_PER_THREAD && !context.features.foreign_captures {
            return Err(Error::unsupported("the per-thread default stream on the hip backend"));
        }
        // A default stream is that of whichever context is current. Asking for the legacy stream's
        // context would also break a capture on a blocking stream.
        if [0, STREAM_LEGACY].contains(&raw.addr()) {
            return Ok(Self::new(kernels, legacy_stream(context.vendor()), false));
        }
        let _entered = context.enter_to_queue()?;
        // SAFETY: the caller vouches for the stream.
        let (status, owner) = unsafe { stream_context(context.api, raw) };
        context.check(status)?;
        if !context.is(owner) {
            return Err(Error::invalid(format!(
                "stream {raw:p} is not of this device's primary context"
            )));
        }
        Ok(Self::new(kernels, raw, false))
    }

    /// Call before each kernel, copy or fill. It waits while the stream is far behind.
    #[inline(always)]
    pub(super) fn make_room(&self) -> Result<()> {
        #[cold]
        fn step(stream: &GpuStream) -> Result<()> {
            if stream.is_capturing()? {
                return Ok(());
            }
            stream.backlog.step(|done| {
                let event = done.map_or_else(|| GpuEvent::create(&stream.context, false), Ok)?;
                stream.record(&event).map(|()| event)
            })
        }
        if self.backlog.add() { step(self) } else { Ok(()) }
    }

    fn is_capturing(&self) -> Result<bool> {
        let mut status = 0i32;
        // SAFETY: the stream is alive, and `status` is writable.
        let ask =
            || unsafe { cu!(self.context.api, cuStreamIsCapturing(self.raw.0, &raw mut status)) };
        self.context.queue(ask).map(|()| status != 0)
    }
}

type Callback = Box<dyn FnOnce() + Send>;

unsafe extern "C" fn run_callback(_stream: Raw, status: i32, callback: *mut c_void) {
    // SAFETY: this is the box that `callback` gave away, and the driver calls us once.
    let callback = unsafe { Box::from_raw(callback.cast::<Callback>()) };
    if status == 0 {
        callback();
    }
}

/// Calls `launch` with a pointer to each argument.
#[inline(always)]
fn with_parameters(
    args: &Arguments,
    launch: impl FnOnce(&[*const u8]) -> Result<()>,
) -> Result<()> {
    let mut few = [ptr::null(); 8];
    let mut many = Vec::new();
    let parameters = few.get_mut(..args.len()).unwrap_or_else(|| {
        many.resize(args.len(), ptr::null());
        &mut many
    });
    parameters.iter_mut().zip(args.bytes()).for_each(|(at, bytes)| *at = bytes.as_ptr());
    launch(parameters)
}

impl RawStream for GpuStream {
    fn raw(&self) -> *mut c_void {
        self.raw.0
    }

    fn partition(&self) -> Option<Arc<dyn RawPartition>> {
        self.partition.clone()
    }

    fn record(&self, event: &dyn RawEvent) -> Result<()> {
        // SAFETY: both objects are alive.
        self.context.queue(|| unsafe {
            cu!(self.context.api, cuEventRecord(own::<GpuEvent>(event).raw.0, self.raw.0))
        })
    }

    fn wait(&self, event: &dyn RawEvent) -> Result<()> {
        // SAFETY: both objects are alive.
        self.context.queue(|| unsafe {
            cu!(self.context.api, cuStreamWaitEvent(self.raw.0, own::<GpuEvent>(event).raw.0, 0))
        })
    }

    fn is_idle(&self) -> Result<bool> {
        // SAFETY: the stream is alive.
        self.context.query(|| unsafe { cu!(self.context.api, cuStreamQuery(self.raw.0)) })
    }

    fn synchronize(&self) -> Result<()> {
        let mut end: Option<GpuEvent> = None;
        wait::poll(|waited| {
            if end.is_none() && waited > WITHOUT_EVENT {
                self.record(end.insert(GpuEvent::create(&self.context, false)?))?;
            }
            end.as_ref().map_or_else(|| self.is_idle(), GpuEvent::is_done)
        })?;
        self.backlog.clear();
        Ok(())
    }

    unsafe fn copy(&self, copy: Copy3d) -> Result<()> {
        // The driver makes the caller wait for a copy from host to host, unless it only records it.
        if copy.route == Route::OnHost && !self.is_capturing()? {
            // SAFETY: the caller vouches for both ranges while this runs.
            return self.callback(Box::new(move || unsafe { copy.run_on_host() }));
        }
        let stream = self.raw.0;
        if let Some(kernel) = copy::kernel_for(&copy, &self.kernels) {
            let (grid, arguments) = copy::launch_of(&copy);
            // SAFETY: the kernel touches what the copy describes, for which the caller vouches.
            return unsafe {
                self.launch(&*kernel.functions[0], &grid, &arguments, Attributes::NONE)
            };
        }
        (0..copy.batch).try_for_each(|matrix| {
            self.make_room()?;
            // SAFETY: the caller vouches for both sides.
            self.context.queue(|| unsafe { copy_matrix(self.context.api, &copy, matrix, stream) })
        })
    }

    unsafe fn fill(&self, address: Address, count: usize, pattern: Pattern) -> Result<()> {
        let api = self.context.api;
        let address = address as u64;
        let stream = self.raw.0;
        self.make_room()?;
        // SAFETY: the caller vouches for the range and its alignment.
        self.context.queue(|| unsafe {
            match pattern {
                Pattern::One(value) => cu!(api, cuMemsetD8Async(address, value, count, stream)),
                Pattern::Two(value) => cu!(api, cuMemsetD16Async(address, value, count, stream)),
                Pattern::Four(value) => cu!(api, cuMemsetD32Async(address, value, count, stream)),
            }
        })
    }

    unsafe fn launch(
        &self,
        function: &dyn Function,
        grid: &Grid,
        args: &Arguments,
        attributes: Attributes,
    ) -> Result<()> {
        let listed = (attributes != Attributes::NONE).then(|| LaunchAttribute::all(attributes));
        let listed = listed.as_deref().unwrap_or_default();
        // SAFETY: the caller vouches for the arguments.
        with_parameters(args, |parameters| unsafe {
            self.launch_with(function, grid, parameters, listed)
        })
    }

    /// Not `cuLaunchHostFunc`: that is never called after a context's error, which would leak the closure.
    fn callback(&self, callback: Callback) -> Result<()> {
        self.make_room()?;
        let callback = Box::into_raw(Box::new(callback));
        // SAFETY: `run_callback` owns the box if the call succeeds.
        unsafe {
            let queued = self.context.queue(|| {
                cu!(
                    self.context.api,
                    cuStreamAddCallback(self.raw.0, run_callback, callback.cast(), 0)
                )
            });
            // The loss of the device may be an earlier launch's error, reported by a call that succeeded.
            if queued.is_err() && !self.context.health.is_lost() {
                drop(Box::from_raw(callback));
            }
            queued
        }
    }

    /// In relaxed mode, as the other modes forbid allocations and waits on unrelated streams.
    fn begin_capture(&self) -> Result<()> {
        let capturing = Capturing::begin(&self.context);
        let mode = CAPTURE_RELAXED;
        // SAFETY: the stream is alive.
        let begin = || unsafe { cu!(self.context.api, cuStreamBeginCapture_v2(self.raw.0, mode)) };
        self.context.call(begin)?;
        *self.capturing.lock() = Some(capturing);
        Ok(())
    }

    fn end_capture(&self) -> Result<Box<dyn RawGraph>> {
        let _capturing = self.capturing.lock().take();
        let context = &self.context;
        let mut graph = ptr::null_mut();
        let mut graph_exec = ptr::null_mut();
        // SAFETY: the outputs are writable. The executable does not need the graph that it is made from.
        unsafe {
            context.call(|| cu!(context.api, cuStreamEndCapture(self.raw.0, &raw mut graph)))?;
            let made = context.call(|| {
                cu!(context.api, cuGraphInstantiateWithFlags(&raw mut graph_exec, graph, 0))
            });
            context.destroy(|| context.check(cu!(context.api, cuGraphDestroy(graph))));
            made?;
        }
        Ok(Box::new(GpuGraph { context: context.clone(), raw: Object(graph_exec) }))
    }

    fn merge_waits(&self) -> Result<()> {
        // SAFETY: the stream is alive, and the capture is ours.
        unsafe { capture::merge_dependencies(&self.context, self.raw.0) }
    }

    fn state(&self) -> Result<StreamState> {
        // SAFETY: the stream is alive.
        unsafe { foreign::state(&self.context, self.raw.0, self.serial) }
    }

    fn attach(&self, held: Box<dyn Send + Sync>) -> Result<()> {
        // SAFETY: the stream is alive.
        unsafe { foreign::attach(&self.context, self.raw.0, held) }
    }
}

impl Drop for GpuStream {
    fn drop(&mut self) {
        if self.is_owned {
            self.context.destroy(|| {
                // SAFETY: the stream is ours. The driver keeps it until its work is done.
                self.context.check(unsafe { cu!(self.context.api, cuStreamDestroy_v2(self.raw.0)) })
            });
        }
    }
}

struct GpuGraph {
    context: Arc<PrimaryContext>,
    raw: Object<c_void>,
}

impl RawGraph for GpuGraph {
    unsafe fn replay(&self, stream: &dyn RawStream) -> Result<()> {
        let stream = own::<GpuStream>(stream);
        stream.make_room()?;
        // SAFETY: the caller vouches for what was captured.
        self.context
            .queue(|| unsafe { cu!(self.context.api, cuGraphLaunch(self.raw.0, stream.raw.0)) })
    }
}

impl Drop for GpuGraph {
    fn drop(&mut self) {
        self.context.destroy(|| {
            // SAFETY: the graph is ours. The driver keeps it until its launches are done.
            self.context.check(unsafe { cu!(self.context.api, cuGraphExecDestroy(self.raw.0)) })
        });
    }
}
