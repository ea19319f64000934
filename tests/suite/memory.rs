//! Buffers, views and the allocator.

use gpu_device_manager::{Config, ErrorKind};

use crate::common::*;

#[test]
fn zeroed_buffers_are_zero_also_when_reused() {
    let rig = Rig::new();
    drop(rig.filled(1001, 7u16));
    assert_all(&rig.get(&rig.stream.alloc_zeroed::<u16>(1001).unwrap()), 0);
    rig.device.alloc_pinned::<u16>(1001).unwrap().write().unwrap().fill(7);
    assert_all(&rig.device.alloc_pinned::<u16>(1001).unwrap().read().unwrap(), 0);
}

#[test]
fn views_cover_their_part_only() {
    let rig = Rig::new();
    let mut buffer = rig.filled(8, 0u32);
    rig.stream.fill(&mut buffer.slice_mut(1..=2).unwrap(), 1).unwrap();
    let (front, mut back) = buffer.split_at_mut(4).unwrap();
    rig.stream.copy(&mut back.slice_mut(1..).unwrap(), &front.slice(..3).unwrap()).unwrap();
    assert_eq!(rig.get(&buffer), [0, 1, 1, 0, 0, 0, 1, 1]);
    assert!(buffer.slice(8..).unwrap().is_empty());
}

#[test]
#[allow(clippy::reversed_empty_ranges)]
fn views_past_the_buffer_are_errors() {
    let rig = Rig::new();
    let mut buffer = rig.filled(6, 0.0f32);
    assert_fails(buffer.slice(2..7), "slice: the view 2..7 does not fit a buffer of 6 elements");
    assert_fails(buffer.slice_mut(4..3), "the view 4..3");
    assert_fails(buffer.slice(..=usize::MAX), "size overflows");
    assert_fails(buffer.split_at_mut(7), "the view 0..7");
    assert_fails(
        buffer.matrix(2, 4),
        "2×4 with row stride 4 needs 8 elements, but the buffer has 6",
    );
    assert_fails(buffer.matrix_strided(2, 3, 4), "needs 7 elements");
    assert_fails(buffer.matrix_strided_mut(2, 3, 2), "a row stride of 2 is less than 3 columns");
    assert_fails(buffer.matrix(1, 2).unwrap().batched(4, 2), "needs 8 elements");
    assert_eq!(buffer.matrix_strided(2, 2, 4).unwrap().t().shape(), (2, 2));
}

#[test]
fn casts_check_size_and_alignment_and_lose_nothing() {
    let rig = Rig::new();
    let mut bytes = rig.stream.upload(&[1u8, 0, 0, 0, 2, 0, 0, 0, 3]).unwrap();
    assert_fails(bytes.cast::<u32>(), "9 bytes are not a whole number of elements of 4");
    assert_fails(bytes.slice(1..).unwrap().cast::<u32>(), "starts 1 bytes past a multiple of 4");
    assert_fails(bytes.cast::<()>(), "not a whole number");
    rig.stream
        .fill(&mut bytes.slice_mut(4..8).unwrap().cast_mut::<u16>().unwrap(), 0x0505)
        .unwrap();
    let bytes = bytes.into_cast::<u16>().unwrap_err().value;
    assert_eq!(rig.get(&bytes), [1, 0, 0, 0, 5, 5, 5, 5, 3]);
    let floats = rig.stream.upload(&[1.5f32]).unwrap();
    assert_eq!(rig.get(&floats.into_cast::<u32>().unwrap()), [1.5f32.to_bits()]);
}

#[test]
fn chunks_are_ordered_independently_and_freed_together() {
    let rig = Rig::new();
    let (slow, fast) = (rig.other(), rig.other());
    let whole = rig.filled(2 * LARGE + 5, 1u32).into_chunks(0).unwrap_err().value;
    let mut chunks = whole.into_chunks(LARGE).unwrap();
    assert_eq!(chunks.iter().map(|chunk| chunk.len()).collect::<Vec<_>>(), [LARGE, LARGE, 5]);
    let mut copy = rig.filled(LARGE, 0u32);
    let gate = Gate::on(&slow);
    slow.copy(&mut copy, &chunks[0]).unwrap();
    fast.fill(&mut chunks[1], 3).unwrap();
    assert_all(&rig.get(&chunks[1]), 3);
    drop(chunks);
    assert_eq!(rig.device.stats().unwrap().in_use, 4 * LARGE as u64);
    gate.open_soon();
    let reused = rig.stream.alloc_zeroed::<u32>(2 * LARGE + 5).unwrap();
    assert_all(&rig.get(&reused), 0);
    assert_all(&rig.get(&copy), 1);
}

#[test]
fn dropped_blocks_are_cached_reused_and_trimmed() {
    let rig = Rig::new();
    let usage = || rig.device.stats().map(|stats| (stats.in_use, stats.cached)).unwrap();
    let buffer = rig.filled(MIB, 1u8);
    buffer.set_label("first");
    assert_eq!((usage(), buffer.label().as_deref()), ((MIB as u64, 0), Some("first")));
    drop(buffer);
    assert_eq!(usage(), (0, MIB as u64));
    let again = rig.stream.alloc::<u32>(MIB / 4).unwrap();
    assert_eq!((usage(), again.label()), ((MIB as u64, 0), None));
    drop(again);
    rig.device.trim().unwrap();
    let stats = rig.device.stats().unwrap();
    assert_eq!((stats.cached, stats.reserved, stats.pinned), (0, 0, 0));
}

#[test]
fn a_block_that_another_stream_reads_is_reused_last() {
    let rig = Rig::new();
    let (compute, mut sink) = (rig.other(), rig.filled(LARGE, 0u32));
    let batch = rig.stream.upload(&counting(LARGE)).unwrap();
    let gate = Gate::on(&compute);
    compute.copy(&mut sink, &batch).unwrap();
    drop(batch);
    let next = rig.stream.alloc_zeroed::<u32>(LARGE).unwrap();
    assert_all(&rig.get(&next), 0);
    gate.open();
    assert_same(&rig.get(&sink), &counting(LARGE));
}

#[test]
fn the_limit_holds_and_the_error_lists_the_largest_buffers() {
    let rig = Rig::with(Config::default().memory_limit(8 << 20));
    let cache = rig.filled(6 * MIB, 9u8);
    cache.set_label("kv-cache");
    let error = rig.stream.alloc::<u8>(3 * MIB).unwrap_err();
    assert!(
        matches!(error.kind(), ErrorKind::OutOfMemory { requested, in_use, .. } if (*requested, *in_use) == (3 << 20, 6 << 20))
    );
    let message =
        assert_fails(Err::<(), _>(error), "asked for 3.0 MiB; 6.0 MiB in use, 0 B cached, ");
    assert!(
        message.contains(r#"limit 8.0 MiB; largest: buffer "kv-cache" of 6.0 MiB from tests/"#),
        "{message}"
    );
    assert_all(&rig.get(&cache), 9);
    assert_eq!(rig.stream.alloc::<u8>(2 * MIB).unwrap().len(), 2 * MIB);
}

#[test]
fn elements_without_size_or_with_great_alignment_are_handled() {
    #[derive(Clone, Copy)]
    #[repr(C, align(512))]
    struct Page([u8; 512]);
    // SAFETY: it is plain bytes.
    unsafe impl bytemuck::Zeroable for Page {}
    // SAFETY: it is plain bytes, without padding.
    unsafe impl bytemuck::Pod for Page {}

    let rig = Rig::new();
    assert_fails(rig.stream.alloc::<Page>(1), "aligned to more than 256 bytes");
    let mut units = rig.stream.upload(&[(); 5]).unwrap();
    rig.stream.fill(&mut units, ()).unwrap();
    assert_eq!(rig.stream.download(&units).unwrap().wait().unwrap().len(), 5);
    assert_eq!(rig.get(&units).len(), 5);
}
