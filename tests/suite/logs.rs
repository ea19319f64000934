//! What each level of the log tells.

use gpu_device_manager::{Config, init_logging};

use crate::child::Child;
use crate::common::*;

#[test]
fn each_level_explains_its_part() {
    let child = Child::running(|_| {
        init_logging();
        init_logging();
        let rig = Rig::with(paging().memory_limit(8 << 20));
        let reader = rig.other();
        reader.set_label("read\ner");
        drop(rig.stream.alloc::<u8>(5 * MIB).unwrap());
        let mut weights = rig.stream.alloc::<u8>(4 * MIB).unwrap();
        rig.stream.alloc::<u8>(5 * MIB).unwrap_err();
        weights.set_label("the \"weights\"");
        let gate = Gate::on(&rig.stream);
        rig.stream.fill(&mut weights, 1).unwrap();
        reader.fill(&mut weights, 2).unwrap();
        gate.open();
        reader.callback(|| panic!("on purpose")).unwrap();
        rig.gpu.release_device().unwrap();
    });
    let log = child.run("", &[("RUST_LOG", "gpu_device_manager=trace")]);
    let expected = [
        ("ERROR", "a callback panicked: on purpose"),
        ("WARN", "emptied the caches, and will retry"),
        (
            "WARN",
            r#"4.0 MiB of buffers are alive at release; largest: buffer "the \"weights\"" of 4.0 MiB from tests/"#,
        ),
        ("INFO", "opened device 0: "),
        ("INFO", "released device 0"),
        ("DEBUG", "made cuBLAS handle 1"),
        ("DEBUG", "the pool grows to 6.0 MiB"),
        ("DEBUG", "opened stream"),
        ("TRACE", r#""read\ner": operation 1: fill of 4.0 MiB"#),
        ("TRACE", r#""default": write after write of buffer "the \"weights\"""#),
    ];
    for (level, text) in expected {
        assert!(
            log.lines().any(|line| line.contains(level) && line.contains(text)),
            "no {level} {text}:\n{log}"
        );
    }
    let quiet = child.run("", &[("RUST_LOG", "warn")]);
    assert!(!quiet.contains("INFO"), "{quiet}");
    assert_eq!(
        quiet.contains("lacks the cargo feature `cuda`"),
        !cfg!(feature = "_gpu"),
        "{quiet}"
    );
}

#[test]
fn a_device_that_stays_full_does_not_flood_the_log() {
    let child = Child::running(|case| {
        init_logging();
        let spill_limit = if case == "spill" { 64 << 20 } else { 0 };
        let rig = Rig::with(paging().memory_limit(4 << 20).spill_limit(spill_limit));
        let _filler = rig.stream.alloc::<u8>(4 * MIB).unwrap();
        let buffers: Vec<_> = (0..20).map(|_| rig.stream.alloc::<u8>(2 * MIB)).collect();
        assert!(buffers.iter().all(|buffer| buffer.is_ok() == (case == "spill")));
    });
    for (case, expected) in [("fail", [5, 0]), ("spill", [0, 5])] {
        let log = child.run(case, &[("RUST_LOG", "warn")]);
        let counts = ["will retry", "have spilled"].map(|text| log.matches(text).count());
        assert_eq!(counts, expected, "{log}");
    }
}

#[test]
fn computing_on_the_cpu_unasked_is_said_once_with_or_without_a_logger() {
    let child = Child::running(|case| {
        if case == "logger" {
            init_logging();
        }
        for _ in 0..2 {
            gpu_device_manager::GpuDeviceManager::new(Config::default()).backend().unwrap();
        }
    });
    // A build that links the driver never falls back.
    let fallbacks = usize::from(!cfg!(feature = "cuda"));
    for (case, level) in [("none", "warn"), ("logger", "warn"), ("logger", "error")] {
        for (backend, expected) in [("auto", fallbacks), ("host", 0)] {
            let variables = [
                ("RUST_LOG", level),
                ("GPU_MANAGER_BACKEND", backend),
                ("GPU_MANAGER_CHECK", "off"),
                ("CUDA_VISIBLE_DEVICES", "-1"),
            ];
            let printed = child.run(case, &variables);
            assert_eq!(printed.matches("using the host backend").count(), expected, "{printed}");
        }
    }
}

#[test]
fn checking_mode_says_that_it_is_on_and_can_be_turned_off() {
    let child = Child::running(|_| {
        init_logging();
        gpu_device_manager::GpuDeviceManager::instance().backend().unwrap();
    });
    for (value, is_on) in [("0", true), ("off", false), (" False\r", false), ("NO", false)] {
        let log = child.run(
            "",
            &[("RUST_LOG", "warn"), ("GPU_MANAGER_CHECK", value), ("GPU_MANAGER_BACKEND", "")],
        );
        assert_eq!(log.contains("checking mode is on, with the seed 0"), is_on, "{log}");
    }
}
