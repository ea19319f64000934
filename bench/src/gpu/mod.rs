//! The benchmarks that need an NVIDIA GPU.

mod accuracy;
mod algebra;
mod all_reduce;
pub mod child;
mod copy;
mod dependent;
mod first_product;
mod gemm;
mod graph;
mod inference;
mod init;
mod interop;
mod issue;
mod launch;
mod operands;
mod overlap;
mod partition;
mod shapes;
mod step;
mod tracing;
mod weights;

use anyhow::{Result, bail};
use gpu_device_manager::GpuDeviceManager;

use crate::options::{Name, Options};
use crate::report::Report;

pub fn run(
    name: Name,
    manager: &GpuDeviceManager,
    options: &Options,
    report: &Report,
) -> Result<()> {
    let device = &manager.device(0)?;
    match name {
        Name::Accuracy => accuracy::run(device, report),
        Name::Algebra => algebra::run(device, report),
        Name::AllReduce => all_reduce::run(report),
        Name::Copy => copy::run(manager, options, report),
        Name::Cudarc => interop::run(device, report),
        Name::Dependent => dependent::run(device, report),
        Name::FirstProduct => first_product::run(report),
        Name::Gemm => gemm::run(options, report),
        Name::Graph => graph::run(device, report),
        Name::Inference => inference::run(device, report),
        Name::Init => init::run(report),
        Name::Launch => launch::run(device, report),
        Name::Overlap => overlap::run(device, report),
        Name::Partition => partition::run(device, report),
        Name::Shapes => shapes::run(device, report),
        Name::Step => step::run(device, report),
        Name::Tracing => tracing::run(report),
        Name::Weights => weights::run(report),
        _ => bail!("it is not for a GPU alone"),
    }
}

/// Takes the samples that the process which started this one has asked for, and prints them.
pub fn serve(contender: &str, options: &Options) -> Result<()> {
    let seconds = match (options.names.as_slice(), &options.file) {
        ([Name::AllReduce], Some(folder)) => all_reduce::samples(contender, folder)?,
        ([Name::FirstProduct], _) => vec![first_product::sample(contender)?],
        ([Name::Init], _) => vec![init::sample(contender)?],
        ([Name::Weights], Some(file)) => vec![weights::sample(contender, file)?],
        _ => bail!("this benchmark has no child process"),
    };
    seconds.iter().for_each(|seconds| println!("{seconds}"));
    Ok(())
}
