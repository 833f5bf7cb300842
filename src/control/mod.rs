//! The channel through which the command, and programs that take turns, reach a running program.

mod asking;
mod messages;

pub use asking::{Answer, Exchange, ask_all};
pub use messages::{Bid, Card, Reply, Request, Standing, Ticket, serve, serve_bytes};
