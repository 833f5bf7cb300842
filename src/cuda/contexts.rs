//! The start of a context, and its end, which takes its plain memory, streams and events with it.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use super::driver_room::with_room_for_context;
use super::pools::Pools;
use crate::device::Devices;
use crate::driver::{Code, Context, GreenContext, Ordinal, twice};
use crate::residency::{MOST_DEVICES, State};
use crate::sync::ReentrantMutex;

pub struct Contexts {
    devices: Arc<Devices>,
    destruction_turn: ReentrantMutex<()>,
    primary_turns: [ReentrantMutex<()>; MOST_DEVICES],
}

impl Contexts {
    pub fn new(devices: &Arc<Devices>) -> Self {
        let primary_turns = [const { ReentrantMutex::new(()) }; MOST_DEVICES];
        Self { devices: devices.clone(), destruction_turn: ReentrantMutex::new(()), primary_turns }
    }

    fn follows_contexts(&self) -> bool {
        self.devices.is_in_use() || self.devices.gate.is_installed()
    }

    pub fn destroy(&self, context: Context, destroy: impl FnOnce() -> Code) -> Code {
        let _turn = self.destruction_turn.lock();
        self.close_context(context, destroy, Code::succeeded)
    }

    /// The context must be current, and stays so unless that was its last user.
    pub fn detach(&self, context: Context, detach: impl FnOnce() -> Code) -> Code {
        let _turn = self.destruction_turn.lock();
        self.close_context(context, detach, |code| {
            code.succeeded() && self.devices.driver.current_context() != Some(context)
        })
    }

    /// Its memory is the primary context's, and goes only if this was the last user of that.
    pub fn destroy_green(&self, green: GreenContext, destroy: impl FnOnce() -> Code) -> Code {
        let driver = self.devices.driver;
        let find =
            || driver.context_of_green(green).and_then(|it| Ok((it, driver.within(it, || driver.current_device())?)));
        let Some((context, ordinal)) = self.follows_contexts().then(|| twice(find).ok()).flatten() else {
            return destroy();
        };
        // Nothing promises that the driver waits, and afterwards the work of its streams can no longer be asked about.
        let finish = || driver.within(context, || driver.relaxed(|| driver.synchronize()));
        let is_known = self.devices.contexts.find(context).is_some();
        let _ = is_known.then(|| twice(finish));
        self.end_primary(ordinal, false, || self.destroy(context, destroy))
    }

    /// `create` also gives the context. Its handle may be that of one whose end is not on the books yet.
    pub fn create(&self, ordinal: Ordinal, create: impl Fn() -> (Code, Context)) -> Code {
        let (code, context) = with_room_for_context(&self.devices, ordinal, create);
        if code.succeeded() {
            let _turn = self.destruction_turn.lock();
            // Held so that a device that is being set up cannot miss it.
            let _settings = self.devices.settings.lock();
            self.devices.contexts.note_created(context, ordinal);
            self.devices.gate.note_context(context, true);
            self.devices
                .with_ordinal(ordinal)
                .into_iter()
                .for_each(|device| device.lock().residency.timeline.note_context(context));
        }
        code
    }

    /// A primary context comes back under the same handle, so that must wait until its old life is off the books.
    fn one_at_a_time(&self, ordinal: Ordinal, change: impl FnOnce() -> Code) -> Code {
        let _turn =
            usize::try_from(ordinal.0).ok().and_then(|index| self.primary_turns.get(index)).map(|turn| turn.lock());
        change()
    }

    /// `retain` also gives the context.
    pub fn retain_primary(&self, ordinal: Ordinal, retain: impl Fn() -> (Code, Context)) -> Code {
        self.one_at_a_time(ordinal, || {
            let known = &self.devices.contexts;
            if !known.saw_primary_start(ordinal) && self.devices.driver.primary_is_active(ordinal) == Ok(false) {
                known.note_primary_start(ordinal);
            }
            let (code, context) = with_room_for_context(&self.devices, ordinal, retain);
            if code.succeeded() {
                self.devices.gate.note_context(context, true);
            }
            if let Some(device) = self.devices.with_ordinal(ordinal).filter(|_| code.succeeded()) {
                device.lock().residency.timeline.note_context(context);
            }
            code
        })
    }

    /// For a reset, and for a release, which resets if it is the last.
    pub fn end_primary(&self, ordinal: Ordinal, always_resets: bool, call: impl FnOnce() -> Code) -> Code {
        self.one_at_a_time(ordinal, || {
            let context =
                self.follows_contexts().then(|| self.devices.driver.active_primary_context(ordinal)).flatten();
            let Some(context) = context else { return call() };
            let is_gone = |code: Code| {
                (always_resets && code.succeeded()) || self.devices.driver.primary_is_active(ordinal) == Ok(false)
            };
            self.close_context(context, call, is_gone)
        })
    }

    /// For a reset of the current device that takes the driver's pools and its record of every mapping with it,
    /// and after which the device can be used at once. So vramp gives up its memory first.
    pub fn reset_device(&self, pools: &Pools, reset: impl FnOnce() -> Code) -> Code {
        let Some((context, device)) = self.devices.current() else { return reset() };
        self.one_at_a_time(device.profile.ordinal, || {
            let finish = || self.devices.driver.synchronize().map_or_else(|error| error.code, |()| Code::SUCCESS);
            let _ = self.close_context(context, finish, |_| true);
            pools.forget_all_on(&mut device.lock());
            let code = reset();
            let State { residency, clients } = &mut *device.lock();
            residency.timeline.note_context(context);
            clients.adopt_pools(residency);
            code
        })
    }

    /// No lock is held during the call, since the libraries that the driver notifies free memory from inside it.
    fn close_context(&self, context: Context, call: impl FnOnce() -> Code, is_gone: impl FnOnce(Code) -> bool) -> Code {
        // Some pages outlive their context, and could not be woken without one.
        let is_exiting = self.devices.is_exiting.load(Ordering::SeqCst);
        let _pass =
            (!is_exiting).then(|| self.devices.pass().ok()).flatten().unwrap_or_else(|| self.devices.gate.pass());
        for mut state in self.devices.locked() {
            state.residency.timeline.begin_closing(context);
            state.wait_until(Duration::MAX, |state| !state.residency.timeline.is_draining(context));
            state.await_copies();
        }
        let (code, is_gone) = self.devices.host.transfers.closing(|| {
            let code = call();
            let is_gone = is_gone(code);
            if is_gone {
                self.devices.contexts.forget(context);
                self.devices.gate.note_context(context, false);
                self.devices.host.transfers.forget_context(context);
            }
            (code, is_gone)
        });
        for mut state in self.devices.locked() {
            state.residency.timeline.end_closing(context);
            if is_gone {
                let State { residency, clients } = &mut *state;
                clients.forget_context(residency, context);
            }
        }
        self.devices.drop_captures(|capture| is_gone && capture.key.context == context);
        code
    }
}
