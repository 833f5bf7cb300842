//! The sequences that a graph remembers: for each scope, a tree of steps with the latest branch first.

mod history;
mod limits;

use rustc_hash::FxHashMap;
use slab::Slab;

use super::backing::Place;
use crate::index::Index;
use history::{History, key_of};

const NONE: usize = usize::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct NodeId(Index);

impl NodeId {
    #[inline(always)]
    fn at(index: usize) -> Self {
        Self(Index::new(index))
    }

    #[inline(always)]
    fn index(self) -> usize {
        self.0.get()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Step {
    /// The first node of every scope. It also stands for the scope.
    Open,
    Allocate(usize),
    Free(NodeId),
    Close,
}

/// What an allocating step has learned.
#[derive(Clone, Copy, Default)]
pub struct Habit {
    pub place: Option<Place>,
    /// Its block from the open visit has not been freed.
    pub live: bool,
    /// The visit that last took this step.
    pub visit: u64,
    /// A capture has seen its address, so it never moves.
    pub frozen: bool,
    /// The heap serves it until its blocks have stayed in scope this many more times.
    pub probation: u16,
    pub escapes: u8,
}

struct Node {
    step: Step,
    /// The step before, or for an `Open` the point at which the scope opens.
    parent: usize,
    next: usize,
    alternative: usize,
    /// The visit that last entered this scope, or ended at this step.
    stamp: u64,
    /// For an `Open`: how many branches the scope has grown.
    branches: usize,
    /// A frozen step lies at or beyond it, so it is never dropped.
    kept: bool,
    /// This scope, or the sequence that ends here, has outlasted a choice of what to drop.
    is_settled: bool,
    habit: Habit,
    scopes: Option<Box<FxHashMap<Box<str>, NodeId>>>,
}

pub struct Tree {
    nodes: Slab<Node>,
    root: NodeId,
    history: History,
    /// The first visit of the latest pass, and of the pass that last began with a sweep.
    pass: u64,
    last_sweep: u64,
    /// The next pass begins with a sweep of what has not been used since this visit.
    stale_before: Option<u64>,
}

impl Tree {
    pub fn new() -> Self {
        let mut tree = Self {
            nodes: Slab::new(),
            root: NodeId::at(0),
            history: History::default(),
            pass: 0,
            last_sweep: 0,
            stale_before: None,
        };
        tree.root = tree.insert(Step::Open, NONE);
        tree
    }

    fn insert(&mut self, step: Step, parent: usize) -> NodeId {
        let (next, alternative, habit) = (NONE, NONE, Habit::default());
        NodeId::at(self.nodes.insert(Node {
            step,
            parent,
            next,
            alternative,
            stamp: 0,
            branches: 0,
            kept: false,
            is_settled: false,
            habit,
            scopes: None,
        }))
    }

    pub fn root(&self) -> NodeId {
        self.root
    }

    pub fn len(&self) -> usize {
        self.nodes.len()
    }

    /// Whether anything is remembered after this point, so that doing something else there is a break.
    pub fn continues(&self, at: NodeId) -> bool {
        self.nodes[at.index()].next != NONE
    }

    /// The step must belong to an open visit. Others may have been dropped.
    #[inline(always)]
    pub fn habit(&mut self, id: NodeId) -> &mut Habit {
        &mut self.nodes[id.index()].habit
    }

    /// For a step that may have been dropped, or taken again, since `visit`.
    pub fn habit_from(&mut self, id: NodeId, visit: u64) -> Option<&mut Habit> {
        self.nodes.get_mut(id.index()).map(|node| &mut node.habit).filter(|habit| habit.visit == visit)
    }

    pub fn places(&self) -> impl Iterator<Item = &Place> {
        self.nodes.iter().filter_map(|(_, node)| node.habit.place.as_ref())
    }

    /// The steps from `last` back to the start of its scope.
    pub fn path_to(&self, last: NodeId) -> impl Iterator<Item = NodeId> + '_ {
        let before = |id: &NodeId| {
            Some(&self.nodes[id.index()]).filter(|node| node.step != Step::Open).map(|node| NodeId::at(node.parent))
        };
        std::iter::successors(Some(last), before)
    }

    /// The commonest case: the step is the one that was taken last time.
    #[inline(always)]
    pub fn follow_latest(&self, at: NodeId, step: Step) -> Option<NodeId> {
        let first = self.nodes[at.index()].next;
        (self.nodes.get(first)?.step == step).then(|| NodeId::at(first))
    }

    /// Follows another remembered step, and makes it the first to be tried next time.
    pub fn follow_alternative(&mut self, at: NodeId, step: Step) -> Option<NodeId> {
        let first = self.nodes[at.index()].next;
        let (mut before, mut id) = (first, self.nodes.get(first)?.alternative);
        while self.nodes.get(id)?.step != step {
            (before, id) = (id, self.nodes[id].alternative);
        }
        self.nodes[before].alternative = self.nodes[id].alternative;
        self.put_first(at, id);
        Some(NodeId::at(id))
    }

    /// Remembers a new step in `scope`, unless the tree is full.
    pub fn append(&mut self, scope: NodeId, at: NodeId, step: Step, visit: u64) -> Option<NodeId> {
        if !self.admits(|| key_of((at, step))) {
            self.nodes[at.index()].stamp = visit;
            return None;
        }
        self.nodes[scope.index()].branches += usize::from(self.nodes[at.index()].next != NONE);
        let id = self.insert(step, at.index());
        self.put_first(at, id.index());
        Some(id)
    }

    fn put_first(&mut self, at: NodeId, id: usize) {
        self.nodes[id].alternative = std::mem::replace(&mut self.nodes[at.index()].next, id);
    }

    pub fn find_scope(&mut self, at: NodeId, name: &str, visit: u64) -> Option<NodeId> {
        let scope = *self.nodes[at.index()].scopes.as_ref()?.get(name)?;
        self.nodes[scope.index()].stamp = visit;
        Some(scope)
    }

    pub fn add_scope(&mut self, at: NodeId, name: &str, visit: u64) -> Option<NodeId> {
        if !self.admits(|| key_of((at, name))) {
            return None;
        }
        self.limit_names(at);
        let scope = self.insert(Step::Open, at.index());
        self.nodes[scope.index()].stamp = visit;
        self.nodes[at.index()].scopes.get_or_insert_default().insert(name.into(), scope);
        Some(scope)
    }

    /// Protects a step, and the way to it, from being dropped.
    pub fn keep(&mut self, step: NodeId) {
        let mut id = step.index();
        while let Some(node) = self.nodes.get_mut(id).filter(|node| !node.kept) {
            node.kept = true;
            id = node.parent;
        }
    }
}
