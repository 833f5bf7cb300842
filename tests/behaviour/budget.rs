//! The cap, the headroom and the order of reclaim.

use crate::support::*;

#[test]
fn the_cap_is_the_total_and_idle_memory_is_free_but_weights_are_not() {
    Machine::capped(GIB).run(|gpu| {
        gpu.loaded_region(256 * MIB);
        gpu.alloc(128 * MIB);
        gpu.free(gpu.alloc(256 * MIB));
        let info = gpu.cuda.memory_info().unwrap();
        assert_eq!((info.free, info.total), (640 * MIB, GIB));
    });
}

#[test]
fn the_cap_holds_for_all_kinds_together_and_can_be_lowered() {
    Machine::capped(12 * GIB).simulate(|gpu| {
        let models = [gpu.region(10 * GIB), gpu.region(10 * GIB)];
        let (scratch, _) = gpu.scratch.create(Ordinal(0), 3 * GIB).unwrap();
        gpu.scratch.grow(scratch, 3 * GIB).unwrap();
        for cap in [12 * GIB, 8 * GIB] {
            gpu.change_settings(&[("max_vram", &cap.to_string())]).unwrap();
            assert!(gpu.sim().get("used_bytes:0") <= cap);
            for model in models.into_iter().cycle().take(4) {
                gpu.regions.prioritize(model).unwrap();
                gpu.sweep(model);
                assert_eq!(gpu.resident(model), cap - 3 * GIB);
            }
        }
        assert_eq!(gpu.cuda.alloc(6 * GIB).unwrap_err().code, Code::OUT_OF_MEMORY);
        assert_eq!(gpu.sim().get("peak_used_bytes:0"), 12 * GIB);
    });
}

#[test]
fn cached_memory_goes_before_graph_pages_and_those_before_weights() {
    Machine::capped(GIB).run(|gpu| {
        let (model, graph) = (gpu.loaded_region(512 * MIB), gpu.graph());
        gpu.pass(graph, || gpu.free(gpu.alloc(256 * MIB)));
        gpu.free(gpu.alloc(256 * MIB));
        let after_taking_more = || {
            gpu.alloc_plain(256 * MIB);
            (gpu.books().graph_bytes, gpu.resident(model))
        };
        assert_eq!([(); 3].map(|()| after_taking_more()), [(256 * MIB, 512 * MIB), (0, 512 * MIB), (0, 256 * MIB)]);
    });
}

#[test]
fn queued_frees_make_room_for_a_model() {
    Machine::with_devices(&[10 * GIB]).simulate(|gpu| {
        gpu.free(gpu.alloc(7 * GIB));
        gpu.loaded_region(6 * GIB);
        gpu.assert_books_balance();
    });
}

#[test]
fn a_request_that_cannot_fit_evicts_nothing() {
    Machine::capped(GIB).run(|gpu| {
        let (model, _kept) = (gpu.loaded_region(512 * MIB), gpu.alloc(256 * MIB));
        for size in [800 * MIB, 2 * GIB] {
            assert_eq!(gpu.cuda.alloc(size).unwrap_err().code, Code::OUT_OF_MEMORY);
            assert_eq!(gpu.cuda.alloc_async(size, gpu.stream).unwrap_err().code, Code::OUT_OF_MEMORY);
        }
        assert_eq!(gpu.resident(model), 512 * MIB);
        gpu.free(gpu.alloc(768 * MIB));
    });
}

#[test]
fn headroom_evicts_but_never_refuses() {
    Machine::with_devices(&[2 * GIB]).variable("VRAMP_HEADROOM", "512M").simulate(|gpu| {
        let model = gpu.region(2 * GIB);
        gpu.sweep(model);
        assert_eq!(gpu.resident(model), 1536 * MIB);
        gpu.alloc_plain(GIB);
        assert_eq!(gpu.resident(model), 512 * MIB);
        gpu.alloc_plain(GIB);
        assert_eq!(gpu.resident(model), 0);
    });
}

#[test]
fn memory_that_another_program_takes_is_made_good_from_weights() {
    Machine::with_devices(&[4 * GIB]).simulate(|gpu| {
        let model = gpu.loaded_region(2 * GIB);
        gpu.sim().set("foreign_bytes:0", 2 * GIB);
        gpu.alloc_plain(GIB);
        assert_eq!(gpu.resident(model), 768 * MIB);
    });
}

#[test]
fn a_lagging_free_figure_neither_overshoots_nor_evicts() {
    Machine::with_devices(&[8 * GIB]).knob("free_lag_ms", 500).simulate(|gpu| {
        let burst: Vec<_> = (0..6).map(|_| gpu.cuda.alloc(GIB).unwrap()).collect();
        std::thread::sleep(std::time::Duration::from_millis(300));
        burst.into_iter().for_each(|address| gpu.cuda.free(address).unwrap());
        let model = gpu.loaded_region(4 * GIB);
        for step in 1..=100 {
            gpu.free(gpu.alloc(step * MIB));
            assert_eq!(gpu.sweep(model), 0);
            std::thread::sleep(std::time::Duration::from_millis(8));
        }
        assert_eq!(gpu.books().evicted_bytes, 0);
    });
}

#[test]
fn count_mode_leaves_allocations_to_the_driver_but_caps_and_evicts() {
    Machine::capped(GIB).variable("VRAMP_MODE", "count").run(|gpu| {
        let model = gpu.loaded_region(GIB);
        let blocks = [gpu.alloc_plain(512 * MIB), gpu.alloc(256 * MIB)];
        let books = gpu.books();
        assert_eq!((books.driver_bytes, books.heap_bytes, gpu.resident(model)), (768 * MIB, 0, 256 * MIB));
        assert_eq!(gpu.cuda.alloc(512 * MIB).unwrap_err().code, Code::OUT_OF_MEMORY);
        blocks.into_iter().for_each(|block| gpu.free(block));
        assert_eq!(gpu.books().driver_bytes, 0);
    });
}

#[test]
fn a_pass_over_resident_weights_notices_another_program() {
    Machine::with_devices(&[GIB]).simulate(|gpu| {
        let (old, model) = (gpu.loaded_region(384 * MIB), gpu.loaded_region(256 * MIB));
        gpu.sim().set("foreign_bytes:0", 384 * MIB);
        std::thread::sleep(std::time::Duration::from_millis(60));
        assert_eq!((gpu.sweep(model), gpu.resident(old)), (0, 128 * MIB));
    });
}
