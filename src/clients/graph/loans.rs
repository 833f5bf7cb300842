//! Blocks from elsewhere that a graph keeps because a capture has seen them.

use slab::Slab;

use super::plane::Vacancy;
use crate::timeline::{Mark, QueueId, Timeline};

/// Takes back a block that is no longer kept, with its latest free.
pub type GiveBack<'a, Lent> = &'a mut dyn FnMut(Lent, Option<Mark>);

struct Loan<Lent> {
    block: Lent,
    live: bool,
    /// Its latest free, until that is seen to be done.
    freed: Option<Mark>,
}

pub struct Loans<Lent>(Slab<Loan<Lent>>);

impl<Lent: Copy> Loans<Lent> {
    pub fn new() -> Self {
        Self(Slab::new())
    }

    pub fn add_live(&mut self, block: Lent) -> usize {
        self.0.insert(Loan { block, live: true, freed: None })
    }

    pub fn vacancy(&self, slot: usize, queue: QueueId) -> Vacancy {
        match self.0[slot] {
            Loan { live: true, .. } => Vacancy::Unavailable,
            Loan { freed: Some(mark), .. } if mark.queue != queue => Vacancy::Contested,
            _ => Vacancy::Free,
        }
    }

    pub fn take(&mut self, slot: usize) {
        self.0[slot].live = true;
    }

    pub fn put(&mut self, slot: usize, freed: Mark) {
        (self.0[slot].live, self.0[slot].freed) = (false, Some(freed));
    }

    pub fn pending_frees(&self) -> impl Iterator<Item = Mark> + '_ {
        self.0.iter().filter_map(|(_, loan)| loan.freed)
    }

    pub fn settle(&mut self, timeline: &mut Timeline) {
        timeline.progress(&self.pending_frees().collect());
        self.0.iter_mut().for_each(|(_, loan)| _ = loan.freed.take_if(|mark| timeline.is_done(*mark)));
    }

    /// `launches` covers the idle blocks' frees too, since it is all the work of a context.
    pub fn thaw(&mut self, launches: Option<Mark>) {
        self.0.iter_mut().for_each(|(_, loan)| loan.freed = launches.or(loan.freed));
    }

    pub fn return_idle(&mut self, give_back: GiveBack<Lent>) {
        self.0.retain(|_, loan| {
            if !loan.live {
                give_back(loan.block, loan.freed);
            }
            loan.live
        });
    }
}
