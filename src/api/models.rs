//! Models, as a program uses them.

use std::sync::{Arc, LazyLock};

use super::limits::{check_reservation, checked_name};
use super::planning::{ModelHandle, drafting, find, model, not_a_model, review, supply};
use super::regions::{self, RegionHandle, lock_for_change};
use super::streaming::{self, Reading};
use crate::clients::model::{Model, ModelOptions, ModelStats};
use crate::device::{Devices, Locked, OnStream};
use crate::driver::{Ordinal, Stream};
use crate::error::{ErrorKind, Result};
use crate::os;
use crate::plan::{Estimate, Order};
use crate::report::explain;
use crate::residency::{Failure, Patience, Requester, in_callback};
use crate::size::Bytes;
use crate::transfer::Source;

pub struct Models {
    devices: Arc<Devices>,
}

impl Models {
    pub fn new(devices: &Arc<Devices>) -> Self {
        Self { devices: devices.clone() }
    }

    /// Reserves addresses only.
    pub fn create(&self, device: Ordinal, options: ModelOptions) -> Result<ModelHandle> {
        check_reservation(options.capacity)?;
        let device = self.devices.numbered(device)?.require_mapping()?;
        let (mut state, id) = (device.lock(), self.devices.new_handle(device));
        let model = state.persist(Requester::Api, |state, _| Model::new(&mut state.residency, id, options));
        let what = format_args!("reserve {} for a model", Bytes(options.capacity));
        let model = model.map_err(|failure| explain(&state, failure, what))?;
        state.clients.models.by_id.insert(id, model);
        Ok(ModelHandle(id))
    }

    /// The model has the region's addresses, size and priority until it is destroyed.
    pub fn create_in(&self, region: RegionHandle, options: ModelOptions) -> Result<ModelHandle> {
        let mut state = lock_for_change(&self.devices, region)?;
        let (residency, lender) = regions::find(&mut state, region)?;
        let refusal =
            |why| ErrorKind::InvalidArgument.because(format!("the region cannot hold a model, since it {why}"));
        let (addresses, last_use) = lender.lend(residency).map_err(refusal)?;
        let id = self.devices.new_handle(self.devices.of_handle(region.0)?);
        let model =
            Model::at(residency, id, addresses, Some(region.0), ModelOptions { capacity: lender.size(), ..options });
        state.clients.models.by_id.insert(id, model);
        state.return_memory(&last_use);
        Ok(ModelHandle(id))
    }

    /// Runs `call` as the model's only caller. The device is not locked yet.
    fn in_turn<T>(&self, handle: ModelHandle, call: impl FnOnce() -> Result<T>) -> Result<T> {
        if in_callback() {
            return Err(ErrorKind::InCallback.because("a page-out callback may not use a model"));
        }
        let turn = model(&mut self.devices.of_handle(handle.0)?.lock(), handle)?.turn.clone();
        let _alone = turn.lock();
        call()
    }

    fn with<T>(&self, handle: ModelHandle, call: impl FnOnce(&mut Locked) -> Result<T>) -> Result<T> {
        self.in_turn(handle, || call(&mut self.devices.of_handle(handle.0)?.lock()))
    }

    /// Waits for the work that uses the model, so that its sources are free afterwards.
    pub fn destroy(&self, handle: ModelHandle) -> Result<()> {
        // The sources are dropped with no lock held, since unlocking their pages waits for the whole device.
        let _sources = self.with(handle, |state| {
            state.note_change();
            let model = state.clients.models.by_id.remove(&handle.0).ok_or_else(not_a_model)?;
            let (work, sources) = model.destroy(&mut state.residency);
            let ended = state.wait(&work, Patience::Endless);
            state.residency.release_pool();
            if ended {
                return Ok(sources);
            }
            std::mem::forget(sources);
            Err(ErrorKind::Timeout.because("the model is gone, but its copies may still read their sources"))
        })?;
        Ok(())
    }

    /// Gives the weight's number and its address.
    pub fn declare(&self, handle: ModelHandle, source: &Source, offset: Option<usize>) -> Result<(usize, usize)> {
        self.with(handle, |state| {
            let (residency, model) = find(state, handle)?;
            model.declare(residency, source, offset).map(|id| (id, model.address_of(id)))
        })
    }

    /// Waits for the work on the weight, so that its old source is free afterwards. Gives its address.
    pub fn redeclare(&self, handle: ModelHandle, id: usize, source: &Source, offset: Option<usize>) -> Result<usize> {
        let (address, _old_source) = self.with(handle, |state| {
            wait_for_weight(state, handle, id)?;
            let (residency, model) = find(state, handle)?;
            model.redeclare(residency, id, source, offset).map(|old| (model.address_of(id), old))
        })?;
        Ok(address)
    }

    /// Waits for the work on the weight, so that its source is free afterwards.
    pub fn undeclare(&self, handle: ModelHandle, id: usize) -> Result<()> {
        let _source = self.with(handle, |state| {
            wait_for_weight(state, handle, id)?;
            let (residency, model) = find(state, handle)?;
            let source = model.undeclare(residency, id);
            residency.release_pool();
            Ok(source)
        })?;
        Ok(())
    }

    /// Fills the buffer from `offset` in the weight's source. The device takes no part.
    pub fn read(&self, handle: ModelHandle, id: usize, offset: usize, to: &mut [u8]) -> Result<()> {
        // In its turn, since the program may free a source as soon as the weight has another.
        self.in_turn(handle, || {
            let source = model(&mut self.devices.of_handle(handle.0)?.lock(), handle).and_then(|model| {
                model.check(&[id])?;
                Ok(model.source_of(id))
            })?;
            let (wanted, size) = (to.len(), source.len());
            let outside = || format!("{wanted} bytes at offset {offset} is not within weight {id}, which has {size}");
            let end = offset.checked_add(wanted).filter(|end| *end <= size);
            let end = end.ok_or_else(|| ErrorKind::InvalidArgument.because(outside()))?;
            self.devices.host.transfers.read_source(&source.slice(offset..end), to)
        })
    }

    pub fn set_order(&self, handle: ModelHandle, order: Order) -> Result<()> {
        self.with(handle, |state| model(state, handle)?.set_order(order))
    }

    /// Memory above a lower budget goes as soon as its work has ended.
    pub fn set_budget(&self, handle: ModelHandle, budget: Option<usize>) -> Result<()> {
        self.with(handle, |state| {
            if let Some(budget) = budget {
                drafting(state, handle, |draft| draft.plan_within(budget))??;
            }
            model(state, handle)?.set_limit(budget);
            review(state, handle, false)?;
            state.return_finished_memory();
            Ok(())
        })
    }

    /// Loads nothing. `None` and zeros stand for what the model would get, and what it has measured.
    pub fn estimate(
        &self,
        handle: ModelHandle,
        budget: Option<usize>,
        compute_seconds: f64,
        link: f64,
    ) -> Result<Estimate> {
        if ![compute_seconds, link].iter().all(|figure| figure.is_finite() && *figure >= 0.0) {
            return Err(ErrorKind::InvalidArgument.because("a time or a speed must be finite and not negative"));
        }
        self.with(handle, |state| {
            let supply = supply(state, handle)?;
            let budget = budget.unwrap_or(model(state, handle)?.largest_budget(supply));
            let estimate = drafting(state, handle, |draft| draft.estimate(budget, compute_seconds, link))??;
            let (storage_bytes, reading) = self.devices.host.transfers.storage_share(estimate.page_cache_bytes);
            Ok(Estimate { storage_bytes, seconds: estimate.seconds.max(reading), ..estimate })
        })
    }

    pub fn stats(&self, handle: ModelHandle) -> Result<ModelStats> {
        find(&mut self.devices.of_handle(handle.0)?.lock(), handle).map(|(residency, model)| model.stats(residency))
    }

    pub fn set_name(&self, handle: ModelHandle, name: &str) -> Result<()> {
        find(&mut self.devices.of_handle(handle.0)?.lock(), handle)?.0.owners[handle.0].name = checked_name(name)?;
        Ok(())
    }

    /// Loads about `most` bytes of the resident set, waits for them, and says how many are left.
    pub fn load(&self, handle: ModelHandle, most: usize) -> Result<usize> {
        self.with(handle, |state| streaming::load_resident(&self.devices.host.transfers, state, handle, most))
    }

    /// Makes the weights hold their bytes for the work that `stream` gets from now until they are released.
    pub fn acquire(&self, handle: ModelHandle, ids: &[usize], stream: Stream) -> Result<()> {
        self.on_stream(handle, ids, stream.or(Stream::LEGACY), |on| {
            streaming::acquire(&self.devices.host.transfers, on, handle, ids, Reading::AtOwnAddresses).map(drop)
        })
    }

    /// Like `acquire`, and gives the address to read. That is on the host for a weight with a share that is not resident.
    pub fn acquire_in_place(&self, handle: ModelHandle, id: usize, stream: Stream) -> Result<usize> {
        self.on_stream(handle, &[id], stream.or(Stream::LEGACY), |mut on| {
            let own_address = model(&mut on.state, handle)?.address_of(id);
            let on_host = streaming::acquire(&self.devices.host.transfers, on, handle, &[id], Reading::InPlace)?;
            Ok(on_host.unwrap_or(own_address))
        })
    }

    /// A weight with a share is never streamed. Zero takes the share away.
    pub fn set_share(&self, handle: ModelHandle, id: usize, share: f64) -> Result<()> {
        if !(0.0..=1.0).contains(&share) {
            return Err(ErrorKind::InvalidArgument.because("a share must be from 0 to 1"));
        }
        self.with(handle, |state| {
            let model = model(state, handle)?;
            model.check(&[id]).and_then(|()| model.set_share(id, (share > 0.0).then_some(share)))
        })
    }

    /// Gives the address of the weight's `Lease`, which it grants if it can.
    pub fn lease(&self, handle: ModelHandle, id: usize) -> Result<usize> {
        static CAN_FENCE: LazyLock<bool> = LazyLock::new(os::memory::fence_every_thread);
        let can_fence = *CAN_FENCE;
        self.with(handle, |state| {
            // On unified memory, each step may have to make way for its model.
            let may_grant = can_fence && state.clients.profile.keep_below.is_none() && !state.residency.is_asleep();
            let (residency, model) = find(state, handle)?;
            model.check(&[id])?;
            Ok(std::ptr::from_ref(model.lease(residency, id, may_grant)).expose_provenance())
        })
    }

    pub fn resident_bytes(&self, handle: ModelHandle, id: usize) -> Result<usize> {
        let mut state = self.devices.of_handle(handle.0)?.lock();
        let model = model(&mut state, handle)?;
        model.check(&[id]).map(|()| model.resident_bytes_of(id))
    }

    /// The work on the weights need only be queued, on `stream`.
    pub fn release(&self, handle: ModelHandle, ids: &[usize], stream: Stream) -> Result<()> {
        self.on_stream(handle, ids, stream.or(Stream::LEGACY), |on| {
            streaming::release(&self.devices.host.transfers, on, handle, ids)
        })
    }

    fn on_stream<T>(
        &self,
        handle: ModelHandle,
        ids: &[usize],
        stream: Stream,
        call: impl FnOnce(OnStream) -> Result<T>,
    ) -> Result<T> {
        self.in_turn(handle, || {
            let device = self.devices.of_handle(handle.0)?;
            let entered =
                || self.devices.enter(stream).filter(|on| on.state.clients.profile.index == device.profile.index);
            let run = |mut on: OnStream| model(&mut on.state, handle)?.check(ids).and_then(|()| call(on));
            let refusal = || {
                let elsewhere = ErrorKind::InvalidArgument.because("the stream is not on the model's device");
                self.devices.key_of(stream).and(Err(elsewhere))
            };
            if let Some(on) = entered() {
                return run(on);
            }
            // PyTorch makes a device's context current only once its own kernel is about to run.
            let context = device.lock().residency.timeline.any_context().filter(|_| stream.is_default());
            let Some(context) = context else { return refusal() };
            self.devices.driver.within(context, || Ok(entered().map_or_else(refusal, run)))?
        })
    }
}

fn wait_for_weight(state: &mut Locked, handle: ModelHandle, id: usize) -> Result<()> {
    let work = find(state, handle).and_then(|(residency, model)| model.work_on(residency, id))?;
    let has_ended = state.wait(&work, Patience::Endless);
    has_ended.then_some(()).ok_or_else(|| explain(state, Failure::Busy, format_args!("let go of weight {id}'s source")))
}
