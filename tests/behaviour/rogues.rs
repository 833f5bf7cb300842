//! Allocations that outlive their scope.

use vramp::api::GraphHandle;

use crate::support::*;

const PASSES: usize = 7;
const SCOPES: usize = 50;

/// Runs the passes, and requires that from the third on nothing breaks, is mapped or grows.
fn assert_settles(gpu: &Gpu, case: &str, pass: impl Fn(GraphHandle)) {
    let graph = gpu.graph();
    let figures = (0..PASSES).map(|_| {
        gpu.pass(graph, || pass(graph));
        let (books, stats) = (gpu.books(), gpu.graphs.stats(graph).unwrap());
        assert_eq!(stats.live_rogues, 0);
        (stats.breaks, books.maps, books.unmaps, books.held_bytes, books.address_bytes, stats.address_bytes)
    });
    let figures: Vec<_> = figures.collect();
    assert!(figures[1..].iter().all(|figure| *figure == figures[1]), "{case}: {figures:?}");
    gpu.graphs.destroy(graph).unwrap();
    gpu.verify();
    gpu.assert_nothing_is_left();
}

/// The points in one turn of the loop at which a rogue can be freed.
const POINTS: usize = 8;

fn leave_rogues(gpu: &Gpu, graph: GraphHandle, size: usize, lifetime: usize) {
    let (mut rogues, mut now) = (std::collections::VecDeque::<(usize, Block)>::new(), 0);
    let mut tick = |new: Option<Block>| {
        now += 1;
        rogues.extend(new.map(|block| (now + lifetime, block)));
        if let Some((_, block)) = rogues.pop_front_if(|(due, _)| *due == now) {
            gpu.free(block);
        }
    };
    for _ in 0..SCOPES {
        let rogue = gpu.scope(graph, "block", || {
            tick(None);
            let temporary = gpu.alloc(size);
            tick(None);
            let rogue = gpu.alloc(size);
            tick(None);
            gpu.free(temporary);
            tick(None);
            gpu.graphs.set_paused(graph, true).unwrap();
            tick(None);
            gpu.graphs.set_paused(graph, false).unwrap();
            gpu.scope(graph, "inner", || tick(None));
            tick(None);
            rogue
        });
        tick(Some(rogue));
    }
    rogues.into_iter().for_each(|(_, block)| gpu.free(block));
}

#[test]
fn a_rogue_can_be_freed_at_every_point_before_the_root_closes() {
    Machine::default().run(|gpu| {
        for lifetime in 0..=SCOPES * POINTS {
            assert_settles(gpu, &format!("freed after {lifetime}"), |graph| leave_rogues(gpu, graph, KIB, lifetime));
        }
    });
}

#[test]
fn large_rogues_settle_too() {
    Machine::default().run(|gpu| {
        for size in [9 * MIB, 40 * MIB] {
            for lifetime in (0..=POINTS).chain([3 * POINTS, SCOPES * POINTS]) {
                assert_settles(gpu, &format!("{size}, {lifetime}"), |graph| leave_rogues(gpu, graph, size, lifetime));
            }
        }
    });
}

#[test]
fn the_plain_loop_over_blocks_settles() {
    Machine::default().run(|gpu| {
        for size in [KIB, 9 * MIB, 40 * MIB] {
            assert_settles(gpu, &size.to_string(), |graph| {
                let block = |x: Block| {
                    let (hidden, wide) = (gpu.alloc(size), gpu.alloc(4 * size));
                    gpu.free(hidden);
                    let y = gpu.alloc(size);
                    [wide, x].into_iter().for_each(|block| gpu.free(block));
                    y
                };
                gpu.free((0..SCOPES).fold(gpu.alloc(size), |x, _| gpu.scope(graph, "block", || block(x))));
            });
        }
    });
}

#[test]
fn a_rogue_outlives_its_graph_and_can_be_freed_from_anywhere() {
    Machine::default().run(|gpu| {
        let other = gpu.new_stream();
        let frees: [&(dyn Fn(Block) + Sync); 4] = [
            &|block| gpu.free(block),
            &|block| gpu.free_on(block, other),
            &|block| gpu.on_another_thread(|| gpu.cuda.free_async(block.address, other).unwrap()),
            &|block| gpu.free_plain(block),
        ];
        for (free, size) in frees.into_iter().flat_map(|free| [(free, KIB), (free, 6 * MIB)]) {
            let graph = gpu.graph();
            let rogue = gpu.pass(graph, || gpu.scope(graph, "block", || gpu.alloc(size)));
            gpu.pass(graph, || gpu.free(gpu.alloc(64 * MIB)));
            gpu.graphs.destroy(graph).unwrap();
            assert_eq!(gpu.books().held_bytes, size.next_multiple_of(2 * MIB));
            gpu.check(rogue, gpu.stream);
            gpu.cuda.finish(gpu.stream).unwrap();
            free(rogue);
            gpu.assert_nothing_is_left();
        }
    });
}

#[test]
fn a_fence_lifts_when_its_rogue_is_freed() {
    Machine::default().run(|gpu| {
        let graph = gpu.graph();
        let rogue = gpu.pass(graph, || gpu.scope(graph, "leaks", || gpu.alloc(8 * MIB)));
        let tidy = |name| {
            let block =
                gpu.pass(graph, || gpu.scope(graph, name, || Some(gpu.alloc(8 * MIB)).inspect(|b| gpu.free(*b))));
            block.unwrap()
        };
        assert!(!tidy("before").overlaps(&rogue));
        gpu.free(rogue);
        assert_eq!(tidy("after").address, rogue.address);
    });
}

#[test]
fn a_step_that_stops_escaping_returns_to_the_graph() {
    Machine::default().run(|gpu| {
        let graph = gpu.graph();
        gpu.free(gpu.pass(graph, || gpu.alloc(4 * MIB)));
        (0..10).for_each(|_| gpu.pass(graph, || gpu.free(gpu.alloc(4 * MIB))));
        let before = gpu.graphs.stats(graph).unwrap();
        gpu.pass(graph, || gpu.free(gpu.alloc(4 * MIB)));
        assert_eq!(gpu.graphs.stats(graph).unwrap().replayed, before.replayed + 1);
    });
}

#[test]
fn rogues_of_dead_graphs_keep_few_addresses() {
    Machine::with_devices(&[80 * GIB]).simulate(|gpu| {
        let graph = gpu.graph();
        for _ in 0..100 {
            gpu.pass(graph, || gpu.cuda.alloc_async(2 * MIB, gpu.stream).unwrap());
            gpu.graphs.reset(graph).unwrap();
        }
        assert_eq!(gpu.books().address_bytes, 256 * GIB);
    });
}
