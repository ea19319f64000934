//! Serving a framework. The library's own streams and captures play the framework's, through their raw handles.

use std::ffi::c_void;

use gpu_device_manager::check::Checker;
use gpu_device_manager::guest::{BlasMatrix, BlasProduct, ForeignStream, Guest};
use gpu_device_manager::kernel::{Activation, Precision};
use gpu_device_manager::{AllocatorMode, Config, Graph, Stream};

use crate::common::*;

const BYTES: usize = 8 * MIB;

fn foreign(stream: &Stream, is_permanent: bool) -> ForeignStream {
    ForeignStream { device: 0, raw: stream.as_raw().unwrap(), is_permanent }
}

fn alloc(guest: &Guest<'_>, stream: ForeignStream) -> *mut c_void {
    // SAFETY: each test frees the memory before it drops the stream, and does no work on it.
    unsafe { guest.alloc(stream, BYTES) }.unwrap()
}

/// Where the stream's next allocation would lie.
fn next(guest: &Guest<'_>, stream: ForeignStream) -> *mut c_void {
    let pointer = alloc(guest, stream);
    guest.free(pointer).unwrap();
    pointer
}

fn are_apart(a: *mut c_void, b: *mut c_void) -> bool {
    a.addr().abs_diff(b.addr()) >= BYTES
}

fn in_use(guest: &Guest<'_>) -> usize {
    guest.usage(0).unwrap()[0].0 as usize
}

#[test]
fn freed_memory_serves_its_stream_at_once_and_others_after_its_work() {
    for is_permanent in [false, true] {
        let rig = Rig::new();
        let (other, guest) = (rig.other(), Guest::new(&rig.gpu).unwrap());
        let (first, second) = (foreign(&rig.stream, is_permanent), foreign(&other, false));
        let gate = Gate::on(&rig.stream);
        let freed = next(&guest, first);
        assert_eq!(next(&guest, first), freed);
        let held = alloc(&guest, second);
        assert!(are_apart(held, freed));
        gate.open();
        rig.stream.synchronize().unwrap();
        assert_eq!(next(&guest, second), freed);
        guest.free(held).unwrap();
        assert_fails(guest.free(held), "is not the start of an allocation");
    }
}

#[test]
fn a_recorded_stream_keeps_memory_from_reuse() {
    for is_permanent in [false, true] {
        let rig = Rig::new();
        let (reader, guest) = (rig.other(), Guest::new(&rig.gpu).unwrap());
        let owner = foreign(&rig.stream, !is_permanent);
        let shared = alloc(&guest, owner);
        assert_eq!(
            (guest.device_of(shared), guest.device_of(shared.wrapping_add(1))),
            (Some(0), None)
        );
        // SAFETY: the stream outlives the free.
        unsafe { guest.record_stream(shared, foreign(&reader, is_permanent)) }.unwrap();
        let gate = Gate::on(&reader);
        guest.free(shared).unwrap();
        let held = alloc(&guest, owner);
        assert!(are_apart(held, shared));
        gate.open();
        rig.device.synchronize().unwrap();
        eventually(|| next(&guest, owner) == shared);
        guest.free(held).unwrap();
    }
}

#[test]
fn a_free_finds_the_device_of_its_memory() {
    let gpu = host_manager(2);
    let streams = [0, 1].map(|id| gpu.device(id).unwrap().default_stream().unwrap());
    let guest = Guest::new(&gpu).unwrap();
    let on = |device: u32| ForeignStream { device, ..foreign(&streams[device as usize], true) };
    let in_use = || [0, 1].map(|device| guest.usage(device).unwrap()[0].0 as usize);
    let [near, far] = [0, 1].map(|device| alloc(&guest, on(device)));
    assert_eq!([near, far].map(|pointer| guest.device_of(pointer)), [Some(0), Some(1)]);
    guest.free(far).unwrap();
    assert_eq!(in_use(), [BYTES, 0]);
    guest.free(near).unwrap();
    assert_eq!(in_use(), [0, 0]);
}

#[test]
fn streams_that_come_and_go_strand_no_memory() {
    let rig = Rig::new();
    let guest = Guest::new(&rig.gpu).unwrap();
    for _ in 0..300 {
        let stream = rig.other();
        next(&guest, foreign(&stream, false));
        stream.synchronize().unwrap();
    }
    assert_eq!(guest.stats(0).unwrap().peak_reserved, BYTES as u64);
    guest.trim().unwrap();
    assert_eq!(guest.stats(0).unwrap().reserved, 0);
}

#[test]
fn a_loop_that_moves_pages_stops_within_a_few_rounds() {
    let checker = Checker::new(0);
    let config = Config::default().allocator(AllocatorMode::Pages).host_memory(16 << 20);
    let rig = Rig::with(config.checker(checker.clone()));
    let (guest, stream) = (Guest::new(&rig.gpu).unwrap(), foreign(&rig.stream, true));
    // SAFETY: the memory is freed below, and no work uses it.
    let alloc = |bytes| unsafe { guest.alloc(stream, bytes) }.unwrap();
    // The second large block does not fit where the first one was.
    let calls = || {
        let before = checker.calls();
        let [first, wedge] = [4 * MIB, MIB].map(alloc);
        guest.free(first).unwrap();
        [alloc(5 * MIB), wedge].into_iter().for_each(|pointer| guest.free(pointer).unwrap());
        checker.calls() - before
    };
    let calls = [(); 5].map(|()| calls());
    // Checking mode makes one call to poison each block.
    assert!(calls[0] > 3 && calls[3..] == [3; 2], "{calls:?}");
}

/// A graph, and the temporary that it has allocated and freed twice.
fn capture(rig: &Rig, guest: &Guest<'_>) -> (Graph, *mut c_void) {
    let record = |stream: &Stream| {
        let temporary = next(guest, foreign(stream, false));
        assert_eq!(next(guest, foreign(stream, false)), temporary);
        Ok(temporary)
    };
    rig.stream.capture(record).unwrap()
}

fn wait_until_in_use(guest: &Guest<'_>, bytes: usize) {
    eventually(|| guest.trim().is_ok() && in_use(guest) == bytes);
}

#[test]
fn a_graph_holds_its_memory_until_it_is_gone() {
    let rig = Rig::new();
    let guest = Guest::new(&rig.gpu).unwrap();
    let ((first, one), (second, other)) = (capture(&rig, &guest), capture(&rig, &guest));
    guest.trim().unwrap();
    let outside = next(&guest, foreign(&rig.stream, true));
    assert!(are_apart(one, other) && are_apart(outside, one) && are_apart(outside, other));
    assert_eq!(in_use(&guest), 2 * BYTES);
    first.replay(&rig.stream).unwrap();
    drop(first);
    wait_until_in_use(&guest, BYTES);
    drop(second);
    wait_until_in_use(&guest, 0);
}

#[test]
fn branches_of_a_capture_share_no_memory() {
    let rig = Rig::new();
    let guest = Guest::new(&rig.gpu).unwrap();
    let record = |stream: &Stream| {
        let fork = stream.fork()?;
        let (main, branch) = (foreign(stream, false), foreign(&fork, false));
        let first = next(&guest, main);
        assert!(are_apart(next(&guest, branch), first));
        let shared = alloc(&guest, main);
        // SAFETY: the branch outlives the free.
        unsafe { guest.record_stream(shared, branch) }?;
        guest.free(shared)?;
        assert!(shared == first && are_apart(next(&guest, main), shared));
        stream.join(&fork)
    };
    drop(rig.stream.capture(record).unwrap());
    wait_until_in_use(&guest, 0);
}

#[test]
fn a_named_pool_lasts_until_its_last_release_and_gives_way_when_memory_is_short() {
    let rig = Rig::with(Config::default().memory_limit(BYTES as u64));
    let (guest, pool) = (Guest::new(&rig.gpu).unwrap(), [0, 1]);
    guest.begin_pool(0, pool).unwrap();
    drop(capture(&rig, &guest));
    guest.end_pool(0, pool).unwrap();
    guest.begin_pool(0, pool).unwrap();
    guest.end_pool(0, pool).unwrap();
    // SAFETY: the memory is never used.
    let outside = || unsafe { guest.alloc(foreign(&rig.stream, true), BYTES) };
    for _ in 0..2 {
        assert_fails(outside(), "out of memory on device 0: asked for 8.0 MiB; 8.0 MiB in use");
        guest.release_pool(0, pool).unwrap();
    }
    eventually(|| outside().and_then(|pointer| guest.free(pointer)).is_ok());
}

fn matrix(
    address: u64,
    is_transposed: bool,
    leading_dimension: i64,
    batch_stride: i64,
) -> BlasMatrix {
    BlasMatrix { values: address as *const f32, is_transposed, leading_dimension, batch_stride }
}

#[test]
fn products_are_column_major_and_what_is_wrong_is_declined() {
    let rig = Rig::new();
    let guest = Guest::new(&rig.gpu).unwrap();
    // a is [[1, 2, 3], [4, 5, 6]], stored transposed. Each b is a column of three.
    let a = rig.stream.upload(&[1.0f32, 2.0, 3.0, 9.0, 4.0, 5.0, 6.0]).unwrap();
    let b = rig.stream.upload(&[1.0f32, 0.0, 1.0, 0.0, 1.0, 0.0]).unwrap();
    let (bias, c) = (rig.stream.upload(&[-7.0f32, 100.0]).unwrap(), rig.filled(5, 1.0f32));
    let product = BlasProduct {
        m: 2,
        n: 1,
        k: 3,
        batch: 2,
        alpha: 2.0,
        beta: 0.5,
        a: matrix(a.address(), true, 4, 0),
        b: matrix(b.address(), false, 3, 3),
        c: matrix(c.address(), false, 2, 3),
        bias: Some(bias.address() as *const f32),
        activation: Some(Activation::Relu),
    };
    let multiply = |product: BlasProduct, precision| {
        // SAFETY: the buffers are the stream's, and outlive its work.
        unsafe { guest.multiply(rig.stream.as_raw().unwrap(), &product, precision) }.unwrap()
    };
    assert!(multiply(product, Precision::Full));
    assert!(!multiply(product, Precision::Split), "it is too small to split");
    for wrong in [
        BlasProduct { k: 0, ..product },
        BlasProduct { m: -2, ..product },
        BlasProduct { alpha: 0.0, ..product },
        BlasProduct { a: matrix(a.address(), true, 2, 0), ..product },
        BlasProduct { a: matrix(a.address() + 1, true, 4, 0), ..product },
        BlasProduct { b: matrix(b.address(), false, 3, -3), ..product },
        BlasProduct { c: matrix(c.address(), false, 2, 1), ..product },
        BlasProduct { bias: Some(std::ptr::null()), ..product },
    ] {
        assert!(!multiply(wrong, Precision::Full), "{wrong:?}");
    }
    rig.stream.synchronize().unwrap();
    assert_eq!(rig.get(&c), [1.5, 120.5, 1.0, 0.0, 110.5]);
}
