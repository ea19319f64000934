//! What each level of the log tells.

use gpu_device_manager::{Config, init_logging};

use crate::child::Child;
use crate::common::*;

#[test]
fn each_level_explains_its_part() {
    let child = Child::running(|_| {
        init_logging();
        init_logging();
        let rig = Rig::with(Config::default().memory_limit(8 << 20));
        let reader = rig.other();
        reader.set_label("read\ner");
        drop(rig.stream.alloc::<u8>(5 * MIB).unwrap());
        let mut weights = rig.stream.alloc::<u8>(4 * MIB).unwrap();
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
        ("DEBUG", "the pool grows to 5.0 MiB"),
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
        !cfg!(feature = "cuda"),
        "{quiet}"
    );
}
