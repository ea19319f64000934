//! The runtime through CubeCL's client. The host backend runs no generated kernel, so tests that need one
//! to run say so.

#[path = "../../../tests/common/needs.rs"]
mod needs;

use std::sync::{Mutex, MutexGuard, PoisonError};

use cubecl_core as cubecl;
use cubecl_core::bytes::Bytes;
use cubecl_core::environment::stream::StreamId;
use cubecl_core::future::block_on;
use cubecl_core::prelude::barrier::Barrier;
use cubecl_core::prelude::*;
use cubecl_core::runtime_tests::{allocation_mode, out_of_memory, read_lazy, stream_errors};
use cubecl_core::server::{Handle, MemoryLayout};
use cubecl_core::{MemoryScope, zspace};
use cubecl_cuda::{CudaRuntime, CudaServer};
use cubecl_server::runtime::Runtime;
use gpu_device_manager::{Backend, GpuDeviceManager, Stats, kernel};

fn is_met(reason: &str) -> bool {
    reason == "needs an NVIDIA GPU" && CudaRuntime::is_available()
}

/// All tests share one server and its memory, so they take turns.
fn client() -> (Client, MutexGuard<'static, ()>) {
    static TURN: Mutex<()> = Mutex::new(());
    let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    let client = CudaRuntime::client(&Default::default());
    client.memory_cleanup().unwrap();
    (client, turn)
}

fn stats(client: &Client) -> Stats {
    block_on(client.sync()).unwrap();
    GpuDeviceManager::instance().device(0).unwrap().stats().unwrap()
}

fn upload(client: &Client, values: &[f32]) -> Handle {
    client.create_from_slice(f32::as_bytes(values))
}

fn write(client: &Client, handle: &Handle, values: &[f32]) {
    client.write(handle, Bytes::from_elems(values.to_vec()));
}

fn read(client: &Client, handle: &Handle) -> Vec<f32> {
    f32::from_bytes(&client.read_one(handle.clone()).unwrap()).to_vec()
}

#[track_caller]
fn assert_fails<T>(result: Result<T, impl ToString>, text: &str) {
    let message = result.err().expect("it succeeded").to_string();
    assert!(message.contains(text), "expected {text:?} in {message:?}");
}

#[cube(launch)]
fn scale_rows(
    input: &Tensor<f32>,
    output: &mut Tensor<f32>,
    factor: f32,
    #[comptime] is_refused: bool,
) {
    if is_refused {
        push_validation_error("refused on purpose".to_string());
    }
    let row = ABSOLUTE_POS / input.shape(1);
    let column = ABSOLUTE_POS % input.shape(1);
    if row < input.shape(0) {
        let place = row * output.stride(0) + column;
        output[place] = factor * input[row * input.stride(0) + column];
    }
}

/// Of 2×2 matrices.
fn scale(client: &Client, [input, output]: [&Handle; 2], factor: f32, is_refused: bool) {
    // SAFETY: the handles have four elements.
    let [input, output] = [input, output].map(|handle| unsafe {
        TensorArg::from_raw_parts(handle.clone(), [2, 1].into(), [2, 2].into())
    });
    scale_rows::launch(
        client,
        CubeCount::new_single(),
        CubeDim::new_1d(32),
        input,
        output,
        factor,
        is_refused,
    );
}

/// Of 2×2 matrices too, by the library.
fn multiply(client: &Client, factors: [&Handle; 2], product: &Handle) {
    cubecl_cuda::enqueue(client, "multiply", &factors, product, |stream, factors, mut product| {
        let (a, b, mut c) = (factors[0].cast()?, factors[1].cast()?, product.cast_mut()?);
        kernel::sgemm(stream, 1.0, a.matrix(2, 2)?, b.matrix(2, 2)?, 0.0, c.matrix_mut(2, 2)?)
    });
}

#[test]
fn only_gpus_are_offered_and_the_host_backend_says_why_it_launches_nothing() {
    let (client, _turn) = client();
    let is_gpu = GpuDeviceManager::instance().backend().unwrap() == Backend::Cuda;
    assert_eq!(CudaRuntime::is_available(), is_gpu);
    let (x, y) = (upload(&client, &[1.0; 4]), client.empty(16));
    scale(&client, [&x, &y], 2.0, false);
    match client.read_one(y) {
        Ok(y) => assert!(is_gpu && f32::from_bytes(&y) == [2.0; 4]),
        Err(error) => assert!(!is_gpu && error.to_string().contains("no CUDA compiler"), "{error}"),
    }
}

#[test]
fn tensors_with_padded_rows_go_up_and_down() {
    let (client, _turn) = client();
    for shape in [&[7][..], &[3, 5], &[2, 3, 33], &[1, 4, 1], &[700, 1001], &[2, 0, 3]] {
        let values: Vec<_> = (0..shape.iter().product::<usize>() as u32).collect();
        let shape = zspace::Shape::from(shape.to_vec());
        let MemoryLayout { memory, strides } =
            client.create_tensor_from_slice(u32::as_bytes(&values), shape.clone(), 4);
        let tensor = memory.copy_descriptor(shape, strides, 4);
        assert!(*client.read_one_unchecked_tensor(tensor) == *u32::as_bytes(&values));
    }
    let x = upload(&client, &[1.0; 6]);
    let read = |shape: [usize; 2], strides: [usize; 2]| {
        client.read_tensor(vec![x.clone().copy_descriptor(shape.into(), strides.into(), 4)])
    };
    assert_fails(read([2, 3], [1, 2]), "strides");
    assert_fails(read([2, 3], [4, 1]), "needs 28 elements, but the buffer has 24");
}

#[test]
fn lazy_bytes_can_go_back_to_their_device_only_once_they_are_read() {
    let (client, _turn) = client();
    let x = upload(&client, &[1.0, 2.0]);
    let lazy = || client.read_lazy(x.clone().copy_descriptor([2].into(), [1].into(), 4));
    assert_fails(client.read_one(client.create(lazy())), "write panicked");
    let bytes = lazy();
    assert_eq!(f32::from_bytes(&bytes), [1.0, 2.0]);
    assert_eq!(read(&client, &client.create(bytes)), [1.0, 2.0]);
}

#[test]
fn streams_see_each_others_writes() {
    let (client, _turn) = client();
    let on = |value| StreamId { value };
    let x = on(1).executes(|| upload(&client, &vec![0.0; 1 << 20]));
    for round in 2..20 {
        on(round).executes(|| write(&client, &x, &vec![round as f32; 1 << 20]));
        assert_eq!(on(round + 1).executes(|| read(&client, &x)).last(), Some(&(round as f32)));
    }
}

#[test]
fn dropped_handles_are_reused_at_once_and_reported() {
    const MIB: usize = 1 << 20;
    let (client, _turn) = client();
    let kept: Vec<_> = (0..1000).map(|_| client.empty(4096)).collect();
    let before = stats(&client).in_use;
    GpuDeviceManager::instance().device(0).unwrap().reset_peaks().unwrap();
    for _ in 0..50 {
        drop(client.empty(8 * MIB));
        client.flush().unwrap();
    }
    assert_eq!(stats(&client).peak_in_use, before + 8 * MIB as u64);
    let usage = client.memory_report(MemoryScope::Device).usage();
    assert_eq!((usage.number_allocs, usage.bytes_in_use), (1000, 4096 * 1000));
    assert_eq!(usage.bytes_reserved, stats(&client).reserved);
    drop(kept);
    client.memory_cleanup().unwrap();
    assert_eq!(stats(&client).reserved, 0);
}

#[test]
fn a_failure_stays_on_the_bytes_that_nothing_has_written_since() {
    let (client, _turn) = client();
    let (x, y) = (upload(&client, &[1.0; 4]), client.empty(16));
    let (_, profile) = client.profile(|| write(&client, &y, &[1.0; 4]), "write").unwrap();
    assert!(block_on(profile.resolve()).is_some());
    assert_fails(client.profile(|| scale(&client, [&x, &y], 2.0, true), "scale"), "on purpose");
    write(&client, &y, &[5.0, 6.0]);
    assert_fails(client.read_one(y.clone()), "on purpose");
    assert_eq!(read(&client, &y.clone().offset_end(8)), [5.0, 6.0]);
    write(&client, &x, &[0.0; 5]);
    assert_fails(client.read_one(x), "the view 0..20 does not fit a buffer of 16");
}

#[cube(launch)]
fn copy_tile(
    input: &TensorMap<f32, Tiled>,
    output: &mut TensorMap<f32, Tiled>,
    #[comptime] is_refused: bool,
) {
    if is_refused {
        push_validation_error("refused on purpose".to_string());
    }
    let barrier = Barrier::shared(CUBE_DIM, UNIT_POS == 0);
    sync_async_proxy_shared();
    let mut tile: Shared<[f32]> = Shared::new_aligned_slice(512usize * 4, 128usize);
    barrier.tma_load_2d(input, tile.as_mut_slice(), 0, 0);
    barrier.wait(barrier.arrive_and_expect_tx(1, 512 * 4 * 4));
    tma_store_2d(tile.as_slice(), output, 0, 0);
    tma_group_commit();
    tma_group_wait_read(0usize);
}

/// The autotuner tries such tiles on a model's weights. No GPU takes one of 512 rows.
#[test]
fn a_failed_launch_marks_only_the_tensor_maps_that_it_stores_through() {
    let (client, _turn) = client();
    for is_refused in [false, true] {
        let [x, y] = [(); 2].map(|()| upload(&client, &[1.0; 512 * 4]));
        let [input, output] = [&x, &y].map(|handle| {
            // SAFETY: the handles have so many elements.
            let tensor = unsafe {
                TensorArg::from_raw_parts(handle.clone(), [4, 1].into(), [512, 4].into())
            };
            let tiles = TiledArgs { tile_size: [512, 4].into() };
            TensorMapArg::new(tiles, tensor, f32::elem_type_native())
        });
        let (count, dim) = (CubeCount::new_single(), CubeDim::new_1d(1));
        copy_tile::launch(&client, count, dim, input, output, is_refused);
        assert_fails(client.read_one(y), "never written");
        assert_eq!(read(&client, &x), [1.0; 512 * 4]);
    }
}

#[test]
fn the_librarys_calls_fail_and_are_skipped_as_launches_are() {
    let (client, _turn) = client();
    let (x, y, z) = (upload(&client, &[1.0; 4]), client.empty(16), client.empty(16));
    multiply(&client, [&x, &x.clone().offset_end(4)], &y);
    multiply(&client, [&x, &y], &z);
    assert_fails(client.read_one(z.clone()), "needs 4 elements, but the buffer has 3");
    assert_fails(client.read_one(z.clone()), "skipped `multiply`");
    multiply(&client, [&x, &x], &y);
    assert_eq!(read(&client, &y), [2.0; 4]);
    multiply(&client, [&x, &y], &y);
    assert_fails(client.read_one(y), "multiply: the output overlaps an input");
    cubecl_cuda::enqueue(&client, "careless", &[], &z, |_, _, _| panic!("on purpose"));
    assert_fails(client.read_one(z), "careless panicked: on purpose");
}

#[test]
fn the_librarys_streams_can_read_a_handle() -> Result<(), Box<dyn std::error::Error>> {
    let (client, _turn) = client();
    let x = client.get_resource::<CudaServer>(upload(&client, &[1.0, 2.0]).offset_start(4))?;
    let stream = GpuDeviceManager::instance().default_stream()?;
    assert_eq!(*stream.download(&x.resource().view()?.cast::<f32>()?)?.wait()?, [2.0]);
    Ok(())
}

#[test]
fn a_graph_records_one_stream_and_the_librarys_own_products()
-> Result<(), Box<dyn std::error::Error>> {
    let (client, _turn) = client();
    let (x, y) = (upload(&client, &[1.0, 2.0, 3.0, 4.0]), upload(&client, &[0.0; 4]));
    assert_fails(client.start_capture(), "graph_prepare");
    client.graph_prepare()?;
    client.start_capture()?;
    assert!(client.is_capturing());
    let factor = upload(&client, &[2.0, 0.0, 0.0, 2.0]);
    multiply(&client, [&x, &factor], &y);
    client.flush()?;
    assert_fails(client.read_one(x.clone()), "capture");
    StreamId { value: 77 }.executes(|| write(&client, &x, &[1.0; 4]));
    let graph = client.stop_capture()?;
    assert!(!client.is_capturing());
    assert_eq!(read(&client, &y), [0.0; 4]);
    // SAFETY: the graph holds all its memory.
    unsafe { graph.replay() }?;
    assert_eq!(read(&client, &y), [2.0; 4]);
    Ok(())
}

#[test]
fn a_capture_with_a_failed_launch_gives_no_graph() {
    let (client, _turn) = client();
    let [x, y, z] = [(); 3].map(|()| upload(&client, &[1.0; 4]));
    client.graph_prepare().unwrap();
    client.start_capture().unwrap();
    write(&client, &z, &[2.0; 4]);
    scale(&client, [&x, &y], 2.0, true);
    assert_fails(client.stop_capture(), "on purpose");
    assert_fails(client.read_one(z), "on purpose");
    assert_eq!(read(&client, &x), [1.0; 4]);
}

/// CubeCL's own runtime needs a run before the capture, and refuses to grow in it.
#[test]
fn what_a_capture_allocates_may_outlive_it() -> Result<(), Box<dyn std::error::Error>> {
    let (client, _turn) = client();
    let x = upload(&client, &[1.0; 4]);
    client.graph_prepare()?;
    client.start_capture()?;
    let (square, cube) = (client.empty(16), client.empty(16));
    multiply(&client, [&x, &x], &square);
    multiply(&client, [&square, &x], &cube);
    let graph = client.stop_capture()?;
    drop(square);
    client.memory_cleanup()?;
    let others = [(); 8].map(|()| upload(&client, &[9.0; 4]));
    for (input, output) in [(1.0, 4.0), (2.0, 32.0)] {
        write(&client, &x, &[input; 4]);
        // SAFETY: the graph holds all its memory.
        unsafe { graph.replay() }?;
        assert_eq!(read(&client, &cube), [output; 4]);
    }
    assert!(others.iter().all(|other| read(&client, other) == [9.0; 4]));
    Ok(())
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn kernels_run_in_place_and_in_a_graph_that_heeds_failures() {
    let (client, _turn) = client();
    let (x, y) = (upload(&client, &[1.0, 2.0, 3.0, 4.0]), client.empty(16));
    client.graph_prepare().unwrap();
    client.start_capture().unwrap();
    let temporary = client.empty(16);
    scale(&client, [&x, &temporary], 2.0, false);
    scale(&client, [&temporary, &y], 5.0, false);
    drop(temporary);
    let graph = client.stop_capture().unwrap();
    // SAFETY: the graph holds all its memory.
    let replay = || unsafe { graph.replay() };
    scale(&client, [&x, &x], 3.0, false);
    replay().unwrap();
    assert_eq!(read(&client, &y), [30.0, 60.0, 90.0, 120.0]);
    scale(&client, [&y, &x], 1.0, true);
    assert_fails(replay(), "on purpose");
    assert_fails(client.read_one(y.clone()), "skipped `a graph`");
    write(&client, &x, &[1.0; 4]);
    replay().unwrap();
    assert_eq!(read(&client, &y), [10.0; 4]);
}

/// Those of CubeCL's own tests in which no kernel has to run. `upstream.rs` has all.
#[test]
fn it_keeps_cubecls_rules_for_memory_and_failures() {
    type R = CudaRuntime;
    let (client, _turn) = client();
    for test in [
        allocation_mode::a_new_threads_first_allocation_honors_its_allocation_mode::<R>,
        out_of_memory::an_allocation_too_large_for_the_device_fails_at_the_read::<R>,
        read_lazy::test_read_lazy::<R>,
        read_lazy::test_read_empty_tensor::<R>,
        stream_errors::test_a_read_surfaces_the_producers_rejection::<R>,
        stream_errors::test_a_read_surfaces_a_rejection_on_a_buffer_it_allocated_itself::<R>,
        stream_errors::test_a_buffer_the_failure_never_touched_reads_normally::<R>,
        stream_errors::test_a_launch_that_never_compiled_taints_only_its_outputs::<R>,
        stream_errors::test_a_host_write_makes_a_stale_buffer_readable_again::<R>,
        stream_errors::test_check_answers_without_a_read::<R>,
        stream_errors::test_a_failed_in_place_launch_names_the_buffer_it_aliased::<R>,
        stream_errors::lazy_read_of_stale_buffer_fails_at_read::<R>,
    ] {
        test(client.clone());
    }
}
