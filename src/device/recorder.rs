//! One device's part of a trace: its clock, and its events.
//!
//! A device shows as a process, and each of its streams as a thread. Times are in microseconds.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::backend::{Driver, Signal};
use crate::diagnostics::{TraceFile, trace_time};
use crate::error::Result;

/// CUDA gives the time between two events as an `f32`, which is exact to 0.1 µs only up to here.
const ANCHOR_REACH: Duration = Duration::from_secs(1);

pub(crate) type Timer = Box<dyn Signal>;

pub(crate) struct Recorder {
    pub(crate) file: Arc<TraceFile>,
    process: u64,
    clock: Mutex<Clock>,
    sampling: Mutex<()>,
}

struct Clock {
    /// A recent timer and its time. All streams share it, so that its error moves none against another.
    anchor: (Timer, f64),
    idle: Vec<Timer>,
}

impl Recorder {
    /// Ties the device's clock to the host's, by a timer on a stream that has no other work.
    pub(super) fn start(
        file: Arc<TraceFile>,
        driver: &dyn Driver,
        (process, name): (u64, String),
    ) -> Result<Self> {
        let (queue, timer) = (driver.create_queue(0)?, driver.create_signal(true)?);
        // The first use of each is slow.
        for _ in 0..2 {
            queue.record(&*timer)?;
            timer.synchronize()?;
        }
        let clock = Mutex::new(Clock { anchor: (timer, trace_time()), idle: Vec::new() });
        let recorder = Self { file, process, clock, sampling: Mutex::new(()) };
        recorder.push(0, json!({ "ph": "M", "name": "process_name", "args": { "name": name } }));
        Ok(recorder)
    }

    pub(crate) fn timer(&self, driver: &dyn Driver) -> Result<Timer> {
        let idle = self.clock.lock().idle.pop();
        idle.map_or_else(|| driver.create_signal(true), Ok)
    }

    /// The times of two timers that are done. They are kept for reuse.
    pub(crate) fn read(&self, [mut start, end]: [Timer; 2]) -> Result<[f64; 2]> {
        let micros = |time: Duration| time.as_secs_f64() * 1e6;
        let Clock { anchor: (anchor, anchor_time), idle } = &mut *self.clock.lock();
        let (length, after) = (end.elapsed_since(&*start)?, start.elapsed_since(&**anchor)?);
        let before = if after.is_zero() { anchor.elapsed_since(&*start)? } else { Duration::ZERO };
        let time = *anchor_time + micros(after) - micros(before);
        if after > ANCHOR_REACH {
            std::mem::swap(anchor, &mut start);
            *anchor_time = time;
        }
        idle.extend([start, end]);
        Ok([time, time + micros(length)])
    }

    pub(crate) fn name_stream(&self, stream: u64, name: &str) {
        self.push(stream, json!({ "ph": "M", "name": "thread_name", "args": { "name": name } }));
    }

    pub(crate) fn slice(&self, stream: u64, name: &str, [start, end]: [f64; 2], details: Value) {
        let (ts, dur) = (rounded(start), rounded(end - start));
        let mut event =
            json!({ "ph": "X", "cat": "operation", "name": name, "ts": ts, "dur": dur });
        event["args"] = details;
        self.push(stream, event);
    }

    /// One end of an arrow, on the slice that encloses `time`.
    pub(crate) fn arrow(&self, stream: u64, arrow: &Arrow, is_head: bool, time: f64) {
        let (Arrow { id, reason }, ts) = (arrow, rounded(time));
        let mut event = json!({ "ph": "s", "cat": "wait", "name": reason, "id": id, "ts": ts });
        if is_head {
            (event["ph"], event["bp"]) = ("f".into(), "e".into());
        }
        self.push(stream, event);
    }

    /// A point of the graph of memory, at the host's time.
    #[cold]
    pub(crate) fn memory(&self, usage: impl FnOnce() -> (u64, u64)) {
        // One at a time, so that the last point is the latest.
        let _turn = self.sampling.lock();
        let (in_use, cached) = usage();
        let (ts, bytes) = (rounded(trace_time()), json!({ "in use": in_use, "cached": cached }));
        self.push(0, json!({ "ph": "C", "name": "memory", "ts": ts, "args": bytes }));
    }

    fn push(&self, stream: u64, mut event: Value) {
        (event["pid"], event["tid"]) = (self.process.into(), stream.into());
        self.file.push(&event);
    }
}

/// A wait of one stream for another.
#[derive(Clone)]
pub(crate) struct Arrow {
    pub(crate) id: u64,
    pub(crate) reason: String,
}

/// To whole nanoseconds.
fn rounded(micros: f64) -> f64 {
    (micros * 1e3).round() / 1e3
}
