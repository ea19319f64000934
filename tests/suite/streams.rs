//! Priorities, queries, events, callbacks and futures.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::common::*;

type Log = Arc<Mutex<Vec<u32>>>;

fn note(stream: &gpu_device_manager::Stream, log: &Log, entry: u32) {
    let log = log.clone();
    stream.callback(move || log.lock().unwrap().push(entry)).unwrap();
}

#[test]
fn priorities_have_a_range_and_forks_inherit_them() {
    let rig = Rig::new();
    let highest = rig.device.highest_priority();
    let urgent = rig.device.create_stream_with_priority(highest).unwrap();
    assert!(highest > 0);
    assert_eq!((rig.stream.priority(), urgent.fork().unwrap().priority()), (0, highest));
    assert_fails(
        rig.device.create_stream_with_priority(highest + 1),
        &format!("the highest is {highest}"),
    );
    assert_works(&urgent);
}

#[test]
fn queries_do_not_block() {
    let rig = Rig::new();
    let gate = Gate::on(&rig.stream);
    let event = rig.stream.record().unwrap();
    assert_eq!((rig.stream.is_idle().unwrap(), event.is_done().unwrap()), (false, false));
    gate.open();
    eventually(|| rig.stream.is_idle().unwrap());
    assert!(event.is_done().unwrap());
}

#[test]
fn timed_events_take_the_time_between_them() {
    let rig = Rig::new();
    let start = rig.stream.record_timed().unwrap();
    rig.stream.callback(|| std::thread::sleep(Duration::from_millis(30))).unwrap();
    let end = rig.stream.record_timed().unwrap();
    assert!((Duration::from_millis(29)..PATIENCE).contains(&end.elapsed_since(&start).unwrap()));
    assert_eq!(start.elapsed_since(&end).unwrap(), Duration::ZERO);
    assert_fails(
        rig.stream.record().unwrap().elapsed_since(&start),
        "both events must come from record_timed",
    );
}

#[test]
fn forks_joins_and_events_order_work_without_buffers() {
    let rig = Rig::new();
    let (log, third) = (Log::default(), rig.other());
    let gate = Gate::on(&rig.stream);
    note(&rig.stream, &log, 1);
    let fork = rig.stream.fork().unwrap();
    note(&fork, &log, 2);
    third.wait_event(&fork.record().unwrap()).unwrap();
    note(&third, &log, 3);
    rig.stream.join(&third).unwrap();
    rig.stream.join(&rig.stream).unwrap();
    note(&rig.stream, &log, 4);
    gate.open();
    rig.gpu.sync_stream(&rig.stream).unwrap();
    assert_eq!(*log.lock().unwrap(), [1, 2, 3, 4]);
}

#[test]
fn waiting_for_a_device_covers_dropped_streams() {
    let rig = Rig::new();
    let (log, stream) = (Log::default(), rig.other());
    Gate::on(&stream).open_soon();
    note(&stream, &log, 1);
    assert_eq!(rig.device.stats().unwrap().streams, 2);
    drop(stream);
    assert_eq!(rig.device.stats().unwrap().streams, 1);
    rig.device.synchronize().unwrap();
    assert_eq!(*log.lock().unwrap(), [1]);
}

#[test]
fn streams_events_and_downloads_are_awaited() {
    let rig = Rig::new();
    let (log, buffer) = (Log::default(), rig.filled(9, 4u8));
    pollster::block_on(async {
        for round in 1..=2 {
            Gate::on(&rig.stream).open_soon();
            note(&rig.stream, &log, round);
            match round {
                1 => (&rig.stream).await.unwrap(),
                _ => rig.stream.record().unwrap().await.unwrap(),
            }
            assert_eq!(log.lock().unwrap().len(), round as usize);
        }
        Gate::on(&rig.stream).open_soon();
        assert_all(&rig.stream.download(&buffer).unwrap().await.unwrap(), 4);
    });
}

#[test]
fn a_thousand_futures_wait_on_one_thread() {
    let rig = Rig::new();
    let buffer = rig.stream.upload(&counting(1000)).unwrap();
    let streams = [rig.other(), rig.other(), rig.other(), rig.other()];
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    let gate = Gate::on(&rig.stream);
    streams.iter().for_each(|stream| stream.join(&rig.stream).unwrap());
    let fetch = |at: usize| streams[at % 4].download(&buffer.slice(at..=at).unwrap()).unwrap();
    let tasks: Vec<_> = (0..1000).map(|at| runtime.spawn(fetch(at))).collect();
    let values = runtime.block_on(async {
        // Runs last, and so only if no earlier task blocks the one thread.
        tokio::spawn(async { gate.open() }).await.unwrap();
        let mut values = Vec::new();
        for task in tasks {
            values.push(task.await.unwrap().unwrap()[0]);
        }
        values
    });
    assert_same(&values, &counting(1000));
}
