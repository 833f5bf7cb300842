//! What the simulated driver knows, and the books that each part keeps by itself. The calls on it are elsewhere.

mod call;
mod capture;
mod context;
mod device;
mod event;
mod id;
mod injection;
mod launch;
mod lease;
mod linear;
mod link;
mod module;
mod pool;
mod queue;
mod sim;
mod tenancy;
mod vmm;
mod work;

pub use call::Call;
pub use capture::{Ancestry, Capture, CaptureMode, Graph};
pub use context::Context;
pub use device::{Device, Rdma};
pub use event::{Event, Record};
pub use id::{Id, new_id, thread_id};
pub use injection::EntryPointCounts;
pub use launch::{Arguments, Kernel, Launch};
pub use lease::{GraphMemory, Lease, take_expired_leases};
pub use linear::{Allocation, Origin, footprint};
pub use module::{Function, Module, Parameters};
pub use pool::{GROWTH, Pool};
pub use queue::{Mark, Moment, Queue, Task};
pub use sim::Sim;
pub use vmm::{Mapping, Physical};
pub use work::{Comparison, Place, Submission, Work};
// Only sharing memory between processes needs these.
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
pub use {linear::Import, vmm::Vmm};
