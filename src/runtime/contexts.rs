//! The end of a context, which takes its plain memory, streams and events with it.

use std::sync::atomic::{AtomicBool, Ordering};

use super::Runtime;
use super::allocations::Source;
use super::device::{Locked, State};
use crate::driver::{Code, Context, GreenContext, Ordinal, twice};

impl Runtime {
    pub fn destroy_context(&self, context: Context, destroy: impl FnOnce() -> Code) -> Code {
        let _turn = self.destruction_turn.lock();
        self.close_context(context, destroy, Code::succeeded)
    }

    /// The context must be current, and stays so unless that was its last user.
    pub fn detach_context(&self, context: Context, detach: impl FnOnce() -> Code) -> Code {
        let _turn = self.destruction_turn.lock();
        self.close_context(context, detach, |code| code.succeeded() && self.driver.current_context() != Some(context))
    }

    /// Its memory is the primary context's, and goes only if this was the last user of that.
    pub fn destroy_green_context(&self, green: GreenContext, destroy: impl FnOnce() -> Code) -> Code {
        let driver = self.driver;
        let find =
            || driver.context_of_green(green).and_then(|it| Ok((it, driver.within(it, || driver.current_device())?)));
        let Some((context, ordinal)) = self.is_in_use().then(|| twice(find).ok()).flatten() else { return destroy() };
        // Nothing promises that the driver waits, and afterwards the work of its streams can no longer be asked about.
        let finish = || driver.within(context, || driver.relaxed(|| driver.synchronize()));
        let is_known = self.contexts.read().contains_key(&context);
        let _ = is_known.then(|| twice(finish));
        self.end_primary(ordinal, false, || self.destroy_context(context, destroy))
    }

    /// `create` also gives the context. Its handle may be that of one whose end is not on the books yet.
    pub fn create_context(&self, ordinal: Ordinal, create: impl FnOnce() -> (Code, Context)) -> Code {
        let (code, context) = create();
        if code.succeeded() {
            let _turn = self.destruction_turn.lock();
            // Held so that a device that is being set up cannot miss it.
            let _settings = self.settings.lock();
            self.created_contexts.lock().push((context, ordinal));
            self.device_with_ordinal(ordinal).into_iter().for_each(|device| device.lock().arena.note_context(context));
        }
        code
    }

    pub(super) fn contexts_created_on(&self, ordinal: Ordinal) -> Vec<Context> {
        self.created_contexts
            .lock()
            .iter()
            .filter(|(_, device)| *device == ordinal)
            .map(|(context, _)| *context)
            .collect()
    }

    /// A primary context comes back under the same handle, so that must wait until its old life is off the books.
    fn one_at_a_time(&self, ordinal: Ordinal, change: impl FnOnce() -> Code) -> Code {
        let _turn =
            usize::try_from(ordinal.0).ok().and_then(|index| self.primary_turns.get(index)).map(|turn| turn.lock());
        change()
    }

    fn seen_flag(&self, ordinal: Ordinal) -> Option<&AtomicBool> {
        self.primary_seen.get(usize::try_from(ordinal.0).ok()?)
    }

    pub(super) fn saw_primary_start(&self, ordinal: Ordinal) -> bool {
        self.seen_flag(ordinal).is_some_and(|seen| seen.load(Ordering::Relaxed))
    }

    /// `retain` also gives the context.
    pub fn retain_primary(&self, ordinal: Ordinal, retain: impl FnOnce() -> (Code, Context)) -> Code {
        self.one_at_a_time(ordinal, || {
            if let Some(seen) = self.seen_flag(ordinal).filter(|seen| !seen.load(Ordering::Relaxed)) {
                seen.store(self.driver.primary_is_active(ordinal) == Ok(false), Ordering::Relaxed);
            }
            let (code, context) = retain();
            if let Some(device) = self.device_with_ordinal(ordinal).filter(|_| code.succeeded()) {
                device.lock().arena.note_context(context);
            }
            code
        })
    }

    /// For a reset, and for a release, which resets if it is the last.
    pub fn end_primary(&self, ordinal: Ordinal, always_resets: bool, call: impl FnOnce() -> Code) -> Code {
        self.one_at_a_time(ordinal, || {
            let context = self.is_in_use().then(|| self.driver.active_primary_context(ordinal)).flatten();
            let Some(context) = context else { return call() };
            let is_gone =
                |code: Code| (always_resets && code.succeeded()) || self.driver.primary_is_active(ordinal) == Ok(false);
            self.close_context(context, call, is_gone)
        })
    }

    /// For a reset of the current device that takes the driver's pools and its record of every mapping with it, and after which the
    /// device can be used at once. So vramp gives up its memory first.
    pub fn reset_device(&self, reset: impl FnOnce() -> Code) -> Code {
        let Some((context, device)) = self.current_device() else { return reset() };
        self.one_at_a_time(device.ordinal, || {
            let finish = || self.driver.synchronize().map_or_else(|error| error.code, |()| Code::SUCCESS);
            let _ = self.close_context(context, finish, |_| true);
            let mut pools = self
                .pool_devices
                .lock()
                .extract_if(|_, on| *on == Some(device.ordinal))
                .map(|(pool, _)| pool)
                .collect::<Vec<_>>();
            pools.extend(device.default_pool());
            pools.into_iter().for_each(|pool| device.lock().arena.forget_driver_pool(pool));
            let code = reset();
            let mut state = device.lock();
            state.arena.note_context(context);
            state.adopt_pools();
            code
        })
    }

    /// No lock is held during the call, since the libraries that the driver notifies free memory from inside it.
    fn close_context(&self, context: Context, call: impl FnOnce() -> Code, is_gone: impl FnOnce(Code) -> bool) -> Code {
        self.devices_in_use().for_each(|device| device.lock().arena.timeline.begin_closing(context));
        let (code, is_gone) = self.transfers.closing(|| {
            let code = call();
            let is_gone = is_gone(code);
            if is_gone {
                self.contexts.write().remove(&context);
                self.transfers.forget_context(context);
                self.created_contexts.lock().retain(|(created, _)| *created != context);
            }
            (code, is_gone)
        });
        for mut state in self.devices_in_use().map(|device| device.lock()) {
            state.arena.timeline.end_closing(context);
            if is_gone {
                state.forget_context(context);
            }
        }
        self.drop_captures(|capture| is_gone && capture.context == context);
        code
    }
}

impl Locked<'_> {
    fn forget_context(&mut self, context: Context) {
        let was_here = self.arena.forget_context(context);
        self.forget_peerings(context);
        if !was_here {
            return;
        }
        let dies =
            |source| matches!(source, Source::Plain(_, owner) | Source::Driver(_, Some(owner)) if owner == context);
        let doomed = self.allocations.iter().filter(|(_, allocation)| dies(allocation.source));
        for (address, allocation) in doomed.map(|(address, allocation)| (address, *allocation)).collect::<Vec<_>>() {
            self.allocations.remove(address);
            self.put(address, allocation, None, None, None);
        }
        let State { arena, plain, ordered, regions, models, sharing, .. } = &mut **self;
        models.iter_mut().for_each(|model| model.forget_context(context));
        sharing.close_imports_of(arena, context);
        plain.shed(arena, usize::MAX);
        if arena.any_context().is_none() {
            // Uploads that were queued may never have run.
            regions.invalidate();
            ordered.shed(arena, usize::MAX, None);
        }
        arena.release_pool();
    }
}
