//! Taking turns on one card with the user's other programs. `docs/internals/turns.md` explains the rules.

mod neighbours;
mod seat;
mod turn;

pub use seat::{LONGEST_HOLD, Seat, Taker, Taking};
pub use turn::LONGEST_DRAIN;
