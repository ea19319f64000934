//! Buffers that move between the device and the host.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use gpu_device_manager::{ErrorKind, OffloadableBuffer, Pod};

use super::*;

/// Not a whole number of pages.
const LEN: usize = LARGE + 7;

fn holding<T: Pod>(rig: &Rig, values: &[T]) -> OffloadableBuffer<T> {
    let mut buffer = rig.device.alloc_offloadable(values.len()).unwrap();
    rig.stream.upload_into(&mut buffer, values).unwrap();
    buffer
}

/// What is in use, reserved and offloaded, in pages.
fn pages(rig: &Rig) -> [usize; 3] {
    let Stats { in_use, reserved, offloaded, .. } = stats(rig);
    [in_use, reserved, offloaded].map(|bytes| bytes as usize / PAGE)
}

#[test]
fn the_pages_go_and_come_back_while_the_address_and_the_contents_stay() {
    let rig = paged(Config::default());
    let mut buffer = holding(&rig, &counting(LEN));
    let address = buffer.address();
    buffer.prefetch().unwrap();
    assert_eq!(pages(&rig), [3, 3, 0]);
    for _ in 0..2 {
        (0..2).for_each(|_| buffer.offload().unwrap());
        assert_eq!((buffer.is_offloaded(), pages(&rig)), (true, [0, 0, 3]));
        assert_same(&rig.get(&buffer), &counting(LEN));
        (0..2).for_each(|_| buffer.prefetch().unwrap());
        assert_eq!((buffer.is_offloaded(), pages(&rig)), (false, [3, 3, 3]));
        assert_same(&rig.get(&buffer), &counting(LEN));
    }
    assert_eq!(buffer.address(), address);
    drop(buffer);
    assert_eq!(pages(&rig), [0; 3]);
}

#[test]
fn unwritten_and_empty_buffers_move_too() {
    let rig = paged(Config::default());
    for len in [0, 5] {
        let mut buffer = rig.device.alloc_offloadable::<u32>(len).unwrap();
        buffer.offload().unwrap();
        assert_eq!(rig.get(&buffer), vec![0; len]);
        buffer.prefetch().unwrap();
        assert_eq!(rig.get(&buffer), vec![0; len]);
    }
}

#[test]
fn an_offloaded_buffer_takes_every_kind_of_work() {
    let rig = paged(Config::default());
    let mut buffer = holding(&rig, &[0u32; 8]);
    let mut a = holding(&rig, &[1.0f32, 2.0, 3.0, 4.0]);
    buffer.offload().unwrap();
    a.offload().unwrap();
    let stream = &rig.stream;
    stream.fill(&mut buffer, 1).unwrap();
    stream.upload_into(&mut buffer.slice_mut(..2).unwrap(), &[2, 3]).unwrap();
    rig.gpu.copy_host_mem_to_device(&mut buffer.slice_mut(2..3).unwrap(), &[4]).unwrap();
    let x = rig.filled(4, 10u32);
    stream.copy(&mut buffer.slice_mut(7..).unwrap(), &x.slice(..1).unwrap()).unwrap();
    let (front, mut back) = buffer.split_at_mut(5).unwrap();
    stream.copy(&mut back.slice_mut(..1).unwrap(), &front.slice(..1).unwrap()).unwrap();
    add(stream, &rig.add_kernel(), &x, &mut buffer).unwrap();
    let expected = [12, 13, 14, 11, 1, 2, 1, 10];
    assert_eq!(*stream.download(&buffer).unwrap().wait().unwrap(), expected);
    assert_eq!(rig.get(&product(stream, 2, &a, &a).unwrap()), [7.0, 10.0, 15.0, 22.0]);
    buffer.prefetch().unwrap();
    assert_eq!(rig.get(&buffer), expected);
}

#[test]
fn only_a_buffer_that_was_written_is_copied_again() {
    let rig = paged(Config::default());
    let mut buffer = holding(&rig, &[1u32; 4]);
    let mut sink = rig.filled(4, 0u32);
    let copied_by_offload = |buffer: &mut OffloadableBuffer<u32>| {
        let before = stats(&rig).downloaded;
        buffer.offload().unwrap();
        let copied = stats(&rig).downloaded - before;
        let values = rig.get(buffer);
        buffer.prefetch().unwrap();
        (copied, values)
    };
    assert_eq!(copied_by_offload(&mut buffer), (16, vec![1; 4]));
    rig.stream.copy(&mut sink, &buffer).unwrap();
    assert_eq!(copied_by_offload(&mut buffer), (0, vec![1; 4]));
    rig.stream.fill(&mut buffer, 2).unwrap();
    assert_eq!(copied_by_offload(&mut buffer), (16, vec![2; 4]));
    // SAFETY: no other work is disjoint.
    rig.stream.fill(&mut unsafe { buffer.disjoint(..1) }.unwrap(), 3).unwrap();
    assert_eq!(copied_by_offload(&mut buffer), (16, vec![3, 2, 2, 2]));
    let (graph, ()) = rig.stream.capture(|s| s.fill(&mut buffer, 4)).unwrap();
    graph.replay(&rig.stream).unwrap();
    assert_eq!(copied_by_offload(&mut buffer), (16, vec![4; 4]));
    rig.device.sleep().discard(&mut buffer).run().unwrap();
    rig.device.wake().unwrap();
    assert_eq!(copied_by_offload(&mut buffer), (16, vec![0; 4]));
}

#[test]
fn a_move_waits_for_earlier_uses_and_later_ones_wait_for_it() {
    let rig = paged(Config::default());
    let mut buffer = holding(&rig, &vec![0u32; LEN]);
    let mut sink = rig.filled(LEN, 0u32);
    let (earlier, later) = (rig.other(), rig.other());
    for round in 1..=4 {
        // The last offload has only a read to wait for, and nothing to copy.
        let value = round.min(2);
        let gate = Gate::on(&earlier);
        if round <= 2 {
            earlier.fill(&mut buffer, value).unwrap();
        }
        earlier.copy(&mut sink, &buffer).unwrap();
        gate.open_soon();
        if buffer.is_offloaded() { buffer.prefetch() } else { buffer.offload() }.unwrap();
        let download = later.download(&buffer).unwrap();
        assert_all(&download.wait().unwrap(), value);
        assert_all(&rig.get(&sink), value);
    }
}

#[test]
fn a_move_does_not_wait_for_other_work() {
    let rig = paged(Config::default());
    let mut buffer = holding(&rig, &[3u32; 4]);
    buffer.offload().unwrap();
    buffer.prefetch().unwrap();
    let mut sink = rig.filled(4, 0u32);
    rig.stream.copy(&mut sink, &buffer).unwrap();
    let gate = Gate::on(&rig.stream);
    buffer.offload().unwrap();
    buffer.prefetch().unwrap();
    gate.open();
    assert_all(&rig.get(&buffer), 3);
}

#[test]
fn copies_of_an_offloaded_buffer_do_not_make_the_caller_wait() {
    let rig = paged(Config::default());
    let [mut first, mut second] = [1u32, 2].map(|value| holding(&rig, &[value; 4]));
    first.offload().unwrap();
    second.offload().unwrap();
    let mut pinned = rig.device.alloc_pinned::<u32>(4).unwrap();
    let gate = Gate::on(&rig.stream);
    rig.stream.upload_into(&mut first, &[3; 4]).unwrap();
    rig.stream.copy(&mut second, &first).unwrap();
    rig.stream.fill(&mut first, 4).unwrap();
    rig.stream.copy(&mut pinned, &second).unwrap();
    rig.stream.copy(&mut first, &pinned).unwrap();
    let download = rig.stream.download(&first).unwrap();
    gate.open();
    assert_all(&download.wait().unwrap(), 3);
}

#[test]
fn pages_pass_from_an_offload_to_a_prefetch_and_give_way_to_any_need() {
    let rig = paged(Config::default().memory_limit(8 * PAGE as u64));
    let [mut held, mut first, mut second] = [1u32, 2, 3].map(|value| {
        let mut buffer = holding(&rig, &vec![value; LEN]);
        buffer.offload().unwrap();
        buffer
    });
    held.prefetch().unwrap();
    let leave_pages = |buffer: &mut OffloadableBuffer<u32>| {
        buffer.prefetch().unwrap();
        buffer.offload().unwrap();
        assert_eq!((pages(&rig), stats(&rig).cached as usize), ([3, 6, 9], 3 * PAGE));
    };
    leave_pages(&mut first);
    second.prefetch().unwrap();
    assert_eq!((pages(&rig), stats(&rig).cached), ([6, 6, 9], 0));
    assert_all(&rig.get(&second), 3);
    assert_all(&rig.get(&first), 2);

    leave_pages(&mut second);
    assert_all(&rig.get(&rig.device.alloc_offloadable::<u32>(LEN).unwrap()), 0);
    leave_pages(&mut first);
    rig.device.sleep().run().unwrap();
    assert_eq!(reserved(&rig), 0);
    rig.device.wake().unwrap();
    leave_pages(&mut first);
    rig.device.trim().unwrap();
    assert_eq!(pages(&rig), [3, 3, 9]);

    leave_pages(&mut first);
    let other = rig.stream.alloc::<u8>(4 * PAGE).unwrap();
    assert_fails(first.prefetch(), "out of memory");
    drop(other);
    rig.device.trim().unwrap();
    leave_pages(&mut first);
    let other = rig.stream.alloc::<u8>(5 * PAGE).unwrap();
    assert_eq!(pages(&rig), [8, 8, 9]);
    drop(other);
    rig.device.trim().unwrap();

    // They go with the last buffer that is prefetched.
    leave_pages(&mut first);
    held.offload().unwrap();
    assert_eq!(pages(&rig), [0, 0, 9]);
    held.prefetch().unwrap();
    leave_pages(&mut first);
    drop(held);
    rig.device.synchronize().unwrap();
    assert_eq!(pages(&rig), [0, 0, 6]);
}

#[test]
fn a_graph_stays_right_while_another_thread_moves_its_buffer() {
    let rig = paged(Config::default());
    let mut counts = holding(&rig, &[0u32; 1000]);
    let mut copy = rig.filled(1000, 0u32);
    let (ones, kernel) = (rig.filled(1000, 1u32), rig.add_kernel());
    let record =
        |s: &_| add(s, &kernel, &ones, &mut counts).and_then(|()| s.copy(&mut copy, &counts));
    let (graph, ()) = rig.stream.capture(record).unwrap();
    let is_done = AtomicBool::new(false);
    let stream = &rig.stream;
    let replays = thread::scope(|scope| {
        let replayer = scope.spawn(|| {
            let mut replays = 0;
            while replays == 0 || !is_done.load(Relaxed) {
                (0..3).for_each(|_| graph.replay(stream).unwrap());
                stream.synchronize().unwrap();
                replays += 3;
            }
            replays
        });
        let moved = (0..40).try_for_each(|_| counts.offload().and_then(|()| counts.prefetch()));
        is_done.store(true, Relaxed);
        moved.unwrap();
        replayer.join().unwrap()
    });
    assert_all(&rig.get(&counts), replays);
    assert_all(&rig.get(&copy), replays);
}

#[test]
fn weights_of_twice_the_limit_pass_through_it() {
    let rig = paged(Config::default().memory_limit(16 << 20));
    let layer = |value: u32| {
        let mut weights = holding(&rig, &vec![value; LARGE]);
        weights.offload().unwrap();
        weights
    };
    let mut layers: Vec<_> = (1..=8).map(layer).collect();
    let (mut sum, kernel) = (rig.filled(100, 0u32), rig.add_kernel());
    for step in 0..16 {
        layers[step % 8].prefetch().unwrap();
        layers[(step + 1) % 8].prefetch().unwrap();
        add(&rig.stream, &kernel, &layers[step % 8], &mut sum).unwrap();
        layers[(step + 7) % 8].offload().unwrap();
    }
    assert_all(&rig.get(&sum), 72);
    assert!(stats(&rig).peak_reserved <= 20 << 20);

    layers[1].prefetch().unwrap();
    let error = layers[2].prefetch().unwrap_err();
    assert!(matches!(error.kind(), ErrorKind::OutOfMemory { .. }), "{error}");
    assert!(error.to_string().contains("; 32.0 MiB offloaded;"), "{error}");
    assert!(layers[2].is_offloaded());
    assert_all(&rig.get(&layers[2]), 3);
}

#[test]
fn a_capture_refuses_a_move_and_survives() {
    let rig = paged(Config::default());
    let mut buffer = holding(&rig, &[1u32; 4]);
    let record = |s: &gpu_device_manager::Stream| {
        assert_fails(buffer.offload(), "offload: capture: it cannot hold a change of pages");
        assert_fails(buffer.prefetch(), "prefetch: capture: ");
        s.fill(&mut buffer, 2)
    };
    let (graph, ()) = rig.stream.capture(record).unwrap();
    buffer.offload().unwrap();
    graph.replay(&rig.stream).unwrap();
    assert_all(&rig.get(&buffer), 2);
}

#[test]
fn offloaded_contents_stay_on_the_host_in_a_sleep() {
    let rig = paged(Config::default());
    let [mut kept, mut discarded, mut resident] = [1u32, 2, 3].map(|x| holding(&rig, &[x; 4]));
    kept.offload().unwrap();
    discarded.offload().unwrap();
    rig.device.sleep().discard(&mut discarded).run().unwrap();
    assert_eq!(pages(&rig)[1..], [0, 2]);
    assert_fails(kept.prefetch(), "is asleep");
    assert_fails(resident.offload(), "is asleep");
    rig.device.wake().unwrap();
    kept.prefetch().unwrap();
    discarded.prefetch().unwrap();
    resident.offload().unwrap();
    assert_eq!([&kept, &discarded, &resident].map(|buffer| rig.get(buffer)[3]), [1, 0, 3]);
}

#[test]
fn it_needs_pages() {
    let rig = Rig::with(Config::default().allocator(AllocatorMode::Segments));
    assert_fails(rig.device.alloc_offloadable::<u8>(1), "unsupported: offload over fixed segments");
}
