//! A model's weights: where each lies, where its bytes come from, and who is using it.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::atomic::AtomicU32;

use crate::arena::ALIGNMENT;
use crate::arena::Holes;
use crate::error::{ErrorKind, Result};
use crate::size::Bytes;
use crate::timeline::{Mark, Marks};
use crate::transfer::Source;

/// The most weights that a model or a plan may have.
pub const MOST_WEIGHTS: usize = 1 << 20;

/// Which of a weight's pages do not hold its bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stale {
    None,
    Streamed,
    All,
}

/// Two words that the program shares with vramp.
/// cbindgen:ignore
#[repr(C)]
#[derive(Default)]
pub struct Lease {
    /// The program's count of the uses that it is queueing now.
    pub users: AtomicU32,
    /// 1 while the weight may be used.
    pub is_granted: AtomicU32,
}

pub struct Weight {
    pub offset: usize,
    pub source: Source,
    /// Acquires not yet released, and loads under way.
    pub holds: usize,
    pub stale: Stale,
    /// The end of its latest copy.
    pub loaded: Option<Mark>,
    /// That copy read a file, which has not been checked since.
    pub is_unverified: bool,
    pub last_use: Marks,
    /// It has been prefetched for this turn, so no other prefetch may take its slots until then.
    pub due: u64,
    /// Set if it is read in place and never streamed: how much of it one use reads.
    pub share: Option<f64>,
    /// The program has its address.
    pub lease: Box<Lease>,
    pub is_leased: bool,
}

impl Weight {
    pub fn range(&self) -> Range<usize> {
        self.offset..self.offset + self.source.len()
    }

    /// Whether its next acquire is expected to need a copy.
    pub fn is_to_stream(&self) -> bool {
        self.stale != Stale::None && self.share.is_none()
    }

    /// Whether the planner may make it resident. `None` if it is not read in place.
    pub fn may_be_resident_in_place(&self) -> Option<bool> {
        self.share.map(|share| share < 1.0)
    }

    /// What the planner may choose to stream.
    pub fn streamable_bytes(&self) -> usize {
        if self.share.is_some() { 0 } else { self.source.len() }
    }

    /// All the queued work that touches it.
    pub fn work(&self) -> impl Iterator<Item = Mark> + '_ {
        self.last_use.iter().chain(self.loaded)
    }
}

pub struct Catalog {
    pub page_size: usize,
    pub weights: Vec<Weight>,
    pub bytes: usize,
    by_offset: BTreeMap<usize, usize>,
    /// The numbers of the weights that were removed, oldest first. Each has an empty source.
    vacant: VecDeque<usize>,
    free: Holes,
    capacity: usize,
}

impl Catalog {
    pub fn new(capacity: usize, page_size: usize) -> Self {
        let mut free = Holes::default();
        free.put(0..capacity, |_| false);
        Self {
            page_size,
            weights: Vec::new(),
            bytes: 0,
            by_offset: BTreeMap::new(),
            vacant: VecDeque::new(),
            free,
            capacity,
        }
    }

    pub fn count(&self) -> usize {
        self.weights.len() - self.vacant.len()
    }

    pub fn check(&self, ids: &[usize]) -> Result<()> {
        let unknown =
            |id| ErrorKind::InvalidArgument.because(format!("there is no weight {id}; the model has {}", self.count()));
        let is_unknown = |id: &&usize| self.weights.get(**id).is_none_or(|weight| weight.source.is_empty());
        ids.iter().find(is_unknown).map(unknown).map_or(Ok(()), Err)
    }

    fn place(&mut self, size: usize, offset: Option<usize>) -> Result<usize> {
        let (wanted, capacity) = (Bytes(size), Bytes(self.capacity));
        match offset {
            _ if size == 0 => Err(ErrorKind::InvalidArgument.because("a weight cannot be empty")),
            Some(offset) if offset.checked_add(size).is_some_and(|end| self.free.take_exactly(offset..end)) => {
                Ok(offset)
            }
            Some(offset) => Err(ErrorKind::InvalidArgument.because(format!(
                "{wanted} at offset {offset} overlaps a weight or passes the capacity of {capacity}"
            ))),
            None => {
                // A weight with pages to itself is the easiest to stream, and smaller ones fill the gaps.
                let alignment = if size.is_multiple_of(self.page_size) { self.page_size } else { ALIGNMENT };
                let full = || {
                    ErrorKind::OutOfAddresses
                        .because(format!("{wanted} more does not fit in the model's capacity of {capacity}"))
                };
                let taken = self.free.take(size, alignment).or_else(|| self.free.take(size, ALIGNMENT));
                taken.map(|range| range.start).ok_or_else(full)
            }
        }
    }

    pub fn add(&mut self, source: &Source, offset: Option<usize>) -> Result<usize> {
        if self.count() == MOST_WEIGHTS {
            return Err(ErrorKind::LimitExceeded.because(format!("a model has {MOST_WEIGHTS} weights at most")));
        }
        let (offset, source) = (self.place(source.len(), offset)?, source.clone());
        let id = self.vacant.pop_front().unwrap_or(self.weights.len());
        self.by_offset.insert(offset, id);
        self.bytes += source.len();
        let weight = Weight {
            offset,
            source,
            holds: 0,
            stale: Stale::All,
            loaded: None,
            is_unverified: false,
            last_use: Marks::default(),
            due: 0,
            share: None,
            lease: Box::default(),
            is_leased: false,
        };
        match self.weights.get_mut(id) {
            Some(vacant) => *vacant = weight,
            None => self.weights.push(weight),
        }
        Ok(id)
    }

    /// Frees an idle weight's number and addresses, and returns its source.
    pub fn remove(&mut self, id: usize) -> Source {
        let weight = &mut self.weights[id];
        self.free.put(weight.range(), |_| false);
        self.by_offset.remove(&weight.offset);
        self.bytes -= weight.source.len();
        self.vacant.push_back(id);
        (weight.offset, weight.stale, weight.share) = (0, Stale::None, None);
        std::mem::take(&mut weight.source)
    }

    /// Gives an idle weight another source, and returns the old one. It stays where it is if it can.
    pub fn replace(&mut self, id: usize, source: &Source, offset: Option<usize>) -> Result<Source> {
        let old = self.weights[id].range();
        self.free.put(old.clone(), |_| false);
        let in_place = self.place(source.len(), offset.or(Some(old.start)));
        let placed =
            in_place.or_else(|error| if offset.is_some() { Err(error) } else { self.place(source.len(), None) });
        let offset = placed.inspect_err(|_| _ = self.free.take_exactly(old.clone()))?;
        self.by_offset.remove(&old.start);
        self.by_offset.insert(offset, id);
        self.bytes = self.bytes - old.len() + source.len();
        let weight = &mut self.weights[id];
        (weight.offset, weight.stale) = (offset, Stale::All);
        Ok(std::mem::replace(&mut weight.source, source.clone()))
    }

    /// Up to the last that has a weight on it.
    pub fn page_count(&self) -> usize {
        self.by_offset.last_key_value().map_or(0, |(_, id)| self.pages_of(*id).end)
    }

    pub fn pages_of(&self, id: usize) -> Range<usize> {
        let range = self.weights[id].range();
        range.start / self.page_size..range.end.div_ceil(self.page_size)
    }

    /// The weights that have bytes on any of the pages.
    fn ids_on(&self, pages: Range<usize>) -> impl Iterator<Item = usize> + '_ {
        let below_end = self.by_offset.range(..pages.end * self.page_size).rev().map(|(_, id)| *id);
        below_end.take_while(move |id| self.weights[*id].range().end > pages.start * self.page_size)
    }

    pub fn on(&self, pages: Range<usize>) -> impl Iterator<Item = &Weight> {
        self.ids_on(pages).map(|id| &self.weights[id])
    }

    pub fn is_held(&self, pages: Range<usize>) -> bool {
        self.on(pages).any(|weight| weight.holds > 0)
    }

    /// Notes that the pages have lost their bytes, and gives the work that may still be touching them.
    pub fn spoil(&mut self, pages: Range<usize>, stale: Stale) -> Marks {
        let ids: smallvec::SmallVec<[usize; 4]> = self.ids_on(pages).collect();
        ids.iter().for_each(|id| self.weights[*id].stale = self.weights[*id].stale.max(stale));
        ids.iter().flat_map(|id| self.weights[*id].work()).collect()
    }
}
