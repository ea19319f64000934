//! CubeCL's side of one device. CubeCL makes all calls on one thread, in the order of its clients'.

use std::any::Any;
use std::sync::Arc;
use std::{fmt, future, iter};

use cubecl_common::bytes::Bytes;
use cubecl_common::device::{DeviceId, DeviceService, ServerUtilitiesHandle, ServiceId};
use cubecl_common::profile::ProfileDuration;
use cubecl_environment::future::DynFut;
use cubecl_environment::stream::StreamId;
use cubecl_server::allocator::PitchedMemoryLayoutPolicy;
use cubecl_server::dry_run::LaunchMode;
use cubecl_server::id::GraphId;
use cubecl_server::kernel::{CubeKernel, KernelMetadata};
use cubecl_server::logging::ServerLogger;
use cubecl_server::memory_management::{
    ManagedMemoryHandle, MemoryAllocationMode, StreamMemoryReport,
};
use cubecl_server::runtime::Runtime;
use cubecl_server::server::{
    BufferBinding, CopyDescriptor, CubeCount, KernelArguments, ProfileError, ProfilingToken,
    Server, ServerCommunication, ServerError, ServerStorage, ServerUtilities,
};
use cubecl_server::storage::ManagedResource;
use gpu_device_manager::{Device, Stream};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::call::Call;
use crate::copy;
use crate::failure::{Failure, catch_panic, translate};
use crate::graph::{Captures, Graph};
use crate::launch::{Launcher, dynamic_blocks};
use crate::memory::{Account, Memory, NoStorage, Resource, Span};
use crate::profile::Profiles;
use crate::program::{Program, Programs};
use crate::properties::{ALIGNMENT, Target};
use crate::runtime::{self, CudaRuntime};
use crate::streams::Streams;

/// The server of one device, to name in `client.get_resource::<CudaServer>(handle)`.
pub struct CudaServer {
    device: Device,
    utilities: Arc<ServerUtilities>,
    streams: Streams,
    captures: Captures,
    graphs: FxHashMap<GraphId, Graph>,
    memory: Memory,
    /// Those that are not the default. They only decide where an allocation is reported.
    modes: FxHashMap<StreamId, MemoryAllocationMode>,
    programs: Programs,
    launcher: Launcher,
    profiles: Profiles,
}

impl DeviceService for CudaServer {
    fn init(id: DeviceId) -> Self {
        let device = runtime::open(id.index_id.into()).unwrap_or_else(|error| panic!("{error}"));
        let target = Target::new(device.properties());
        let (utilities, captures) = ServerUtilities::init(
            ServiceId::of::<Self>(id),
            "cuda",
            target.properties(),
            CudaRuntime::target_properties(),
            Arc::default(),
            PitchedMemoryLayoutPolicy::new(ALIGNMENT),
        );
        let utilities = Arc::new(utilities);
        Self {
            programs: Programs::new(device.clone(), target.options(), utilities.clone()),
            streams: Streams::new(device.clone()),
            captures: Captures::new(captures),
            graphs: FxHashMap::default(),
            memory: Memory::default(),
            modes: FxHashMap::default(),
            launcher: Launcher::default(),
            profiles: Profiles::default(),
            utilities,
            device,
        }
    }

    fn utilities(&self) -> ServerUtilitiesHandle {
        self.utilities.clone()
    }
}

impl CudaServer {
    /// Where the work of `id` goes now.
    fn stream(&mut self, id: StreamId) -> Result<Stream, ServerError> {
        match self.captures.stream(id) {
            Some(recording) => Ok(recording.clone()),
            None => self.streams.get(id).cloned(),
        }
    }

    /// Runs the work of `id`. This thread also serves the other streams while one of them captures, and
    /// their work is no slip of that one's.
    fn on_stream<R>(
        &mut self,
        id: StreamId,
        work: impl FnOnce(&mut Self, &Stream) -> Result<R, ServerError>,
    ) -> Result<R, ServerError> {
        let stream = self.stream(id)?;
        if self.captures.stream(id).is_none() && self.utilities.captures.any_recording() {
            stream.run_once(|stream| work(self, stream))
        } else {
            work(self, &stream)
        }
    }

    /// Notes the outcome of work on `id`.
    fn settle(
        &mut self,
        id: StreamId,
        reads: impl Iterator<Item = Span>,
        writes: impl Iterator<Item = Span>,
        failure: Option<Failure>,
    ) {
        if let Some(failure) = &failure {
            self.utilities.logger.log_failure(&failure.root);
            self.profiles.fail(failure);
        }
        let writes: SmallVec<[Span; 4]> = writes.collect();
        self.captures.note(id, reads, &writes, failure.as_ref());
        writes.into_iter().for_each(|span| self.memory.settle(span, failure.as_ref()));
    }

    /// Gives whether anything was queued.
    ///
    /// # Safety
    /// As for [`Server::launch`].
    unsafe fn queue(
        &mut self,
        (name, program): (&'static str, &Program),
        count: &CubeCount,
        arguments: &KernelArguments,
        id: StreamId,
    ) -> Result<bool, Failure> {
        let blocks = match count {
            &CubeCount::Static(x, y, z) => [x, y, z],
            CubeCount::Dynamic(count) => {
                self.memory.needs(name, [count])?;
                self.on_stream(id, |server, stream| dynamic_blocks(stream, &server.memory, count))?
            }
        };
        if blocks.contains(&0) {
            return Ok(false);
        }
        self.memory.needs(name, arguments.buffers_read(program.io.as_deref()))?;
        // SAFETY: the caller vouches for the kernel.
        self.on_stream(id, |server, stream| unsafe {
            server.launcher.launch(stream, &server.memory, program, blocks, arguments)
        })?;
        Ok(true)
    }

    fn call(&mut self, call: &Call, arguments: &KernelArguments, id: StreamId) {
        let queued = self.memory.needs(call.name(), arguments.buffers_read(None)).and_then(|()| {
            Ok(self.on_stream(id, |server, stream| call.run(stream, &server.memory, arguments))?)
        });
        let reads = arguments.buffers_read(None).map(Span::from);
        self.settle(id, reads, arguments.buffers_written(None).map(Span::from), queued.err());
    }
}

impl Server for CudaServer {
    fn logger(&self) -> Arc<ServerLogger> {
        self.utilities.logger.clone()
    }

    fn utilities(&self) -> Arc<ServerUtilities> {
        self.utilities.clone()
    }

    fn initialize_memory(
        &mut self,
        handle: ManagedMemoryHandle,
        size: u64,
        id: StreamId,
    ) -> Result<(), ServerError> {
        if self.captures.stream(id).is_some() {
            // A graph keeps all the memory that its capture has not reused.
            self.memory.sweep();
        }
        let mode = self.modes.get(&id).copied().unwrap_or_default();
        let account = Account { slot: self.streams.slot(id), mode };
        let stream = self.stream(id);
        self.memory.allocate(stream, handle, size, account)
    }

    fn read(
        &mut self,
        tensors: Vec<CopyDescriptor>,
        id: StreamId,
    ) -> DynFut<Result<Vec<Bytes>, ServerError>> {
        let downloads = self.on_stream(id, |server, stream| {
            server.memory.check(tensors.iter().map(|tensor| &tensor.handle))?;
            tensors.iter().map(|tensor| copy::download(stream, &server.memory, tensor)).collect()
        });
        Box::pin(async move { copy::arrivals(downloads?).await })
    }

    fn write(&mut self, tensors: Vec<(CopyDescriptor, Bytes)>, id: StreamId) {
        for (tensor, data) in tensors {
            let mut span = Span::from(&tensor.handle);
            let written = self.on_stream(id, |server, stream| {
                // Bytes that are still to be read from this device call the server again, and panic.
                catch_panic("write", || copy::upload(stream, &server.memory, &tensor, &data))
            });
            if let Ok(bytes) = written {
                span.bytes.end = span.bytes.start + bytes;
            }
            self.settle(id, iter::empty(), iter::once(span), written.err().map(Failure::from));
        }
    }

    unsafe fn launch(
        &mut self,
        kernel: Box<dyn CubeKernel>,
        count: CubeCount,
        mut arguments: KernelArguments,
        id: StreamId,
        mode: LaunchMode,
    ) {
        if let Some(call) = (&*kernel as &dyn Any).downcast_ref() {
            if !mode.is_skipped() {
                self.call(call, &arguments, id);
            }
            return;
        }
        let program = self.programs.get(&*kernel, &mut arguments).map_err(Failure::from);
        if mode.is_skipped() {
            return program.err().iter().for_each(|failure| self.profiles.fail(failure));
        }
        let queued = match &program {
            // SAFETY: the caller vouches for the kernel.
            Ok(program) => unsafe { self.queue((kernel.name(), program), &count, &arguments, id) },
            Err(failure) => Err(failure.clone()),
        };
        if queued != Ok(false) {
            let io = program.as_ref().ok().and_then(|program| program.io.as_deref());
            let reads = arguments.buffers_read(io).map(Span::from);
            self.settle(id, reads, arguments.buffers_written(io).map(Span::from), queued.err());
        }
    }

    fn check(&mut self, bindings: Vec<BufferBinding>, _id: StreamId) -> Result<(), ServerError> {
        self.memory.check(&bindings)
    }

    fn sync(
        &mut self,
        bindings: Vec<BufferBinding>,
        id: StreamId,
    ) -> DynFut<Result<(), ServerError>> {
        let end = self
            .memory
            .check(&bindings)
            .and_then(|()| self.stream(id)?.record().map_err(translate));
        match end {
            Ok(end) => Box::pin(async move { end.await.map_err(translate) }),
            Err(error) => Box::pin(future::ready(Err(error))),
        }
    }

    /// Nothing is held back here, so this only asks whether the device is lost.
    fn flush(&mut self, id: StreamId) -> Result<(), ServerError> {
        self.streams.get(id)?.is_idle().map(drop).map_err(translate)
    }

    fn graph_prepare(&mut self, id: StreamId) -> Result<(), ServerError> {
        self.captures.prepare(id)
    }

    fn begin_capture(&mut self, id: StreamId) -> Result<(), ServerError> {
        self.captures.begin(id, self.streams.get(id)?)
    }

    fn end_capture(&mut self, id: StreamId) -> Result<GraphId, ServerError> {
        // Only the buffers that outlive the capture get memory of their own.
        self.memory.sweep();
        let graph_id = GraphId::new();
        self.graphs.insert(graph_id, self.captures.end(id, &mut self.memory)?);
        Ok(graph_id)
    }

    fn replay(&mut self, graph: GraphId, id: StreamId) -> Result<(), ServerError> {
        let replayed = self.on_stream(id, |server, stream| match server.graphs.get(&graph) {
            Some(graph) => graph.replay(stream, &mut server.memory),
            None => Err(ServerError::graph_state("the graph was destroyed")),
        });
        replayed.inspect_err(|error| {
            self.settle(id, iter::empty(), iter::empty(), Some(error.clone().into()));
        })
    }

    fn graph_destroy(&mut self, graph: GraphId, _id: StreamId) {
        self.graphs.remove(&graph);
    }

    fn stream_ids(&self) -> Vec<StreamId> {
        self.streams.slots().map(|value| StreamId { value }).collect()
    }

    /// The cache, and what graphs hold, belong to the whole device. The first slot reports them as reserved.
    fn memory_report(&mut self, id: StreamId) -> Option<StreamMemoryReport> {
        let slot = self.streams.slot(id);
        let position = self.streams.slots().position(|known| known == slot)?;
        self.memory.sweep();
        let unassigned = match position {
            0 => self.device.stats().ok()?.reserved.saturating_sub(self.memory.bytes()),
            _ => 0,
        };
        Some(StreamMemoryReport {
            stream: id,
            pools: self.memory.report(slot, unassigned),
            auxiliary: Vec::new(),
        })
    }

    fn memory_cleanup(&mut self, _id: StreamId) -> Result<(), ServerError> {
        self.memory.sweep();
        self.launcher = Launcher::default();
        self.device.trim().map_err(translate)
    }

    fn allocation_mode(&mut self, mode: MemoryAllocationMode, id: StreamId) {
        match mode {
            MemoryAllocationMode::Auto => self.modes.remove(&id),
            _ => self.modes.insert(id, mode),
        };
    }

    fn start_profile(&mut self, id: StreamId) -> Result<ProfilingToken, ServerError> {
        let stream = self.stream(id)?;
        self.profiles.start(&stream)
    }

    fn end_profile(
        &mut self,
        id: StreamId,
        token: ProfilingToken,
    ) -> Result<ProfileDuration, ProfileError> {
        let stream = self.stream(id);
        self.profiles.end(stream, token)
    }

    fn abandon_profile(&mut self, _id: StreamId, token: ProfilingToken) {
        self.profiles.abandon(token);
    }
}

/// There are no collectives, and CubeCL moves a tensor between devices through the host.
impl ServerCommunication for CudaServer {}

impl ServerStorage for CudaServer {
    type Storage = NoStorage;

    fn get_resource(
        &mut self,
        binding: BufferBinding,
        _id: StreamId,
    ) -> Result<ManagedResource<Resource>, ServerError> {
        let resource = self.memory.resource(&binding)?;
        Ok(ManagedResource::new(binding.memory, resource))
    }
}

impl fmt::Debug for CudaServer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CudaServer on {:?}", self.device)
    }
}
