//! Samples that need a fresh process, which this program takes by starting itself.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

use super::{all_reduce, first_product, init, weights};
use crate::{Name, Options};

/// The seconds that a new process measures for `contender`.
pub fn sample(benchmark: &str, contender: &str, file: Option<&Path>) -> Result<f64> {
    samples(&mut command(benchmark, contender, file)?)?.pop().context("a process gave no sample")
}

pub fn command(benchmark: &str, contender: &str, file: Option<&Path>) -> Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    command.args([benchmark, "--child", contender]);
    if let Some(file) = file {
        command.arg("--file").arg(file);
    }
    Ok(command)
}

/// Runs a [`command`], and gives the seconds that it prints.
pub fn samples(command: &mut Command) -> Result<Vec<f64>> {
    let output = command.output().context("starting a process")?;
    ensure!(
        output.status.success(),
        "{}: {}",
        output.status,
        String::from_utf8_lossy(&output.stderr).trim()
    );
    String::from_utf8(output.stdout)?.lines().map(|line| Ok(line.parse()?)).collect()
}

/// The new process's side of [`samples`].
pub fn serve(contender: &str, options: &Options) -> Result<()> {
    let seconds = match (options.names.as_slice(), &options.gpu.file) {
        ([Name::AllReduce], Some(folder)) => all_reduce::samples(contender, folder)?,
        ([Name::FirstProduct], _) => vec![first_product::sample(contender)?],
        ([Name::Init], _) => vec![init::sample(contender)?],
        ([Name::Weights], Some(file)) => vec![weights::sample(contender, file)?],
        _ => bail!("this benchmark has no child process"),
    };
    seconds.iter().for_each(|seconds| println!("{seconds}"));
    Ok(())
}
