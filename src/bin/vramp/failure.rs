//! Why the command stops, and the exit status for each reason.

use std::io;
use std::process::ExitCode;

use vramp::driver::DriverError;

/// The statuses above 124 are those of `env` and the shell, which programs avoid for themselves.
#[derive(Clone, Copy, Debug)]
pub enum Status {
    Failed = 1,
    /// What clap gives for a bad option.
    BadInput = 2,
    CannotPreload = 125,
    CannotExecute = 126,
    CommandNotFound = 127,
}

#[derive(Debug)]
pub struct Failure {
    status: Status,
    pub message: String,
}

pub type Outcome<T = ()> = Result<T, Failure>;

impl Status {
    pub fn because(self, message: impl ToString) -> Failure {
        Failure { status: self, message: message.to_string() }
    }
}

impl Failure {
    pub fn report(self) -> ExitCode {
        vramp::os::tell_user(self.message);
        ExitCode::from(self.status as u8)
    }
}

impl From<vramp::error::Error> for Failure {
    fn from(error: vramp::error::Error) -> Self {
        Status::Failed.because(error)
    }
}

impl From<DriverError> for Failure {
    fn from(error: DriverError) -> Self {
        Status::Failed.because(error)
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Status::Failed.because(error)
    }
}
