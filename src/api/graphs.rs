//! Malloc graphs, as a program uses them.

use std::sync::Arc;

use super::unified::trim_after_pass;
use crate::clients::graph::{self, GiveBack, GraphOptions, GraphStats};
use crate::clients::heap::OrderedBlock;
use crate::device::{Blocks, Devices, Locked};
use crate::driver::Stream;
use crate::error::{ErrorKind, Result};
use crate::report::ScopeEnd;
use crate::residency::{Residency, State};
use crate::timeline::Marks;

type Table = graph::Graphs<OrderedBlock>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GraphHandle(pub u64);

pub struct Graphs {
    devices: Arc<Devices>,
}

impl Graphs {
    pub fn new(devices: &Arc<Devices>) -> Self {
        Self { devices: devices.clone() }
    }

    /// Makes a closed graph that watches `stream`.
    pub fn create(&self, stream: Stream, options: GraphOptions) -> Result<GraphHandle> {
        let key = self.devices.key_of(stream.or(Stream::LEGACY))?;
        let device = self.devices.of_context(key.context)?;
        let (State { residency, clients }, handle) = (&mut *device.lock(), self.devices.new_handle(device));
        clients.blocks.graphs.create(residency, handle, key, options);
        Ok(GraphHandle(handle))
    }

    fn lock(&self, handle: GraphHandle) -> Result<Locked<'_>> {
        Ok(self.devices.of_handle(handle.0)?.lock())
    }

    /// Opens the root scope on this thread.
    pub fn begin_pass(&self, handle: GraphHandle) -> Result<()> {
        let tables = &mut self.lock(handle)?.clients;
        tables.blocks.graphs.begin_pass(handle.0)?;
        tables.traced.iter_mut().for_each(|traced| traced.open_scope(handle.0, None));
        Ok(())
    }

    pub fn push_scope(&self, handle: GraphHandle, name: &str) -> Result<()> {
        let tables = &mut self.lock(handle)?.clients;
        tables.blocks.graphs.push(handle.0, name)?;
        tables.traced.iter_mut().for_each(|traced| traced.open_scope(handle.0, Some(name)));
        Ok(())
    }

    /// Closes the innermost scope, and says whether this visit to it had a break.
    pub fn pop_scope(&self, handle: GraphHandle) -> Result<bool> {
        let mut state = self.lock(handle)?;
        let broke = close_scopes(&mut state, handle, |residency, blocks| blocks.graphs.pop(residency, handle.0));
        if state.clients.profile.keep_below.is_some() && !state.clients.blocks.graphs.has_pass_here() {
            trim_after_pass(&mut state);
        }
        broke
    }

    pub fn set_paused(&self, handle: GraphHandle, paused: bool) -> Result<()> {
        self.lock(handle)?.clients.blocks.graphs.set_paused(handle.0, paused)
    }

    pub fn set_stream(&self, handle: GraphHandle, stream: Stream) -> Result<()> {
        let (key, device) = (self.devices.key_of(stream.or(Stream::LEGACY))?, self.devices.of_handle(handle.0)?);
        let found = self.devices.of_context(key.context)?.profile.index;
        if found != device.profile.index {
            let message =
                format!("the stream is on device {found} and the graph is on device {}", device.profile.index);
            return Err(ErrorKind::InvalidArgument.because(message));
        }
        device.lock().clients.blocks.graphs.set_stream(handle.0, key)
    }

    pub fn abort_pass(&self, handle: GraphHandle) -> Result<()> {
        close_scopes(&mut self.lock(handle)?, handle, |residency, blocks| blocks.graphs.abort(residency, handle.0))
    }

    pub fn reset(&self, handle: GraphHandle) -> Result<()> {
        self.release(handle, Table::reset)
    }

    pub fn destroy(&self, handle: GraphHandle) -> Result<()> {
        self.release(handle, Table::destroy)
    }

    fn release(
        &self,
        handle: GraphHandle,
        call: fn(&mut Table, &mut Residency, GiveBack<OrderedBlock>, u64) -> Result<Marks>,
    ) -> Result<()> {
        let mut state = self.lock(handle)?;
        let last_use = close_scopes(&mut state, handle, |residency, Blocks { graphs, ordered, .. }| {
            call(graphs, residency, &mut |lent, freed| ordered.put(lent, freed), handle.0)
        })?;
        state.return_memory(&last_use);
        Ok(())
    }

    pub fn stats(&self, handle: GraphHandle) -> Result<GraphStats> {
        self.lock(handle)?.clients.blocks.graphs.stats(handle.0)
    }
}

/// Runs `close`, and traces the scopes that it has closed.
fn close_scopes<T>(
    state: &mut Locked,
    GraphHandle(id): GraphHandle,
    close: impl FnOnce(&mut Residency, &mut Blocks) -> T,
) -> T {
    let State { residency, clients } = &mut **state;
    let (Some(traced), blocks) = (&mut clients.traced, &mut clients.blocks) else {
        return close(residency, &mut clients.blocks);
    };
    let (before, had_broken) = (blocks.graphs.stats(id).unwrap_or_default(), blocks.graphs.has_broken(id));
    let outcome = close(residency, blocks);
    let after = blocks.graphs.stats(id).unwrap_or_default();
    let (has_broken, rogues) = (had_broken || after.breaks > before.breaks, after.rogues.saturating_sub(before.rogues));
    traced.close_scopes(id, ScopeEnd { still_open: after.depth, has_broken, rogues });
    outcome
}
