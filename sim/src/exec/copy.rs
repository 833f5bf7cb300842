//! Memsets and copies, and which of them make the host wait.

use super::stream::DEFAULT_STREAM;
use crate::bytes::Span;
use crate::error::{INVALID_VALUE, OUT_OF_MEMORY, Result, ensure};
use crate::state::{Call, Id, Place, Sim, Work};

impl Sim {
    pub fn device_place(&mut self, address: usize, size: usize) -> Result<Place> {
        self.check_known(address, size).map(|()| Place::Device(address))
    }

    pub fn is_device_address(&self, address: usize) -> bool {
        let is_linear = self.linear.containing(address).is_some() && !self.linear.is_page_locked(address);
        is_linear || self.vmm.reservation_containing(address).is_some()
    }

    pub fn host_place(&mut self, address: usize, size: usize) -> Result<Place> {
        ensure(address != 0, INVALID_VALUE)?;
        if self.linear.is_page_locked(address) {
            self.check_known(address, size).map(|()| Place::PageLocked(address))
        } else {
            Ok(Place::Pageable(address))
        }
    }
}

/// Submits work and, unless it was captured, waits for it.
pub fn run_now(call: &mut Call, queue: Id, work: Work) -> Result {
    call.submit(queue, work)?;
    let tail = call.tail(queue).filter(|_| call.queues[&queue].capture.is_none());
    call.finish(tail.as_slice())
}

fn fill(call: &mut Call, to: usize, size: usize, pattern: [u8; 4], stream: Option<Id>) -> Result {
    let queue = call.queue_of(stream.unwrap_or(DEFAULT_STREAM))?;
    if size == 0 {
        return Ok(());
    }
    call.check_known(to, size)?;
    let work = Work::Fill { to, size, pattern };
    // Even the plain memsets return early, unless the host could see their target.
    if stream.is_none() && call.linear.is_page_locked(to) {
        run_now(call, queue, work)
    } else {
        call.submit(queue, work)
    }
}

fn size_of_words(address: usize, count: usize) -> Result<usize> {
    count.checked_mul(4).filter(|_| address.is_multiple_of(4)).ok_or(INVALID_VALUE)
}

pub fn fill_bytes(call: &mut Call, to: usize, value: u8, count: usize) -> Result {
    fill(call, to, count, [value; 4], None)
}

pub fn fill_words(call: &mut Call, to: usize, value: u32, count: usize) -> Result {
    fill(call, to, size_of_words(to, count)?, value.to_ne_bytes(), None)
}

pub fn fill_bytes_in_stream(call: &mut Call, to: usize, value: u8, count: usize, stream: Id) -> Result {
    fill(call, to, count, [value; 4], Some(stream))
}

pub fn fill_words_in_stream(call: &mut Call, to: usize, value: u32, count: usize, stream: Id) -> Result {
    fill(call, to, size_of_words(to, count)?, value.to_ne_bytes(), Some(stream))
}

pub fn upload(call: &mut Call, to: usize, from: usize, size: usize) -> Result {
    let queue = call.queue_of(DEFAULT_STREAM)?;
    if size == 0 {
        return Ok(());
    }
    let work = Work::Copy { to: call.device_place(to, size)?, from: call.host_place(from, size)?, size };
    call.refuse_if_stream_captures(queue)?;
    run_now(call, queue, work)
}

pub fn download(call: &mut Call, to: usize, from: usize, size: usize) -> Result {
    let queue = call.queue_of(DEFAULT_STREAM)?;
    if size == 0 {
        return Ok(());
    }
    let work = Work::Copy { to: call.host_place(to, size)?, from: call.device_place(from, size)?, size };
    call.refuse_if_stream_captures(queue)?;
    run_now(call, queue, work)
}

pub fn on_device(call: &mut Call, to: usize, from: usize, size: usize) -> Result {
    on_device_in_stream(call, to, from, size, DEFAULT_STREAM)?;
    if call.syncs_memops()? { super::stream::synchronize(call, DEFAULT_STREAM) } else { Ok(()) }
}

pub fn upload_in_stream(call: &mut Call, to: usize, from: usize, size: usize, stream: Id) -> Result {
    let queue = call.queue_of(stream)?;
    if size == 0 {
        return Ok(());
    }
    let work = match (call.device_place(to, size)?, call.host_place(from, size)?) {
        // The caller may reuse pageable memory as soon as the call returns.
        (_, Place::Pageable(_)) if call.queues[&queue].capture.is_none() => {
            Work::Staged { to, bytes: stage(from, size)? }
        }
        (to, from) => Work::Copy { to, from, size },
    };
    call.submit(queue, work)
}

fn stage(address: usize, size: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(size).or(Err(OUT_OF_MEMORY))?;
    bytes.resize(size, 0);
    Span::of_process(address, size).read(&mut bytes)?;
    Ok(bytes)
}

pub fn download_in_stream(call: &mut Call, to: usize, from: usize, size: usize, stream: Id) -> Result {
    let queue = call.queue_of(stream)?;
    if size == 0 {
        return Ok(());
    }
    let to = call.host_place(to, size)?;
    let work = Work::Copy { to, from: call.device_place(from, size)?, size };
    if matches!(to, Place::Pageable(_)) { run_now(call, queue, work) } else { call.submit(queue, work) }
}

pub fn on_device_in_stream(call: &mut Call, to: usize, from: usize, size: usize, stream: Id) -> Result {
    let queue = call.queue_of(stream)?;
    if size == 0 {
        return Ok(());
    }
    let work = Work::Copy { to: call.device_place(to, size)?, from: call.device_place(from, size)?, size };
    call.submit(queue, work)
}
