//! A runtime for CubeCL 0.11.4 whose streams, memory, copies, compiles and graphs are those of
//! `gpu-device-manager`. It has the name of CubeCL's own CUDA runtime, so that `[patch]` can put it there.
//!
//! | Module | Job |
//! |---|---|
//! | `runtime`, `properties` | Finding and opening devices, and what CubeCL may generate for them |
//! | `server` | CubeCL's `Server` trait |
//! | `streams`, `graph`, `profile` | A stream for each of CubeCL's; captures and replays; timing |
//! | `memory`, `copy` | A buffer for each handle; tensors from and to the host |
//! | `program`, `names`, `launch`, `tensor_map` | Compiling a kernel, and naming its arguments |
//! | `call` | The library's own calls among the kernels |
//! | `failure` | Errors, which CubeCL reports when the bytes that they left unwritten are read |

mod call;
mod copy;
mod failure;
mod graph;
mod launch;
mod memory;
mod names;
mod profile;
mod program;
mod properties;
mod runtime;
mod server;
mod streams;
mod tensor_map;

pub use call::enqueue;
pub use cubecl_server::device::CudaDevice;
pub use memory::{NoStorage, Resource};
pub use runtime::CudaRuntime;
pub use server::CudaServer;
