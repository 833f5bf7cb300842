//! CUDA graph capture, inside and beside a malloc graph.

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
        gpu.reset_graph(graph).unwrap();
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
