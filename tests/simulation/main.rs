//! Simulation tests: random programs against a model, checking mode itself, and injected faults.

mod random;
mod support;
