//! Recording and replaying.

use vramp::api::GraphHandle;

use vramp::clients::graph::GraphOptions;

use crate::support::*;

fn layer(gpu: &Gpu, graph: GraphHandle, size: usize) -> [usize; 3] {
    gpu.scope(graph, "layer", || {
        let (first, second) = (gpu.alloc(size), gpu.alloc(300));
        gpu.free(first);
        let third = gpu.alloc(2 * size);
        [second, third].into_iter().for_each(|block| gpu.free(block));
        [first, second, third].map(|block| block.address)
    })
}

#[test]
fn a_repeated_visit_gets_the_same_addresses_with_no_driver_call() {
    Machine::default().simulate(|gpu| {
        let graph = gpu.graph();
        let pass = || {
            let blocks = [100, 4 * MIB, 70 * MIB].map(|size| gpu.cuda.alloc_async(size, gpu.stream).unwrap());
            blocks.map(|address| gpu.cuda.free_async(address, gpu.stream).map(|()| address).unwrap())
        };
        let (recorded, calls) = (gpu.pass(graph, pass), gpu.sim().get("calls"));
        assert_eq!((gpu.pass(graph, pass), gpu.sim().get("calls")), (recorded, calls));
        let stats = gpu.graphs.stats(graph).unwrap();
        assert_eq!((stats.passes, stats.placed, stats.replayed, stats.breaks), (2, 3, 3, 0));
    });
}

#[test]
fn a_break_adds_a_branch_and_both_replay() {
    Machine::default().run(|gpu| {
        let graph = gpu.graph();
        let rounds = [(); 3].map(|()| [4 * MIB, 6 * MIB].map(|size| gpu.pass(graph, || layer(gpu, graph, size))));
        assert_eq!([rounds[1], rounds[2]], [rounds[0]; 2]);
        assert_eq!(gpu.graphs.stats(graph).unwrap().breaks, 1);
    });
}

#[test]
fn a_strict_graph_names_the_break_and_stays_usable() {
    Machine::default().run(|gpu| {
        let graph = gpu.graphs.create(gpu.stream, GraphOptions { strict: true, ..Default::default() }).unwrap();
        gpu.pass(graph, || layer(gpu, graph, 4 * MIB));
        gpu.pass(graph, || {
            gpu.graphs.push_scope(graph, "layer").unwrap();
            gpu.free(gpu.alloc(6 * MIB));
            let error = gpu.graphs.pop_scope(graph).unwrap_err();
            assert_eq!(error.kind, ErrorKind::GraphBreak);
            assert!(error.message.contains("root/layer") && error.message.contains("6 MiB"), "{error}");
            layer(gpu, graph, 4 * MIB);
        });
    });
}

#[test]
fn only_the_watched_thread_and_stream_go_through_an_unpaused_graph() {
    Machine::default().run(|gpu| {
        let (graph, side) = (gpu.graph(), gpu.new_stream());
        let cached = gpu.alloc(4 * MIB);
        let outsiders = gpu.pass(graph, || {
            gpu.free(cached);
            gpu.free_on(gpu.alloc_on(MIB, side), side);
            let from_afar = gpu.on_another_thread(|| gpu.alloc(MIB));
            gpu.graphs.set_paused(graph, true).unwrap();
            [from_afar, gpu.alloc(MIB), gpu.alloc_plain(MIB)]
        });
        let stats = gpu.graphs.stats(graph).unwrap();
        assert_eq!((stats.peak_used_bytes, stats.rogues, stats.held_bytes), (0, 0, 0));
        outsiders.into_iter().for_each(|block| gpu.free(block));
    });
}

#[test]
fn after_a_stream_switch_the_other_streams_pages_are_used_only_once_it_has_finished() {
    Machine::default().run(|gpu| {
        let (graph, other) = (gpu.graph(), gpu.new_stream());
        let pass_on = |stream| {
            gpu.graphs.set_stream(graph, stream).unwrap();
            gpu.pass(graph, || {
                Some(gpu.alloc_on(8 * MIB, stream)).inspect(|block| gpu.free_on(*block, stream)).unwrap()
            })
        };
        let gate = gpu.block(gpu.stream);
        let first = pass_on(gpu.stream);
        assert!(!pass_on(other).overlaps(&first));
        gate.open();
        gpu.cuda.synchronize().unwrap();
        assert_eq!(pass_on(other).address, first.address);
    });
}

#[test]
fn abort_works_from_every_point_and_can_be_repeated() {
    Machine::capped(256 * MIB).run(|gpu| {
        let graph = gpu.graph();
        gpu.free(gpu.pass(graph, || gpu.scope(graph, "a", || gpu.alloc(4 * MIB))));
        for stop in 0..14 {
            let mut live = Vec::new();
            gpu.graphs.begin_pass(graph).unwrap();
            for event in 0..stop {
                match event {
                    0 | 3 | 6 => gpu.graphs.push_scope(graph, "a").unwrap(),
                    8 => assert!(gpu.try_alloc_on(255 * MIB, gpu.stream).is_err()),
                    10 => gpu.graphs.set_paused(graph, true).unwrap(),
                    _ => live.push(gpu.alloc(if event % 2 == 0 { KIB } else { 4 * MIB })),
                }
            }
            gpu.graphs.abort_pass(graph).unwrap();
            gpu.on_another_thread(|| gpu.graphs.abort_pass(graph)).unwrap();
            let recorded = gpu.pass(graph, || layer(gpu, graph, 4 * MIB));
            fastrand::Rng::with_seed(stop).shuffle(&mut live);
            live.into_iter().for_each(|block| gpu.free(block));
            assert_eq!(gpu.pass(graph, || layer(gpu, graph, 4 * MIB)), recorded);
            assert_eq!(gpu.graphs.stats(graph).unwrap().used_bytes, 0);
        }
        gpu.graphs.reset(graph).unwrap();
        assert_eq!(gpu.graphs.stats(graph).unwrap().steps, 0);
        gpu.assert_nothing_is_left();
    });
}

#[test]
fn changing_shapes_do_not_inflate_memory_or_addresses() {
    Machine::capped(2 * GIB).run(|gpu| {
        let graph = gpu.graph();
        let mut kept = Vec::new();
        for shape in 1..=200 {
            gpu.pass(graph, || {
                kept.push(gpu.scope(graph, "cache", || gpu.alloc(shape * KIB)));
                layer(gpu, graph, (shape * 37 % 200 + 1) * MIB);
            });
        }
        let stats = gpu.graphs.stats(graph).unwrap();
        assert!(stats.held_bytes <= stats.peak_used_bytes * 102 / 100 + 64 * MIB, "{stats:?}");
        assert!(stats.steps < 1000 && stats.address_bytes < 32 * GIB, "{stats:?}");
        gpu.free(gpu.alloc(2 * GIB - 32 * MIB));
        kept.into_iter().for_each(|block| gpu.free(block));
    });
}

#[test]
fn passes_with_more_names_or_shapes_than_are_remembered_go_on_replaying() {
    Machine::default().simulate(|gpu| {
        let graph = gpu.graph();
        let replayed_by_third = |body: &dyn Fn()| {
            let totals = [(); 3].map(|()| {
                gpu.pass(graph, body);
                gpu.graphs.stats(graph).unwrap().replayed
            });
            totals[2] - totals[1]
        };
        let visit = |name: &str, size| gpu.scope(graph, name, || gpu.free(gpu.alloc(size)));
        for model in ["first", "second"] {
            let experts = || (0..5000).for_each(|number| visit(&format!("{model} {number}"), KIB));
            assert!(replayed_by_third(&experts) >= 4096);
        }
        for sizes in [1..101, 101..201] {
            assert!(replayed_by_third(&|| sizes.clone().for_each(|size| visit("shapes", size * KIB))) >= 64);
        }
        assert!(gpu.graphs.stats(graph).unwrap().steps < 5000 * 4);
    });
}

#[test]
fn a_large_block_reuses_pages_on_both_sides_of_a_live_one() {
    Machine::default().run(|gpu| {
        let graph = gpu.graph();
        for _ in 0..2 {
            gpu.pass(graph, || {
                let [low, middle, high] = [(); 3].map(|()| gpu.alloc(100 * MIB));
                [low, high].into_iter().for_each(|block| gpu.free(block));
                gpu.free(gpu.alloc(200 * MIB));
                gpu.free(middle);
            });
        }
        assert_eq!(gpu.graphs.stats(graph).unwrap().held_bytes, 300 * MIB);
    });
}

#[test]
fn a_long_flat_scope_needs_no_deep_stack() {
    Machine::default().run(|gpu| {
        let record = || {
            let graph = gpu.graph();
            let pair = |_| gpu.cuda.free_async(gpu.cuda.alloc_async(KIB, gpu.stream).unwrap(), gpu.stream).unwrap();
            gpu.pass(graph, || (0..50_000).for_each(pair));
            assert_eq!(gpu.graphs.stats(graph).unwrap().steps, 100_001);
            gpu.graphs.destroy(graph).unwrap();
        };
        std::thread::Builder::new().stack_size(128 * KIB).spawn(record).unwrap().join().unwrap();
    });
}

#[test]
fn misuse_has_a_name_and_changes_nothing() {
    Machine::default().run(|gpu| {
        let (graph, second) = (gpu.graph(), gpu.graph());
        assert_eq!(gpu.graphs.pop_scope(graph).unwrap_err().kind, ErrorKind::GraphState);
        gpu.pass(graph, || {
            assert_eq!(gpu.graphs.begin_pass(second).unwrap_err().kind, ErrorKind::GraphState);
            assert_eq!(gpu.on_another_thread(|| gpu.graphs.pop_scope(graph)).unwrap_err().kind, ErrorKind::GraphState);
            assert_eq!(gpu.graphs.push_scope(graph, &"x".repeat(257)).unwrap_err().kind, ErrorKind::LimitExceeded);
            let depth = (0..).take_while(|_| gpu.graphs.push_scope(graph, "deep").is_ok()).count();
            assert_eq!(depth, 255);
            gpu.free(gpu.alloc(MIB));
            (0..depth).for_each(|_| _ = gpu.graphs.pop_scope(graph).unwrap());
        });
        let no_context = gpu.on_another_thread(|| gpu.graphs.create(Stream::NULL, Default::default()));
        assert_eq!(no_context.err().map(|error| error.kind), (!is_hip()).then_some(ErrorKind::NoContext));
        gpu.graphs.destroy(graph).unwrap();
        assert_eq!(gpu.graphs.begin_pass(graph).unwrap_err().kind, ErrorKind::InvalidHandle);
    });
}
