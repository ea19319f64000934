//! `GPU_MANAGER_SYNC`.

use gpu_device_manager::kernel::Grid;
use gpu_device_manager::{Config, ErrorKind};

use crate::child::Child;
use crate::common::*;

#[test]
fn a_fault_is_the_error_of_the_call_that_caused_it() {
    let child = Child::running(|case| {
        let rig = Rig::new();
        let source = r#"extern "C" __global__ void fault(unsigned* x) { if (*x) *(volatile unsigned*)8 = 1; }"#;
        let kernel = rig.kernel("fault", source, |call| {
            assert_eq!(call.read::<u32>(0)?, [0], "an illegal address");
            Ok(())
        });
        let mut is_armed = rig.filled(1, 0u32);
        // SAFETY: it is not, once it is armed: the kernel faults on purpose, in a process of its own.
        let launch = |on: &gpu_device_manager::Stream, flag: &_| unsafe {
            on.launch(&kernel, Grid::linear(1)).read::<u32>(flag).run()
        };
        let line = line!() - 1;
        let (graph, ()) = rig.stream.capture(|s| launch(s, &is_armed)).unwrap();
        (0..3).for_each(|_| launch(&rig.stream, &is_armed).unwrap());
        rig.stream.fill(&mut is_armed, 1).unwrap();
        let (error, call) = match case {
            "launch" => (launch(&rig.stream, &is_armed).unwrap_err(), "launch: "),
            _ => (graph.replay(&rig.stream).unwrap_err(), "replay: "),
        };
        assert!(
            matches!(error.kind(), ErrorKind::DeviceLost { cause, .. } if cause.contains("illegal")),
            "{error}"
        );
        assert!(error.to_string().starts_with(call), "{error}");
        assert!(
            case != "launch" || error.location().unwrap().line().abs_diff(line) <= 1,
            "{error}"
        );
    });
    child.run("launch", &[("GPU_MANAGER_SYNC", "1")]);
    child.run("replay", &[("GPU_MANAGER_SYNC", " True ")]);
}

#[test]
fn every_call_returns_with_its_work_done() {
    let rig = Rig::with(Config::default().sync(true));
    let (other, values) = (rig.other(), counting(4 * LARGE));
    let is_done = || assert!(rig.stream.is_idle().unwrap() && other.is_idle().unwrap());
    let mut buffer = rig.stream.upload(&values).unwrap();
    is_done();
    let download = other.download(&buffer).unwrap();
    assert!(download.is_done().unwrap());
    for _ in 0..3 {
        other.fill(&mut buffer, 1).unwrap();
        is_done();
    }
    assert_same(&download.wait().unwrap(), &values);
    assert_eq!(rig.device.stats().unwrap().waits, 0);
}
