//! Weights that are paged on demand, and scratch buffers.

use vramp::clients::region::PageState;

use crate::support::*;

const PAGE: usize = 32 * MIB;

#[test]
fn a_signature_repeats_only_while_the_bytes_do() {
    Machine::default().run(|gpu| {
        let (model, mut seen) = (gpu.region(4 * PAGE), Vec::new());
        let mut assert_changed = |model| {
            let signature = gpu.touch(model, 0, PAGE + MIB).unwrap();
            assert!(!seen.contains(&signature));
            assert_eq!(gpu.touch(model, 0, PAGE + MIB), Some(signature));
            seen.push(signature);
        };
        assert_changed(model);
        for neighbour_first in [false, true] {
            assert_eq!(gpu.regions.evict(model, 1).unwrap(), PAGE);
            gpu.regions.prioritize(model).unwrap();
            if neighbour_first {
                gpu.touch(model, PAGE + MIB, MIB).unwrap();
            }
            assert_changed(model);
        }
        gpu.regions.invalidate(model, 0, 4).unwrap();
        assert_changed(model);
        let base = gpu.base(model);
        gpu.regions.destroy(model).unwrap();
        let successor = gpu.region(4 * PAGE);
        assert_eq!(gpu.base(successor), base);
        assert_changed(successor);
    });
}

#[test]
fn eviction_takes_only_unpinned_weights() {
    Machine::capped(256 * MIB).run(|gpu| {
        let (model, table) = (gpu.loaded_region(6 * PAGE), gpu.alloc_plain(PAGE));
        gpu.regions.fault(model, 5 * PAGE, PAGE).unwrap().unwrap();
        let pinned = gpu.fill(gpu.base(model) + 5 * PAGE, PAGE, gpu.stream);
        gpu.free(gpu.alloc(6 * PAGE));
        let mut states = vec![PageState::Absent; 5];
        states.push(PageState::Pinned);
        assert_eq!(gpu.regions.page_states(model, 100).unwrap(), states);
        gpu.check(pinned, gpu.stream);
        gpu.free(table);
    });
}

#[test]
fn a_model_larger_than_memory_settles_on_a_fixed_resident_set() {
    Machine::capped(16 * PAGE).simulate(|gpu| {
        let model = gpu.region(24 * PAGE);
        assert_eq!(gpu.sweep(model), 8);
        let costly = ["calls:cuMemMap", "calls:cuMemUnmap", "calls:cuCtxSynchronize"];
        let before = costly.map(|key| gpu.sim().get(key));
        assert!((0..2000).all(|_| gpu.sweep(model) == 8));
        assert_eq!(costly.map(|key| gpu.sim().get(key)), before);
        assert!(gpu.sim().get("events") <= 513);
    });
}

#[test]
fn a_fault_takes_only_from_lower_priorities_and_not_below_a_limit() {
    Machine::capped(8 * PAGE).run(|gpu| {
        let (first, second) = (gpu.loaded_region(8 * PAGE), gpu.region(8 * PAGE));
        gpu.regions.set_floor(first, 2 * PAGE).unwrap();
        assert_eq!((gpu.sweep(second), gpu.sweep(first)), (2, 6));
        gpu.regions.prioritize(first).unwrap();
        assert_eq!((gpu.sweep(first), gpu.resident(second)), (0, 0));
        gpu.regions.prioritize(second).unwrap();
        gpu.regions.deprioritize(second).unwrap();
        assert_eq!(gpu.sweep(second), 8);
    });
}

#[test]
fn a_watermark_evicts_above_it_as_pins_go() {
    Machine::default().run(|gpu| {
        let model = gpu.loaded_region(4 * PAGE);
        gpu.regions.fault(model, 3 * PAGE, MIB).unwrap().unwrap();
        gpu.regions.set_watermark(model, PAGE).unwrap();
        assert_eq!(gpu.resident(model), 2 * PAGE);
        gpu.regions.unpin(model, 3 * PAGE, MIB, &[]).unwrap();
        assert_eq!((gpu.resident(model), gpu.sweep(model)), (PAGE, 3));
    });
}

#[test]
fn eviction_waits_for_the_last_use_even_from_a_thread_with_no_context() {
    Machine::capped(2 * PAGE).run(|gpu| {
        for streams in [&[gpu.stream][..], &[]] {
            let (model, rival) = (gpu.region(2 * PAGE), gpu.region(2 * PAGE));
            gpu.regions.fault(model, 0, 2 * PAGE).unwrap().unwrap();
            let (weight, gate) = (gpu.fill(gpu.base(model), 2 * PAGE, gpu.stream), gpu.block(gpu.stream));
            gpu.check(weight, gpu.stream);
            gpu.regions.unpin(model, 0, 2 * PAGE, streams).unwrap();
            gate.open_soon();
            assert!(
                gpu.on_another_thread(|| gpu.regions.fault(rival, 0, 2 * PAGE)).unwrap().is_some() && gate.is_open()
            );
            [model, rival].into_iter().for_each(|region| gpu.regions.destroy(region).unwrap());
        }
    });
}

#[test]
fn eviction_does_not_wait_for_unrelated_work() {
    Machine::capped(2 * PAGE).run(|gpu| {
        gpu.loaded_region(2 * PAGE);
        let gates = [gpu.new_stream(), gpu.stream].map(|stream| gpu.block(stream));
        assert_eq!(gpu.sweep(gpu.region(2 * PAGE)), 0);
        gates.into_iter().for_each(Gate::open);
    });
}

#[test]
fn stray_unpins_are_refused_and_leaked_pins_die_with_their_region() {
    Machine::capped(4 * PAGE).run(|gpu| {
        let model = gpu.region(8 * PAGE);
        gpu.regions.fault(model, 0, MIB).unwrap().unwrap();
        gpu.touch(model, MIB, MIB).unwrap();
        assert_eq!(gpu.regions.fault(model, PAGE, 7 * PAGE).unwrap(), None);
        for (offset, size) in [(MIB, MIB), (PAGE, 7 * PAGE)] {
            assert_eq!(gpu.regions.unpin(model, offset, size, &[]).unwrap_err().kind, ErrorKind::NotPinned);
        }
        assert_eq!(
            (gpu.regions.evict(model, usize::MAX).unwrap(), gpu.regions.stats(model).unwrap().pinned_bytes),
            (0, PAGE)
        );
        gpu.check(gpu.fill(gpu.base(model), MIB, gpu.stream), gpu.stream);
        gpu.regions.destroy(model).unwrap();
        assert_eq!(gpu.books().held_bytes, 0);
    });
}

#[test]
fn ranges_and_sizes_are_checked() {
    Machine::default().run(|gpu| {
        let model = gpu.region(PAGE + 1);
        for (offset, size) in [(0, 0), (0, PAGE + 2), (PAGE + 1, 1), (usize::MAX, 2)] {
            assert_eq!(gpu.regions.fault(model, offset, size).unwrap_err().kind, ErrorKind::InvalidArgument);
        }
        assert!(gpu.touch(model, PAGE, 1).is_some());
        assert_eq!(gpu.scratch.create(Ordinal(0), 0).unwrap_err().kind, ErrorKind::InvalidArgument);
        assert_eq!(gpu.scratch.create(Ordinal(0), usize::MAX).unwrap_err().kind, ErrorKind::LimitExceeded);
    });
}

#[test]
fn a_scratch_buffer_grows_in_place_and_evicts_for_it() {
    Machine::capped(4 * PAGE).run(|gpu| {
        let (model, (scratch, base)) = (gpu.loaded_region(3 * PAGE), gpu.scratch.create(Ordinal(0), GIB).unwrap());
        assert_eq!(gpu.scratch.grow(scratch, 3 * MIB).unwrap(), 4 * MIB);
        let start = gpu.fill(base, 3 * MIB, gpu.stream);
        gpu.scratch.grow(scratch, 3 * PAGE).unwrap();
        assert_eq!(gpu.scratch.grow(scratch, 5 * PAGE).unwrap_err().kind, ErrorKind::OutOfMemory);
        assert_eq!((gpu.scratch.grow(scratch, 1).unwrap(), gpu.resident(model)), (3 * PAGE, PAGE));
        gpu.check(start, gpu.stream);
        gpu.scratch.destroy(scratch).unwrap();
        assert_eq!(gpu.books().held_bytes, PAGE);
    });
}
