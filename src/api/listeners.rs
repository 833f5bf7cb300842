//! Telling the program which regions and models have lost weights.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::{Mutex, RwLock};

use super::planning::ModelHandle;
use super::regions::RegionHandle;
use crate::device::Devices;
use crate::error::{ErrorKind, Result};
use crate::residency::{Home, LONG_WAIT, in_callback};
use crate::sync;

const MOST_LISTENERS: usize = 1024;

sync::per_thread!(static IS_REPORTING: Cell<bool> = const { Cell::new(false) });

/// What has lost weights, and how many bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dropped {
    Region(RegionHandle, usize),
    Model(ModelHandle, usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ListenerHandle(pub u64);

type Callback = Box<dyn Fn(&[Dropped]) + Send + Sync>;

struct Listener {
    handle: u64,
    callback: Callback,
    is_removed: AtomicBool,
    /// Shared by its calls, so that removing it can wait for them. It never keeps a call waiting.
    calls: RwLock<()>,
}

pub struct Listeners {
    devices: Arc<Devices>,
    all: Mutex<Vec<Arc<Listener>>>,
    are_any: AtomicBool,
}

impl Listeners {
    pub fn new(devices: &Arc<Devices>) -> Self {
        Self { devices: devices.clone(), all: Default::default(), are_any: Default::default() }
    }

    /// It hears of later drops only.
    pub fn add(&self, callback: Callback) -> Result<ListenerHandle> {
        self.report_now();
        let (mut all, handle) = (self.all.lock(), self.devices.new_host_handle());
        if all.len() >= MOST_LISTENERS {
            return Err(ErrorKind::LimitExceeded.because(format!("there may be {MOST_LISTENERS} listeners at most")));
        }
        all.push(Arc::new(Listener { handle, callback, is_removed: AtomicBool::new(false), calls: RwLock::new(()) }));
        self.are_any.store(true, Ordering::Relaxed);
        Ok(ListenerHandle(handle))
    }

    /// Waits for its calls on other threads, unless this thread is in a listener itself.
    pub fn remove(&self, handle: ListenerHandle) -> Result<()> {
        let mut all = self.all.lock();
        let removed = all.extract_if(.., |listener| listener.handle == handle.0).next();
        self.are_any.store(!all.is_empty(), Ordering::Relaxed);
        drop(all);
        let listener = removed.ok_or_else(|| ErrorKind::InvalidHandle.because("the handle is not a live listener"))?;
        listener.is_removed.store(true, Ordering::SeqCst);
        if !IS_REPORTING.with(Cell::get) && listener.calls.try_write_for(LONG_WAIT).is_none() {
            return Err(ErrorKind::Timeout.because("the listener is removed, but is still running on another thread"));
        }
        Ok(())
    }

    /// Call with no lock held, and never from a hook, whose caller may hold one.
    #[inline]
    pub fn report(&self) {
        if self.are_any.load(Ordering::Relaxed) {
            self.report_now();
        }
    }

    #[cold]
    fn report_now(&self) {
        if in_callback() || IS_REPORTING.with(Cell::get) {
            return;
        }
        let mut batch = Vec::new();
        for mut state in self.devices.locked() {
            let owners = &mut state.residency.owners;
            batch.extend(owners.take_losses().into_iter().map(|(id, bytes)| match owners[id].home {
                Home::Source => Dropped::Model(ModelHandle(id), bytes),
                _ => Dropped::Region(RegionHandle(id), bytes),
            }));
        }
        if batch.is_empty() {
            return;
        }
        IS_REPORTING.with(|flag| flag.set(true));
        let listeners = self.all.lock().clone();
        for listener in listeners {
            if let Some(_call) = listener.calls.try_read()
                && !listener.is_removed.load(Ordering::SeqCst)
            {
                (listener.callback)(&batch);
            }
        }
        IS_REPORTING.with(|flag| flag.set(false));
    }
}
