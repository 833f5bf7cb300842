//! Allocations that do not fit get host pages.

use crate::support::*;

fn spilling(cap: usize) -> Machine {
    Machine::capped(cap).cuda().variable("VRAMP_SPILL", 1).variable("VRAMP_MAX_HOST", "1G")
}

#[test]
fn twice_the_cap_keeps_its_bytes_and_only_the_excess_is_spilled() {
    spilling(256 * MIB).run(|gpu| {
        let (plain, ordered) = (gpu.alloc_plain(192 * MIB), gpu.alloc(320 * MIB));
        let books = gpu.books();
        assert_eq!((books.held_bytes, books.spilled_bytes, books.spills), (256 * MIB, 256 * MIB, 1));
        assert_eq!(books.host_bytes, 256 * MIB);
        let small = [100, MIB, 5 * MIB].map(|size| (gpu.alloc(size), gpu.alloc_plain(size)));
        gpu.assert_books_balance();
        for (ordered, plain) in small.into_iter().chain([(ordered, plain)]) {
            gpu.free(ordered);
            gpu.free_plain(plain);
        }
        assert_eq!(gpu.books().spilled_bytes, 0);
        gpu.assert_nothing_is_left();
        assert_eq!(gpu.books().host_bytes, 0);
    });
}

#[test]
fn one_block_may_be_larger_than_the_cap() {
    spilling(64 * MIB).run(|gpu| {
        gpu.free_plain(gpu.alloc_plain(128 * MIB + 1));
        gpu.free(gpu.alloc(128 * MIB + 1));
        gpu.assert_nothing_is_left();
    });
}

#[test]
fn weights_are_evicted_before_anything_spills() {
    spilling(256 * MIB).run(|gpu| {
        let model = gpu.loaded_region(128 * MIB);
        gpu.alloc(192 * MIB);
        assert_eq!((gpu.resident(model), gpu.books().spills), (64 * MIB, 0));
        gpu.alloc(128 * MIB);
        assert_eq!((gpu.resident(model), gpu.books().spilled_bytes), (0, 64 * MIB));
    });
}

#[test]
fn host_pages_are_made_once_for_a_repeated_allocation() {
    spilling(64 * MIB).simulate(|gpu| {
        let kept = gpu.alloc(64 * MIB);
        let step = || {
            [64 * MIB, MIB].map(|size| gpu.alloc(size)).into_iter().for_each(|block| gpu.free(block));
            gpu.cuda.finish(gpu.stream).unwrap();
            gpu.sim().get("calls:cuMemCreate")
        };
        assert_eq!([step(); 3], [(); 3].map(|()| step()));
        gpu.free(kept);
    });
}

#[test]
fn a_spilled_block_is_not_reused_under_queued_work() {
    spilling(64 * MIB).run(|gpu| {
        let (_kept, other) = (gpu.alloc(64 * MIB), gpu.new_stream());
        for size in [MIB, 64 * MIB] {
            let first = gpu.alloc(size);
            gpu.block(gpu.stream).open_soon();
            gpu.free(first);
            gpu.free_on(gpu.alloc_on(size, other), other);
            gpu.verify();
        }
    });
}

#[test]
fn past_the_host_budget_it_is_out_of_memory_and_loses_nothing() {
    spilling(128 * MIB).variable("VRAMP_MAX_HOST", "64M").run(|gpu| {
        let kept = gpu.alloc(96 * MIB);
        assert_eq!(gpu.cuda.alloc(128 * MIB).unwrap_err().code, Code::OUT_OF_MEMORY);
        assert_eq!(gpu.cuda.alloc_async(128 * MIB, gpu.stream).unwrap_err().code, Code::OUT_OF_MEMORY);
        gpu.free(gpu.alloc(96 * MIB));
        gpu.free(kept);
        gpu.assert_nothing_is_left();
    });
}

#[test]
fn any_failing_call_leaves_the_books_right() {
    spilling(64 * MIB).simulate(|gpu| {
        gpu.sim().fail_each_call(|arm| {
            arm();
            let address = gpu.cuda.alloc_async(128 * MIB, gpu.stream);
            gpu.sim().set("fail_call", 0);
            address.into_iter().for_each(|address| gpu.free(gpu.fill(address, 128 * MIB, gpu.stream)));
            gpu.assert_nothing_is_left();
            assert_eq!(gpu.books().host_bytes, 0);
        });
    });
}

#[test]
fn the_headroom_is_used_when_the_host_has_no_room() {
    Machine::with_devices(&[GIB]).cuda().variable("VRAMP_SPILL", 1).variable("VRAMP_MAX_HOST", "8M").simulate(|gpu| {
        let _kept = gpu.alloc_plain(768 * MIB);
        let _in_headroom = (gpu.alloc(64 * MIB), gpu.alloc_plain(64 * MIB));
        assert_eq!((gpu.books().held_bytes, gpu.books().spilled_bytes), (896 * MIB, 0));
    });
}

#[test]
fn frees_that_are_still_queued_are_waited_for() {
    spilling(256 * MIB).variable("VRAMP_MAX_HOST", "160M").run(|gpu| {
        let other = gpu.new_stream();
        for size in [20 * MIB, 384 * MIB] {
            let earlier = gpu.alloc_on(size, other);
            gpu.block(other).open_soon();
            gpu.free_on(earlier, other);
            let block = gpu.alloc(384 * MIB);
            assert_eq!(gpu.books().spilled_bytes, 128 * MIB);
            gpu.free(block);
            gpu.assert_nothing_is_left();
        }
    });
}

#[test]
fn little_of_what_was_spilled_stays_once_it_is_freed() {
    spilling(64 * MIB).variable("VRAMP_MAX_HOST", "8G").with_host().simulate(|gpu| {
        let blocks: Vec<_> = [2 * GIB].into_iter().chain([20 * MIB; 100]).map(|size| gpu.alloc(size)).collect();
        blocks.into_iter().for_each(|block| gpu.free(block));
        gpu.verify();
        (0..2).for_each(|_| gpu.watch.look_around());
        assert!(gpu.books().host_bytes <= GIB + 256 * MIB, "{:?}", gpu.books());
    });
}

#[test]
fn a_model_gets_its_ring_on_a_device_that_spilled_blocks_have_filled() {
    spilling(128 * MIB).run(|gpu| {
        let network = Network::new(gpu, None, &[8 * MIB; 12]);
        network.passes(2);
        let blocks: Vec<_> = (0..32).map(|_| gpu.alloc_plain(8 * MIB)).collect();
        assert!(gpu.books().spilled_bytes > 0);
        assert!(network.passes(3).ring_bytes >= 8 * MIB, "{:?}", network.stats());
        blocks.iter().for_each(|block| gpu.check(*block, gpu.stream));
        gpu.verify();
        gpu.assert_books_balance();
    });
}
