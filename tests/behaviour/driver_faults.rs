//! A driver that refuses, lags or runs out of addresses.

use vramp::api::RegionHandle;
use vramp::driver::PointerAttribute;

use crate::support::*;

/// A 5 GiB model that is resident, and a 13 GiB one that must evict it.
fn two_models(test: impl FnOnce(&Gpu, RegionHandle, RegionHandle)) {
    Machine::with_devices(&[16 * GIB]).knob("fail_code", Code::NOT_READY.0 as usize).simulate(|gpu| {
        let (old, new) = (gpu.loaded_region(5 * GIB), gpu.region(13 * GIB));
        test(gpu, old, new);
        gpu.assert_books_balance();
        [old, new].into_iter().for_each(|region| gpu.regions.destroy(region).unwrap());
        gpu.assert_nothing_is_left();
    });
}

#[test]
fn not_ready_twice_is_retried() {
    two_models(|gpu, old, new| {
        gpu.sim().set("fail:cuMemSetAccess", 2);
        assert!(gpu.touch(new, 0, 13 * GIB).is_some());
        assert_eq!((gpu.books().retries, gpu.resident(old)), (2, 3 * GIB - 256 * MIB));
    });
}

#[test]
fn not_ready_until_more_is_released_is_met_by_reclaim() {
    two_models(|gpu, old, new| {
        gpu.sim().set("access_not_ready_above", 15 * GIB + 256 * MIB);
        assert!(gpu.touch(new, 0, 13 * GIB).is_some());
        assert!((GIB..=2 * GIB + 256 * MIB).contains(&gpu.resident(old)));
    });
}

#[test]
fn not_ready_for_ever_is_a_miss_and_allocations_fall_back_to_the_driver() {
    two_models(|gpu, _, new| {
        gpu.sim().set("fail:cuMemSetAccess", ALWAYS);
        assert_eq!(gpu.touch(new, 0, 13 * GIB), None);
        let graph = gpu.graph();
        gpu.free_plain(gpu.alloc_plain(64 * MIB));
        gpu.pass(graph, || gpu.free(gpu.alloc(64 * MIB)));
        assert_eq!(gpu.books().driver_fallbacks, 2);
        assert!(gpu.sim().get("injected") < 100);
        gpu.sim().set("fail:cuMemSetAccess", 0);
        assert!(gpu.touch(new, 0, 13 * GIB).is_some());
    });
}

#[test]
fn a_scratch_buffer_made_ten_thousand_times_recycles_its_addresses() {
    Machine::default().knob("max_reservations", 14).simulate(|gpu| {
        let mut reservations = Vec::new();
        for round in 0..10_000 {
            let (scratch, base) = gpu.scratch.create(Ordinal(0), 16 * GIB).unwrap();
            gpu.scratch.grow(scratch, (1 + round % 40) * MIB).unwrap();
            gpu.check(gpu.fill(base, 4, gpu.stream), gpu.stream);
            if round % 100 == 0 {
                gpu.regions.destroy(gpu.loaded_region(GIB)).unwrap();
            }
            gpu.scratch.destroy(scratch).unwrap();
            reservations.push(gpu.sim().get("reservations"));
        }
        assert_eq!(reservations.first(), reservations.last());
        gpu.assert_nothing_is_left();
    });
}

#[test]
fn scarce_addresses_are_reserved_in_smaller_pieces() {
    Machine::with_devices(&[24 * GIB]).knob("max_reserved_bytes", 40 * GIB).simulate(|gpu| {
        let graph = gpu.graph();
        let blocks = gpu.pass(graph, || [KIB, 4 * MIB, 64 * MIB].map(|size| [gpu.alloc(size), gpu.alloc_plain(size)]));
        let more = [KIB, 4 * MIB, 64 * MIB].map(|size| gpu.alloc(size));
        (0..5).for_each(|_| _ = gpu.loaded_region(2 * GIB));
        assert_eq!(gpu.books().driver_fallbacks, 0);
        assert_eq!(gpu.scratch.create(Ordinal(0), 41 * GIB).unwrap_err().kind, ErrorKind::OutOfAddresses);
        blocks.into_iter().flatten().chain(more).for_each(|block| gpu.free(block));
    });
}

#[test]
fn where_mapping_is_refused_allocations_and_graphs_still_work() {
    Machine::default().knob("max_reservations", 0).simulate(|gpu| {
        let graph = gpu.graph();
        gpu.pass(graph, || gpu.free(gpu.alloc(4 * MIB)));
        gpu.free_plain(gpu.alloc_plain(4 * MIB));
        assert_eq!((gpu.books().driver_allocations, gpu.graphs.stats(graph).unwrap().heap_served), (2, 1));
        let error = gpu.scratch.create(Ordinal(0), MIB).unwrap_err();
        assert!(error.kind == ErrorKind::Unsupported && error.message.contains("MemAddressReserve"), "{error}");
    });
}

#[test]
fn unused_reservations_make_way_for_a_larger_one() {
    Machine::default().cuda().knob("max_reserved_bytes", 4096 * GIB).simulate(|gpu| {
        (1..=7).for_each(|halves| gpu.regions.destroy(gpu.region(halves * 512 * GIB)).unwrap());
        assert_eq!(gpu.books().address_bytes, gpu.sim().get("reserved_bytes"));
    });
}

fn plain_pages_are_for_rdma(profile: usize, expected: usize) {
    Machine::default().cuda().knob("rdma", profile).simulate(|gpu| {
        let capable = |block: Block| gpu.cuda.pointer_attribute(block.address, PointerAttribute::IS_RDMA_CAPABLE);
        assert_eq!([gpu.alloc_plain(MIB), gpu.alloc(MIB)].map(capable), [Ok(expected), Ok(0)]);
        assert_eq!(gpu.books().driver_allocations, 0);
    });
}

#[test]
fn rdma_is_asked_for_where_it_works() {
    plain_pages_are_for_rdma(1, 1);
}

#[test]
fn rdma_is_left_out_where_it_is_advertised_falsely() {
    plain_pages_are_for_rdma(2, 0);
}
