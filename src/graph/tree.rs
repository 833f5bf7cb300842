//! The sequences that a graph remembers: for each scope, a tree of steps with the latest branch first.

use rustc_hash::FxHashMap;
use slab::Slab;

use super::backing::Place;
use crate::index::Index;

/// A scope that gathers more branches than this drops the staler half.
const MOST_BRANCHES: usize = 64;
/// Likewise for the scopes of different names opened at one point.
const MOST_NAMES: usize = 4096;
/// Past this many steps, new sequences are served but not remembered.
const MOST_STEPS: usize = 1 << 22;

const NONE: usize = usize::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
    /// The visit that last entered this scope or turned away from this branch.
    stamp: u64,
    /// For an `Open`: how many branches the scope has grown.
    branches: usize,
    /// A frozen step lies at or beyond it, so it is never dropped.
    kept: bool,
    habit: Habit,
    scopes: Option<Box<FxHashMap<Box<str>, NodeId>>>,
}

pub struct Tree {
    nodes: Slab<Node>,
    root: NodeId,
}

impl Tree {
    pub fn new() -> Self {
        let mut tree = Self { nodes: Slab::new(), root: NodeId::at(0) };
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

    fn is_full(&self) -> bool {
        self.nodes.len() >= MOST_STEPS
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
    pub fn follow_alternative(&mut self, at: NodeId, step: Step, visit: u64) -> Option<NodeId> {
        let first = self.nodes[at.index()].next;
        let (mut before, mut id) = (first, self.nodes.get(first)?.alternative);
        while self.nodes.get(id)?.step != step {
            (before, id) = (id, self.nodes[id].alternative);
        }
        self.nodes[before].alternative = self.nodes[id].alternative;
        self.put_first(at, id, visit);
        Some(NodeId::at(id))
    }

    /// Remembers a new step in `scope`, unless the tree is full.
    pub fn append(&mut self, scope: NodeId, at: NodeId, step: Step, visit: u64) -> Option<NodeId> {
        if self.is_full() {
            return None;
        }
        self.nodes[scope.index()].branches += usize::from(self.nodes[at.index()].next != NONE);
        let id = self.insert(step, at.index());
        self.put_first(at, id.index(), visit);
        Some(id)
    }

    fn put_first(&mut self, at: NodeId, id: usize, visit: u64) {
        let displaced = std::mem::replace(&mut self.nodes[at.index()].next, id);
        self.nodes[id].alternative = displaced;
        if let Some(displaced) = self.nodes.get_mut(displaced) {
            displaced.stamp = visit;
        }
    }

    pub fn find_scope(&mut self, at: NodeId, name: &str, visit: u64) -> Option<NodeId> {
        let scope = *self.nodes[at.index()].scopes.as_ref()?.get(name)?;
        self.nodes[scope.index()].stamp = visit;
        Some(scope)
    }

    pub fn add_scope(&mut self, at: NodeId, name: &str, visit: u64) -> Option<NodeId> {
        if self.is_full() {
            return None;
        }
        let mut scopes = self.nodes[at.index()].scopes.take().unwrap_or_default();
        if scopes.len() >= MOST_NAMES {
            let cutoff = self.median_stamp(scopes.values().map(|scope| scope.index()));
            for (_, stale) in scopes.extract_if(|_, scope| self.is_stale(scope.index(), cutoff)).collect::<Vec<_>>() {
                self.remove_from(stale.index());
            }
        }
        let scope = self.insert(Step::Open, at.index());
        self.nodes[scope.index()].stamp = visit;
        scopes.insert(name.into(), scope);
        self.nodes[at.index()].scopes = Some(scopes);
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

    /// Drops the stale branches of a scope that has just closed, if it has too many.
    #[inline(always)]
    pub fn prune(&mut self, scope: NodeId) {
        let branches = self.nodes[scope.index()].branches;
        if branches > MOST_BRANCHES || (branches > 0 && self.is_full()) {
            self.drop_stale_branches(scope);
        }
    }

    fn drop_stale_branches(&mut self, scope: NodeId) {
        let (mut branches, mut unvisited) = (Vec::new(), vec![scope.index()]);
        while let Some(id) = unvisited.pop() {
            let Node { next, alternative, .. } = self.nodes[id];
            branches.extend(self.nodes.get(alternative).filter(|node| !node.kept).map(|_| alternative));
            unvisited.extend([next, alternative].into_iter().filter(|&id| id != NONE));
        }
        let cutoff = self.median_stamp(branches.iter().copied());
        // Later entries lie beyond earlier ones, so going backwards never meets a dropped node.
        for &id in branches.iter().rev() {
            if self.is_stale(id, cutoff) {
                let mut before = self.nodes[self.nodes[id].parent].next;
                while self.nodes[before].alternative != id {
                    before = self.nodes[before].alternative;
                }
                self.nodes[before].alternative = std::mem::replace(&mut self.nodes[id].alternative, NONE);
                self.remove_from(id);
            }
        }
        self.nodes[scope.index()].branches = branches.iter().filter(|&&id| self.nodes.contains(id)).count();
    }

    fn median_stamp(&self, ids: impl Iterator<Item = usize>) -> u64 {
        let mut stamps: Vec<_> = ids.map(|id| self.nodes[id].stamp).collect();
        stamps.sort_unstable();
        stamps.get(stamps.len() / 2).copied().unwrap_or(0)
    }

    fn is_stale(&self, id: usize, cutoff: u64) -> bool {
        !self.nodes[id].kept && self.nodes[id].stamp <= cutoff
    }

    /// Removes a node and all that follows it, without recursion: a sequence can be millions of steps long.
    fn remove_from(&mut self, id: usize) {
        let mut doomed = vec![id];
        while let Some(id) = doomed.pop() {
            let node = self.nodes.remove(id);
            doomed.extend([node.next, node.alternative].into_iter().filter(|&id| id != NONE));
            doomed.extend(node.scopes.iter().flat_map(|scopes| scopes.values()).map(|scope| scope.index()));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Visits the root with one allocation, and says whether it was remembered.
    fn visit(tree: &mut Tree, size: usize, serial: u64) -> (NodeId, bool) {
        let (root, step) = (tree.root(), Step::Allocate(size));
        let known = tree.follow_latest(root, step).or_else(|| tree.follow_alternative(root, step, serial));
        let node = known.or_else(|| tree.append(root, root, step, serial)).unwrap();
        tree.prune(root);
        (node, known.is_some())
    }

    #[test]
    fn branches_are_bounded_and_the_ones_in_use_survive() {
        let mut tree = Tree::new();
        let (frozen, _) = visit(&mut tree, 1, 1);
        tree.keep(frozen);
        visit(&mut tree, 2, 2);
        for size in 3..1000 {
            visit(&mut tree, size, 2 * size as u64);
            assert!(visit(&mut tree, 2, 2 * size as u64 + 1).1);
            assert!(tree.len() <= MOST_BRANCHES + 4);
        }
        assert_eq!(visit(&mut tree, 1, 5000), (frozen, true));
        assert!(!visit(&mut tree, 3, 5001).1);
    }

    #[test]
    fn names_at_one_point_are_bounded() {
        let mut tree = Tree::new();
        for serial in 0..3 * MOST_NAMES as u64 {
            tree.add_scope(tree.root(), &format!("step {serial}"), serial);
        }
        assert!(tree.len() <= MOST_NAMES + 1);
        assert!(tree.find_scope(tree.root(), &format!("step {}", 3 * MOST_NAMES - 1), 0).is_some());
    }
}
