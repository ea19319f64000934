//! Simulation tests: random programs against a model, checking mode itself, and injected faults.

mod checking;
mod faults;
mod random;
mod support;
