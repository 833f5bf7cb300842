//! The C ABI. Each export converts its arguments, makes one call and turns the outcome into a code.
//!
//! Every pointer argument must be null or valid for its type. That is each export's whole safety contract.
#![allow(unsafe_code, non_camel_case_types, clippy::missing_safety_doc)]

mod convert;
mod errors;
mod graphs;
mod host_buffers;
mod listeners;
mod loading;
mod models;
mod plans;
mod process;
mod regions;
mod scratch;
mod transfers;
