//! Capture and replay. Their ways to fail are among the hazards.

use gpu_device_manager::kernel::{Activation, Gemm};

use crate::common::*;

#[test]
fn a_capture_runs_nothing_and_each_replay_runs_all() {
    let rig = Rig::new();
    let (kernel, mut x, mut total) = (rig.add_kernel(), rig.filled(9, 1u32), rig.filled(9, 0u32));
    let (graph, ()) = rig.stream.capture(|s| add(s, &kernel, &x, &mut total)).unwrap();
    drop(kernel);
    assert_all(&rig.get(&total), 0);
    for value in [1, 10, 100] {
        rig.other().fill(&mut x, value).unwrap();
        graph.replay(&rig.other()).unwrap();
    }
    assert_all(&rig.get(&total), 111);
}

#[test]
fn a_replay_is_ordered_on_both_sides() {
    let rig = Rig::new();
    let (mut x, mut y) = (rig.filled(LARGE, 0u32), rig.filled(LARGE, 0u32));
    let (graph, ()) = rig.stream.capture(|s| s.copy(&mut y, &x)).unwrap();
    let gate = Gate::on(&rig.stream);
    rig.stream.fill(&mut x, 1).unwrap();
    graph.replay(&rig.other()).unwrap();
    rig.other().fill(&mut x, 2).unwrap();
    let download = rig.other().download(&y).unwrap();
    gate.open();
    assert_all(&download.wait().unwrap(), 1);
}

#[test]
fn temporaries_are_reused_inside_and_kept_from_outside() {
    let rig = Rig::new();
    let x = rig.filled(LARGE, 3u32);
    let record = |s: &gpu_device_manager::Stream| {
        let mut last = s.alloc(LARGE)?;
        s.copy(&mut last, &x)?;
        for _ in 0..20 {
            let mut next = s.alloc(LARGE)?;
            s.copy(&mut next, &last)?;
            last = next;
        }
        Ok(last)
    };
    let (graph, y) = rig.stream.capture(record).unwrap();
    let stats = rig.device.stats().unwrap();
    assert_eq!((stats.in_use, stats.cached), (3 * 4 * LARGE as u64, 0));
    let bystander = rig.filled(LARGE, 9u32);
    graph.replay(&rig.stream).unwrap();
    assert_all(&rig.get(&y), 3);
    assert_all(&rig.get(&bystander), 9);
}

#[test]
fn forks_become_branches_that_are_ordered_by_their_buffers() {
    let rig = Rig::new();
    let (kernel, mut sum) = (rig.add_kernel(), rig.filled(LARGE, 0u32));
    let record = |s: &gpu_device_manager::Stream| {
        let (left, right) = (s.fork()?, s.fork()?);
        let mut part = left.alloc(LARGE)?;
        left.fill(&mut part, 1)?;
        add(&right, &kernel, &part, &mut sum)?;
        left.fill(&mut part, 10)?;
        add(s, &kernel, &part, &mut sum)?;
        right.join(&left)?;
        s.wait_event(&right.record()?)
    };
    let (graph, ()) = rig.stream.capture(record).unwrap();
    (0..3).for_each(|_| graph.replay(&rig.stream).unwrap());
    assert_all(&rig.get(&sum), 33);
}

#[test]
fn device_scalars_are_read_at_each_replay() {
    let rig = Rig::new();
    let (x, mut alpha, beta) =
        (rig.filled(1, 3.0f32), rig.filled(1, 0.0f32), rig.filled(1, 0.0f32));
    let mut y = rig.filled(1, 0.0f32);
    let record = |s: &_| {
        let gemm = Gemm::new(x.matrix(1, 1)?, x.matrix(1, 1)?, y.matrix_mut(1, 1)?.t());
        gemm.scale_from(&alpha, &beta).bias(&x).activation(Activation::Relu).run(s)
    };
    let (graph, ()) = rig.stream.capture(record).unwrap();
    for (value, expected) in [(2.0, 21.0), (-1.0, 0.0)] {
        rig.stream.fill(&mut alpha, value).unwrap();
        graph.replay(&rig.stream).unwrap();
        assert_eq!(rig.get(&y), [expected]);
    }
}

#[test]
fn a_guard_stops_replays_and_a_graph_stops_chunking() {
    let rig = Rig::new();
    let (mut input, mut buffer) = (rig.device.alloc_pinned::<u32>(4).unwrap(), rig.filled(4, 0u32));
    let (graph, ()) = rig.stream.capture(|s| s.copy(&mut buffer, &input)).unwrap();
    let mut guard = input.write().unwrap();
    guard.fill(6);
    assert_fails(graph.replay(&rig.stream), "the host holds a guard on a pinned buffer");
    drop(guard);
    Gate::on(&rig.stream).open_soon();
    graph.replay(&rig.stream).unwrap();
    input.write().unwrap().fill(7);

    let rejected = buffer.into_chunks(2).unwrap_err();
    assert_fails(Err::<(), _>(&rejected), "a graph holds this buffer");
    drop(graph);
    assert_eq!(rig.get(&rejected.value.into_chunks(2).unwrap()[1]), [6, 6]);
}

#[test]
fn calls_that_a_capture_cannot_hold_are_refused_and_leave_it_intact() {
    let rig = Rig::new();
    let (mut buffer, outside) = (rig.filled(4, 0u8), rig.stream.record().unwrap());
    let (empty, ()) = rig.stream.capture(|_| Ok(())).unwrap();
    let record = |s: &gpu_device_manager::Stream| {
        assert_fails(s.synchronize(), "capture: the host cannot wait for");
        assert_fails(s.is_idle(), "capture: the host cannot wait for");
        assert_fails(s.record()?.wait(), "capture: the host cannot wait for");
        assert_fails(pollster::block_on(s.into_future()), "capture: the host cannot wait for");
        assert_fails(s.download(&buffer), "cannot hold a download");
        assert_fails(s.callback(|| ()), "cannot hold a callback");
        assert_fails(s.record_timed(), "cannot hold a timed event");
        assert_fails(s.capture(|_| Ok(())), "cannot hold another capture");
        assert_fails(empty.replay(s), "cannot hold a replay");
        assert_fails(s.wait_event(&outside), "cannot lead into or out of a capture");
        assert_fails(rig.stream.join(s), "cannot lead into or out of a capture");
        s.fill(&mut buffer, 1)?;
        Ok(s.clone())
    };
    let (graph, escaped) = rig.stream.capture(record).unwrap();
    assert_fails(escaped.fill(&mut buffer, 2), "capture: it has ended");
    assert_fails(escaped.alloc::<u8>(1), "capture: it has ended");
    empty.replay(&rig.stream).unwrap();
    graph.replay(&rig.stream).unwrap();
    assert_eq!(rig.get(&buffer), [1; 4]);
}

#[test]
fn a_closure_ends_a_capture_with_an_error_of_its_own() {
    let rig = Rig::new();
    let failing = rig.stream.try_capture(|s| -> Result<u8, Box<dyn std::error::Error>> {
        s.alloc_zeroed::<u8>(1)?;
        Ok("many".parse()?)
    });
    assert!(failing.unwrap_err().is::<std::num::ParseIntError>());
    assert_eq!(rig.device.stats().unwrap().in_use, 0);
}
