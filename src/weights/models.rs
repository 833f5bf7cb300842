//! A device's models, which give up memory from the one that has waited longest.

use rustc_hash::FxHashMap;

use super::{HeapUse, Model};
use crate::arena::Arena;

#[derive(Default)]
pub struct Models {
    /// The latest to run comes last.
    all: Vec<(u64, Model)>,
    pub evicted_bytes: usize,
    /// The bytes that each model has lost since these were last taken.
    pub dropped: FxHashMap<u64, usize>,
}

impl Models {
    pub fn insert(&mut self, id: u64, model: Model) {
        self.all.insert(0, (id, model));
    }

    fn position(&self, id: u64) -> Option<usize> {
        self.all.iter().rposition(|(held, _)| *held == id)
    }

    pub fn get(&mut self, id: u64) -> Option<&mut Model> {
        self.position(id).map(|position| &mut self.all[position].1)
    }

    pub fn remove(&mut self, id: u64) -> Option<Model> {
        self.dropped.remove(&id);
        self.position(id).map(|position| self.all.remove(position).1)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Model> {
        self.all.iter().map(|(_, model)| model)
    }

    pub fn with_handles(&self) -> impl Iterator<Item = (u64, &Model)> {
        self.all.iter().map(|(id, model)| (*id, model))
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Model> {
        self.all.iter_mut().map(|(_, model)| model)
    }

    /// Says whether another model was the latest to run.
    pub fn note_running(&mut self, id: u64) -> bool {
        let earlier = self.position(id).filter(|position| position + 1 < self.all.len());
        earlier.inspect(|position| self.all[*position..].rotate_left(1)).is_some()
    }

    /// For what a new plan has given up.
    pub fn note_dropped(&mut self, id: u64, bytes: usize) {
        if bytes > 0 {
            *self.dropped.entry(id).or_default() += bytes;
        }
    }

    /// What `evict` could take, counted no further than `bytes` in each model.
    pub fn evictable(&self, bytes: usize, spared: Option<u64>) -> usize {
        self.all.iter().filter(|(id, _)| Some(*id) != spared).map(|(_, model)| model.evictable(bytes)).sum()
    }

    /// Moves at least `bytes` to the arena's pool if it can, rings last, and says how many it moved.
    pub fn evict(&mut self, arena: &mut Arena, bytes: usize, spared: Option<u64>) -> usize {
        self.evict_chosen(arena, bytes, |id, _| Some(id) != spared)
    }

    /// Says whether a model that streams anyway has given up `bytes` to a growing heap.
    pub fn yield_to_heap(&mut self, arena: &mut Arena, heap: HeapUse, bytes: usize) -> bool {
        let mut offers = self.all.iter_mut().map(|(id, model)| (*id, model.yield_to_heap(arena, heap, bytes)));
        let Some((id, taken)) = offers.find(|(_, taken)| *taken > 0) else { return false };
        self.note_dropped(id, taken);
        self.evicted_bytes += taken;
        true
    }

    pub fn evict_chosen(&mut self, arena: &mut Arena, bytes: usize, is_chosen: impl Fn(u64, &Model) -> bool) -> usize {
        let mut evicted = 0;
        for ring_too in [false, true] {
            for (id, model) in self.all.iter_mut().filter(|(id, model)| is_chosen(*id, model)) {
                if let taken @ 1.. = model.evict(arena, bytes.saturating_sub(evicted), ring_too) {
                    evicted += taken;
                    *self.dropped.entry(*id).or_default() += taken;
                }
            }
        }
        self.evicted_bytes += evicted;
        evicted
    }
}
