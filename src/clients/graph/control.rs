//! What a program can ask of a graph.

use super::backing::Backing;
use super::loans::GiveBack;
use super::recorder::Recorder;
use super::{Graph, GraphOptions, GraphStats, Graphs};
use crate::driver::StreamKey;
use crate::error::{ErrorKind, Result};
use crate::residency::Residency;
use crate::sync::ThreadToken;
use crate::timeline::Marks;

/// Views are checked for use whenever their number has doubled, and not below this.
const FEWEST_VIEWS_TO_CLEAN: usize = 64;

impl<Lent: Copy> Graphs<Lent> {
    pub fn create(&mut self, residency: &Residency, id: u64, stream: StreamKey, options: GraphOptions) {
        self.graphs.insert(Graph {
            id,
            recorder: Recorder::new(),
            backing: self.backings.insert(Backing::new(residency)),
            first_visit: self.visits + 1,
            thread: None,
            stream: (stream.context, stream.stream),
            paused: false,
            options,
            stats: GraphStats::default(),
            views_after_clean_up: 0,
        });
    }

    fn slot(&self, id: u64) -> Result<usize> {
        let found = self.graphs.iter().find(|(_, graph)| graph.id == id);
        found.map(|(slot, _)| slot).ok_or_else(|| ErrorKind::InvalidHandle.because("the handle is not a live graph"))
    }

    /// The graph's slot, if this thread may steer it: it is closed, or open on this thread.
    fn own_slot(&self, id: u64) -> Result<usize> {
        let slot = self.slot(id)?;
        if self.graphs[slot].thread.is_some_and(|thread| thread != ThreadToken::current()) {
            return Err(ErrorKind::GraphState.because("the graph has a pass open on another thread"));
        }
        Ok(slot)
    }

    fn open_slot(&self, id: u64) -> Result<usize> {
        let slot = self.own_slot(id)?;
        self.graphs[slot]
            .thread
            .map(|_| slot)
            .ok_or_else(|| ErrorKind::GraphState.because("the graph has no pass open"))
    }

    pub fn begin_pass(&mut self, id: u64) -> Result<()> {
        let (slot, thread) = (self.own_slot(id)?, ThreadToken::current());
        if self.open_on(thread).is_some() {
            return Err(ErrorKind::GraphState.because("this thread already has a pass open on this device"));
        }
        self.visits += 1;
        self.open.push((thread, slot));
        let graph = &mut self.graphs[slot];
        (graph.thread, graph.paused) = (Some(thread), false);
        graph.stats.passes += 1;
        graph.recorder.open_root(self.visits);
        Ok(())
    }

    pub fn push(&mut self, id: u64, name: &str) -> Result<()> {
        let slot = self.open_slot(id)?;
        self.visits += 1;
        self.graphs[slot].recorder.open_scope(name, self.visits)
    }

    /// Closes the innermost scope and says whether it had a break. A strict graph's error comes after the closing.
    pub fn pop(&mut self, residency: &mut Residency, id: u64) -> Result<bool> {
        let slot = self.open_slot(id)?;
        let graph = &mut self.graphs[slot];
        let mut description = graph.options.strict.then(String::new);
        let broke = graph.recorder.close(description.as_mut());
        let backing = &mut self.backings[graph.backing];
        if backing.view_count() >= FEWEST_VIEWS_TO_CLEAN.max(2 * graph.views_after_clean_up) {
            backing.drop_unused_views(residency, &graph.recorder.tree.places().map(|place| place.address).collect());
            graph.views_after_clean_up = backing.view_count();
        }
        if graph.recorder.depth() == 0 {
            self.end_pass(residency, slot);
        }
        description.filter(|_| broke).map_or(Ok(broke), |text| Err(ErrorKind::GraphBreak.because(text)))
    }

    fn end_pass(&mut self, residency: &mut Residency, slot: usize) {
        self.graphs[slot].thread = None;
        self.open.retain(|(_, open)| *open != slot);
        // The pages may be wanted between passes, and by then an event would cover later work too.
        if residency.is_short() {
            self.pending_frees(self.graphs[slot].backing).for_each(|mark| residency.timeline.seal(mark));
        }
    }

    pub fn set_paused(&mut self, id: u64, paused: bool) -> Result<()> {
        let slot = self.open_slot(id)?;
        self.graphs[slot].paused = paused;
        Ok(())
    }

    pub fn set_stream(&mut self, id: u64, stream: StreamKey) -> Result<()> {
        let slot = self.own_slot(id)?;
        self.graphs[slot].stream = (stream.context, stream.stream);
        Ok(())
    }

    /// Closes every scope, from any thread and any state. Live blocks become rogues.
    pub fn abort(&mut self, residency: &mut Residency, id: u64) -> Result<()> {
        let slot = self.slot(id)?;
        self.graphs[slot].recorder.abandon();
        self.end_pass(residency, slot);
        Ok(())
    }

    /// Forgets everything and gives the memory back. The result is the work that must end before it is really free.
    pub fn reset(&mut self, residency: &mut Residency, give_back: GiveBack<Lent>, id: u64) -> Result<Marks> {
        self.abort(residency, id)?;
        let slot = self.slot(id)?;
        let graph = &mut self.graphs[slot];
        let old = std::mem::replace(&mut graph.backing, self.backings.insert(Backing::new(residency)));
        (graph.recorder, graph.stats) = (Recorder::new(), GraphStats::default());
        (graph.first_visit, graph.views_after_clean_up) = (self.visits + 1, 0);
        Ok(self.orphan(residency, give_back, old))
    }

    pub fn destroy(&mut self, residency: &mut Residency, give_back: GiveBack<Lent>, id: u64) -> Result<Marks> {
        self.abort(residency, id)?;
        let graph = self.graphs.remove(self.slot(id)?);
        Ok(self.orphan(residency, give_back, graph.backing))
    }

    fn orphan(&mut self, residency: &mut Residency, give_back: GiveBack<Lent>, backing: usize) -> Marks {
        self.backings[backing].thaw(residency);
        let last_use = self.pending_frees(backing).collect();
        self.shrink_orphan(residency, give_back, backing);
        last_use
    }

    /// Keeps only the pages under the rogues of a graph that is gone.
    pub(super) fn shrink_orphan(&mut self, residency: &mut Residency, give_back: GiveBack<Lent>, backing: usize) {
        self.backings[backing].shrink(residency, give_back);
        if !self.backings[backing].is_in_use() {
            self.backings.remove(backing);
        }
    }

    pub fn has_broken(&self, id: u64) -> bool {
        self.slot(id).is_ok_and(|slot| self.graphs[slot].recorder.has_broken())
    }

    pub fn stats(&self, id: u64) -> Result<GraphStats> {
        let Graph { recorder, backing, stats, .. } = &self.graphs[self.slot(id)?];
        Ok(GraphStats {
            struct_size: size_of::<GraphStats>(),
            breaks: recorder.breaks,
            rogues: recorder.rogues,
            live_rogues: recorder.live_rogues,
            steps: recorder.tree.len() - 1,
            depth: recorder.depth(),
            held_bytes: self.backings[*backing].held_bytes(),
            address_bytes: self.backings[*backing].address_bytes(),
            ..*stats
        })
    }

    #[inline(always)]
    pub fn is_any_open(&self) -> bool {
        !self.open.is_empty()
    }

    #[inline(always)]
    pub(super) fn open_on(&self, thread: ThreadToken) -> Option<usize> {
        self.open.iter().find(|(on, _)| *on == thread).map(|(_, slot)| *slot)
    }
}
