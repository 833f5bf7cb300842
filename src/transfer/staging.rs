//! Copies through the ring, or through pageable memory when no slot can be had.
//!
//! Workers move bytes on the host. The caller makes every driver call, since a per-thread stream is its alone.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::mpsc::{self, Receiver};

use rayon_core::Scope;

use super::ring::{Ring, SLOT_SIZE, Slot};
use super::workers::Workers;
use crate::driver::{Context, Driver, StreamKey};
use crate::error::{ErrorKind, Result};
use crate::host_budget::HostBudget;

/// How many slots one transfer fills or empties at a time.
const MOST_AT_ONCE: usize = 14;

/// Fills a buffer from an offset.
type Reader<'a> = dyn Fn(usize, &mut [u8]) -> Result<()> + Sync + 'a;

/// A slot that a worker is filling or emptying.
struct Job(Receiver<(Slot, Result<()>)>);

impl Job {
    /// With no scope, the work is done at once.
    fn start<'a>(
        scope: Option<&Scope<'a>>,
        mut slot: Slot,
        work: impl FnOnce(&mut [u8]) -> Result<()> + Send + 'a,
    ) -> Self {
        let (sender, receiver) = mpsc::sync_channel(1);
        let run = move || {
            let outcome = work(slot.buffer.bytes());
            let _ = sender.send((slot, outcome));
        };
        match scope {
            Some(scope) => scope.spawn(|_| run()),
            None => run(),
        }
        Self(receiver)
    }

    fn finish(self) -> Result<(Slot, Result<()>)> {
        self.0.recv().map_err(|_| ErrorKind::Internal.because("internal error: a transfer's thread panicked"))
    }
}

/// Splits a range into what slots can hold.
pub fn chunks(range: Range<usize>) -> impl ExactSizeIterator<Item = Range<usize>> {
    range.clone().step_by(SLOT_SIZE).map(move |start| start..range.end.min(start + SLOT_SIZE))
}

pub struct Staging {
    driver: &'static Driver,
    ring: Ring,
    pub workers: Workers,
}

impl Staging {
    pub fn new(driver: &'static Driver, host: HostBudget) -> Self {
        Self { driver, ring: Ring::new(driver, host), workers: Workers::new("vramp-copy", MOST_AT_ONCE) }
    }

    /// Gives `work` the workers, unless there is too little to share out.
    fn with_workers<'a>(&self, chunks: usize, work: impl FnOnce(Option<&Scope<'a>>) -> Result<()>) -> Result<()> {
        let run = || match (chunks > 1).then(|| self.workers.pool()).flatten() {
            Some(pool) => pool.in_place_scope(|scope| work(Some(scope))),
            None => work(None),
        };
        self.driver.relaxed(|| Ok(run()))?
    }

    /// Only a transfer that holds no slot waits for one.
    fn next_slot(&self, target: StreamKey, held: usize) -> Result<Option<Slot>> {
        Ok(match held {
            0 => self.ring.take(target)?,
            1..MOST_AT_ONCE => self.ring.try_take(target),
            _ => None,
        })
    }

    /// Returns when the bytes at these offsets have been read, and their copies queued.
    pub fn upload(&self, target: StreamKey, to: usize, read: &Reader, offsets: Range<usize>) -> Result<()> {
        let address = |chunk: &Range<usize>| to + (chunk.start - offsets.start);
        let send = |(chunk, job): (Range<usize>, Job)| {
            let (slot, outcome) = job.finish()?;
            if outcome.is_err() {
                self.ring.put_idle(target, slot);
                return outcome;
            }
            let slot = self.ring.start(target, slot, |buffer| {
                self.driver.queue_upload(address(&chunk), &buffer.range().slice(0..chunk.len()), target.stream)
            })?;
            self.ring.put_queued(target, slot);
            Ok(())
        };
        self.with_workers(chunks(offsets.clone()).len(), |scope| {
            let mut filling = VecDeque::new();
            let outcome = chunks(offsets.clone()).try_for_each(|chunk| {
                let Range { start, end } = chunk;
                loop {
                    if let Some(slot) = self.next_slot(target, filling.len())? {
                        let job = Job::start(scope, slot, move |bytes| read(start, &mut bytes[..end - start]));
                        filling.push_back((chunk, job));
                        return Ok(());
                    }
                    let Some(oldest) = filling.pop_front() else {
                        let mut bytes = vec![0; chunk.len()];
                        read(start, &mut bytes)?;
                        return Ok(self.driver.queue_pageable_upload(address(&chunk), &bytes, target.stream)?);
                    };
                    send(oldest)?;
                }
            });
            // Even after a failure, since that is how the slots go back.
            filling.into_iter().map(send).fold(outcome, Result::and)
        })
    }

    /// Returns when each of the `chunks` of the device range has been given to the sink that stands for it.
    pub fn download<'a, Sink>(
        &self,
        target: StreamKey,
        from: Range<usize>,
        sinks: impl Iterator<Item = Sink>,
    ) -> Result<()>
    where
        Sink: FnOnce(&[u8]) -> Result<()> + Send + 'a,
    {
        let put_back = |job: Job| {
            let (slot, outcome) = job.finish()?;
            self.ring.put_idle(target, slot);
            outcome
        };
        self.with_workers(chunks(from.clone()).len(), |scope| {
            let mut emptying = VecDeque::new();
            let outcome = chunks(from).zip(sinks).try_for_each(|(chunk, sink)| {
                let (address, len) = (chunk.start, chunk.len());
                loop {
                    if let Some(slot) = self.next_slot(target, emptying.len())? {
                        let copy = |buffer: &mut _| self.driver.queue_download(buffer, address, len, target.stream);
                        let slot = self.ring.wait_for(target, self.ring.start(target, slot, copy)?)?;
                        emptying.push_back(Job::start(scope, slot, move |bytes| sink(&bytes[..len])));
                        return Ok(());
                    }
                    let Some(oldest) = emptying.pop_front() else {
                        let mut bytes = vec![0; len];
                        self.driver.download_and_wait(&mut bytes, address, target.stream)?;
                        return sink(&bytes);
                    };
                    put_back(oldest)?;
                }
            });
            emptying.into_iter().map(put_back).fold(outcome, Result::and)
        })
    }

    pub fn release(&self) {
        self.ring.release();
    }

    pub fn forget_context(&self, context: Context) {
        self.ring.forget_context(context);
    }
}
