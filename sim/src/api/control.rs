//! The two functions through which tests steer and inspect the simulator.
#![allow(unsafe_code)]

use std::ffi::c_char;
use std::panic::catch_unwind;
use std::time::Duration;

use super::exports::ENTRY_POINTS;
use crate::bytes::page_size;
use crate::error::Error;
use crate::state::{Call, Device, EntryPointCounts, Rdma, Sim};
use crate::types::Ptr;

/// Returns 0, or 1 for an unknown key or an impossible value.
#[unsafe(no_mangle)]
unsafe extern "C" fn vramp_sim_set(key: Ptr<c_char>, value: usize) -> i32 {
    let done = catch_unwind(|| set(&mut Call::begin(), &key.read_string().ok()?, value));
    done.ok().flatten().map_or(1, |()| 0)
}

/// Returns the largest value for an unknown key.
#[unsafe(no_mangle)]
unsafe extern "C" fn vramp_sim_get(key: Ptr<c_char>) -> usize {
    let value = catch_unwind(|| get(&mut Call::begin(), &key.read_string().ok()?));
    value.ok().flatten().unwrap_or(usize::MAX)
}

fn set(sim: &mut Sim, key: &str, value: usize) -> Option<()> {
    match key.split_once(':') {
        Some(("fail", name)) => entry_point(sim, name)?.failures_left = value,
        Some(("foreign_bytes", ordinal)) => device(sim, ordinal)?.set_foreign(value),
        Some(("cache_bytes", ordinal)) => device(sim, ordinal)?.cache = value,
        _ => match key {
            "fail_code" => sim.injection.code = Error(value.try_into().ok()?),
            "fail_call" => sim.injection.first_failure = sim.injection.calls.checked_add(value).filter(|_| value > 0),
            "fail_count" => sim.injection.consecutive_failures = value,
            "access_not_ready_above" => sim.features.access_not_ready_above = value,
            "max_reservations" => sim.features.max_reservations = value,
            "max_reserved_bytes" => sim.features.max_reserved_bytes = value,
            "max_registered_bytes" => sim.features.max_registered_bytes = value,
            "module_bytes" => sim.features.module_bytes = value,
            "context_bytes" => sim.features.context_bytes = value,
            "link_picoseconds_per_byte" => sim.link.picoseconds_per_byte = value,
            "pause_ns" => sim.link.pause(value),
            "read_only_registration" => sim.features.read_only_registration = value != 0,
            "free_lag_ms" => {
                sim.devices.iter_mut().for_each(|device| device.set_free_lag(Duration::from_millis(value as u64)));
            }
            "integrated" => sim.features.integrated = value != 0,
            "granularity" if value.is_power_of_two() && value >= page_size() => sim.features.granularity = value,
            "aliasing" => sim.features.aliasing = value != 0,
            "mixed_sizes" => sim.features.mixed_sizes = value != 0,
            "keeps_memory" => sim.features.keeps_memory = value != 0,
            "overcommits" => sim.features.overcommits = value != 0,
            "peer_access" => sim.features.peer_access = value != 0,
            "driver_version" => sim.features.version = value.try_into().ok()?,
            "numa_node" => sim.features.numa_node = Some(value.try_into().ok()?),
            "may_name_nodes" => sim.features.may_name_nodes = value != 0,
            "plain_host_location" => sim.features.has_plain_host_location = value != 0,
            "vmm_supported" => sim.features.vmm_supported = value != 0,
            "rdma" => sim.features.rdma = *[Rdma::Absent, Rdma::Working, Rdma::Broken].get(value)?,
            _ => return None,
        },
    }
    Some(())
}

fn get(sim: &mut Sim, key: &str) -> Option<usize> {
    Some(match key.split_once(':') {
        Some(("calls", name)) => entry_point(sim, name)?.calls,
        Some(("used_bytes", ordinal)) => device(sim, ordinal)?.used,
        Some(("node_bytes", node)) => sim.vmm.bytes_on_node(node.parse().ok()?),
        Some(("total_bytes", ordinal)) => device(sim, ordinal)?.total,
        Some(("foreign_bytes", ordinal)) => device(sim, ordinal)?.foreign,
        Some(("peak_used_bytes", ordinal)) => device(sim, ordinal)?.peak_used,
        _ => match key {
            "calls" => sim.injection.calls,
            "injected" => sim.injection.injected,
            "handles" => sim.vmm.held_handles,
            "mappings" => sim.vmm.mappings.len(),
            "reserved_bytes" => sim.vmm.reserved_bytes,
            "reservations" => sim.vmm.reservations_granted,
            "registered_bytes" => sim.registered_bytes(),
            "overcommits" => sim.features.overcommits.into(),
            "events" => sim.events.len(),
            "contexts" => sim.contexts.len(),
            "modules" => sim.modules.loaded.len(),
            "kernel_host_bytes" => sim.link.kernel_bytes,
            "violations" => sim.violations,
            "lost_captures" => sim.lost_captures,
            _ => return None,
        },
    })
}

fn entry_point<'a>(sim: &'a mut Sim, name: &str) -> Option<&'a mut EntryPointCounts> {
    let name = ENTRY_POINTS.iter().find(|entry| entry.name == name || entry.counterpart == name)?.name;
    Some(sim.injection.entry_points.entry(name).or_default())
}

fn device<'a>(sim: &'a mut Sim, ordinal: &str) -> Option<&'a mut Device> {
    sim.devices.get_mut(ordinal.parse::<usize>().ok()?)
}
