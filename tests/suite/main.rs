//! One suite for both backends. With the feature `cuda` it runs on the GPU, and fails without one.
//!
//! Tests of several devices name the host backend; tests of NVIDIA's libraries need the feature.

mod allocator;
mod child;
mod collectives;
mod common;
mod copies;
mod devices;
mod gemm;
mod graphs;
mod hazards;
mod interop;
mod kernels;
#[cfg(feature = "cuda")]
mod libraries;
mod logs;
mod manager;
mod memory;
#[cfg(feature = "cuda")]
mod nvidia;
mod ordering;
mod reference;
mod settings;
mod split;
mod stats;
mod streams;
mod trace;
