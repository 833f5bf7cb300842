//! Page-locked slots that bytes pass through. A slot has one user at a time, and is refilled only after its copy.

use std::collections::VecDeque;
use std::sync::Once;

use rustc_hash::FxHashMap;

use crate::driver::{Context, Driver, DriverResult, Event, StagingBuffer, StreamKey};
use crate::host_budget::{HostBudget, HostCharge, HostUse};
use crate::size::MIB;
use crate::sync::Mutex;

pub(super) const SLOT_SIZE: usize = 2 * MIB;
const MOST_SLOTS: usize = 96;
const MOST_SLOTS_IN_A_CONTEXT: usize = 64;
/// A context may have this many whatever the others hold.
const FEWEST_SLOTS_IN_A_CONTEXT: usize = 4;
/// A stream that is held up must leave slots for the others.
const MOST_QUEUED_ON_A_STREAM: usize = 16;

pub struct Slot {
    pub buffer: StagingBuffer,
    copied: Event,
    _charge: HostCharge,
}

/// The slots of one context.
#[derive(Default)]
struct Slots {
    count: usize,
    idle: Vec<Slot>,
    /// For each stream, the slots with a copy queued, oldest first. No list is empty.
    queued: Vec<(StreamKey, VecDeque<Slot>)>,
}

impl Slots {
    fn pop_oldest(&mut self, index: usize) -> Option<Slot> {
        let slot = self.queued[index].1.pop_front();
        self.queued.retain(|(_, slots)| !slots.is_empty());
        slot
    }

    fn position(&self, target: StreamKey) -> Option<usize> {
        self.queued.iter().position(|(other, _)| *other == target)
    }
}

/// Its methods need the target's context current, and the thread in the relaxed capture mode.
pub struct Ring {
    driver: &'static Driver,
    host: HostBudget,
    contexts: Mutex<FxHashMap<Context, Slots>>,
    told_of_refusal: Once,
}

impl Ring {
    pub fn new(driver: &'static Driver, host: HostBudget) -> Self {
        Self { driver, host, contexts: Mutex::default(), told_of_refusal: Once::new() }
    }

    /// A slot that can be had without waiting.
    pub fn try_take(&self, target: StreamKey) -> Option<Slot> {
        let mut contexts = self.contexts.lock();
        let total: usize = contexts.values().map(|slots| slots.count).sum();
        let slots = contexts.entry(target.context).or_default();
        if let Some(slot) = slots.idle.pop() {
            return Some(slot);
        }
        let is_done = |slot: &Slot| self.driver.event_is_complete(slot.copied) == Ok(true);
        if let Some(index) = slots.queued.iter().position(|(_, queued)| is_done(&queued[0])) {
            return slots.pop_oldest(index);
        }
        let has_room =
            slots.count < FEWEST_SLOTS_IN_A_CONTEXT || (slots.count < MOST_SLOTS_IN_A_CONTEXT && total < MOST_SLOTS);
        let queued = slots.position(target).map_or(0, |index| slots.queued[index].1.len());
        if !has_room || queued >= MOST_QUEUED_ON_A_STREAM {
            return None;
        }
        slots.count += 1;
        drop(contexts);
        let slot = self.create_slot().inspect_err(|error| {
            self.contexts.lock().entry(target.context).and_modify(|slots| slots.count = slots.count.saturating_sub(1));
            let tell = || tracing::warn!(%error, "no page-locked buffer can be had; transfers will be slower");
            self.told_of_refusal.call_once(tell);
        });
        slot.ok()
    }

    /// Waits if it must, but only for the target's own copies. `None` means that it has none to wait for.
    pub fn take(&self, target: StreamKey) -> DriverResult<Option<Slot>> {
        if let Some(slot) = self.try_take(target) {
            return Ok(Some(slot));
        }
        let oldest = |slots: &mut Slots| slots.pop_oldest(slots.position(target)?);
        let slot = self.contexts.lock().get_mut(&target.context).and_then(oldest);
        slot.map(|slot| self.wait_for(target, slot)).transpose()
    }

    fn create_slot(&self) -> crate::error::Result<Slot> {
        let (_charge, copied) = (self.host.charge(SLOT_SIZE, HostUse::Private)?, self.driver.create_event()?);
        let buffer =
            self.driver.create_staging_buffer(SLOT_SIZE).inspect_err(|_| _ = self.driver.destroy_event(copied));
        Ok(Slot { buffer: buffer?, copied, _charge })
    }

    /// Queues the copy that uses a slot, and marks its end.
    pub fn start(
        &self,
        target: StreamKey,
        mut slot: Slot,
        copy: impl FnOnce(&mut StagingBuffer) -> DriverResult,
    ) -> DriverResult<Slot> {
        if let Err(error) = copy(&mut slot.buffer) {
            self.put_idle(target, slot);
            return Err(error);
        }
        // With neither an event nor a wait, nothing says when the slot is free, and it is given up.
        self.driver.record_event(slot.copied, target.stream).or_else(|_| self.driver.finish(target.stream))?;
        Ok(slot)
    }

    /// Waits for the copy of a slot that was started.
    pub fn wait_for(&self, target: StreamKey, slot: Slot) -> DriverResult<Slot> {
        if let Err(error) = self.driver.wait_for_event(slot.copied) {
            self.put_queued(target, slot);
            return Err(error);
        }
        Ok(slot)
    }

    /// Takes back a slot that was started.
    pub fn put_queued(&self, target: StreamKey, slot: Slot) {
        if let Some(slots) = self.contexts.lock().get_mut(&target.context) {
            match slots.position(target) {
                Some(index) => slots.queued[index].1.push_back(slot),
                None => slots.queued.push((target, [slot].into())),
            }
        }
    }

    /// Takes back a slot that no copy is using.
    pub fn put_idle(&self, target: StreamKey, slot: Slot) {
        if let Some(slots) = self.contexts.lock().get_mut(&target.context) {
            slots.idle.push(slot);
        }
    }

    /// Frees every slot that no transfer is holding, once its copy is done. It needs no current context.
    pub fn release(&self) {
        let take = |(context, slots): (&Context, &mut Slots)| {
            let queued = slots.queued.drain(..).flat_map(|(_, queued)| queued);
            let taken: Vec<_> = slots.idle.drain(..).chain(queued).collect();
            slots.count = slots.count.saturating_sub(taken.len());
            (*context, taken)
        };
        let (driver, all): (_, Vec<_>) = (self.driver, self.contexts.lock().iter_mut().map(take).collect());
        for (context, slots) in all {
            for Slot { buffer, copied, _charge } in slots {
                let free = || {
                    driver.wait_for_event(copied)?;
                    driver.destroy_staging_buffer(buffer).and(driver.destroy_event(copied))
                };
                let _ = driver.within(context, || driver.relaxed(free));
            }
        }
    }

    pub fn forget_context(&self, context: Context) {
        self.contexts.lock().remove(&context);
    }
}
