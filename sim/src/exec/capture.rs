//! Stream capture, and the rules by which other calls invalidate it.

use std::collections::BTreeMap;

use crate::error::*;
use crate::state::{Ancestry, Call, Capture, CaptureMode, Graph, Id, Sim, new_id, thread_id};
use crate::types::Ptr;

const STATUS_NONE: u32 = 0;
const STATUS_ACTIVE: u32 = 1;
const STATUS_INVALIDATED: u32 = 2;

impl Sim {
    /// Invalidates the chosen captures, and says whether there were any.
    pub fn lose_captures(&mut self, chosen: impl Fn(&Capture) -> bool) -> bool {
        let mut any = false;
        for capture in self.captures.values_mut().filter(|capture| chosen(capture)) {
            self.lost_captures += usize::from(!capture.invalidated);
            capture.invalidated = true;
            any = true;
        }
        any
    }

    pub fn lose_capture(&mut self, id: Id, error: Error) -> Error {
        self.lose_captures(|capture| capture.id == id);
        error
    }

    /// The capture that new work on a queue goes into. Fails if the queue can take no work just now.
    pub fn capture_of(&mut self, queue: Id) -> Result<Option<&mut Capture>> {
        let context = self.queues[&queue].context;
        if self.is_legacy(queue) && self.lose_captures(|capture| blocks_legacy_stream(capture, context)) {
            return Err(STREAM_CAPTURE_IMPLICIT);
        }
        match self.queues[&queue].capture.and_then(|id| self.captures.get_mut(&id)) {
            Some(capture) if capture.invalidated => Err(STREAM_CAPTURE_INVALIDATED),
            capture => Ok(capture),
        }
    }

    pub fn refuse_if_stream_captures(&mut self, queue: Id) -> Result {
        let capture = self.capture_of(queue)?.map(|capture| capture.id);
        capture.map_or(Ok(()), |capture| Err(self.lose_capture(capture, STREAM_CAPTURE_UNSUPPORTED)))
    }

    /// For calls that conflict with any capture in a context, whatever the modes.
    pub fn refuse_if_context_captures(&mut self, context: Id) -> Result {
        ensure(!self.lose_captures(|capture| capture.context == context), STREAM_CAPTURE_UNSUPPORTED)
    }

    /// For the calls that CUDA terms potentially unsafe, which the capture modes govern.
    pub fn refuse_if_unsafe_for_capture(&mut self) -> Result {
        let (thread, mode) = (thread_id(), self.thread().capture_mode);
        let forbids = |capture: &Capture| match (mode, capture.mode) {
            (CaptureMode::Relaxed, _) | (_, CaptureMode::Relaxed) => false,
            (CaptureMode::Global, CaptureMode::Global) => true,
            _ => capture.thread == thread,
        };
        ensure(!self.lose_captures(forbids), STREAM_CAPTURE_UNSUPPORTED)
    }

    /// Orders a queue after a point in a capture, drawing it into that capture.
    pub fn join_capture(&mut self, queue: Id, id: Id, after: &Ancestry) -> Result {
        ensure(!self.captures.get(&id).ok_or(INVALID_VALUE)?.invalidated, STREAM_CAPTURE_INVALIDATED)?;
        if self.is_legacy(queue) {
            return Err(self.lose_capture(id, STREAM_CAPTURE_IMPLICIT));
        }
        if let Some(own) = self.queues[&queue].capture.filter(|&own| own != id) {
            self.lose_captures(|capture| capture.id == own || capture.id == id);
            return Err(STREAM_CAPTURE_MERGE);
        }
        self.queue_mut(queue).capture = Some(id);
        let capture = self.captures.get_mut(&id).ok_or(INVALID_VALUE)?;
        capture.has_blocking_member |= self.queues[&queue].blocking;
        let ancestry = capture.members.entry(queue).or_default();
        for (&other, &node) in after {
            let newest = ancestry.entry(other).or_default();
            *newest = node.max(*newest);
        }
        Ok(())
    }

    /// A capture cannot be ended once the stream that began it is destroyed, so it goes too.
    pub fn leave_capture(&mut self, queue: Id) {
        if self.lose_captures(|capture| capture.origin == queue) {
            self.queues[&queue].capture.and_then(|id| self.close_capture(id));
        }
    }

    fn close_capture(&mut self, id: Id) -> Option<Capture> {
        let capture = self.captures.remove(&id)?;
        for member in capture.members.keys() {
            if let Some(queue) = self.queues.get_mut(member) {
                queue.capture = None;
            }
        }
        Some(capture)
    }
}

fn blocks_legacy_stream(capture: &Capture, context: Id) -> bool {
    capture.context == context && capture.has_blocking_member
}

pub fn begin(call: &mut Call, stream: Id, mode: u32) -> Result {
    let queue = call.queue_of(stream)?;
    let mode = CaptureMode::parse(mode)?;
    ensure(!call.is_legacy(queue), STREAM_CAPTURE_UNSUPPORTED)?;
    ensure(call.queues[&queue].capture.is_none(), ILLEGAL_STATE)?;
    let capture = Capture {
        id: new_id(),
        context: call.queues[&queue].context,
        origin: queue,
        thread: thread_id(),
        mode,
        has_blocking_member: call.queues[&queue].blocking,
        invalidated: false,
        members: BTreeMap::from([(queue, Ancestry::new())]),
        nodes: Vec::new(),
    };
    call.queue_mut(queue).capture = Some(capture.id);
    call.captures.insert(capture.id, capture);
    Ok(())
}

/// The graph is not compared or updated: `end` gives a new one.
pub fn begin_again(call: &mut Call, stream: Id, mode: u32, graph: Id, _callback: usize, _data: usize) -> Result {
    ensure(call.graphs.contains_key(&graph), INVALID_VALUE)?;
    begin(call, stream, mode)
}

pub fn end(call: &mut Call, stream: Id, out: Ptr<Id>) -> Result {
    let queue = call.queue_of(stream)?;
    out.write_unless_null(0);
    let id = call.queues[&queue].capture.ok_or(ILLEGAL_STATE)?;
    let capture = call.captures.get(&id).ok_or(ILLEGAL_STATE)?;
    if capture.origin != queue {
        return Err(call.lose_capture(id, STREAM_CAPTURE_UNMATCHED));
    }
    let verdict =
        ensure(capture.mode == CaptureMode::Relaxed || capture.thread == thread_id(), STREAM_CAPTURE_WRONG_THREAD)
            .and(ensure(!capture.invalidated, STREAM_CAPTURE_INVALIDATED))
            .and(ensure(capture.is_joined(), STREAM_CAPTURE_UNJOINED));
    if let Err(error) = verdict {
        call.lose_capture(id, error);
    }
    let nodes = call.close_capture(id).map(|capture| capture.nodes);
    if let Some(nodes) = nodes.filter(|_| verdict.is_ok() && out.check().is_ok()) {
        call.graphs.insert(id, Graph::new(nodes));
        out.write_unless_null(id);
    }
    call.collect_graph_memory();
    verdict
}

pub fn status(call: &mut Call, stream: Id, out: Ptr<u32>) -> Result {
    let queue = call.queue_of(stream)?;
    let context = call.queues[&queue].context;
    if call.is_legacy(queue) && call.captures.values().any(|capture| blocks_legacy_stream(capture, context)) {
        return Err(STREAM_CAPTURE_IMPLICIT);
    }
    out.write(match call.queues[&queue].capture.and_then(|id| call.captures.get(&id)) {
        None => STATUS_NONE,
        Some(capture) if capture.invalidated => STATUS_INVALIDATED,
        Some(_) => STATUS_ACTIVE,
    })
}

pub fn exchange_mode(sim: &mut Sim, mode: Ptr<u32>) -> Result {
    let new = CaptureMode::parse(mode.read()?)?;
    mode.write(std::mem::replace(&mut sim.thread().capture_mode, new) as u32)
}
