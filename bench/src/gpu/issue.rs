//! Timing one short piece of GPU work, by repeating it.

use std::sync::Arc;

use anyhow::Result;
use cudarc::driver::CudaStream;
use gpu_device_manager::Stream;

use crate::peers::bare;
use crate::race::time;

/// Each contender's samples take about this long, so the wait that ends one weighs the same for all.
const SAMPLE_SECONDS: f64 = 2e-3;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Issue {
    /// Only the GPU's time counts.
    InGraph,
    /// Where the host's call takes longer, that counts.
    OneByOne,
}

/// How many runs make a sample. The first loads the kernels.
fn repeats(mut run_and_wait: impl FnMut() -> Result<()>) -> Result<usize> {
    run_and_wait()?;
    Ok((SAMPLE_SECONDS / time(&mut run_and_wait)?.min(time(run_and_wait)?)).ceil() as usize)
}

impl Issue {
    /// Each call of the result gives the mean seconds of `work` in a new sample.
    pub fn ours(
        self,
        stream: &Stream,
        mut work: impl FnMut(&Stream) -> gpu_device_manager::Result<()>,
    ) -> Result<impl FnMut() -> Result<f64>> {
        let count = repeats(|| Ok(work(stream).and_then(|()| stream.synchronize())?))?;
        let mut all = move |stream: &Stream| (0..count).try_for_each(|_| work(stream));
        let graph = (self == Self::InGraph).then(|| stream.capture(&mut all)).transpose()?;
        Ok(move || {
            let seconds = time(|| {
                match &graph {
                    Some((graph, ())) => graph.replay(stream)?,
                    None => all(stream)?,
                }
                Ok(stream.synchronize()?)
            });
            Ok(seconds? / count as f64)
        })
    }

    /// The same for calls that are made by hand, and queue their work on `stream`.
    pub fn bare(
        self,
        stream: &Arc<CudaStream>,
        work: impl Fn() -> Result<()>,
    ) -> Result<impl FnMut() -> Result<f64>> {
        let count = repeats(|| work().and_then(|()| bare::synchronize(stream)))?;
        let all = move || (0..count).try_for_each(|_| work());
        let graph = (self == Self::InGraph).then(|| bare::capture(stream, &all)).transpose()?;
        Ok(move || {
            let seconds = time(|| {
                match &graph {
                    Some(graph) => graph.launch()?,
                    None => all()?,
                }
                bare::synchronize(stream)
            });
            Ok(seconds? / count as f64)
        })
    }
}
