//! The copies that load a model's weights, and their order against the streams that use them.

use super::Model;
use super::catalog::Stale;
use super::link::Link;
use crate::driver::{Context, DriverResult, Event, Stream, StreamKey};
use crate::residency::Residency;
use crate::timeline::{Mark, Marks, QueueId};
use crate::transfer::Source;

/// One copy.
pub struct Piece {
    pub address: usize,
    pub source: Source,
    pub streamed: bool,
}

/// The copies for some weights. Hand it back to `Model::end_load`.
pub struct Load {
    pub key: StreamKey,
    pub pieces: Vec<Piece>,
    start: Option<Event>,
}

impl Model {
    pub fn open_link(&mut self, residency: &mut Residency, context: Context) -> DriverResult {
        if self.link.is_none() {
            self.link = Some(Link::open(residency.arena.driver, &mut residency.timeline, context)?);
        }
        Ok(())
    }

    /// Orders the link behind the work on the memory that these weights are about to take. The host must wait for
    /// the marks that are returned, and then ask again.
    pub fn clear_hazards(&mut self, residency: &mut Residency, ids: &[usize]) -> Marks {
        let Some(Link { key, queue, .. }) = self.link else { return Marks::default() };
        ids.iter().for_each(|id| self.paging.hazards.merge(&self.catalog.weights[*id].last_use));
        let left = self
            .paging
            .hazards
            .iter()
            .filter(|mark| mark.queue != queue && !residency.timeline.make_wait(key.stream, *mark));
        self.paging.hazards = left.collect();
        self.paging.hazards.clone()
    }

    /// The weights must be prepared, and the link open.
    pub fn begin_load(&mut self, ids: &[usize], with_streamed: bool) -> Option<Load> {
        let (mut pieces, page_size) = (Vec::<Piece>::new(), self.catalog.page_size);
        for &id in ids {
            let (weight, pages) = (&self.catalog.weights[id], self.catalog.pages_of(id));
            let mut first = pages.start;
            while first < pages.end {
                let streamed = !self.paging.is_resident(first);
                let end =
                    (first..pages.end).find(|page| self.paging.is_resident(*page) == streamed).unwrap_or(pages.end);
                let bytes = weight.offset.max(first * page_size)..weight.range().end.min(end * page_size);
                first = end;
                if (streamed && !with_streamed) || (!streamed && weight.stale != Stale::All) {
                    continue;
                }
                let address = self.paging.addresses.start + bytes.start;
                let source = weight.source.slice(bytes.start - weight.offset..bytes.end - weight.offset);
                let adjacent = pieces
                    .last_mut()
                    .filter(|last| (last.address + last.source.len(), last.streamed) == (address, streamed));
                match adjacent.and_then(|last| Some((last.source.join(&source)?, last))) {
                    Some((joined, last)) => last.source = joined,
                    None => pieces.push(Piece { address, source, streamed }),
                }
            }
        }
        let Link { key, meter, .. } = self.link.as_mut()?;
        Some(Load { key: *key, pieces, start: meter.stamp(key.stream) })
    }

    /// `queued` says whether every copy was. If not, the weights stay stale.
    pub fn end_load(
        &mut self,
        residency: &mut Residency,
        ids: &[usize],
        load: &Load,
        with_streamed: bool,
        queued: bool,
    ) {
        let Some(Link { key, queue, meter }) = self.link.as_mut().filter(|link| link.key == load.key) else { return };
        let bytes = if queued { load.pieces.iter().map(|piece| piece.source.len()).sum() } else { 0 };
        meter.note_copy(load.start, key.stream, bytes);
        self.counters.copied_bytes += bytes;
        let mark = residency.timeline.mark(*queue, true);
        for &id in ids {
            let is_whole = with_streamed || self.catalog.pages_of(id).all(|page| self.paging.is_resident(page));
            residency.note_use(self.id, self.addresses_of(id), mark);
            let weight = &mut self.catalog.weights[id];
            weight.loaded = Some(mark);
            if queued {
                weight.is_unverified = weight.source.is_file();
                weight.stale = if is_whole { Stale::None } else { Stale::Streamed };
            }
        }
    }

    /// Those of the weights whose file could have changed under their latest copy.
    pub fn unverified_among(&self, ids: &[usize]) -> Vec<usize> {
        ids.iter().copied().filter(|id| self.catalog.weights[*id].is_unverified).collect()
    }

    /// A weight whose file has changed is no longer loaded.
    pub fn note_verified(&mut self, id: usize, is_sound: bool) {
        let weight = &mut self.catalog.weights[id];
        weight.is_unverified = false;
        if !is_sound {
            weight.stale = Stale::All;
        }
    }

    /// The latest copy into any of the weights, unless it is known to be done.
    pub fn pending_copy(&self, residency: &Residency, ids: &[usize]) -> Option<Mark> {
        let copies = ids.iter().filter_map(|id| self.catalog.weights[*id].loaded);
        copies.filter(|mark| !residency.timeline.is_done(*mark)).max_by_key(|mark| mark.epoch)
    }

    /// Makes a stream wait for a copy. If that cannot be done, the host must wait instead.
    pub fn follow(&mut self, residency: &mut Residency, stream: Stream, queue: QueueId, copy: Mark) -> bool {
        let closings = residency.timeline.closings();
        if self
            .followed
            .is_some_and(|(follower, then, mark)| (follower, then) == (queue, closings) && mark.epoch >= copy.epoch)
        {
            return true;
        }
        let Some(Link { meter, .. }) = &mut self.link else { return false };
        let start = meter.stamp(stream);
        let ordered = residency.timeline.make_wait(stream, copy);
        meter.note_wait(start, stream, self.schedule.position());
        self.followed = ordered.then_some((queue, closings, copy));
        ordered
    }
}
