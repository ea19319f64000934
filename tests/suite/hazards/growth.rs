//! What must not grow with the number of calls: the process's memory, and the depth of a drop.
//!
//! Memory is measured in a child process, and in Linux's way.
#![cfg(target_os = "linux")]

use std::task::{Context, Waker};
use std::{fs, thread};

use gpu_device_manager::check::Checker;
use gpu_device_manager::collective::CommunicatorId;
use gpu_device_manager::interop::dlpack::{self, Abi};
use gpu_device_manager::{Config, GpuDeviceManager};

use crate::child::Child;
use crate::common::*;

/// The most memory that the process has had, in MiB.
fn peak() -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find(|line| line.starts_with("VmHWM:")).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap() >> 10
}

/// Takes `step` `count` times, of which the first tenth may fill queues and pools.
#[track_caller]
fn assert_flat(count: usize, mut step: impl FnMut()) {
    (0..count / 10).for_each(|_| step());
    let before = peak();
    (count / 10..count).for_each(|_| step());
    assert!(peak() < before + 12, "{before} MiB have become {}", peak());
}

#[test]
fn a_traced_producer_that_never_waits() {
    let child = Child::running(|_| {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("trace.json");
        let rig = Rig::with(Config::default().trace(&path));
        let (x, mut y) = (rig.filled(MIB, 1u8), rig.filled(MIB, 0u8));
        assert_flat(40_000, || rig.stream.copy(&mut y, &x).unwrap());
        assert!(fs::read_to_string(&path).unwrap().matches("copy of 1.0 MiB").count() > 30_000);
    });
    child.run("", &[]);
}

#[test]
fn downloads_that_are_cancelled() {
    let child = Child::running(|_| {
        let rig = Rig::new();
        // This leaves the pool room for all of them, so none is reclaimed for lack of it.
        drop(
            rig.stream.download(&rig.stream.alloc_zeroed::<u8>(64 * MIB).unwrap()).unwrap().wait(),
        );
        let (x, _ballast) = (rig.filled(4, 1u32), vec![1u8; 64 * MIB]);
        assert_flat(100_000, || {
            let mut download = Box::pin(rig.stream.download(&x).unwrap());
            _ = download.as_mut().poll(&mut Context::from_waker(Waker::noop()));
        });
    });
    child.run("", &[]);
}

#[test]
fn communicator_ids_that_nobody_joins() {
    let child = Child::running(|_| {
        let gpu = host_manager(1);
        let device = gpu.device(0).unwrap();
        assert_flat(200_000, || _ = CommunicatorId::new(&device).unwrap());
    });
    child.run("", &[]);
}

#[test]
fn checking_mode_keeps_near_its_memory_limit() {
    let child = Child::running(|case| {
        let gpu = GpuDeviceManager::new(
            Config::default().checker(Checker::new(1)).memory_limit(256 << 20),
        );
        let device = gpu.device(0).unwrap();
        let (stream, before) = (device.default_stream().unwrap(), peak());
        for round in 0..60 {
            let stream =
                if case == "fresh streams" { stream.fork().unwrap() } else { stream.clone() };
            stream.alloc::<u8>((20 + round % 30) * MIB).unwrap();
        }
        assert!(peak() < before + 450, "{before} MiB have become {}", peak());
    });
    child.run("one stream", &[]);
    child.run("fresh streams", &[]);
}

#[test]
fn long_chains_of_chunks_tensors_and_forks_are_dropped_on_a_small_stack() {
    let rig = Rig::new();
    let stream = &rig.stream;
    let chains = || {
        let mut buffer = stream.upload(&[1u8, 2]).unwrap();
        for _ in 0..100_000 {
            buffer = buffer.into_chunks(2).unwrap().remove(0);
        }
        for _ in 0..5_000 {
            // SAFETY: the tensor is used only by the import, which takes it over, on the same stream.
            buffer = unsafe {
                let tensor = dlpack::export(buffer, &[2], stream, Abi::Versioned).unwrap();
                dlpack::import(stream, tensor, Abi::Versioned).unwrap().0
            };
        }
        assert_eq!(*stream.download(&buffer).unwrap().wait().unwrap(), [1, 2]);
        let deep = stream.capture(|s| {
            let mut last = s.fork()?;
            for _ in 0..3_000 {
                let next = last.fork()?;
                s.join(&std::mem::replace(&mut last, next))?;
            }
            s.join(&last).map(|()| last)
        });
        drop(deep.unwrap());
    };
    thread::scope(|scope| {
        thread::Builder::new().stack_size(512 << 10).spawn_scoped(scope, chains).unwrap();
    });
    assert_eq!(rig.device.stats().unwrap().in_use, 0);
}
