//! `graph`: replaying small products, as a chain and side by side.

use anyhow::{Context, Result};
use cudarc::driver::sys;
use gpu_device_manager::{Device, Graph};

use crate::peers::bare::capture;
use crate::peers::multipliers::{Bare, Multiplier, Multipliers, Ours};
use crate::product::Shape;
use crate::race::{BARE, Race, Results, US, time};
use crate::report::{Report, Unit};

const SHAPE: Shape = Shape::new(64, 64, 64);
const PRODUCTS: usize = 100;
/// Shapes, and the branches that they get. The last two are those of a decoder's small experts.
const INDEPENDENT: [(Shape, usize); 7] = [
    (Shape::new(128, 128, 128), 8),
    (Shape::new(128, 128, 128), 16),
    (Shape::new(128, 128, 128), 32),
    (Shape::new(256, 256, 256), 32),
    (Shape::new(512, 512, 512), 32),
    (Shape::new(1408, 4, 2048), 8),
    (Shape::new(768, 32, 2048), 8),
];

pub fn run(device: &Device, report: &Report) -> Result<()> {
    let Multipliers { mut ours, mut bare, .. } = Multipliers::new(device, &[SHAPE])?;
    let [a, b, c] = &mut ours.operands;
    let (our_graph, ()) = ours
        .stream
        .capture(|stream| (0..PRODUCTS).try_for_each(|_| SHAPE.queue(stream, a, b, c)))?;

    let results = race(&ours, &our_graph, &mut bare, (SHAPE, PRODUCTS))?;
    ours.check(SHAPE).context(US)?;
    report.case(
        "100 SGEMMs, to completion",
        Unit::Microseconds,
        &results.map(|(issue, wait)| issue + wait),
    )?;
    report.case("100 SGEMMs, issue", Unit::Microseconds, &results.map(|(issue, _)| *issue))?;
    INDEPENDENT
        .into_iter()
        .try_for_each(|(shape, branches)| independent(device, shape, branches, report))
}

/// Products with a result each, captured on one stream. The peer's capture makes a chain of them.
fn independent(device: &Device, shape: Shape, branches: usize, report: &Report) -> Result<()> {
    const COUNT: usize = 96;
    let Multipliers { mut ours, mut bare, .. } = Multipliers::new(device, &[shape])?;
    let len = shape.lens()[2];
    let mut outputs = ours.stream.alloc_zeroed(COUNT * len)?.into_chunks(len)?;
    let (graph, ()) = ours.stream.capture(|stream| {
        stream.parallelize(branches)?;
        let [a, b, _] = &ours.operands;
        outputs.iter_mut().try_for_each(|c| shape.queue(stream, a, b, c))
    })?;
    let results = race(&ours, &graph, &mut bare, (shape, COUNT))?;
    for output in outputs {
        ours.operands[2] = output;
        ours.check(shape).context(US)?;
    }
    let name = format!("{COUNT} independent {shape} on {branches} branches");
    report.case(&name, Unit::Microseconds, &results.map(|(issue, wait)| issue + wait))
}

/// The seconds to issue each graph, and then to wait for it. The peer's has `count` products.
fn race(
    ours: &Ours,
    graph: &Graph,
    bare: &mut Bare,
    (shape, count): (Shape, usize),
) -> Result<Results<(f64, f64)>> {
    // cuBLAS loads its kernel outside the capture. Only a replay may leave the result.
    bare.issue(shape)?;
    bare.operands[2].clear(&bare.stream)?;
    let bare_graph =
        capture(&bare.stream.clone(), || (0..count).try_for_each(|_| bare.issue(shape)))?;
    let executable = bare_graph.cu_graph_exec();
    let stream = bare.stream.cu_stream();

    let results = Race::new()
        .enter(US, || sample(ours, || Ok(graph.replay(&ours.stream)?)))
        .enter(BARE, || {
            // SAFETY: the graph, its operands and the stream are alive.
            sample(bare, || Ok(unsafe { sys::cuGraphLaunch(executable, stream) }.result()?))
        })
        .run(400)?;
    bare.check(shape).context(BARE).map(|()| results)
}

fn sample(on: &impl Multiplier, replay: impl FnOnce() -> Result<()>) -> Result<(f64, f64)> {
    Ok((time(replay)?, time(|| on.finish())?))
}
