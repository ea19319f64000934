//! The waits that are inserted, and those that are not.

use crate::common::*;

#[test]
fn a_read_waits_for_a_write() {
    let rig = Rig::new();
    let (mut data, mut copy) = (rig.filled(LARGE, 0u32), rig.filled(LARGE, 0u32));
    let gate = Gate::on(&rig.stream);
    rig.stream.fill(&mut data, 1).unwrap();
    rig.other().copy(&mut copy, &data).unwrap();
    gate.open();
    assert_all(&rig.get(&copy), 1);
}

#[test]
fn a_write_waits_for_a_read() {
    let rig = Rig::new();
    let (mut data, mut copy) = (rig.filled(LARGE, 1u32), rig.filled(LARGE, 0u32));
    let gate = Gate::on(&rig.stream);
    rig.stream.copy(&mut copy, &data).unwrap();
    rig.other().fill(&mut data, 2).unwrap();
    gate.open();
    assert_all(&rig.get(&copy), 1);
}

#[test]
fn a_write_waits_for_a_write() {
    let rig = Rig::new();
    let mut data = rig.filled(LARGE, 0u32);
    let gate = Gate::on(&rig.stream);
    rig.stream.fill(&mut data, 1).unwrap();
    rig.other().fill(&mut data, 2).unwrap();
    gate.open();
    rig.device.synchronize().unwrap();
    assert_all(&rig.get(&data), 2);
}

#[test]
fn reads_do_not_wait_for_each_other() {
    let rig = Rig::new();
    let (data, mut slow, mut fast) =
        (rig.filled(9, 1u32), rig.filled(9, 0u32), rig.filled(9, 0u32));
    let gate = Gate::on(&rig.stream);
    rig.stream.copy(&mut slow, &data).unwrap();
    rig.other().copy(&mut fast, &data).unwrap();
    assert_all(&rig.get(&fast), 1);
    gate.open();
}

#[test]
fn a_reader_of_a_copy_does_not_wait_for_later_work() {
    let rig = Rig::new();
    let (mut copy, reader) = (rig.filled(9, 0u32), rig.other());
    let data = rig.stream.upload(&[5u32; 9]).unwrap();
    let gate = Gate::on(&rig.stream);
    reader.copy(&mut copy, &data).unwrap();
    assert_all(&rig.get(&copy), 5);
    gate.open();
}

#[test]
fn work_on_a_buffer_that_has_crossed_streams_is_recorded_at_once() {
    let rig = Rig::new();
    let (mut data, other) = (rig.filled(9, 0u32), rig.other());
    other.fill(&mut data, 1).unwrap();
    rig.stream.fill(&mut data, 2).unwrap();
    let gate = Gate::on(&rig.stream);
    assert_all(&other.download(&data).unwrap().wait().unwrap(), 2);
    gate.open();
}

#[test]
fn kernels_on_one_stream_cost_no_event_and_a_wait_is_made_once() {
    let rig = Rig::new();
    let (kernel, other) = (rig.add_kernel(), rig.other());
    let (mut x, mut y) = (rig.stream.alloc(9).unwrap(), rig.stream.alloc_zeroed(9).unwrap());
    rig.stream.fill(&mut x, 1).unwrap();
    (0..100).for_each(|_| add(&rig.stream, &kernel, &x, &mut y).unwrap());
    let counts = || rig.device.stats().map(|stats| (stats.events, stats.waits)).unwrap();
    assert_eq!(counts(), (0, 0));
    (0..10).for_each(|_| add(&other, &kernel, &x, &mut y).unwrap());
    assert_eq!(counts().1, 1);
    assert_all(&rig.get(&y), 110);
}

#[test]
fn a_producer_that_never_waits_holds_few_events() {
    let rig = Rig::new();
    let mut data = rig.filled(4, 0u32);
    (0..10_000).for_each(|round| rig.stream.upload_into(&mut data, &[round; 4]).unwrap());
    let stats = rig.device.stats().unwrap();
    // The stream may lag by a full queue, and events go back in batches.
    let most = if rig.is_host() { 4096 + 128 } else { 1100 };
    assert!(stats.events <= most && stats.pinned == 4 << 20, "{stats:?}");
    assert_all(&rig.get(&data), 9999);
}
