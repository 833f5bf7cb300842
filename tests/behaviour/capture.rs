//! CUDA graph capture, inside and beside a malloc graph.

use vramp::clients::graph::GraphOptions;

use crate::support::*;

#[test]
fn outside_a_malloc_graph_a_captured_allocation_is_the_drivers() {
    Machine::default().run(|gpu| {
        gpu.cuda.begin_capture(gpu.stream).unwrap();
        gpu.free(gpu.alloc(4 * MIB));
        gpu.cuda.launch(gpu.cuda.end_capture(gpu.stream).unwrap(), gpu.stream).unwrap();
        assert_eq!(gpu.books().ordered_allocations, 0);
    });
}

#[test]
fn nothing_is_placed_on_a_captures_scratch_until_the_graph_is_reset() {
    Machine::capped(256 * MIB).run(|gpu| {
        let graph = gpu.graph();
        let (executable, scratch) = gpu.pass(graph, || {
            gpu.cuda.begin_capture(gpu.stream).unwrap();
            let scratch = gpu.scope(graph, "captured", || [KIB, 16 * MIB].map(|size| gpu.alloc(size)));
            scratch.into_iter().for_each(|block| gpu.free(block));
            (gpu.cuda.end_capture(gpu.stream).unwrap(), scratch)
        });
        for _ in 0..3 {
            gpu.trim();
            gpu.pass(graph, || {
                let live = gpu.scope(graph, "captured", || [KIB, 16 * MIB].map(|size| gpu.alloc(size)));
                let filler = gpu.alloc_plain(192 * MIB);
                assert!(!live.iter().any(|block| scratch.iter().any(|scratch| scratch.overlaps(block))));
                gpu.cuda.launch(executable, gpu.stream).unwrap();
                live.into_iter().chain([filler]).for_each(|block| gpu.free(block));
            });
        }
        gpu.cuda.finish(gpu.stream).unwrap();
        gpu.cuda.destroy_graph(executable).unwrap();
        gpu.graphs.reset(graph).unwrap();
        gpu.assert_nothing_is_left();
    });
}

#[test]
fn a_step_that_was_live_during_a_capture_keeps_its_address() {
    Machine::capped(256 * MIB).run(|gpu| {
        let (graph, mut executable) = (gpu.graph(), None);
        let addresses = [(); 3].map(|()| {
            gpu.free_plain(gpu.alloc_plain(200 * MIB));
            gpu.trim();
            gpu.pass(graph, || {
                let (input, mut output) = (gpu.alloc(4 * MIB), gpu.alloc(4 * MIB));
                let executable = executable.get_or_insert_with(|| {
                    gpu.cuda.begin_capture(gpu.stream).unwrap();
                    gpu.cuda.copy(output.address, input.address, 4 * MIB, gpu.stream).unwrap();
                    gpu.cuda.end_capture(gpu.stream).unwrap()
                });
                gpu.cuda.launch(*executable, gpu.stream).unwrap();
                let address = output.address;
                output = input;
                output.address = address;
                [input, output].map(|block| (gpu.free(block), block.address).1)
            })
        });
        assert_eq!(addresses, [addresses[0]; 3]);
    });
}

#[test]
fn pressure_from_another_thread_leaves_a_capture_intact() {
    Machine::capped(256 * MIB).run(|gpu| {
        let (model, target, side) = (gpu.loaded_region(128 * MIB), gpu.alloc(2 * MIB), gpu.new_stream());
        let plain = gpu.cuda.alloc(2 * MIB).unwrap();
        gpu.free(gpu.alloc(96 * MIB));
        gpu.cuda.begin_capture(gpu.stream).unwrap();
        let target = gpu.fill(target.address, target.size, gpu.stream);
        gpu.on_another_thread(|| {
            gpu.cuda.use_device(Ordinal(0)).unwrap();
            gpu.cuda.free(plain).unwrap();
            gpu.cuda.free_async(gpu.cuda.alloc_async(200 * MIB, side).unwrap(), side).unwrap();
            gpu.trim();
        });
        gpu.cuda.launch(gpu.cuda.end_capture(gpu.stream).unwrap(), gpu.stream).unwrap();
        gpu.free(target);
        assert!(gpu.resident(model) <= 64 * MIB);
    });
}

fn a_captured_step_escapes(mode: &str) {
    Machine::default().variable("VRAMP_MODE", mode).run(|gpu| {
        let (graph, mut executable, mut bystanders) = (gpu.graph(), None, Vec::new());
        let addresses = [0, 1, 2, 3].map(|token| {
            let state = gpu.pass(graph, || {
                let state = gpu.cuda.alloc_async(4 * MIB, gpu.stream).unwrap();
                if token == 1 {
                    executable = Some(gpu.capture(|| _ = gpu.fill(state, 4 * MIB, gpu.stream)));
                }
                executable.inspect(|executable| gpu.cuda.launch(*executable, gpu.stream).unwrap());
                state
            });
            gpu.cuda.free_async(state, gpu.stream).unwrap();
            bystanders.push(gpu.alloc(4 * MIB));
            state
        });
        assert_eq!(addresses[1..], [addresses[1]; 3]);
        bystanders.into_iter().for_each(|block| gpu.free(block));
        gpu.graphs.destroy(graph).unwrap();
        gpu.assert_nothing_is_left();
    });
}

#[test]
fn a_step_that_escapes_keeps_its_address_once_a_capture_has_seen_it() {
    a_captured_step_escapes("arena");
}

#[test]
fn an_escaping_step_keeps_its_address_in_count_mode_too() {
    a_captured_step_escapes("count");
}

#[test]
fn a_rogue_that_was_live_during_a_capture_stays_mapped() {
    Machine::default().run(|gpu| {
        let graph = gpu.graph();
        let executable = gpu.pass(graph, || {
            let rogue = gpu.scope(graph, "embed", || gpu.alloc(4 * MIB));
            (gpu.capture(|| _ = gpu.fill(rogue.address, 4 * MIB, gpu.stream)), gpu.free(rogue)).0
        });
        gpu.trim();
        gpu.cuda.launch(executable, gpu.stream).unwrap();
        assert_eq!(gpu.books().graph_bytes, 4 * MIB);
    });
}

#[test]
fn idle_memory_makes_way_for_a_captured_allocation() {
    Machine::with_devices(&[GIB]).simulate(|gpu| {
        gpu.free_plain(gpu.alloc_plain(500 * MIB));
        gpu.cuda.launch(gpu.capture(|| gpu.free(gpu.alloc(600 * MIB))), gpu.stream).unwrap();
    });
}

#[test]
fn a_capture_begins_while_another_threads_free_waits_for_it() {
    Machine::default().simulate(|gpu| {
        let (plain, gate) = (gpu.cuda.alloc(4 * MIB).unwrap(), gpu.block(gpu.new_stream()));
        let synchronisations = gpu.sim().get("calls:cuCtxSynchronize");
        let free = std::thread::spawn(move || gpu.cuda.free(plain));
        while gpu.sim().get("calls:cuCtxSynchronize") == synchronisations {
            std::thread::yield_now();
        }
        gpu.capture(|| ());
        gate.open();
        free.join().unwrap().unwrap();
    });
}

fn a_second_devices_stream_joins(used_before: bool) {
    Machine::with_devices(&[GIB; 2]).simulate(|gpu| {
        gpu.cuda.use_device(Ordinal(1)).unwrap();
        let far = gpu.new_stream();
        let pair = || gpu.cuda.free_async(gpu.cuda.alloc_async(4 * MIB, far).unwrap(), far).unwrap();
        used_before.then(pair);
        gpu.cuda.use_device(Ordinal(0)).unwrap();
        gpu.capture(|| {
            gpu.cuda.order_after(far, gpu.stream).unwrap();
            gpu.cuda.use_device(Ordinal(1)).unwrap();
            pair();
            gpu.cuda.order_after(gpu.stream, far).unwrap();
        });
        assert_eq!(gpu.stats(Ordinal(1)).unwrap().ordered_allocations, u64::from(used_before));
        (0..8).for_each(|round| gpu.cuda.free(gpu.cuda.alloc((300 + 2 * round) * MIB).unwrap()).unwrap());
    });
}

#[test]
fn a_capture_can_spread_to_a_device_in_use() {
    a_second_devices_stream_joins(true);
}

#[test]
fn a_capture_can_spread_to_a_device_not_used_before() {
    a_second_devices_stream_joins(false);
}

#[test]
fn plain_frees_return_their_memory_while_another_thread_captures() {
    Machine::capped(256 * MIB).run(|gpu| {
        let target = gpu.alloc(MIB);
        let executable = gpu.capture(|| {
            gpu.fill(target.address, MIB, gpu.stream);
            gpu.on_another_thread(|| {
                gpu.cuda.use_device(Ordinal(0)).unwrap();
                (0..10).for_each(|round| gpu.cuda.free(gpu.cuda.alloc((100 + 2 * round) * MIB).unwrap()).unwrap());
            });
        });
        assert_eq!(gpu.cuda.launch(executable, gpu.stream), Ok(()));
    });
}

#[test]
fn a_captured_weight_stays_through_pressure_until_the_program_evicts_it() {
    Machine::capped(128 * MIB).run(|gpu| {
        let model = gpu.loaded_region(64 * MIB);
        gpu.regions.fault(model, 0, MIB).unwrap().unwrap();
        let weight = gpu.fill(gpu.base(model), MIB, gpu.stream);
        let executable = gpu.capture(|| {
            gpu.check(weight, gpu.stream);
            gpu.free(gpu.alloc(4 * MIB));
            gpu.regions.unpin(model, 0, MIB, &[gpu.stream]).unwrap();
        });
        for _ in 0..100 {
            assert!(gpu.cuda.alloc(128 * MIB).is_err());
            gpu.free_plain(gpu.alloc_plain(96 * MIB));
            gpu.cuda.launch(executable, gpu.stream).unwrap();
        }
        gpu.cuda.finish(gpu.stream).unwrap();
        assert_eq!((gpu.books().peak_held_bytes, gpu.regions.evict(model, usize::MAX).unwrap()), (128 * MIB, 32 * MIB));
    });
}

#[test]
fn serial_captures_share_their_scratch_and_not_their_results() {
    Machine::default().run(|gpu| {
        let graph =
            gpu.graphs.create(gpu.stream, GraphOptions { serial_captures: true, ..GraphOptions::default() }).unwrap();
        let layer = || {
            gpu.scope(graph, "layer", || {
                gpu.free(gpu.alloc(32 * MIB));
                gpu.alloc(2 * MIB)
            })
        };
        let (mut results, held) = (Vec::new(), || gpu.graphs.stats(graph).unwrap().held_bytes);
        let executables = gpu.pass(graph, || {
            gpu.free(layer());
            [(); 6].map(|()| gpu.capture(|| results.push(layer())))
        });
        assert!(held() <= 2 * 32 * MIB + 7 * 2 * MIB, "{}", held());
        for executable in executables.iter().chain(executables.iter().rev()) {
            gpu.cuda.launch(*executable, gpu.stream).unwrap();
        }
        results.into_iter().for_each(|result| gpu.free(result));
    });
}

#[test]
fn an_unpin_that_names_no_stream_during_a_capture_keeps_its_pages_for_the_graph() {
    Machine::capped(256 * MIB).run(|gpu| {
        let region = gpu.region(192 * MIB);
        gpu.regions.fault(region, 0, 192 * MIB).unwrap().unwrap();
        let weight = gpu.fill(gpu.base(region) + 191 * MIB, MIB, gpu.stream);
        let graph = gpu.capture(|| {
            gpu.check(weight, gpu.stream);
            gpu.regions.unpin(region, 0, 192 * MIB, &[]).unwrap();
        });
        assert!(gpu.cuda.alloc(128 * MIB).is_err());
        gpu.cuda.launch(graph, gpu.stream).unwrap();
    });
}
