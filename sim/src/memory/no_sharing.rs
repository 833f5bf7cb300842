//! The refusals of a system where device memory is private to the process.

pub mod share {
    use crate::error::{NOT_SUPPORTED, Result};
    use crate::state::{Id, Sim};
    use crate::types::Ptr;

    pub fn export(_: &mut Sim, _out: Ptr<i32>, _handle: Id, _kind: u32, _flags: u64) -> Result {
        Err(NOT_SUPPORTED)
    }

    pub fn import(_: &mut Sim, _out: Ptr<Id>, _descriptor: usize, _kind: u32) -> Result {
        Err(NOT_SUPPORTED)
    }
}

pub mod ipc {
    use crate::error::{NOT_SUPPORTED, Result};
    use crate::state::Sim;
    use crate::types::{IpcHandle, Ptr};

    pub fn get_handle(_: &mut Sim, _out: Ptr<IpcHandle>, _address: usize) -> Result {
        Err(NOT_SUPPORTED)
    }

    pub fn open(_: &mut Sim, _out: Ptr<usize>, _handle: IpcHandle, _flags: u32) -> Result {
        Err(NOT_SUPPORTED)
    }

    pub fn close(_: &mut Sim, _address: usize) -> Result {
        Err(NOT_SUPPORTED)
    }
}
