//! One thread's wait holds up no other, and ends in success however long it is.
//!
//! Where a test opens a gate only after another call has returned, a wait under the lock would hang it.

use std::sync::{Arc, Barrier};
use std::thread;
use std::time::Duration;

use vramp::api::RegionHandle;
use vramp::clients::region::RegionOptions;

use crate::support::*;

const HALF: usize = 128 * MIB;

/// A region that is being paged out on another thread, which takes this long.
fn leaving_region(gpu: &'static Gpu, time: Duration) -> RegionHandle {
    let begun = Arc::new(Barrier::new(2));
    let signal = begun.clone();
    let save = move |_, _| (signal.wait(), thread::sleep(time), true).2;
    let options =
        RegionOptions { size: HALF, page_size: Some(HALF), page_out: Some(Arc::new(save)), ..Default::default() };
    let region = gpu.regions.create(Ordinal(0), &options).unwrap();
    gpu.touch(region, 0, HALF).unwrap();
    thread::spawn(move || gpu.regions.evict(region, HALF).unwrap());
    begun.wait();
    region
}

/// A region whose last use stands behind the gate.
fn busy_region(gpu: &Gpu, streams: &[Stream]) -> Gate {
    let region = gpu.region(HALF);
    gpu.regions.fault(region, 0, HALF).unwrap().unwrap();
    let gate = gpu.block(gpu.stream);
    gpu.check(gpu.fill(gpu.base(region), HALF, gpu.stream), gpu.stream);
    gpu.regions.unpin(region, 0, HALF, streams).unwrap();
    gate
}

fn allocate_everything_beside_other_calls(gpu: &'static Gpu, gate: Gate) {
    let allocation = thread::spawn(|| gpu.cuda.use_device(Ordinal(0)).and_then(|_| gpu.cuda.alloc(2 * HALF)));
    for _ in 0..60 {
        thread::sleep(Duration::from_millis(10));
        assert!(gpu.cuda.memory_info().is_ok() && !allocation.is_finished());
    }
    gate.open();
    allocation.join().unwrap().unwrap();
}

#[test]
fn a_long_wait_for_a_callback_and_then_for_a_kernel_holds_up_no_other_thread() {
    Machine::capped(2 * HALF).run(|gpu| {
        leaving_region(gpu, Duration::from_millis(200));
        allocate_everything_beside_other_calls(gpu, busy_region(gpu, &[gpu.stream]));
    });
}

/// HIP cannot record a whole context, so there this needs a drain.
#[test]
fn a_wait_for_a_whole_context_holds_up_no_other_thread() {
    Machine::capped(2 * HALF).run(|gpu| allocate_everything_beside_other_calls(gpu, busy_region(gpu, &[])));
}

#[test]
fn a_fault_misses_sooner_than_wait_for_a_drain_that_waits_for_its_caller() {
    Machine::capped(HALF).run(|gpu| {
        let old = gpu.region(HALF);
        gpu.regions.fault(old, 0, HALF).unwrap().unwrap();
        gpu.regions.unpin(old, 0, HALF, &[]).unwrap();
        let (gate, new) = (gpu.block(gpu.stream), gpu.region(HALF));
        assert_eq!(gpu.touch(new, 0, HALF).is_none(), is_hip());
        gate.open();
        assert!(gpu.touch(new, 0, HALF).is_some());
    });
}

#[test]
fn an_allocation_outwaits_another_threads_slow_page_out() {
    Machine::capped(HALF).run(|gpu| {
        leaving_region(gpu, Duration::from_secs(2));
        gpu.free_plain(gpu.alloc_plain(HALF));
    });
}

#[test]
fn an_allocation_outwaits_a_kernel_that_runs_for_longer_than_any_limit() {
    Machine::capped(HALF).simulate(|gpu| {
        let gate = busy_region(gpu, &[gpu.stream]);
        thread::spawn(move || (thread::sleep(Duration::from_secs(32)), gate.open()));
        gpu.free_plain(gpu.alloc_plain(HALF));
    });
}
