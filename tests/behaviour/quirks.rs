//! What vramp does about a HIP runtime that falls short.

use crate::support::*;

fn hip(cap: usize) -> Machine {
    Machine::capped(cap).variable("VRAMP_DRIVER", "hip")
}

#[test]
fn without_aliasing_a_model_still_streams_within_its_budget() {
    hip(GIB).knob("aliasing", 0).simulate(|gpu| {
        let network = Network::new(gpu, Some(32 * MIB), &[3 * MIB; 32]);
        assert!(network.passes(6).streamed_bytes >= 64 * MIB);
        network.run([5, 31, 5, 0, 17]);
        assert!(gpu.sim().get("peak_used_bytes:0") <= 48 * MIB);
        network.destroy();
        gpu.assert_nothing_is_left();
    });
}

#[test]
fn without_aliasing_the_heap_and_graphs_still_reuse_their_pages() {
    hip(160 * MIB).knob("aliasing", 0).simulate(|gpu| {
        let graph = gpu.graph();
        for round in 0..4 {
            gpu.pass(graph, || {
                let blocks = [(); 6].map(|()| gpu.alloc(16 * MIB));
                blocks.into_iter().step_by(2).for_each(|block| gpu.free(block));
                gpu.free(gpu.alloc(48 * MIB));
                blocks.into_iter().skip(1).step_by(2).for_each(|block| gpu.free(block));
            });
            gpu.free(gpu.alloc((100 + round) * MIB));
        }
        assert_eq!((gpu.books().driver_fallbacks, gpu.books().refusals), (0, 0));
    });
}

#[test]
fn a_runtime_that_cannot_mix_page_sizes_keeps_its_own_allocator_and_the_cap() {
    hip(64 * MIB).knob("mixed_sizes", 0).simulate(|gpu| {
        let block = gpu.alloc_plain(40 * MIB);
        assert_eq!(gpu.books().driver_bytes, 40 * MIB);
        assert_eq!(gpu.cuda.alloc(40 * MIB).unwrap_err().code, Code::OUT_OF_MEMORY);
        let error = gpu.scratch.create(Ordinal(0), MIB).unwrap_err();
        assert!(error.kind == ErrorKind::Unsupported && error.message.contains("several sizes"), "{error}");
        gpu.free_plain(block);
    });
}

#[test]
#[cfg(target_os = "linux")]
fn memory_that_the_runtime_keeps_with_its_addresses_comes_back() {
    hip(GIB).knob("keeps_memory", 1).simulate(|gpu| {
        let (kept, region) = (gpu.alloc(32 * MIB), gpu.loaded_region(128 * MIB));
        let used = || (gpu.verify(), gpu.trim(), gpu.sim().get("used_bytes:0")).2;
        for size in [MIB, 20 * MIB, 200 * MIB] {
            gpu.free(gpu.alloc(size));
            gpu.free_plain(gpu.alloc_plain(size));
            assert_eq!(used(), 160 * MIB);
        }
        gpu.regions.evict(region, usize::MAX).unwrap();
        assert_eq!(used(), 32 * MIB);
        gpu.sleep().unwrap();
        assert_eq!(gpu.sim().get("used_bytes:0"), 0);
        gpu.wake().and_then(|()| gpu.regions.prioritize(region)).unwrap();
        assert_eq!(gpu.sweep(region), 0);
        gpu.free(kept);
        gpu.regions.destroy(region).unwrap();
        assert_eq!((used(), gpu.sim().get("reserved_bytes")), (0, 0));
    });
}

#[test]
fn otherwise_addresses_are_reserved_once() {
    hip(GIB).knob("max_reservations", 14).simulate(|gpu| {
        for _ in 0..200 {
            let (scratch, _) = gpu.scratch.create(Ordinal(0), 16 * GIB).unwrap();
            gpu.scratch.grow(scratch, 64 * MIB).and_then(|_| gpu.scratch.destroy(scratch)).unwrap();
        }
        assert_eq!(["reservations", "calls:hipMemAddressFree"].map(|key| gpu.sim().get(key)), [1, 0]);
    });
}

#[test]
fn with_no_host_pages_spilling_is_out_of_memory() {
    hip(64 * MIB).variable("VRAMP_SPILL", 1).simulate(|gpu| {
        assert_eq!(gpu.cuda.alloc(96 * MIB).unwrap_err().code, Code::OUT_OF_MEMORY);
        gpu.assert_nothing_is_left();
    });
}
