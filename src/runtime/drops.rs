//! Telling the program which regions and models have lost weights.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::{Mutex, RwLock};

use super::device::Device;
use super::reclaim::in_callback;
use super::{ModelHandle, RegionHandle, Runtime};
use crate::error::{ErrorKind, Result};
use crate::sync;

const MOST_LISTENERS: usize = 1024;
const LONGEST_WAIT_FOR_LISTENER: Duration = Duration::from_secs(30);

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

#[derive(Default)]
pub(super) struct Listeners {
    all: Mutex<Vec<Arc<Listener>>>,
    are_any: AtomicBool,
}

impl Runtime {
    /// It hears of later drops only.
    pub fn add_listener(&self, callback: Callback) -> Result<ListenerHandle> {
        self.report_now();
        let (mut all, handle) = (self.listeners.all.lock(), self.new_host_handle());
        if all.len() >= MOST_LISTENERS {
            return Err(ErrorKind::LimitExceeded.because(format!("there may be {MOST_LISTENERS} listeners at most")));
        }
        all.push(Arc::new(Listener { handle, callback, is_removed: AtomicBool::new(false), calls: RwLock::new(()) }));
        self.listeners.are_any.store(true, Ordering::Relaxed);
        Ok(ListenerHandle(handle))
    }

    /// Waits for its calls on other threads, unless this thread is in a listener itself.
    pub fn remove_listener(&self, handle: ListenerHandle) -> Result<()> {
        let mut all = self.listeners.all.lock();
        let removed = all.extract_if(.., |listener| listener.handle == handle.0).next();
        self.listeners.are_any.store(!all.is_empty(), Ordering::Relaxed);
        drop(all);
        let listener = removed.ok_or_else(|| ErrorKind::InvalidHandle.because("the handle is not a live listener"))?;
        listener.is_removed.store(true, Ordering::SeqCst);
        if !IS_REPORTING.with(Cell::get) && listener.calls.try_write_for(LONGEST_WAIT_FOR_LISTENER).is_none() {
            return Err(ErrorKind::Timeout.because("the listener is removed, but is still running on another thread"));
        }
        Ok(())
    }

    /// Call with no lock held, and never from a hook, whose caller may hold one.
    #[inline]
    pub fn report_drops(&self) {
        if self.listeners.are_any.load(Ordering::Relaxed) {
            self.report_now();
        }
    }

    #[cold]
    fn report_now(&self) {
        if in_callback() || IS_REPORTING.with(Cell::get) {
            return;
        }
        let mut batch = Vec::new();
        for mut state in self.devices_in_use().map(Device::lock) {
            batch.extend(state.regions.dropped.drain().map(|(id, bytes)| Dropped::Region(RegionHandle(id), bytes)));
            batch.extend(state.models.dropped.drain().map(|(id, bytes)| Dropped::Model(ModelHandle(id), bytes)));
        }
        if batch.is_empty() {
            return;
        }
        IS_REPORTING.with(|flag| flag.set(true));
        let listeners = self.listeners.all.lock().clone();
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
