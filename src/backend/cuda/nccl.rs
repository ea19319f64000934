//! Collectives, on NCCL.
//!
//! # Note [Two communicators]
//!
//! Only a non-blocking communicator may be aborted while it waits on the host, but it starts a thread
//! for every call. So the ranks join through a non-blocking one, the leash, and split from it a
//! blocking one that does the work. The two share their resources, among them the flag that an abort
//! raises. Aborting the leash thus frees a thread that is stuck in the other, which is then aborted
//! with no thread inside it, as NCCL requires.

use std::ffi::{c_char, c_void};
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering::Acquire};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::context::{Context, Object};
use super::library::functions;
use super::status::{failure, text_at};
use crate::backend::{
    Collective, CollectiveCall, GroupId, Link, Membership, NumberType, Queue, Reduction,
};
use crate::error::{Error, Result};
use crate::process::{self, Backoff, life};

type Raw = *mut c_void;

const IN_PROGRESS: i32 = 7;
const BYTES: i32 = 1;
/// How long a call that has failed waits for NCCL to clean up. The rest goes on behind it.
const CLEANING: Duration = Duration::from_secs(1);

#[repr(C)]
struct UniqueId(GroupId);

/// `ncclConfig_t` as of NCCL 2.18. Later versions fill in what it lacks.
#[repr(C)]
struct Options {
    size: usize,
    magic: u32,
    version: u32,
    blocking: i32,
    thread_blocks: [i32; 3],
    net_name: *const c_char,
    split_share: i32,
    /// Later versions have a field here.
    padding: i32,
}

impl Options {
    fn new(blocking: bool) -> Self {
        const UNSET: i32 = i32::MIN;
        Self {
            size: size_of::<Self>(),
            magic: 0xcafe_beef,
            version: 21800,
            blocking: blocking.into(),
            thread_blocks: [UNSET; 3],
            net_name: ptr::null(),
            split_share: 1,
            padding: UNSET,
        }
    }
}

functions! {
    Nccl from "NCCL" of "NCCL 2.18 or later" in ["libnccl.so.2".to_owned()];
    ncclGetVersion(*mut i32) -> i32;
    ncclGetErrorString(i32) -> *const c_char;
    ncclGetLastError(Raw) -> *const c_char;
    ncclGetUniqueId(*mut UniqueId) -> i32;
    ncclCommInitRankConfig(*mut Raw, i32, UniqueId, i32, *mut Options) -> i32;
    ncclCommSplit(Raw, i32, i32, *mut Raw, *mut Options) -> i32;
    ncclCommGetAsyncError(Raw, *mut i32) -> i32;
    ncclCommAbort(Raw) -> i32;
    ncclCommDestroy(Raw) -> i32;
    ncclAllReduce(Raw, Raw, usize, i32, i32, Raw, Raw) -> i32;
    ncclReduceScatter(Raw, Raw, usize, i32, i32, Raw, Raw) -> i32;
    ncclBroadcast(Raw, Raw, usize, i32, i32, Raw, Raw) -> i32;
    ncclAllGather(Raw, Raw, usize, i32, Raw, Raw) -> i32;
    ncclSend(Raw, usize, i32, i32, Raw, Raw) -> i32;
    ncclRecv(Raw, usize, i32, i32, Raw, Raw) -> i32;
    ncclGroupStart() -> i32;
    ncclGroupEnd() -> i32;
}

impl Nccl {
    #[inline]
    fn check(&self, function: &'static str, code: i32) -> Result<()> {
        if code == 0 { Ok(()) } else { Err(self.error(function, code)) }
    }

    #[cold]
    fn error(&self, function: &'static str, code: i32) -> Error {
        // SAFETY: both texts are static C strings, and the second takes any communicator or none.
        let (name, detail) = unsafe {
            (
                text_at((self.ncclGetErrorString)(code)),
                text_at((self.ncclGetLastError)(ptr::null_mut())),
            )
        };
        let text = if detail.is_empty() { name } else { format!("{name}: {}", detail.trim()) };
        failure(function, code, text, false)
    }

    /// # Safety
    /// The communicator is alive, and no other thread is in it.
    unsafe fn state(&self, communicator: Raw) -> i32 {
        let mut state = 0;
        // SAFETY: as above.
        let code = unsafe { (self.ncclCommGetAsyncError)(communicator, &mut state) };
        if code == 0 { state } else { code }
    }

    /// Follows a call that gave `code` to its end. False if `is_late` comes first.
    ///
    /// # Safety
    /// As for [`state`](Self::state), if the call is in progress.
    #[inline]
    unsafe fn finish(
        &self,
        (function, mut code): (&'static str, i32),
        communicator: Raw,
        is_late: impl Fn() -> bool,
    ) -> Result<bool> {
        let mut backoff = Backoff::default();
        while code == IN_PROGRESS {
            if is_late() {
                return Ok(false);
            }
            backoff.pause();
            // SAFETY: as above.
            code = unsafe { self.state(communicator) };
        }
        self.check(function, code).map(|()| true)
    }
}

pub(super) fn version() -> Result<[i32; 3]> {
    let (nccl, mut code) = (Nccl::get()?, 0);
    // SAFETY: `code` is writable.
    nccl.check("ncclGetVersion", unsafe { (nccl.ncclGetVersion)(&mut code) })?;
    Ok([code / 10000, code / 100 % 100, code % 100])
}

pub(super) fn new_id(context: &Context) -> Result<GroupId> {
    let (nccl, _entered, mut id) = (Nccl::get()?, context.enter()?, UniqueId([0; 128]));
    // SAFETY: `id` is writable.
    nccl.check("ncclGetUniqueId", unsafe { (nccl.ncclGetUniqueId)(&mut id) })?;
    Ok(id.0)
}

/// See Note [Two communicators]. Each is null before it is made and after it has ended.
struct Pair {
    nccl: &'static Nccl,
    leash: Mutex<Object<c_void>>,
    worker: Mutex<Object<c_void>>,
    /// Where NCCL's own thread puts the worker, at any time until the leash has ended.
    delivered: AtomicPtr<c_void>,
}

impl Pair {
    fn end(&self, (name, end): (&'static str, unsafe extern "C" fn(Raw) -> i32)) {
        let end = |communicator: &mut Raw| {
            let raw = std::mem::replace(communicator, ptr::null_mut());
            if !raw.is_null() && life::is_running() {
                // SAFETY: the communicator is ours, and its lock keeps other threads out.
                let ended = self.nccl.check(name, unsafe { end(raw) });
                ended.unwrap_or_else(|error| log::error!("leaving a group failed: {error}"));
            }
        };
        // Each lock is held to the end, so that a second caller returns only once that is reached.
        end(&mut self.leash.lock().0);
        end(&mut self.worker.lock().0);
        end(&mut self.delivered.swap(ptr::null_mut(), Acquire));
    }

    fn abort(&self) {
        self.end(("ncclCommAbort", self.nccl.ncclCommAbort));
    }

    /// False if the time runs out.
    fn join(&self, member: &Membership) -> Result<bool> {
        let (nccl, start, mut leash) = (self.nccl, Instant::now(), self.leash.lock());
        let is_late = || start.elapsed() > member.limit || !life::is_running();
        let (rank, size, id) = (member.rank as i32, member.size as i32, UniqueId(member.id));
        let (mut nonblocking, mut blocking) = (Options::new(false), Options::new(true));
        // SAFETY: the outputs outlive the calls' progress, and the options are read at once.
        unsafe {
            let code =
                (nccl.ncclCommInitRankConfig)(&mut leash.0, size, id, rank, &mut nonblocking);
            // It may report success while it is still in progress.
            let code = if code == 0 { IN_PROGRESS } else { code };
            if !nccl.finish(("ncclCommInitRankConfig", code), leash.0, is_late)? {
                return Ok(false);
            }
            let code =
                (nccl.ncclCommSplit)(leash.0, 0, rank, self.delivered.as_ptr(), &mut blocking);
            let code = if code == 0 { IN_PROGRESS } else { code };
            if !nccl.finish(("ncclCommSplit", code), leash.0, is_late)? {
                return Ok(false);
            }
        }
        self.worker.lock().0 = self.delivered.swap(ptr::null_mut(), Acquire);
        Ok(true)
    }
}

/// Runs `ending`, which may wait for other ranks without a limit, on a thread of its own.
fn end_within(limit: Duration, ending: impl FnOnce() + Send + 'static) -> Result<()> {
    let (running, ended) = mpsc::channel::<()>();
    process::spawn("leave", move || drop((ending(), running)))?;
    if ended.recv_timeout(limit) == Err(mpsc::RecvTimeoutError::Timeout) {
        log::warn!("NCCL has not left a group after {limit:?}: that goes on in the background");
    }
    Ok(())
}

pub(super) struct NcclLink {
    context: Arc<Context>,
    pair: Arc<Pair>,
    limit: Duration,
}

impl NcclLink {
    pub(super) fn join(context: &Arc<Context>, member: &Membership) -> Result<Option<Self>> {
        // NCCL's ids hold a socket's address after eight bytes. It would report others as its own fault.
        let family = i32::from(u16::from_ne_bytes([member.id[8], member.id[9]]));
        if ![libc::AF_INET, libc::AF_INET6].contains(&family) {
            return Err(Error::invalid("the id is not one of NCCL's"));
        }
        let (nccl, _entered) = (Nccl::get()?, context.enter()?);
        let [leash, worker] = [(); 2].map(|()| Mutex::new(Object(ptr::null_mut())));
        let pair = Arc::new(Pair { nccl, leash, worker, delivered: AtomicPtr::default() });
        let joined = pair.join(member);
        life::watch_exit("a communicator");
        if let Ok(true) = joined {
            return Ok(Some(Self { context: context.clone(), pair, limit: member.limit }));
        }
        let context = context.clone();
        end_within(CLEANING, move || drop((pair.abort(), context)))?;
        joined.map(|_| None)
    }
}

fn codes(number: NumberType, reduction: Reduction) -> (i32, i32) {
    use NumberType::*;
    use Reduction::*;
    let number = match number {
        I8 => 0,
        U8 => 1,
        I32 => 2,
        U32 => 3,
        I64 => 4,
        U64 => 5,
        F16 => 6,
        F32 => 7,
        F64 => 8,
        Bf16 => 9,
    };
    let reduction = match reduction {
        Sum => 0,
        Product => 1,
        Max => 2,
        Min => 3,
        Mean => 4,
    };
    (number, reduction)
}

impl Link for NcclLink {
    unsafe fn issue(&self, queue: &dyn Queue, call: &CollectiveCall) -> Result<()> {
        let (nccl, worker) = (self.pair.nccl, self.pair.worker.lock());
        // An abort comes after the loss of the device, so this also finds a worker that has ended.
        self.context.health.check_not_lost()?;
        let (_entered, comm, stream) = (self.context.enter()?, worker.0, queue.raw());
        let (input, output) = (call.input.address as Raw, call.output.address as Raw);
        let (sent, received) = (call.input.bytes, call.output.bytes);
        macro_rules! call {
            ($function:ident($($argument:expr),*)) => {
                (stringify!($function), (nccl.$function)($($argument,)* comm, stream))
            };
        }
        // SAFETY: the caller vouches for the memory, and the lock keeps other threads out. No buffer
        // is registered, so a rank in another process reaches only NCCL's own.
        unsafe {
            let called = match call.kind {
                Collective::AllReduce(number, reduction) => {
                    let (element, operator) = codes(number, reduction);
                    call!(ncclAllReduce(input, output, received / number.size(), element, operator))
                }
                Collective::ReduceScatter(number, reduction) => {
                    let (element, operator) = codes(number, reduction);
                    call!(ncclReduceScatter(
                        input,
                        output,
                        received / number.size(),
                        element,
                        operator
                    ))
                }
                Collective::Broadcast { root } => {
                    call!(ncclBroadcast(input, output, sent, BYTES, root as i32))
                }
                Collective::AllGather => call!(ncclAllGather(input, output, sent, BYTES)),
                Collective::Transfer { to, from } => {
                    nccl.check("ncclGroupStart", (nccl.ncclGroupStart)())?;
                    let send = to.map(|to| call!(ncclSend(input, sent, BYTES, to as i32)));
                    let receive =
                        from.map(|from| call!(ncclRecv(output, received, BYTES, from as i32)));
                    let ended = ("ncclGroupEnd", (nccl.ncclGroupEnd)());
                    send.into_iter().chain(receive).find(|called| called.1 != 0).unwrap_or(ended)
                }
            };
            // It is in progress only if NCCL_COMM_BLOCKING=0 has overridden our choice.
            nccl.finish(called, comm, || false).map(drop)
        }
    }

    fn check(&self) -> Result<()> {
        let Some(worker) = self.pair.worker.try_lock().filter(|worker| !worker.0.is_null()) else {
            return Ok(());
        };
        // SAFETY: the worker is alive, and the lock keeps other threads out.
        self.pair.nccl.check("ncclCommGetAsyncError", unsafe { self.pair.nccl.state(worker.0) })
    }

    fn abort(&self) {
        self.pair.abort();
    }

    fn close(&self) {
        let (pair, context) = (self.pair.clone(), self.context.clone());
        let leave = move || match context.health.is_lost() {
            true => pair.abort(),
            // Unlike an abort, this lets the network deliver what the last kernels have sent.
            false => pair.end(("ncclCommDestroy", pair.nccl.ncclCommDestroy)),
        };
        end_within(self.limit, leave).unwrap_or_else(|error| log::error!("a drop failed: {error}"));
    }
}
