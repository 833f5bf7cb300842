//! Threads that allocate on streams of their own, and so keep blocks to themselves without the device's lock.

use std::sync::mpsc;

use crate::support::*;

/// Has another thread free a block on another stream, after which this thread's frees are stashed.
fn contend(gpu: &Gpu) {
    gpu.free(gpu.alloc(KIB));
    gpu.on_another_thread(|| {
        gpu.cuda.use_device(Ordinal(0)).unwrap();
        let stream = gpu.new_stream();
        gpu.free_on(gpu.alloc_on(KIB, stream), stream);
    });
    gpu.free(gpu.alloc(4 * MIB));
}

#[test]
fn a_stashed_block_is_in_every_figure_and_can_be_freed_from_anywhere() {
    Machine::default().run(|gpu| {
        contend(gpu);
        let (live, _) = (gpu.alloc(4 * MIB), gpu.free(gpu.alloc(KIB)));
        let books = gpu.books();
        assert_eq!((books.ordered_allocations, books.frees, books.heap_used_bytes), (5, 4, 4 * MIB));
        gpu.free(live);
        let (again, other) = (gpu.alloc(4 * MIB), gpu.new_stream());
        gpu.cuda.order_after(other, gpu.stream).unwrap();
        gpu.free_on(again, other);
        assert_eq!(gpu.cuda.free_async(again.address, gpu.stream).unwrap_err().code, Code::INVALID_VALUE);
        gpu.assert_nothing_is_left();
    });
}

#[test]
fn a_stashed_block_stays_with_its_stream_until_its_free_is_done() {
    Machine::default().run(|gpu| {
        contend(gpu);
        let (first, gate) = (gpu.alloc(4 * MIB), gpu.block(gpu.stream));
        gpu.free(first);
        gpu.cuda.destroy_stream(gpu.stream).unwrap();
        assert!((0..3).all(|_| !gpu.alloc_on(4 * MIB, gpu.new_stream()).overlaps(&first)));
        gate.open();
    });
}

#[test]
fn a_stash_serves_no_capture_no_graph_and_no_sleeping_device() {
    Machine::default().run(|gpu| {
        contend(gpu);
        let graph = gpu.graph();
        gpu.pass(graph, || gpu.free(gpu.alloc(4 * MIB)));
        assert_eq!(gpu.graphs.stats(graph).unwrap().peak_used_bytes, 4 * MIB);

        contend(gpu);
        let served = gpu.books().ordered_allocations + 1;
        gpu.free(gpu.alloc(4 * MIB));
        gpu.capture(|| gpu.cuda.free_async(gpu.cuda.alloc_async(4 * MIB, gpu.stream).unwrap(), gpu.stream).unwrap());
        assert_eq!(gpu.books().ordered_allocations, served);

        let block = gpu.alloc(4 * MIB);
        gpu.sleep().unwrap();
        gpu.cuda.free_async(block.address, gpu.stream).unwrap();
        assert!(gpu.cuda.alloc_async(4 * MIB, gpu.stream).is_err());
        gpu.wake().unwrap();
    });
}

#[test]
fn threads_that_pass_blocks_around_lose_no_bytes() {
    Machine::default().run(|gpu| {
        let (sender, receiver) = mpsc::channel::<Block>();
        let work = |seed| {
            gpu.cuda.use_device(Ordinal(0)).unwrap();
            let (stream, mut random, mut live) = (gpu.new_stream(), fastrand::Rng::with_seed(seed), Vec::new());
            for _ in 0..3000 {
                match random.u8(..100) {
                    0 => assert!(gpu.books().heap_used_bytes <= 4 * MIB),
                    1..4 if !live.is_empty() => {
                        gpu.cuda.finish(stream).unwrap();
                        sender.send(live.swap_remove(0)).unwrap();
                    }
                    4..50 if live.len() < 20 => live.push(gpu.alloc_on(KIB << random.u8(..4), stream)),
                    _ => live.pop().into_iter().for_each(|block| gpu.free_on(block, stream)),
                }
            }
            live.into_iter().for_each(|block| gpu.free_on(block, stream));
        };
        std::thread::scope(|threads| (0..4).for_each(|seed| _ = threads.spawn(move || work(seed))));
        receiver.try_iter().for_each(|block| gpu.free(block));
        gpu.assert_nothing_is_left();
        assert_eq!(gpu.books().ordered_allocations, gpu.books().frees);
    });
}
