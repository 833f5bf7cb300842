//! The process's devices, each set up at its first use, and what they share.

use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Once, OnceLock};

use super::captures::OpenCapture;
use super::contexts::KnownContexts;
use super::setup::Device;
use super::tables::Locked;
use crate::arena::Arena;
use crate::control::Card;
use crate::driver::{Context, Driver, DriverResult, MemoryInfo, Ordinal, twice};
use crate::error::{ErrorKind, Result};
use crate::gate::Gate;
use crate::os;
use crate::residency::{HostStore, MOST_DEVICES, Residency, State};
use crate::settings::{MAX_LOCKED, Mode, Settings};
use crate::sync::Mutex;
use crate::trace::Trace;
use crate::turns::Seat;

pub struct Devices {
    pub driver: &'static Driver,
    pub host: Arc<HostStore>,
    pub gate: Arc<Gate>,
    /// Held while a device is set up, so that a change cannot miss it.
    pub settings: Mutex<Settings>,
    pub contexts: KnownContexts,
    /// The process has begun to end, and the driver may shut down at any moment.
    pub is_exiting: AtomicBool,
    slots: [OnceLock<Box<Device>>; MOST_DEVICES],
    /// Only if the program takes turns. A seat may be needed before its device has a context.
    seats: Option<[OnceLock<Arc<Seat>>; MOST_DEVICES]>,
    /// One more than the highest ordinal in use.
    end: AtomicUsize,
    /// The process can see more than one, whether or not it has allocated on them.
    are_several: AtomicBool,
    captures: Mutex<Vec<OpenCapture>>,
    trace: OnceLock<Option<&'static Trace>>,
    handles: AtomicU64,
    start_watch: fn(),
    watch_started: Once,
}

/// A limit on what is locked in place, within the host budget.
fn lock_limit() -> usize {
    let chosen = Settings::with_only(&MAX_LOCKED).ok().and_then(|settings| settings.max_locked);
    chosen.map_or(usize::MAX, |size| size.of(os::host_memory::Reading::now().room().min(1 << 60)))
}

/// HIP has no host pages, so nothing of its could move.
pub fn needs_gate(settings: &Settings, driver: &Driver) -> bool {
    settings.spills() && settings.mode == Mode::Arena && !driver.quirks().lacks_host_pages
}

impl Devices {
    /// `start_watch` is called when the first device is set up, unless the settings turn the watch off.
    pub fn new(driver: &'static Driver, settings: Settings, start_watch: fn()) -> Self {
        os::host_memory::read_environment();
        let host = Arc::new(HostStore::new(driver, lock_limit));
        settings.max_host.into_iter().for_each(|limit| host.budget.set_limit(limit));
        Self {
            driver,
            host,
            gate: Arc::new(Gate::new(needs_gate(&settings, driver))),
            seats: (settings.share && needs_gate(&settings, driver)).then_some([const { OnceLock::new() }; _]),
            settings: Mutex::new(settings),
            contexts: KnownContexts::default(),
            is_exiting: AtomicBool::new(false),
            slots: [const { OnceLock::new() }; MOST_DEVICES],
            end: AtomicUsize::new(0),
            are_several: AtomicBool::new(false),
            captures: Mutex::default(),
            trace: OnceLock::new(),
            handles: AtomicU64::new(1),
            start_watch,
            watch_started: Once::new(),
        }
    }

    /// An empty list for a forked child, where none of this one's memory exists and its locks may be held for ever.
    pub fn for_child(&self) -> Self {
        let settings = self.settings.try_lock().map_or_else(Settings::from_environment, |settings| settings.clone());
        let handles = AtomicU64::new(self.handles.load(Ordering::Relaxed));
        Self { handles, ..Self::new(self.driver, settings, self.start_watch) }
    }

    pub fn in_use(&self) -> impl Iterator<Item = &Device> {
        self.slots[..self.end.load(Ordering::Acquire)].iter().filter_map(|slot| slot.get().map(Box::as_ref))
    }

    /// Each in turn.
    pub fn locked(&self) -> impl Iterator<Item = Locked<'_>> {
        self.in_use().map(Device::lock)
    }

    /// Whether any device has been set up.
    pub fn is_in_use(&self) -> bool {
        self.in_use().next().is_some()
    }

    #[inline]
    pub fn are_several(&self) -> bool {
        self.are_several.load(Ordering::Relaxed)
    }

    #[inline]
    pub fn at(&self, index: usize) -> Option<&Device> {
        self.slots.get(index)?.get().map(Box::as_ref)
    }

    /// The device whose arena holds the address, locked.
    pub fn lock_owner(&self, address: usize) -> Option<Locked<'_>> {
        self.locked().find(|state| state.residency.arena.addresses.contains(address))
    }

    pub fn with_ordinal(&self, ordinal: Ordinal) -> Option<&Device> {
        self.at(usize::try_from(ordinal.0).ok()?)
    }

    /// It comes after the context that owns what is allocated now.
    pub fn current(&self) -> Option<(Context, &Device)> {
        // A call that is forwarded escapes the cap, so one failure is not taken as final.
        let find = || self.driver.current_context().and_then(|context| self.look_up(context).ok());
        find().or_else(find)
    }

    pub fn of_context(&self, context: Context) -> Result<&Device> {
        self.look_up(context).map(|(_, device)| device)
    }

    fn look_up(&self, context: Context) -> Result<(Context, &Device)> {
        if let Some(known) = self.contexts.find(context).and_then(|(index, owner)| Some((owner, self.at(index)?))) {
            return Ok(known);
        }
        let driver = self.driver;
        let describe = || -> DriverResult<_> { Ok((driver.current_device()?, driver.memory_info()?)) };
        let (ordinal, info) = driver.within(context, describe)?;
        let index = usize::try_from(ordinal.0).ok().filter(|index| *index < MOST_DEVICES);
        let index = index
            .ok_or_else(|| ErrorKind::LimitExceeded.because(format!("only {MOST_DEVICES} devices are managed")))?;

        let mut settings = self.settings.lock();
        settings.tell_of_mistakes(|| driver.device_count().ok());
        let device = self.slots[index].get_or_init(|| self.set_up((index, ordinal), context, info, &settings));
        self.are_several.fetch_or(driver.devices().count() != 1, Ordering::Relaxed);
        self.end.fetch_max(index + 1, Ordering::Release);
        let is_watched = (settings.watch || settings.share) && settings.mode != Mode::Off;
        drop(settings);
        if is_watched {
            self.start_watching();
        }
        if !self.captures.lock().is_empty() {
            self.change_captures(|_| {});
        }
        let owner = driver.owner_behind(context);
        [owner, context].into_iter().for_each(|context| device.lock().residency.timeline.note_context(context));
        self.contexts.note_used(context, index, owner);
        Ok((owner, device))
    }

    pub fn start_watching(&self) {
        self.watch_started.call_once(self.start_watch);
    }

    pub fn seat(&self, ordinal: Ordinal) -> Option<&Arc<Seat>> {
        let slot = self.seats.as_ref()?.get(usize::try_from(ordinal.0).ok()?)?;
        let card = twice(|| self.driver.uuid(ordinal)).ok()?;
        Some(slot.get_or_init(|| Arc::new(Seat::new(card))))
    }

    /// `None` if the program does not take turns. Otherwise its seat at the card, if it has one, and its device.
    pub fn at_card(&self, card: Card) -> Option<Option<(&Seat, Option<&Device>)>> {
        let mut seats = self.seats.as_ref()?.iter().enumerate();
        Some(seats.find_map(|(index, seat)| Some((&**seat.get().filter(|it| it.card == card)?, self.at(index)))))
    }

    fn set_up(
        &self,
        (index, ordinal): (usize, Ordinal),
        context: Context,
        info: MemoryInfo,
        settings: &Settings,
    ) -> Box<Device> {
        let arena = Arena::new(self.driver, ordinal, info, &self.host.budget);
        if arena.is_unified {
            self.host.budget.note_unified();
        }
        let mut residency = Residency::new(arena, context, self.host.clone(), self.gate.clone());
        residency.trace = self.begin_trace(settings);
        let device = Box::new(Device::new(residency, index, self.contexts.created_on(ordinal), settings));
        let mut state = device.lock();
        let State { residency, clients } = &mut *state;
        if !self.contexts.saw_primary_start(ordinal) {
            clients.peerings.adopt(residency, context, |accessor| !self.contexts.saw_primary_start(accessor));
        }
        match self.seat(ordinal).filter(|_| residency.paging.is_on) {
            Some(seat) => residency.take_seat(seat.clone()),
            None if settings.share => os::tell_user(format_args!(
                "--share has no effect on device {index}: it needs CUDA, the mode `arena`, and a GPU with memory of its own"
            )),
            None => {}
        }
        drop(state);
        device
    }

    /// The device that a caller names. The program must have a context there, since vramp makes none.
    pub fn numbered(&self, ordinal: Ordinal) -> Result<&Device> {
        if let Some(device) = self.with_ordinal(ordinal) {
            return Ok(device);
        }
        let no_context =
            || ErrorKind::NoContext.because(format!("device {} has no CUDA context yet; use it once first", ordinal.0));
        let count = self.driver.device_count().map_err(|_| no_context())?;
        if !usize::try_from(ordinal.0).is_ok_and(|index| index < count) {
            return Err(ErrorKind::InvalidArgument.because(format!("there is no device {}; {count} found", ordinal.0)));
        }
        let current = self.driver.current_context().filter(|_| self.driver.current_device() == Ok(ordinal));
        let any = current
            .or_else(|| self.driver.active_primary_context(ordinal))
            .or_else(|| self.contexts.created_on(ordinal).pop());
        self.of_context(any.ok_or_else(no_context)?)
    }

    /// A number that is never used again and that tells its device.
    pub fn new_handle(&self, device: &Device) -> u64 {
        self.new_host_handle() + device.profile.index as u64
    }

    /// For what belongs to no device. It still differs from every other handle.
    pub fn new_host_handle(&self) -> u64 {
        self.handles.fetch_add(1, Ordering::Relaxed) * MOST_DEVICES as u64
    }

    pub fn of_handle(&self, handle: u64) -> Result<&Device> {
        let device = usize::try_from(handle % MOST_DEVICES as u64).ok().and_then(|index| self.at(index));
        device.ok_or_else(|| ErrorKind::InvalidHandle.because("the handle was not made by vramp"))
    }

    /// It is begun at the first use of a GPU, so that other programs leave no file.
    fn begin_trace(&self, settings: &Settings) -> Option<&'static Trace> {
        *self.trace.get_or_init(|| {
            let path = settings.trace.0.as_ref()?;
            let complain =
                |error: &_| os::tell_user(format_args!("cannot write a trace to {}: {error}", path.display()));
            let trace = Trace::create(path).inspect_err(complain).ok()?;
            Some(*self.host.transfers.trace.get_or_init(|| Box::leak(Box::new(trace))))
        })
    }

    pub fn trace(&self) -> Option<&'static Trace> {
        *self.trace.get()?
    }

    /// Edits the list of open captures. A stream of any device can join one, so every device is told.
    pub fn change_captures(&self, change: impl FnOnce(&mut Vec<OpenCapture>)) {
        let mut captures = self.captures.lock();
        change(&mut captures);
        self.host.transfers.set_capturing(!captures.is_empty());
        for mut state in self.locked() {
            if !captures.is_empty() {
                // A CUDA graph would go on reading a weight after its lease had ended.
                let State { residency, clients } = &mut *state;
                clients.models.by_id.values_mut().for_each(|model| model.end_leases(residency));
            }
            state.residency.timeline.set_open_captures(captures.len());
            state.clients.blocks.captured_bytes *= usize::from(!captures.is_empty());
        }
        drop(captures);
        self.host.transfers.unlock_deferred();
    }

    /// Ends the captures that die with a stream or a context.
    pub fn drop_captures(&self, dies: impl Fn(&OpenCapture) -> bool) {
        if self.captures.lock().iter().any(&dies) {
            self.change_captures(|captures| captures.retain(|open| !dies(open)));
        }
    }

    /// Gives up what only makes things faster, until `wanted` more bytes fit. It may wait for the whole device.
    pub fn free_host_memory(&self, wanted: usize) {
        self.locked().for_each(|mut state| state.return_idle_host_memory());
        self.host.transfers.unlock_files(wanted);
    }
}
