//! Runs the benchmarks' program as a user would.

use std::io;
use std::process::Command;

#[test]
fn ends_quietly_once_its_reader_has_gone() {
    for arguments in [&["host-gemm"][..], &["host-gemm", "--csv"]] {
        let (_, writer) = io::pipe().unwrap();
        let mut command = Command::new(env!("CARGO_BIN_EXE_bench"));
        let output = command.args(arguments).stdout(writer).output().unwrap();
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success() && stderr.is_empty(), "{}: {stderr}", output.status);
    }
}
