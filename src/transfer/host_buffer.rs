//! Host memory that grows at a fixed address, for a program that keeps its own page-locked copies.

use std::ops::Range;

use super::Transfers;
use crate::driver::{Context, HostRange, SharedMemory};
use crate::error::{Error, ErrorKind, Result};
use crate::host_budget::{HostBudget, HostCharge, HostUse};
use crate::os::memory::page_size;
use crate::size::{Bytes, MIB};

/// What one thread touches at a time.
const GROWTH_PIECE: usize = 4 * MIB;

pub struct HostBuffer {
    memory: SharedMemory,
    capacity: usize,
    pub size: usize,
    charge: HostCharge,
    /// How far past its size it is kept touched, and where that has got to.
    prewarm: usize,
    touched: usize,
    /// The parts locked through this buffer, which must not outlive their pages.
    locked: Vec<(Range<usize>, Context)>,
}

impl HostBuffer {
    pub fn new(host: &HostBudget, capacity: usize, prewarm: usize) -> Result<Self> {
        let memory = reserve(capacity)?;
        let charge = host.charge(0, HostUse::Private)?;
        Ok(Self { memory, capacity, size: 0, charge, prewarm, touched: 0, locked: Vec::new() })
    }

    pub fn base(&self) -> usize {
        self.memory.range().addresses().start
    }

    /// Gives back the pages past a size, but for those under a locked part: the device would go on using them.
    fn discard_past(&self, size: usize) -> std::io::Result<()> {
        let end = self.locked.iter().map(|(part, _)| part.end).fold(size, usize::max);
        self.memory.discard_from(end.next_multiple_of(page_size()))
    }

    fn part(&self, offset: usize, len: usize) -> Result<HostRange> {
        let outside = || format!("{len} bytes at offset {offset} is not a range within the buffer's {}", self.size);
        let end = offset.checked_add(len).filter(|end| len > 0 && *end <= self.size);
        end.map(|end| self.memory.range().slice(offset..end))
            .ok_or_else(|| ErrorKind::InvalidArgument.because(outside()))
    }
}

pub(super) fn reserve(capacity: usize) -> Result<SharedMemory> {
    SharedMemory::reserve(capacity).map_err(|error| {
        ErrorKind::OutOfAddresses.because(format!("cannot reserve {} of host addresses: {error}", Bytes(capacity)))
    })
}

pub(super) fn no_host_memory(error: std::io::Error) -> Error {
    ErrorKind::OutOfHostMemory.because(format!("the system has no more host memory: {error}"))
}

fn pieces(offsets: Range<usize>) -> impl ExactSizeIterator<Item = Range<usize>> {
    offsets.clone().step_by(GROWTH_PIECE).map(move |start| start..offsets.end.min(start + GROWTH_PIECE))
}

impl Transfers {
    /// Growth gets its memory before this returns. Parts that begin past a smaller size are unlocked.
    pub fn resize(&self, buffer: &mut HostBuffer, size: usize) -> Result<()> {
        if size > buffer.capacity {
            let message = format!("{size} bytes is past the buffer's capacity of {}", buffer.capacity);
            return Err(ErrorKind::InvalidArgument.because(message));
        }
        buffer.charge.resize(size)?;
        let resized = if size > buffer.size { self.grow(buffer, size) } else { self.shrink(buffer, size) };
        resized.inspect_err(|_| _ = buffer.charge.resize(buffer.size))?;
        buffer.size = size;
        Ok(())
    }

    fn grow(&self, buffer: &mut HostBuffer, size: usize) -> Result<()> {
        let memory = &buffer.memory;
        self.share_out(pieces(buffer.size..size).map(|piece| move || memory.populate(piece).map_err(no_host_memory)))
            .inspect_err(|_| _ = buffer.discard_past(buffer.size))?;
        let ahead = buffer.touched.max(size)..size.saturating_add(buffer.prewarm).min(buffer.capacity);
        buffer.touched = buffer.touched.max(ahead.end);
        for piece in pieces(ahead) {
            let (Some(pool), memory) = (self.lockers.pool(), memory.clone()) else { break };
            pool.spawn(move || _ = memory.populate(piece));
        }
        Ok(())
    }

    fn shrink(&self, buffer: &mut HostBuffer, size: usize) -> Result<()> {
        for (part, context) in buffer.locked.clone().into_iter().filter(|(part, _)| part.start >= size) {
            // The program may have unlocked it itself, or ended the context.
            let _ = self.unlock_part(buffer, context, part.start);
        }
        buffer.locked.retain(|(part, _)| part.start < size);
        buffer.touched = size;
        let discarded = buffer.discard_past(size);
        discarded.map_err(|error| ErrorKind::Internal.because(format!("cannot give host memory back: {error}")))
    }

    pub fn lock_part(&self, buffer: &mut HostBuffer, context: Context, offset: usize, len: usize) -> Result<()> {
        let (driver, part) = (self.driver, buffer.part(offset, len)?);
        driver.within(context, || driver.relaxed(|| driver.register(&part, false)))?;
        buffer.locked.push((offset..offset + len, context));
        Ok(())
    }

    /// Undoes the registration that begins at `offset`, whoever made it. That waits for the whole device.
    pub fn unlock_part(&self, buffer: &mut HostBuffer, context: Context, offset: usize) -> Result<()> {
        let (driver, start) = (self.driver, buffer.part(offset, 1)?);
        driver.within(context, || driver.relaxed(|| driver.unregister(&start)))?;
        buffer.locked.retain(|(part, _)| part.start != offset);
        Ok(())
    }

    /// Whether one registration covers the range, whoever made it.
    pub fn is_part_locked(&self, buffer: &HostBuffer, offset: usize, len: usize) -> Result<bool> {
        Ok(self.driver.is_page_locked(&buffer.part(offset, len)?.addresses()))
    }
}
