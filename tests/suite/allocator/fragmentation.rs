//! Free memory serves whoever needs it, wherever it lies.

use gpu_device_manager::check::Checker;
use gpu_device_manager::{DeviceBuffer, ErrorKind};

use super::*;

/// Allocates `count` pairs, and drops the first of each.
fn scatter(rig: &Rig, count: usize, [dropped, kept]: [usize; 2]) -> Vec<DeviceBuffer<u8>> {
    let pair = |_| [dropped, kept].map(|bytes| rig.stream.alloc::<u8>(bytes).unwrap());
    let pairs: Vec<_> = (0..count).map(pair).collect();
    pairs.into_iter().map(|[_, kept]| kept).collect()
}

#[test]
fn small_buffers_among_dropped_large_ones_leave_the_device_usable() {
    for kept in [MIB / 2, 2 * MIB] {
        let rig = paged(Config::default().host_memory(79 << 30).memory_limit(10 << 30));
        let _small = scatter(&rig, 335, [24 * MIB, kept]);
        let mut large = rig.stream.alloc::<u8>(8000 * MIB).unwrap();
        rig.stream.fill(&mut large.slice_mut(8000 * MIB - 8..).unwrap(), 7).unwrap();
        assert_all(&rig.get(&large.slice(8000 * MIB - 8..).unwrap()), 7);
        assert!(stats(&rig).peak_reserved < 9 << 30, "{}", stats(&rig));
    }
}

#[test]
fn survivors_of_up_to_a_mebibyte_leave_the_whole_limit_usable() {
    for kept in [1, 64 << 10, (64 << 10) + 1, 300_000, MIB / 2, MIB - 1, MIB] {
        let rig = paged(Config::default().memory_limit(1 << 30));
        let _first = scatter(&rig, 110, [8 * MIB, kept]);
        let pairs = (GIB - PAGE - 110 * kept) / (24 * MIB + kept);
        let pair = |_| [24 * MIB, kept].map(|bytes| rig.stream.alloc::<u8>(bytes).unwrap());
        let _second: Vec<_> = (0..pairs).map(pair).collect();
        assert!(stats(&rig).in_use as usize > GIB - 28 * MIB, "{}", stats(&rig));
    }
}

#[test]
fn every_other_large_buffer_can_go_back() {
    let rig = paged(Config::default().host_memory(79 << 30).memory_limit(16 << 30));
    let _kept = scatter(&rig, 330, [24 * MIB; 2]);
    assert_eq!(rig.stream.alloc::<u8>(8 * GIB).unwrap().len(), 8 * GIB);
}

#[test]
fn what_is_reserved_keeps_within_the_limit_and_two_pages() {
    for kept in [MIB / 2, 3 * MIB / 2] {
        let rig = paged(Config::default().memory_limit(1 << 30));
        let _small = scatter(&rig, 36, [24 * MIB, kept]);
        let _large = rig.stream.alloc::<u8>(900 * MIB).unwrap();
        assert!(stats(&rig).peak_reserved as usize <= GIB + 2 * PAGE, "{}", stats(&rig));
    }
}

#[test]
fn the_error_tells_fragmentation_from_a_shortage() {
    let rig = paged(Config::default().memory_limit(64 << 20));
    let _halves = scatter(&rig, 31, [MIB, MIB]);
    for (bytes, expected) in [(16 * MIB, true), (40 * MIB, false)] {
        let error = rig.stream.alloc::<u8>(bytes).unwrap_err();
        let ErrorKind::OutOfMemory { fragmented, is_fragmentation, .. } = *error.kind() else {
            panic!("{error}")
        };
        assert_eq!((fragmented, is_fragmentation), (31 << 20, expected), "{error}");
        assert_eq!(error.to_string().contains("fragmentation (31.0 MiB are free"), expected);
    }
}

#[test]
fn finished_streams_memory_serves_the_others() {
    for (count, bytes) in [(16, GIB), (1000, MIB)] {
        let rig = paged(Config::default());
        let streams: Vec<_> = (0..count).map(|_| rig.other()).collect();
        for stream in &streams {
            stream
                .fill(&mut stream.alloc::<u8>(bytes).unwrap().slice_mut(..64).unwrap(), 1)
                .unwrap();
            stream.synchronize().unwrap();
        }
        assert!(reserved(&rig) <= bytes + PAGE, "{}", stats(&rig));
    }
}

#[test]
fn a_stalled_stream_keeps_only_the_bytes_that_it_uses() {
    let rig = paged(Config::default());
    let stalled = rig.other();
    let mut sink = rig.filled(4 * MIB, 0u8);
    drop(rig.stream.alloc::<u8>(256 * MIB).unwrap());
    let source = stalled.upload(&vec![1u8; 4 * MIB]).unwrap();
    let gate = Gate::on(&stalled);
    stalled.copy(&mut sink, &source).unwrap();
    drop(source);
    let before = reserved(&rig);
    let mut rest = rig.stream.alloc::<u8>(252 * MIB).unwrap();
    rig.stream.fill(&mut rest.slice_mut(..8 * MIB).unwrap(), 2).unwrap();
    rig.stream.synchronize().unwrap();
    assert_eq!(reserved(&rig), before);
    gate.open();
    assert_all(&rig.get(&sink), 1);
}

#[test]
fn a_part_of_a_dropped_buffer_is_ordered_behind_the_work_on_it() {
    // The second part reuses the record of the dropped block.
    for is_second in [false, true] {
        let rig = paged(Config::default());
        let mut sink = rig.filled(8 * MIB, 0u8);
        let source = rig.filled(8 * MIB, 1u8);
        let other = rig.other();
        let gate = Gate::on(&rig.stream);
        rig.stream.copy(&mut sink, &source).unwrap();
        drop(source);
        let _first = is_second.then(|| rig.stream.alloc::<u8>(PAGE).unwrap());
        let mut part = rig.stream.alloc::<u8>(3 * MIB).unwrap();
        other.fill(&mut part, 2).unwrap();
        gate.open();
        assert_all(&rig.get(&sink), 1);
        assert_eq!(reserved(&rig), 16 * MIB);
    }
}

#[test]
fn a_producer_of_changing_sizes_cannot_run_far_ahead() {
    let rig = paged(Config::default());
    let reader = rig.other();
    let mut sink = rig.filled(64, 0u8);
    let gate = Gate::on(&reader);
    for step in 0..60 {
        let mut batch = rig.stream.alloc::<u8>(8 * MIB + step % 7 * 300_000).unwrap();
        rig.stream.fill(&mut batch.slice_mut(..64).unwrap(), step as u8).unwrap();
        reader.copy(&mut sink, &batch.slice(..64).unwrap()).unwrap();
    }
    assert!(reserved(&rig) < 100 * MIB, "{}", stats(&rig));
    gate.open();
    assert_all(&rig.get(&sink), 59);
}

#[test]
fn pages_go_back_only_after_the_work_on_them() {
    for config in [Config::default().checker(Checker::new(1)), Config::default()] {
        let rig = paged(config.memory_limit(64 << 20));
        let mut sink = rig.filled(PAGE, 0u8);
        let source = rig.filled(40 * MIB, 3u8);
        let _wedge = rig.filled(PAGE, 0u8);
        let gate = Gate::on(&rig.stream);
        rig.stream.copy(&mut sink, &source.slice(38 * MIB..).unwrap()).unwrap();
        drop(source);
        gate.open_soon();
        let _moved = rig.stream.alloc::<u8>(50 * MIB).unwrap();
        assert_all(&rig.get(&sink), 3);
    }
}

#[test]
fn a_loop_settles_and_then_makes_no_call_of_the_driver() {
    for seed in 0..4 {
        let checker = Checker::new(seed);
        let rig = paged(Config::default().checker(checker.clone()).host_memory(8 << 20));
        let calls = || {
            let before = checker.calls();
            let mut random = fastrand::Rng::with_seed(seed);
            let mut live = Vec::new();
            for _ in 0..200 {
                live.push(
                    rig.stream.alloc::<u8>(random.usize(..1 << 16) >> random.u32(..10)).unwrap(),
                );
                if random.u8(..5) < 3 {
                    live.swap_remove(random.usize(..live.len()));
                }
            }
            checker.calls() - before
        };
        // Checking mode makes one call to poison each buffer.
        assert!(calls() > 200);
        (0..10).for_each(|_| _ = calls());
        assert_eq!([calls(), calls()], [200; 2]);
    }
}

#[test]
fn a_capture_reuses_what_it_has_dropped_for_any_size_that_fits() {
    let descending: Vec<_> = (1..=16).rev().collect();
    for (sizes, most) in [(&[32, 31][..], 32 * MIB), (&descending, 16 * MIB + PAGE)] {
        let rig = paged(Config::default());
        let take =
            |size| move |s: &gpu_device_manager::Stream| s.alloc_zeroed::<u8>(size * MIB).map(drop);
        let (graph, ()) =
            rig.stream.capture(|s| sizes.iter().try_for_each(|&size| take(size)(s))).unwrap();
        graph.replay(&rig.stream).unwrap();
        assert!(reserved(&rig) <= most, "{}", stats(&rig));
    }
}

#[test]
fn idle_pinned_slabs_make_room_for_a_larger_one() {
    for (count, first, then) in [(1, 1, 64 * MIB + 1), (128, MIB, 5 * MIB)] {
        let rig = paged(Config::default());
        let buffer = rig.filled(then, 1u8);
        let download = |len| rig.stream.download(&buffer.slice(..len).unwrap()).unwrap();
        let earlier: Vec<_> = (0..count).map(|_| download(first)).collect();
        earlier.into_iter().for_each(|download| assert_all(&download.wait().unwrap(), 1));
        // A download that the pool has no room for pins nothing new, and goes through staging slots.
        let before = stats(&rig);
        let large = download(then);
        assert!(stats(&rig).peak_pinned >= before.pinned + then as u64, "{before}");
        assert_all(&large.wait().unwrap(), 1);
    }
}

#[test]
fn pinning_takes_at_most_an_eighth_more() {
    for bytes in [4 * MIB + 1, 9 * MIB - 1, 65 * MIB, 200 * MIB + 1] {
        let rig = paged(Config::default());
        let _buffer = rig.device.alloc_pinned::<u8>(bytes).unwrap();
        assert!(
            (bytes..=bytes + bytes / 8).contains(&(stats(&rig).pinned as usize)),
            "{}",
            stats(&rig)
        );
    }
}

/// A cache reuses the records of the blocks that it evicts.
#[test]
fn a_buffer_of_another_size_inherits_nothing_from_a_dropped_one() {
    let rig = paged(Config::default().memory_limit(16 << 20));
    for size in (3..10).rev() {
        let mut buffer = rig.stream.alloc::<u8>(size * MIB).unwrap();
        assert_eq!(stats(&rig).in_use as usize, size * MIB);
        let largest = format!("largest: buffer of {size}.0 MiB from");
        if size < 6 {
            assert_fails(rig.stream.alloc::<u8>(16 * MIB), &largest);
        }
        assert_all(&rig.get(&buffer), 0);
        rig.stream.fill(&mut buffer, 7).unwrap();
        buffer.set_label("old");
    }
}
