//! What a program can count on, checked through the real detours. Each test has a process and a driver to itself.

#[cfg(windows)]
mod allowance;
mod budget;
mod c_api;
mod capture;
mod devices;
mod driver_faults;
mod graph;
mod heap;
mod host_budget;
mod in_place;
mod leases;
mod listeners;
mod models;
mod page_out;
mod paging;
mod panics;
mod quirks;
mod random;
mod ranks;
mod regions;
mod rogues;
mod sharing_the_device;
mod sleep;
mod spill;
mod spreading;
mod streaming;
mod stress;
mod support;
mod threads;
mod transfers;
mod unified;
mod waiting;
