//! Passing the gate, which first gives a page to any address that has none.

use super::list::Devices;
use crate::driver::{Code, DriverError, DriverResult};
use crate::gate::Pass;
use crate::os;
use crate::residency::Failure;

impl Devices {
    /// Leave to queue work on the program's memory. No device may be locked.
    #[inline(always)]
    pub fn pass(&self) -> DriverResult<Pass<'_>> {
        let pass = self.gate.pass();
        if self.gate.is_torn() | self.gate.has_nap() { self.pass_once_mapped(pass) } else { Ok(pass) }
    }

    #[cold]
    fn pass_once_mapped<'a>(&'a self, mut pass: Pass<'a>) -> DriverResult<Pass<'a>> {
        while self.gate.has_nap() {
            // Waking may wait for another program, and for room.
            drop(pass);
            self.locked().try_for_each(|mut state| state.rouse()).map_err(|failure| match failure {
                Failure::Driver(error) => error,
                _ => DriverError { call: "cuMemCreate", code: Code::OUT_OF_MEMORY },
            })?;
            pass = self.gate.pass();
        }
        if self.gate.is_torn() { self.mend().map(|()| pass) } else { Ok(pass) }
    }

    #[cold]
    fn mend(&self) -> DriverResult {
        let tell = |error: &_| {
            os::tell_user_once!("work is refused until a page that was being moved can be mapped again: {error}")
        };
        self.locked()
            .try_for_each(|mut state| state.residency.mend())
            .inspect_err(tell)
            .map(|()| self.gate.set_torn(false))
    }
}
