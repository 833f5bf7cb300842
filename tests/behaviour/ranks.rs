//! Regions and models in one order of eviction.

use vramp::api::RegionHandle;
use vramp::clients::model::ModelOptions;

use crate::support::*;

const SIZE: usize = 192 * MIB;

fn network_in(gpu: &'static Gpu, region: RegionHandle) -> Network {
    let mut network = Network::empty(gpu, None);
    network.model = gpu.models.create_in(region, ModelOptions::default()).unwrap();
    (0..SIZE / (8 * MIB)).for_each(|_| network.declare(8 * MIB, None));
    gpu.models.load(network.model, usize::MAX).unwrap();
    network
}

#[test]
fn a_fault_takes_from_a_model_only_if_its_region_is_lower() {
    Machine::capped(256 * MIB).run(|gpu| {
        let (paged, lent) = (gpu.region(SIZE), gpu.region(SIZE));
        let network = network_in(gpu, lent);
        assert_eq!((gpu.sweep(paged), network.stats().resident_bytes), (4, SIZE));
        gpu.regions.prioritize(paged).unwrap();
        assert_eq!((gpu.sweep(paged), network.stats().evicted_bytes >= 128 * MIB), (0, true));
        network.passes(1);
    });
}

#[test]
fn a_model_plans_on_nothing_of_a_model_in_a_higher_region() {
    Machine::capped(256 * MIB).run(|gpu| {
        let (low, high) = (gpu.region(SIZE), gpu.region(SIZE));
        let (high, low) = (network_in(gpu, high), network_in(gpu, low));
        assert!(low.passes(4).streamed_bytes > 0);
        assert_eq!(high.stats().resident_bytes, SIZE);
    });
}

#[test]
fn an_allocation_evicts_a_model_in_its_regions_place() {
    Machine::capped(2 * SIZE).run(|gpu| {
        let (network, paged) = (network_in(gpu, gpu.region(SIZE)), gpu.loaded_region(SIZE));
        gpu.alloc(SIZE);
        assert_eq!((network.stats().resident_bytes, gpu.resident(paged)), (0, SIZE));
    });
}
