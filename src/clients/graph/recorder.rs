//! Follows a program through its scopes, step by step, and notices breaks and rogues. It handles no memory.

use super::tree::{NodeId, Step, Tree};
use crate::error::{ErrorKind, Result};
use crate::index::Index;
use crate::size::Bytes;

const MOST_DEPTH: usize = 256;
const LONGEST_NAME: usize = 256;
/// Visits that an escaped step must stay in scope before the graph takes it back. It doubles with each relapse.
const PROBATION: u16 = 4;

/// Ties a block to the visit that made it.
#[derive(Clone, Copy, Debug)]
pub struct Origin {
    /// Unique on the device, and rising.
    pub visit: u64,
    depth: Index,
    /// `None` once the tree is full.
    pub step: Option<NodeId>,
}

#[derive(Clone, Copy)]
enum Break {
    Step(Step),
    NewScope,
}

struct Visit {
    serial: u64,
    scope: Option<NodeId>,
    at: Option<NodeId>,
    live: u64,
    first_break: Option<Break>,
    /// The length of `Recorder::path` outside this scope.
    outer_path: usize,
}

pub struct Recorder {
    pub tree: Tree,
    visits: Vec<Visit>,
    /// The names of the open scopes, for messages.
    path: String,
    pub breaks: u64,
    pub rogues: u64,
    pub live_rogues: u64,
}

impl Recorder {
    pub fn new() -> Self {
        Self { tree: Tree::new(), visits: Vec::new(), path: String::new(), breaks: 0, rogues: 0, live_rogues: 0 }
    }

    pub fn depth(&self) -> usize {
        self.visits.len()
    }

    /// Whether the innermost scope's visit has had a break so far.
    pub fn has_broken(&self) -> bool {
        self.visits.last().is_some_and(|visit| visit.first_break.is_some())
    }

    pub fn open_root(&mut self, serial: u64) {
        self.tree.begin_pass(serial);
        self.open(Some(self.tree.root()), "root", serial);
    }

    /// Opening a scope does not advance its parent, so known scopes may run in any number and order at one point.
    pub fn open_scope(&mut self, name: &str, serial: u64) -> Result<()> {
        if self.visits.len() >= MOST_DEPTH || name.len() > LONGEST_NAME {
            let limits = format!("scopes nest {MOST_DEPTH} deep at most, and a name has {LONGEST_NAME} bytes at most");
            return Err(ErrorKind::LimitExceeded.because(limits));
        }
        let scope = self.visits.last().and_then(|visit| visit.at).and_then(|at| {
            self.tree.find_scope(at, name, serial).or_else(|| {
                self.depart(at, Break::NewScope);
                self.tree.add_scope(at, name, serial)
            })
        });
        self.open(scope, name, serial);
        Ok(())
    }

    fn open(&mut self, scope: Option<NodeId>, name: &str, serial: u64) {
        self.visits.push(Visit { serial, scope, at: scope, live: 0, first_break: None, outer_path: self.path.len() });
        self.path.push('/');
        self.path.push_str(name);
    }

    fn depart(&mut self, at: NodeId, how: Break) {
        if let Some(visit) = self.visits.last_mut()
            && visit.first_break.is_none()
            && self.tree.continues(at)
        {
            visit.first_break = Some(how);
            self.breaks += 1;
        }
    }

    #[inline(always)]
    fn advance(&mut self, step: Step) -> Option<NodeId> {
        let visit = self.visits.last_mut()?;
        let at = visit.at?;
        let Some(next) = self.tree.follow_latest(at, step) else { return self.branch(at, step) };
        visit.at = Some(next);
        Some(next)
    }

    #[cold]
    fn branch(&mut self, at: NodeId, step: Step) -> Option<NodeId> {
        let top = self.visits.len() - 1;
        let Visit { serial, scope, .. } = self.visits[top];
        let next = self.tree.follow_alternative(at, step).or_else(|| {
            self.depart(at, Break::Step(step));
            self.tree.append(scope?, at, step, serial)
        });
        match next {
            Some(next) => self.visits[top].at = Some(next),
            None => self.stop_recording(top),
        }
        next
    }

    /// The tree is full. The visit's earlier steps are let go, since there is no path along which to find them later.
    #[cold]
    fn stop_recording(&mut self, depth: usize) {
        for step in self.live_steps(depth) {
            self.tree.habit(step).live = false;
        }
        self.visits[depth].at = None;
    }

    /// A scope must be open.
    #[inline(always)]
    pub fn allocate(&mut self, size: usize) -> Origin {
        let step = self.advance(Step::Allocate(size));
        let depth = self.visits.len() - 1;
        let visit = &mut self.visits[depth];
        visit.live += 1;
        if let Some(step) = step {
            let habit = self.tree.habit(step);
            (habit.live, habit.visit) = (true, visit.serial);
        }
        Origin { visit: visit.serial, depth: Index::new(depth), step }
    }

    #[inline(always)]
    pub fn is_open(&self, origin: Origin) -> bool {
        self.visits.get(origin.depth.get()).is_some_and(|visit| visit.serial == origin.visit)
    }

    /// Only a `watched` free of the innermost scope's own block is a step. Any other is legal, and just not replayed.
    #[inline(always)]
    pub fn free(&mut self, origin: Origin, watched: bool) {
        if !self.is_open(origin) {
            self.live_rogues -= 1;
            return;
        }
        self.visits[origin.depth.get()].live -= 1;
        let Some(step) = origin.step else { return };
        let habit = self.tree.habit(step);
        (habit.live, habit.probation) = (false, habit.probation.saturating_sub(1));
        if watched && origin.depth.get() == self.visits.len() - 1 {
            self.advance(Step::Free(step));
        }
    }

    /// The steps of an open visit whose blocks have not been freed.
    fn live_steps(&mut self, depth: usize) -> Vec<NodeId> {
        let visit = &self.visits[depth];
        let mut steps: Vec<_> =
            visit.at.filter(|_| visit.live > 0).iter().flat_map(|at| self.tree.path_to(*at)).collect();
        steps.retain(|step| self.tree.habit(*step).live);
        steps
    }

    /// Closes the innermost scope. If its visit had a break, `describe` gets the words for it.
    pub fn close(&mut self, describe: Option<&mut String>) -> bool {
        self.advance(Step::Close);
        let first_break = self.visits.last().and_then(|visit| visit.first_break);
        if let Some((how, text)) = first_break.zip(describe) {
            let what = match how {
                Break::Step(Step::Allocate(size)) => format!("an allocation of {}", Bytes(size)),
                Break::Step(Step::Free(_)) => "a free".into(),
                Break::Step(Step::Open) | Break::NewScope => "a new scope".into(),
                Break::Step(Step::Close) => "its end".into(),
            };
            *text = format!("scope {:?} broke: {what} matched no earlier visit", &self.path[1..]);
        }
        self.leave(true);
        first_break.is_some()
    }

    /// Closes every scope. What was cut short says nothing about which steps escape.
    pub fn abandon(&mut self) {
        while !self.visits.is_empty() {
            self.leave(false);
        }
    }

    fn leave(&mut self, learn: bool) {
        for step in self.live_steps(self.visits.len() - 1) {
            let habit = self.tree.habit(step);
            habit.live = false;
            if learn && !habit.frozen {
                habit.escapes = (habit.escapes + u8::from(habit.probation == 0)).min(12);
                (habit.probation, habit.place) = (PROBATION << (habit.escapes.max(1) - 1), None);
            }
        }
        let Some(visit) = self.visits.pop() else { return };
        self.rogues += visit.live;
        self.live_rogues += visit.live;
        self.path.truncate(visit.outer_path);
        if let Some(scope) = visit.scope {
            self.tree.prune(scope, visit.at, visit.serial);
        }
    }
}
