//! Answers `vramp ps` and `vramp set`.

use std::sync::Arc;

use super::Process;
use crate::control::{self, DeviceStatus, Reply, Request, Status};
use crate::os::doors::Door;
use crate::report::explain_excess;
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
                let answer = |request| self.watch.unless_stopped(|| self.answer(request));
                let answer = |request| answer(request).unwrap_or_else(|| Err("it is ending".into()));
                let _ = poison::contain(|| control::serve(&mut connection, answer));
                drop(seat);
            };
            if Arc::strong_count(&inside) <= 1 + MOST_VISITORS {
                let _ = os::spawn_background("vramp-visitor", visit);
            }
        }
    }

    fn answer(&self, request: Request) -> Reply {
        if let Request::Set(changes) = &request {
            let changes: Vec<_> = changes.iter().map(|(name, value)| (name.as_str(), value.as_str())).collect();
            // The program's page-out callbacks run only on its own threads.
            self.change_settings_as(Requester::Background, &changes).map_err(|error| error.to_string())?;
        }
        let shortened =
            |argument: std::ffi::OsString| argument.to_string_lossy().chars().take(LONGEST_ARGUMENT).collect();
        let devices = self.devices.locked().map(|state| DeviceStatus {
            is_asleep: state.residency.is_asleep(),
            over_cap: explain_excess(&state),
            stats: self.stats_of(&state),
        });
        Ok(Status {
            command: std::env::args_os().take(MOST_ARGUMENTS).map(shortened).collect(),
            devices: devices.collect(),
        })
    }
}
