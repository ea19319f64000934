//! Samples that need a fresh process, which this program takes by starting itself.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

use super::{init, weights};
use crate::{Name, Options};

/// The seconds that a new process measures for `contender`.
pub fn sample(benchmark: &str, contender: &str, file: Option<&Path>) -> Result<f64> {
    let mut command = Command::new(std::env::current_exe()?);
    command.args([benchmark, "--child", contender]);
    if let Some(file) = file {
        command.arg("--file").arg(file);
    }
    let output = command.output().context("starting a process")?;
    ensure!(
        output.status.success(),
        "{}: {}",
        output.status,
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(String::from_utf8(output.stdout)?.trim().parse()?)
}

/// The new process's side of [`sample`].
pub fn serve(contender: &str, options: &Options) -> Result<()> {
    let seconds = match (options.names.as_slice(), &options.gpu.file) {
        ([Name::Init], _) => init::sample(contender),
        ([Name::Weights], Some(file)) => weights::sample(contender, file),
        _ => bail!("this benchmark has no child process"),
    };
    println!("{}", seconds?);
    Ok(())
}
