//! The C surface: the driver's entry points and the control interface.

mod control;
mod dispatch;
#[cfg_attr(not(hip), path = "cuda.rs")]
#[cfg_attr(hip, path = "hip.rs")]
mod exports;
mod library;
