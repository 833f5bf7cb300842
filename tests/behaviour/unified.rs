//! A device whose memory is the host's.

use crate::support::*;

fn integrated(size: usize) -> Machine {
    Machine::with_devices(&[size]).knob("integrated", 1).with_host()
}

fn aggressive(machine: Machine) -> Machine {
    machine.variable("VRAMP_AGGRESSIVE_OFFLOAD", 1).variable("VRAMP_KEEP_BELOW", "32M")
}

#[test]
fn the_file_cache_counts_as_free_and_weights_give_way_to_the_host() {
    integrated(128 * GIB).simulate(|gpu| {
        let host_uses = |private: usize, cache: usize, weights: usize| {
            gpu.sim().set("foreign_bytes:0", private);
            gpu.sim().set("cache_bytes:0", cache);
            Host::set_available(128 * GIB - private - weights, cache);
        };
        host_uses(16 * GIB, 80 * GIB, 0);
        let region = gpu.loaded_region(60 * GIB);
        assert_eq!(gpu.books().headroom_bytes, 8 * GIB);
        host_uses(16 * GIB, 50 * GIB, 60 * GIB);
        gpu.watch.look_around();
        assert_eq!(gpu.resident(region), 60 * GIB);
        host_uses(66 * GIB, 0, 60 * GIB);
        gpu.watch.look_around();
        assert_eq!(gpu.resident(region), 54 * GIB);
    });
}

#[test]
fn nothing_spills_and_no_second_copy_is_kept() {
    integrated(GIB).variable("VRAMP_SPILL", 1).simulate(|gpu| {
        assert_eq!(gpu.cuda.alloc(GIB + MIB).unwrap_err().code, Code::OUT_OF_MEMORY);
        Network::in_file(gpu, &[8 * MIB; 4]).passes(2);
        gpu.verify();
        assert_eq!(gpu.books().uncached_bytes, 32 * MIB);
        gpu.copies.transfers().release_staging();
        assert_eq!((gpu.books().host_bytes, gpu.sim().get("registered_bytes")), (0, 0));
    });
}

#[test]
fn two_large_models_take_turns_within_the_budget_and_the_small_one_stays() {
    aggressive(integrated(192 * MIB)).variable("VRAMP_HEADROOM", "32M").simulate(|gpu| {
        let small = Network::in_file(gpu, &[4 * MIB; 2]);
        let large = [(); 2].map(|()| Network::in_file(gpu, &[8 * MIB; 12]));
        for turn in 0..10 {
            small.passes(1);
            assert_eq!(large[turn % 2].passes(2).resident_bytes, 96 * MIB);
            assert_eq!(large[1 - turn % 2].stats().resident_bytes, 0);
        }
        assert_eq!((small.stats().evicted_bytes, small.stats().resident_bytes), (0, 8 * MIB));
        assert!(gpu.sim().get("peak_used_bytes:0") <= 160 * MIB);
    });
}

#[test]
fn aggressive_offload_trims_after_each_pass() {
    aggressive(integrated(GIB)).simulate(|gpu| {
        let network = Network::in_file(gpu, &[MIB; 2]);
        network.passes(2);
        gpu.free(gpu.alloc(128 * MIB));
        gpu.verify();
        network.passes(1);
        assert_eq!((gpu.books().heap_bytes, gpu.books().pooled_bytes), (0, 0));
    });
}

#[test]
fn a_discrete_device_ignores_aggressive_offload() {
    aggressive(Machine::capped(GIB)).run(|gpu| {
        let networks = [(); 2].map(|()| Network::new(gpu, None, &[16 * MIB; 3]));
        networks.iter().cycle().take(4).for_each(|network| _ = network.passes(1));
        assert_eq!(gpu.books().evicted_bytes, 0);
    });
}

#[test]
fn a_wake_keeps_no_second_copy() {
    integrated(GIB).simulate(|gpu| {
        let block = gpu.alloc(64 * MIB);
        gpu.sleep().and_then(|()| gpu.wake()).unwrap();
        assert_eq!(gpu.books().host_bytes, 0);
        gpu.free(block);
    });
}

#[test]
fn a_model_takes_over_from_a_region_and_from_one_that_was_only_loaded() {
    aggressive(integrated(GIB)).simulate(|gpu| {
        let [running, loaded] = [(); 2].map(|()| Network::in_file(gpu, &[16 * MIB; 3]));
        running.passes(1);
        let region = gpu.region(64 * MIB);
        gpu.regions.prioritize(region).unwrap();
        gpu.sweep(region);
        running.passes(1);
        assert_eq!(gpu.resident(region), 0);
        gpu.models.load(loaded.model, usize::MAX).unwrap();
        assert_eq!(running.stats().resident_bytes, 0);
        running.passes(1);
        assert_eq!(loaded.stats().resident_bytes, 0);
    });
}
