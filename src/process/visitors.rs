//! Answers the command, and the programs that take turns with this one.

use std::sync::Arc;

use serde_json::{Value, json};

use super::Process;
use crate::control::{self, Bid, Request, Standing};
use crate::device::{Device, Locked};
use crate::error::Result;
use crate::os::doors::Door;
use crate::report::{DeviceStatus, Status, explain_excess};
use crate::residency::Requester;
use crate::{os, poison};

/// More are turned away, so that visitors cannot fill the host with threads.
const MOST_VISITORS: usize = 16;
const MOST_ARGUMENTS: usize = 64;
const LONGEST_ARGUMENT: usize = 1024;

impl Process {
    /// Returns if the door cannot be opened, or has been closed.
    pub fn receive_visitors(&'static self) {
        let opened = Door::open().inspect_err(|error| tracing::warn!(%error, "`vramp ps` will not list this program"));
        let Ok(opened) = opened else { return };
        let (door, inside) = (self.door.get_or_init(|| opened), Arc::new(()));
        while let Some(mut connection) = door.admit() {
            let seat = inside.clone();
            // Each has a thread, since one request may wait long for the device.
            let visit = move || {
                let answer =
                    |request| self.watch.unless_stopped(|| self.answer(request).map_err(|error| error.message));
                let answer = |request| answer(request).unwrap_or_else(|| Err("it is ending".into()));
                let _ = poison::contain(|| control::serve(&mut connection, answer));
                drop(seat);
            };
            if Arc::strong_count(&inside) <= 1 + MOST_VISITORS {
                let _ = os::spawn_background("vramp-visitor", visit);
            }
        }
    }

    fn answer(&self, request: Request) -> Result<Value> {
        match request {
            Request::Status => {}
            Request::Set(changes) => {
                let changes: Vec<_> = changes.iter().map(|(name, value)| (name.as_str(), value.as_str())).collect();
                // The program's page-out callbacks run only on its own threads.
                self.change_settings_as(Requester::Background, &changes)?;
            }
            Request::Sleep => return Ok(status(self.nap(|state| self.status_of(state))?)),
            Request::Wake => self.end_nap()?,
            Request::Bid(bid) => return Ok(json!(self.answer_bid(bid))),
        }
        Ok(status(self.devices.locked().map(|state| self.status_of(&state)).collect()))
    }

    fn answer_bid(&self, Bid { card, ticket, bytes }: Bid) -> Option<Standing> {
        let Some((seat, device)) = self.devices.at_card(card)? else { return Some(Standing::default()) };
        let locked = || device.map(Device::lock).filter(|state| state.residency.seat().is_some());
        let mut standing = seat.weigh(ticket, || locked().into_iter().for_each(|mut it| it.residency.look_for_work()));
        if let Some(mut state) = locked() {
            if ticket.is_some() && bytes > 0 && !standing.is_ahead {
                let given = seat.giving(|| state.lend(bytes));
                (standing.is_ahead, standing.given) = (given.is_none(), given.unwrap_or(0));
            }
            standing.held = state.residency.arena.ledger.held();
        }
        Some(standing)
    }

    fn status_of(&self, state: &Locked) -> DeviceStatus {
        let seat = state.residency.seat();
        DeviceStatus {
            is_asleep: !state.residency.is_awake(),
            takes_turns: seat.is_some(),
            is_waiting: seat.is_some_and(|seat| seat.is_waiting()),
            over_cap: explain_excess(state),
            stats: self.stats_of(state),
        }
    }
}

fn status(devices: Vec<DeviceStatus>) -> Value {
    let shortened = |argument: std::ffi::OsString| argument.to_string_lossy().chars().take(LONGEST_ARGUMENT).collect();
    json!(Status { command: std::env::args_os().take(MOST_ARGUMENTS).map(shortened).collect(), devices })
}
