//! This program's seat at one card: asking the neighbours for room, and deciding when they may have some.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;

use super::neighbours::Neighbours;
use super::turn::Turn;
use crate::control::{Bid, Card, Standing, Ticket};
use crate::os::doors::Address;

/// For how long a bid is kept waiting before it is told to come again.
pub const LONGEST_HOLD: Duration = Duration::from_millis(500);
const TIME_BETWEEN_LOOKS: Duration = Duration::from_millis(1);
const LIFE_OF_A_COUNT: Duration = Duration::from_secs(1);

pub struct Seat {
    pub card: Card,
    neighbours: Neighbours,
    turn: Mutex<Turn>,
    /// What the neighbours held, after what all other programs did, and when.
    count: Mutex<Option<(usize, usize, Instant)>>,
}

/// A place in the queue. While it lives, programs with later tickets leave the card's free memory alone.
pub struct Taking(Arc<Seat>);

/// One who wants room.
pub trait Taker {
    /// The bytes that it still needs the neighbours to give.
    fn lack(&mut self) -> usize;

    /// Runs `wait` with no device locked.
    fn wait<T>(&mut self, wait: impl FnOnce() -> T) -> T {
        wait()
    }

    /// Called while a neighbour is giving more, so that the copies in and out overlap.
    fn fill_room(&mut self) {}

    fn time_to_copy(&self, _bytes: usize) -> Duration {
        Duration::ZERO
    }
}

impl Seat {
    pub fn new(card: Card) -> Self {
        Self { card, neighbours: Neighbours::default(), turn: Turn::new(Instant::now()).into(), count: None.into() }
    }

    /// `foreign` is what all other programs hold. They are asked again once it has changed. No device may be locked.
    pub fn held_by_neighbours(&self, foreign: usize) -> usize {
        let known = self.count.lock().filter(|(then, _, taken)| *then == foreign && taken.elapsed() < LIFE_OF_A_COUNT);
        known.map(|(_, held, _)| held).unwrap_or_else(|| {
            let answers = self.neighbours.ask_all(Bid { card: self.card, ticket: None, bytes: 0 });
            let held = answers.iter().map(|(_, standing)| standing.held).fold(0, usize::saturating_add).min(foreign);
            *self.count.lock() = Some((foreign, held, Instant::now()));
            held
        })
    }

    pub fn begin_taking(self: &Arc<Self>) -> Taking {
        self.turn.lock().begin_taking(Instant::now());
        Taking(self.clone())
    }

    pub fn is_waiting(&self) -> bool {
        self.turn.lock().is_waiting(Instant::now())
    }

    /// Work that is not new is still running.
    pub fn note_work(&self, is_new: bool) {
        self.turn.lock().note_work(is_new, Instant::now());
    }

    pub fn latest_queueing(&self) -> Instant {
        self.turn.lock().latest_queueing
    }

    /// Waits a short while for the program to fall idle or for its turn to end. `look` must note any work that it has
    /// done. The standing lacks what it holds.
    pub fn weigh(&self, ticket: Option<Ticket>, look: impl Fn()) -> Standing {
        let start = Instant::now();
        loop {
            look();
            let (turn, now) = (self.turn.lock(), Instant::now());
            let is_ahead = ticket.is_some_and(|ticket| turn.is_ahead_of(ticket, now));
            if !is_ahead || now > start + LONGEST_HOLD {
                return Standing { is_ahead, idle_for: turn.idle_for(now), ..Standing::default() };
            }
            drop(turn);
            std::thread::sleep(TIME_BETWEEN_LOOKS);
        }
    }

    pub fn giving<T>(&self, give: impl FnOnce() -> T) -> T {
        self.turn.lock().begin_giving(Instant::now());
        let given = give();
        self.turn.lock().end_giving(Instant::now());
        given
    }
}

impl Taking {
    fn bid(&self, bytes: usize) -> Bid {
        let fresh = Ticket { drawn: SystemTime::now(), process: std::process::id() };
        Bid { card: self.0.card, ticket: Some(self.0.turn.lock().ticket(fresh, Instant::now())), bytes }
    }

    /// Waits until no neighbour is ahead. It gives those that hold memory, from the one that has been idle longest.
    fn await_turn(&self) -> Vec<Address> {
        let start = Instant::now();
        loop {
            let mut all = self.0.neighbours.ask_all(self.bid(0));
            if all.iter().all(|(_, standing)| !standing.is_ahead) {
                all.retain(|(_, standing)| standing.held > 0);
                all.sort_by_key(|(_, standing)| Reverse(standing.idle_for));
                self.0.turn.lock().note_wait(start.elapsed(), all.len(), Instant::now());
                return all.into_iter().map(|(address, _)| address).collect();
            }
        }
    }

    /// Waits for its turn, and has the neighbours give way until nothing lacks. It says whether they could.
    pub fn obtain(&self, taker: &mut impl Taker) -> bool {
        let Seat { neighbours, turn, .. } = &*self.0;
        let mut holders = taker.wait(|| self.await_turn()).into_iter().peekable();
        while let bytes @ 1.. = taker.lack() {
            let Some(holder) = holders.peek() else { return false };
            let asked = taker.wait(|| neighbours.bid(holder, self.bid(bytes)));
            taker.fill_room();
            match taker.wait(|| neighbours.hear(asked?)).unwrap_or_default() {
                Standing { is_ahead: true, .. } => holders = taker.wait(|| self.await_turn()).into_iter().peekable(),
                Standing { given: 0, .. } => _ = holders.next(),
                Standing { given, .. } => turn.lock().earn(2 * taker.time_to_copy(given.min(bytes)), Instant::now()),
            }
        }
        true
    }
}

impl Drop for Taking {
    fn drop(&mut self) {
        self.0.turn.lock().end_taking(Instant::now());
    }
}
