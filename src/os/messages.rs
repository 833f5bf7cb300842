//! Telling the user something, on the host's standard error.

use std::io::{self, Write};

use super::system::output::without_signals;

/// The host's. Unlike `eprintln!`, a closed stream is neither a panic nor a signal.
pub struct StandardError;

impl Write for StandardError {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        without_signals(|| io::stderr().write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub fn tell_user(message: impl std::fmt::Display) {
    let _ = StandardError.write_all(format!("vramp: {message}\n").as_bytes());
}

/// Like `tell_user`, but only the first time that this line is reached. It takes what `format!` does.
macro_rules! tell_user_once {
    ($($message:tt)*) => {{
        static TOLD: std::sync::Once = std::sync::Once::new();
        TOLD.call_once(|| $crate::os::tell_user(format_args!($($message)*)));
    }};
}

pub(crate) use tell_user_once;
