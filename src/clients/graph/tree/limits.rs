//! What a tree forgets at its limits.
//!
//! Dropping the stalest would drop just what a cycle needs next, so a cycle past a limit would never replay. Instead,
//! something new displaces only what went unused for all the time that the new thing took to come back.

use super::history::key_of;
use super::{NONE, Node, NodeId, Step, Tree};

struct Limit {
    /// How many keep their place for as long as they are in use.
    settled: usize,
    /// How many more are held until the next choice, so that a new one can replay at once.
    on_trial: usize,
}

/// For the sequences of one scope.
const SEQUENCES: Limit = Limit { settled: 64, on_trial: 16 };
/// For the scopes of different names opened at one point.
const NAMES: Limit = Limit { settled: 4096, on_trial: 256 };
/// Past this many steps, new sequences are served but not remembered.
const MOST_STEPS: usize = if cfg!(test) { 1 << 15 } else { 1 << 22 };

impl Tree {
    /// Drops some sequences of a scope that has just closed at `last`, if it has too many.
    #[inline(always)]
    pub fn prune(&mut self, scope: NodeId, last: Option<NodeId>, visit: u64) {
        if let Some(last) = last {
            self.nodes[last.index()].stamp = visit;
        }
        if self.nodes[scope.index()].branches > SEQUENCES.settled + SEQUENCES.on_trial {
            self.drop_sequences(scope, visit);
        }
    }

    #[cold]
    fn drop_sequences(&mut self, scope: NodeId, visit: u64) {
        let (mut ends, mut unvisited) = (Vec::new(), vec![(scope.index(), key_of(scope))]);
        while let Some((id, key_before)) = unvisited.pop() {
            let Node { step, next, alternative, stamp, .. } = self.nodes[id];
            let key = self.key_after(key_before, step);
            if next == NONE && stamp != visit && !self.nodes[self.start_of_branch(id)].kept {
                ends.push((id, key));
            }
            unvisited.extend([(next, key), (alternative, key_before)].into_iter().filter(|&(id, _)| id != NONE));
        }
        let excess = ends.len().saturating_sub(SEQUENCES.settled);
        self.nodes[scope.index()].branches = ends.len() - excess;
        for end in self.choose_losers(ends, excess) {
            // With its neighbours gone, the branch may now begin at a step that is kept.
            let start = self.start_of_branch(end);
            if !self.nodes[start].kept {
                self.cut(start);
            }
        }
    }

    /// The first of the steps that lead to `end` alone.
    fn start_of_branch(&self, end: usize) -> usize {
        let is_start = |id: &usize| {
            let (node, before) = (&self.nodes[*id], &self.nodes[self.nodes[*id].parent]);
            before.step == Step::Open || before.next != *id || node.alternative != NONE
        };
        self.path_to(NodeId::at(end)).map(NodeId::index).find(is_start).unwrap_or(end)
    }

    /// The key of a sequence that is one step longer. It is the same when the sequence is dropped and recorded again.
    fn key_after(&self, before: u64, step: Step) -> u64 {
        match step {
            Step::Free(block) => key_of((before, true, self.nodes[block.index()].step)),
            step => key_of((before, false, step)),
        }
    }

    /// Call before a name is added at this point.
    pub(super) fn limit_names(&mut self, at: NodeId) {
        let Some(mut scopes) = self.nodes[at.index()].scopes.take() else { return };
        // Those that are kept can take it past the limit, and must not be searched again for every name.
        if scopes.len() > NAMES.settled && scopes.len().is_multiple_of(NAMES.on_trial) {
            let droppable = scopes.iter().filter(|(_, scope)| !self.nodes[scope.index()].kept);
            let droppable = droppable.map(|(name, scope)| (scope.index(), key_of((at, name)))).collect();
            self.choose_losers(droppable, NAMES.on_trial).into_iter().for_each(|scope| self.remove_from(scope));
            scopes.retain(|_, scope| self.nodes.contains(scope.index()));
        }
        self.nodes[at.index()].scopes = Some(scopes);
    }

    /// Picks `count` of these nodes, each with its key, to be dropped. The rest are settled from now on.
    fn choose_losers(&mut self, mut rivals: Vec<(usize, u64)>, count: usize) -> Vec<usize> {
        rivals.sort_by_cached_key(|&(id, key)| {
            let Node { is_settled, stamp, .. } = self.nodes[id];
            (if is_settled { Some(stamp) } else { self.history.last_wanted(key) }, stamp)
        });
        let (losers, winners) = rivals.split_at(count.min(rivals.len()));
        winners.iter().for_each(|&(id, _)| self.nodes[id].is_settled = true);
        losers.iter().for_each(|&(id, key)| self.history.note(key, self.nodes[id].stamp));
        losers.iter().map(|&(id, _)| id).collect()
    }

    /// Whether there is room for what `key` stands for. If a second pass is refused the same, room is made for the next.
    pub(super) fn admits(&mut self, key: impl FnOnce() -> u64) -> bool {
        if self.nodes.len() < MOST_STEPS {
            return true;
        }
        let key = key();
        // A sweep looks at every step. Waiting for a whole cycle after the last one keeps that in proportion.
        let refused = self.history.last_wanted(key).filter(|pass| (self.last_sweep..self.pass).contains(pass));
        self.stale_before = self.stale_before.or(refused);
        self.history.note(key, self.pass);
        false
    }

    /// No scope may be open.
    pub fn begin_pass(&mut self, visit: u64) {
        self.pass = visit;
        if let Some(since) = self.stale_before.take() {
            self.drop_unused(since);
            self.last_sweep = visit;
        }
    }

    /// Drops every step that no visit has taken since this one.
    #[cold]
    fn drop_unused(&mut self, since: u64) {
        let mut is_used = vec![false; self.nodes.capacity()];
        is_used[self.root.index()] = true;
        for (mut id, _) in self.nodes.iter().filter(|(_, node)| node.kept || node.stamp >= since) {
            while !std::mem::replace(&mut is_used[id], true) {
                id = self.nodes[id].parent;
            }
        }
        let mut unused = Vec::new();
        for (id, node) in &mut self.nodes {
            node.scopes.iter_mut().for_each(|scopes| scopes.retain(|_, scope| is_used[scope.index()] || !is_used[id]));
            if !is_used[id] && is_used[node.parent] {
                unused.push((id, node.step));
            }
        }
        for (id, step) in unused {
            if step == Step::Open { self.remove_from(id) } else { self.cut(id) }
        }
    }

    /// Takes a step out of its list of alternatives, and removes it and all that follows it.
    fn cut(&mut self, id: usize) {
        let (after, parent) = (std::mem::replace(&mut self.nodes[id].alternative, NONE), self.nodes[id].parent);
        let mut siblings =
            std::iter::successors(Some(self.nodes[parent].next), |&id| Some(self.nodes.get(id)?.alternative));
        match siblings.find(|&sibling| self.nodes.get(sibling).is_some_and(|node| node.alternative == id)) {
            Some(before) => self.nodes[before].alternative = after,
            None => self.nodes[parent].next = after,
        }
        self.remove_from(id);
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
    use std::ops::Range;

    use super::*;
    use crate::clients::graph::recorder::Recorder;

    struct Program {
        recorder: Recorder,
        visits: u64,
    }

    impl Program {
        fn new() -> Self {
            Self { recorder: Recorder::new(), visits: 0 }
        }

        fn steps(&self) -> usize {
            self.recorder.tree.len()
        }

        fn pass<T>(&mut self, body: impl FnOnce(&mut Self) -> T) -> T {
            self.visits += 1;
            self.recorder.open_root(self.visits);
            let outcome = body(self);
            self.recorder.close(None);
            outcome
        }

        /// Allocates and frees each size, and counts the steps that an earlier visit had taken.
        fn allocate(&mut self, sizes: &[usize]) -> usize {
            let is_known = |size: &&usize| {
                let origin = self.recorder.allocate(**size);
                // The recorder leaves this field alone for a block that stays in its scope.
                let marks = origin.step.map(|step| std::mem::replace(&mut self.recorder.tree.habit(step).escapes, 1));
                self.recorder.free(origin, true);
                marks == Some(1)
            };
            sizes.iter().filter(is_known).count()
        }

        /// Whether the whole visit was remembered.
        fn scope(&mut self, name: usize, sizes: &[usize]) -> bool {
            self.visits += 1;
            self.recorder.open_scope(&name.to_string(), self.visits).unwrap();
            let known = self.allocate(sizes);
            self.recorder.close(None);
            known == sizes.len()
        }
    }

    /// A way to pass one limit: how many visits fit, and the visit with a given number.
    type Variety = (usize, fn(&mut Program, usize) -> bool);

    const BY_NAME: Variety = (NAMES.settled, |program, number| program.scope(number, &[1]));
    const BY_SIZE: Variety = (SEQUENCES.settled, |program, number| program.scope(0, &[1, number]));
    const BY_TWO_SIZES: Variety = (SEQUENCES.settled, |program, number| program.scope(0, &[number / 7, number % 7]));
    const BY_LENGTH: Variety = (MOST_STEPS / 100, |program, number| program.scope(number, &[1; 49]));
    const VARIETIES: [Variety; 4] = [BY_NAME, BY_SIZE, BY_TWO_SIZES, BY_LENGTH];

    /// Visits each number once, `per_pass` in each pass, and counts those that were remembered.
    fn cycle(program: &mut Program, (_, visit): Variety, numbers: Range<usize>, per_pass: usize) -> usize {
        let pass = |numbers: &[usize]| program.pass(|program| numbers.iter().filter(|n| visit(program, **n)).count());
        numbers.collect::<Vec<_>>().chunks(per_pass).map(pass).sum()
    }

    #[test]
    fn a_cycle_past_a_limit_replays_as_much_as_fits() {
        for variety @ (fitting, _) in VARIETIES {
            for (length, per_pass) in [(fitting * 3 / 2, usize::MAX), (fitting * 3 / 2, 1), (fitting * 20, usize::MAX)]
            {
                let mut program = Program::new();
                let known = [(); 6].map(|()| cycle(&mut program, variety, 0..length, per_pass));
                assert!(known[2..].iter().all(|known| *known >= fitting - 1), "{known:?} of {length}, {per_pass}");
            }
        }
    }

    #[test]
    fn a_cycle_that_makes_each_visit_twice_keeps_its_places() {
        for (fitting, visit) in VARIETIES {
            let mut program = Program::new();
            let twice = |program: &mut Program, number| [(); 2].map(|()| visit(program, number))[0];
            let pass = |program: &mut Program| (0..2 * fitting).filter(|number| twice(program, *number)).count();
            let known = [(); 4].map(|()| program.pass(pass));
            assert!(known[3] >= fitting - 1, "{known:?} of {fitting}");
        }
    }

    #[test]
    fn a_program_that_changes_for_good_is_learnt_again() {
        for variety @ (fitting, _) in VARIETIES {
            for (length, per_pass) in [(1, 1), (fitting / 2, 1), (fitting, usize::MAX), (3 * fitting, usize::MAX)] {
                let (mut program, first) = (Program::new(), 2 * fitting);
                (0..3).for_each(|_| _ = cycle(&mut program, variety, 0..first, usize::MAX));
                let known = [(); 5].map(|()| cycle(&mut program, variety, first..first + length, per_pass));
                assert!(known[4] >= length.min(fitting - 1), "{known:?} of {length}, {per_pass}");
            }
        }
    }

    #[test]
    fn what_never_repeats_is_bounded_and_spares_what_does() {
        for variety @ (fitting, visit) in VARIETIES {
            let mut program = Program::new();
            cycle(&mut program, variety, 0..fitting, usize::MAX);
            let (full, regulars) = (program.steps(), 0..fitting / 2);
            for round in 1..30 {
                assert_eq!(cycle(&mut program, variety, regulars.clone(), usize::MAX), regulars.len());
                for number in round * fitting..(round + 1) * fitting {
                    program.pass(|program| visit(program, number));
                    assert!(program.steps() <= full * 3 / 2);
                }
            }
        }
    }

    #[test]
    fn one_visit_that_is_too_long_replays_its_start() {
        let (mut program, sizes) = (Program::new(), vec![1; MOST_STEPS]);
        let known = [(); 6].map(|()| program.pass(|program| program.allocate(&sizes)));
        assert_eq!(known[1..], [MOST_STEPS / 2; 5]);
        assert_eq!([(); 4].map(|()| program.pass(|program| program.allocate(&[2]))), [0, 0, 0, 1]);
    }

    #[test]
    fn a_frozen_step_outlasts_every_limit() {
        for variety @ (fitting, _) in VARIETIES {
            let mut program = Program::new();
            let step = |program: &mut Program| {
                program.visits += 1;
                program.recorder.open_scope("0", program.visits).unwrap();
                let origin = program.recorder.allocate(usize::MAX);
                program.recorder.free(origin, true);
                program.recorder.close(None);
                origin.step.unwrap()
            };
            let frozen = program.pass(step);
            program.recorder.tree.keep(frozen);
            (0..5).for_each(|_| _ = cycle(&mut program, variety, 1..3 * fitting, usize::MAX));
            assert_eq!(program.pass(step), frozen);
            assert!(program.recorder.tree.nodes[frozen.index()].kept);
        }
    }

    #[test]
    fn random_programs_leave_every_step_reachable() {
        let (mut program, mut random) = (Program::new(), fastrand::Rng::with_seed(1));
        for _ in 0..3000 {
            program.visits += 1;
            program.recorder.open_root(program.visits);
            for _ in 0..random.usize(..20) {
                program.allocate(&[1, 2, 3][random.usize(..4)..]);
                program.scope(random.usize(..3), &[(); 5].map(|()| random.usize(..3)));
            }
            if random.u8(..50) == 0 {
                let origin = program.recorder.allocate(1);
                origin.step.into_iter().for_each(|step| program.recorder.tree.keep(step));
            }
            if random.bool() { program.recorder.abandon() } else { _ = program.recorder.close(None) }
        }
        let tree = &mut program.recorder.tree;
        assert!(tree.last_sweep > 0);
        tree.remove_from(tree.root.index());
        assert_eq!(tree.len(), 0);
    }
}
