//! Models, as a program sets them up.

use super::Runtime;
use super::device::{Locked, State};
use super::reclaim::{Failure, Requester, in_callback};
use super::regions::{RegionHandle, check_reservation, not_a_region};
use crate::driver::Ordinal;
use crate::error::{Error, ErrorKind, Result};
use crate::plan::{Estimate, Order};
use crate::size::Bytes;
use crate::transfer::Source;
use crate::weights::{Model, ModelOptions, ModelStats};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ModelHandle(pub u64);

pub(super) fn not_a_model() -> Error {
    ErrorKind::InvalidHandle.because("the handle is not a live model")
}

impl State {
    pub fn model(&mut self, handle: ModelHandle) -> Result<&mut Model> {
        self.models.get(handle.0).ok_or_else(not_a_model)
    }
}

impl Locked<'_> {
    fn wait_for_weight(&mut self, handle: ModelHandle, id: usize) -> Result<()> {
        let work = self.model(handle)?.work_on(id)?;
        let ended = self.wait(&work, false);
        ended.then_some(()).ok_or_else(|| self.explain(Failure::Busy, format_args!("let go of weight {id}'s source")))
    }
}

impl Runtime {
    /// Reserves addresses only.
    pub fn create_model(&self, device: Ordinal, options: ModelOptions) -> Result<ModelHandle> {
        check_reservation(options.capacity)?;
        let device = self.device_numbered(device)?.require_mapping()?;
        let mut state = device.lock();
        let model = state.persist(Requester::Api, |state, _| Model::new(&mut state.arena, options));
        let model = model.map_err(|failure| {
            state.explain(failure, format_args!("reserve {} for a model", Bytes(options.capacity)))
        })?;
        let handle = self.new_handle(device);
        state.models.insert(handle, model);
        Ok(ModelHandle(handle))
    }

    /// The model has the region's addresses, size and priority until it is destroyed.
    pub fn create_model_in(&self, region: RegionHandle, options: ModelOptions) -> Result<ModelHandle> {
        let mut state = self.lock_for_change(region)?;
        if let Some(why) = state.region(region)?.obstacle_to_lending() {
            return Err(ErrorKind::InvalidArgument.because(format!("the region cannot hold a model, since it {why}")));
        }
        let handle = self.new_handle(state.device);
        let State { arena, regions, models, .. } = &mut *state;
        let lender = regions.get(region.0).ok_or_else(not_a_region)?;
        let (options, (addresses, last_use)) =
            (ModelOptions { capacity: lender.size(), ..options }, lender.lend(arena));
        let mut model = Model::at(arena, addresses, Some(region.0), options);
        model.name.clone_from(&lender.name);
        models.insert(handle, model);
        state.return_memory(&last_use);
        Ok(ModelHandle(handle))
    }

    /// Runs `call` as the model's only caller. The device is not locked yet.
    pub(super) fn in_turn<T>(&self, handle: ModelHandle, call: impl FnOnce() -> Result<T>) -> Result<T> {
        if in_callback() {
            return Err(ErrorKind::InCallback.because("a page-out callback may not use a model"));
        }
        let turn = self.device_of_handle(handle.0)?.lock().model(handle)?.turn.clone();
        let _alone = turn.lock();
        call()
    }

    pub(super) fn with_model<T>(&self, handle: ModelHandle, call: impl FnOnce(&mut Locked) -> Result<T>) -> Result<T> {
        self.in_turn(handle, || call(&mut self.device_of_handle(handle.0)?.lock()))
    }

    /// Waits for the work that uses the model, so that its sources are free afterwards.
    pub fn destroy_model(&self, handle: ModelHandle) -> Result<()> {
        // The sources are dropped with no lock held, since unlocking their pages waits for the whole device.
        let _sources = self.with_model(handle, |state| {
            state.trace_memory();
            let model = state.models.remove(handle.0).ok_or_else(not_a_model)?;
            if let Some(lender) = model.region.and_then(|region| state.regions.get(region)) {
                lender.is_lent = false;
            }
            let (work, sources) = model.destroy(self.driver, &mut state.arena);
            let ended = state.wait(&work, false);
            state.arena.release_pool();
            if ended {
                return Ok(sources);
            }
            std::mem::forget(sources);
            Err(ErrorKind::Timeout.because("the model is gone, but its copies may still read their sources"))
        })?;
        Ok(())
    }

    /// Gives the weight's number and its address.
    pub fn declare_weight(
        &self,
        handle: ModelHandle,
        source: &Source,
        offset: Option<usize>,
    ) -> Result<(usize, usize)> {
        self.with_model(handle, |state| {
            let model = state.model(handle)?;
            model.declare(source, offset).map(|id| (id, model.address_of(id)))
        })
    }

    /// Waits for the work on the weight, so that its old source is free afterwards. Gives its address.
    pub fn redeclare_weight(
        &self,
        handle: ModelHandle,
        id: usize,
        source: &Source,
        offset: Option<usize>,
    ) -> Result<usize> {
        let (address, _old_source) = self.with_model(handle, |state| {
            state.wait_for_weight(handle, id)?;
            let model = state.model(handle)?;
            model.redeclare(id, source, offset).map(|old| (model.address_of(id), old))
        })?;
        Ok(address)
    }

    /// Waits for the work on the weight, so that its source is free afterwards.
    pub fn undeclare_weight(&self, handle: ModelHandle, id: usize) -> Result<()> {
        let _source = self.with_model(handle, |state| {
            state.wait_for_weight(handle, id)?;
            let State { arena, models, .. } = &mut **state;
            let source = models.get(handle.0).ok_or_else(not_a_model)?.undeclare(arena, id);
            arena.release_pool();
            Ok(source)
        })?;
        Ok(())
    }

    /// Fills the buffer from `offset` in the weight's source. The device takes no part.
    pub fn read_weight(&self, handle: ModelHandle, id: usize, offset: usize, to: &mut [u8]) -> Result<()> {
        // In its turn, since the program may free a source as soon as the weight has another.
        self.in_turn(handle, || {
            let source = self.device_of_handle(handle.0)?.lock().model(handle).and_then(|model| {
                model.check(&[id])?;
                Ok(model.source_of(id))
            })?;
            let (wanted, size) = (to.len(), source.len());
            let outside = || format!("{wanted} bytes at offset {offset} is not within weight {id}, which has {size}");
            let end = offset.checked_add(wanted).filter(|end| *end <= size);
            let end = end.ok_or_else(|| ErrorKind::InvalidArgument.because(outside()))?;
            self.transfers.read_source(&source.slice(offset..end), to)
        })
    }

    pub fn set_order(&self, handle: ModelHandle, order: Order) -> Result<()> {
        self.with_model(handle, |state| state.model(handle)?.set_order(order))
    }

    /// Memory above a lower budget goes as soon as its work has ended.
    pub fn set_model_budget(&self, handle: ModelHandle, budget: Option<usize>) -> Result<()> {
        self.with_model(handle, |state| {
            state.model(handle)?.set_limit(budget)?;
            state.review(handle, false)?;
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
        self.with_model(handle, |state| {
            let supply = state.supply(handle)?;
            let estimate = state.model(handle)?.estimate(budget, supply, compute_seconds, link)?;
            let (storage_bytes, reading) = self.transfers.storage_share(estimate.page_cache_bytes);
            Ok(Estimate { storage_bytes, seconds: estimate.seconds.max(reading), ..estimate })
        })
    }

    pub fn model_stats(&self, handle: ModelHandle) -> Result<ModelStats> {
        self.device_of_handle(handle.0)?.lock().model(handle).map(Model::stats)
    }
}
