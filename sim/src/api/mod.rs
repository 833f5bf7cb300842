//! The C surface: the driver's entry points and the control interface.

mod control;
mod dispatch;
mod exports;
mod library;
pub mod types;
