//! Host memory and files to and from the device, by the fastest path that is open. See `docs/reference/transfers.md`.
//!
//! Any thread may call, whatever context is current. No call disturbs a capture.

mod descriptor;
mod file;
mod host_buffer;
mod locker;
mod locks;
mod own;
mod piece;
mod place;
mod pressure;
mod ring;
mod saved;
mod source;
mod staging;
mod uncached;
mod workers;

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use serde_json::json;

pub use host_buffer::HostBuffer;
pub use place::FilePlace;
pub use saved::{Saved, SavedPages};
pub use source::Source;

use crate::driver::{CaptureStatus, Context, Driver, HostBytes, Stream, StreamKey};
use crate::error::{ErrorKind, Result};
use crate::host_budget::HostBudget;
use crate::os::watch::Watcher;
use crate::sync::Mutex;
use crate::trace::Trace;
use file::{OpenFile, Version, file_error};
use locker::Locker;
use locks::{Demand, Locks};
use piece::{Content, Piece, Route};
use ring::SLOT_SIZE;
use source::Origin;
use staging::Staging;
use uncached::Uncached;
use workers::Workers;

/// More would only queue inside the driver.
const LOCKING_THREADS: usize = 2;

pub struct Transfers {
    driver: &'static Driver,
    locker: Arc<Locker>,
    lockers: Workers,
    staging: Staging,
    uncached: Mutex<Uncached>,
    pub trace: OnceLock<&'static Trace>,
    /// By name too, since a source fails once the name that it was opened under is gone.
    files: Mutex<FxHashMap<(PathBuf, Version), Weak<Origin>>>,
    watcher: Watcher,
}

impl Transfers {
    /// `lock_limit` gives the most bytes to page-lock in place. It is called once, when that is first wanted.
    pub fn new(driver: &'static Driver, host: &HostBudget, lock_limit: fn() -> usize) -> Self {
        Self {
            driver,
            locker: Arc::new(Locker::new(Locks::new(driver, host.clone(), lock_limit))),
            lockers: Workers::new("vramp-lock", LOCKING_THREADS),
            staging: Staging::new(driver, host.clone()),
            uncached: Mutex::default(),
            trace: OnceLock::new(),
            files: Mutex::default(),
            watcher: Watcher::default(),
        }
    }

    pub fn lock_limit(&self) -> usize {
        *self.locker.locks.limit
    }

    pub fn memory(&self, bytes: HostBytes) -> Source {
        Source::of_memory(&self.locker, Content::Memory(bytes))
    }

    /// Checks the range now. The sources of one path share its descriptor and mapping.
    pub fn file(&self, path: &Path, offset: u64, len: usize) -> Result<Source> {
        self.open(path).map_err(|error| file_error(path, offset, error))?.checked_slice(offset, len)
    }

    pub fn whole_file(&self, path: &Path) -> Result<Source> {
        self.open(path).map_err(|error| file_error(path, 0, error))
    }

    fn open(&self, path: &Path) -> std::io::Result<Source> {
        let version = Version::at(path)?;
        let key = (std::path::absolute(path)?, version);
        if let Some(origin) = self.files.lock().get(&key).and_then(Weak::upgrade) {
            return Ok(Source::whole(origin));
        }
        let file = OpenFile::open(path, &self.watcher)?;
        let (key, origin) = ((file.path.clone(), file.version), Origin::of_file(&self.locker, file));
        let mut files = self.files.lock();
        files.retain(|_, origin| origin.strong_count() > 0);
        files.insert(key, Arc::downgrade(&origin));
        Ok(Source::whole(origin))
    }

    /// Starts to page-lock the sources in the background, in this order. It is only a hint.
    pub fn prepare(&self, context: Context, sources: &[Source]) {
        let pieces = sources.iter().filter(|source| source.may_lock).flat_map(Source::pieces);
        let pieces = pieces.filter(|piece| !piece.is_file_on_first_reading());
        self.work_ahead(pieces, Demand { context, repeated: false }, Piece::lock);
    }

    fn work_ahead<'a>(&self, pieces: impl Iterator<Item = &'a Arc<Piece>>, demand: Demand, work: fn(&Piece, Demand)) {
        let mut previous = None;
        let distinct = pieces.filter(|piece| previous.replace(Arc::as_ptr(piece)) != Some(Arc::as_ptr(piece)));
        for piece in distinct.filter(|piece| piece.needs_locking(demand)).map(Arc::downgrade) {
            let Some(pool) = self.lockers.pool() else { return };
            let job = move || piece.upgrade().into_iter().for_each(|piece| work(&piece, demand));
            pool.spawn(self.locker.locks.while_alive(demand.context, job));
        }
    }

    /// Queues the copy on a stream that is not capturing. The source must live until the copy is done.
    ///
    /// `repeated` says that these bytes will be sent again and again, so that locking them pays. Bytes that are not
    /// locked are read before it returns, which may wait for the stream but never for other work.
    pub fn upload(&self, context: Context, stream: Stream, to: usize, from: &Source, repeated: bool) -> Result<()> {
        let address = |offset: usize| to + (offset - from.offsets.start);
        let demand = Demand { context, repeated };
        let locking_pays =
            |piece: &&Arc<Piece>| from.may_lock && (repeated || (from.is_file() && !piece.is_file_on_first_reading()));
        let read = |offset, buffer: &mut [u8]| from.read(offset, buffer);
        self.on_stream(context, stream, to, from.len(), |target| {
            from.check()?;
            // Other threads only read: the driver locks one range at a time, and queues no copy meanwhile.
            self.work_ahead(from.pieces().iter().skip(1).filter(locking_pays), demand, |piece, _| piece.populate());
            let mut was_read = false;
            for piece in from.pieces() {
                if locking_pays(&piece) {
                    piece.lock(demand);
                }
                for (offsets, route) in piece.routes(&from.offsets, demand) {
                    was_read |= matches!(route, Route::Staged);
                    match route {
                        Route::Direct(bytes, _locked) => {
                            self.driver.queue_upload(address(offsets.start), &bytes, stream)?
                        }
                        Route::Staged => {
                            self.reading_through_the_cache((from, piece), offsets.clone(), repeated, || {
                                piece.note_staged(offsets.len());
                                self.staging.upload(target, address(offsets.start), &read, offsets)
                            })?
                        }
                    }
                }
            }
            // A change made during the reading would have mixed old bytes with new.
            if was_read { from.check() } else { Ok(()) }
        })
    }

    /// Copies after the stream's earlier work, and returns when the bytes have arrived.
    pub fn download(&self, context: Context, stream: Stream, to: &mut [u8], from: usize) -> Result<()> {
        self.on_stream(context, stream, from, to.len(), |target| {
            let Range { start, end } = to.as_ptr_range();
            if !to.is_empty() && self.locker.locks.is_locked_by_program(&(start.addr()..end.addr())) {
                return Ok(self.driver.relaxed(|| self.driver.download_and_wait(to, from, stream))?);
            }
            let addresses = from..from + to.len();
            let sinks = to.chunks_mut(SLOT_SIZE).map(|part| {
                |bytes: &[u8]| {
                    part.copy_from_slice(bytes);
                    Ok(())
                }
            });
            self.staging.download(target, addresses, sinks)
        })
    }

    /// Like `download`. It creates the file if it must, and leaves the rest of it alone.
    pub fn download_to_file(
        &self,
        context: Context,
        stream: Stream,
        (path, offset): (&Path, u64),
        from: usize,
        len: usize,
    ) -> Result<()> {
        self.download_to(context, stream, || FilePlace::to_write_at(path, offset, len), from, len)
    }

    /// Whether the device holds these bytes after the stream's earlier work.
    pub fn compare(&self, context: Context, stream: Stream, address: usize, expected: &[u8]) -> Result<bool> {
        let differs = &AtomicBool::new(false);
        let parts = expected.chunks(SLOT_SIZE).take_while(|_| !differs.load(Ordering::Relaxed));
        let sinks = parts.map(|part| move |bytes: &[u8]| Ok(_ = differs.fetch_or(bytes != part, Ordering::Relaxed)));
        self.on_stream(context, stream, address, expected.len(), |target| {
            self.staging.download(target, address..address + expected.len(), sinks)
        })?;
        Ok(!differs.load(Ordering::Relaxed))
    }

    /// Frees the ring's slots, which waits for the whole device. During a capture they stay.
    pub fn release_staging(&self) {
        self.locker.locks.unless_capturing(|| self.staging.release());
    }

    /// Makes the checks that every transfer of `len` bytes at a device address needs, and runs it in its context.
    fn on_stream(
        &self,
        context: Context,
        stream: Stream,
        address: usize,
        len: usize,
        transfer: impl FnOnce(StreamKey) -> Result<()>,
    ) -> Result<()> {
        if address.checked_add(len).is_none() || (address == 0 && len > 0) {
            return Err(ErrorKind::InvalidArgument.because(format!("{len} bytes at {address:#x} is not device memory")));
        }
        let start = self.trace.get().map(|trace| (trace, Instant::now()));
        let transfer = |target| {
            transfer(target).inspect(|()| {
                start
                    .into_iter()
                    .for_each(|(trace, start)| trace.span("transfer", "copy", start, json!({"bytes": len})));
            })
        };
        // A CUDA graph would replay the copy from slots and mappings that have long held something else.
        self.driver.within(context, || {
            Ok(if self.driver.capture_status(stream) != CaptureStatus::None {
                Err(ErrorKind::Unsupported.because("a transfer cannot be queued on a stream that is being captured"))
            } else {
                transfer(StreamKey::new(context, stream.or(Stream::LEGACY)))
            })
        })?
    }

    /// While any capture is open, dropped sources stay locked, since unlocking would destroy it.
    pub fn set_capturing(&self, is_capturing: bool) {
        self.locker.locks.set_capturing(is_capturing);
    }

    /// Call after `set_capturing` and before the capture begins.
    pub fn wait_for_unlocks(&self, patience: Duration) {
        self.locker.locks.wait_for_unlocks(patience);
    }

    /// Unlocks what was dropped during captures, if they have all ended. That waits for the device.
    pub fn unlock_deferred(&self) {
        self.locker.locks.unlock_deferred();
    }

    /// Runs a call that may destroy a context, with no locking or unlocking under way on other threads.
    pub fn closing<T>(&self, close: impl FnOnce() -> T) -> T {
        self.locker.locks.begin_closing();
        let outcome = close();
        self.locker.locks.end_closing();
        outcome
    }

    /// Call once a context is gone. Its registrations, slots and events died with it.
    pub fn forget_context(&self, context: Context) {
        self.locker.locks.forget_context(context);
        self.staging.forget_context(context);
    }
}
