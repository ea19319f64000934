//! `graph`: replaying 100 small products.

use anyhow::{Context, Result};
use cudarc::driver::sys;
use gpu_device_manager::Device;

use super::BARE;
use super::multipliers::{Multiplier, Multipliers};
use crate::product::Shape;
use crate::race::{Race, US, time};
use crate::report::{Report, Unit};

const SHAPE: Shape = Shape::new(64, 64, 64);
const PRODUCTS: usize = 100;

pub fn run(device: &Device, report: &Report) -> Result<()> {
    let Multipliers { mut ours, mut bare, .. } = Multipliers::new(device, &[SHAPE])?;
    let [a, b, c] = &mut ours.operands;
    let (our_graph, ()) = ours
        .stream
        .capture(|stream| (0..PRODUCTS).try_for_each(|_| SHAPE.queue(stream, a, b, c)))?;

    // cuBLAS loads its kernel outside the capture. Only a replay may leave the result.
    bare.issue(SHAPE)?;
    bare.operands[2].clear(&bare.stream)?;
    bare.stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
    let issued = (0..PRODUCTS).try_for_each(|_| bare.issue(SHAPE));
    let bare_graph = bare.stream.end_capture(sys::CUgraphInstantiate_flags(0));
    issued?;
    let bare_graph = bare_graph?.context("the capture is empty")?;
    let (executable, stream) = (bare_graph.cu_graph_exec(), bare.stream.cu_stream());

    let results = Race::new()
        .enter(US, || sample(&ours, || Ok(our_graph.replay(&ours.stream)?)))
        .enter(BARE, || {
            // SAFETY: the graph, its operands and the stream are alive.
            sample(&bare, || Ok(unsafe { sys::cuGraphLaunch(executable, stream) }.result()?))
        })
        .run(1000)?;
    ours.check(SHAPE).context(US)?;
    bare.check(SHAPE).context(BARE)?;
    report.case(
        "100 SGEMMs, to completion",
        Unit::Microseconds,
        &results.map(|(issue, wait)| issue + wait),
    )?;
    report.case("100 SGEMMs, issue", Unit::Microseconds, &results.map(|(issue, _)| *issue))
}

fn sample(on: &impl Multiplier, replay: impl FnOnce() -> Result<()>) -> Result<(f64, f64)> {
    Ok((time(replay)?, time(|| on.finish())?))
}
