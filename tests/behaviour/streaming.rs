//! Models that are larger than their memory.

use fastrand::Rng;
use vramp::plan::Order;

use crate::support::*;

/// Twelve layers, 216 MiB.
fn layers() -> Vec<usize> {
    [6 * MIB, 4 * KIB, 4 * MIB, 8 * MIB].repeat(12)
}

/// Runs passes until they settle, and requires that one more is all prefetch. Gives the bytes that it copied.
fn settled(gpu: &Gpu, network: &Network, pass: impl Fn()) -> usize {
    (0..8).for_each(|_| (pass(), gpu.cuda.synchronize().unwrap()).0);
    let figures = || (network.stats().demand_loads, network.stats().plans, network.stats().remaps, gpu.books().maps);
    let (before, copied) = (figures(), network.stats().copied_bytes);
    pass();
    assert_eq!(figures(), before, "{:?}", network.stats());
    network.stats().copied_bytes - copied
}

#[test]
fn a_model_that_fits_is_copied_once() {
    Machine::default().run(|gpu| {
        let network = Network::new(gpu, None, &layers());
        let stats = network.passes(5);
        assert_eq!((stats.copied_bytes, stats.ring_bytes, stats.streamed_bytes), (stats.weight_bytes, 0, 0));
        network.destroy();
        gpu.assert_nothing_is_left();
    });
}

#[test]
fn a_model_twice_the_cap_streams_little_more_than_what_does_not_fit() {
    Machine::capped(112 * MIB).run(|gpu| {
        let network = Network::new(gpu, None, &layers());
        let copied = settled(gpu, &network, || _ = network.passes(1));
        assert!((104 * MIB..160 * MIB).contains(&copied), "{:?}", network.stats());
        gpu.verify();
        let stats = network.stats();
        assert!(stats.link_busy_ns > 0 && stats.streamed_bytes == copied, "{stats:?}");
        gpu.assert_books_balance();
        network.destroy();
        gpu.assert_nothing_is_left();
    });
}

#[test]
fn streaming_never_makes_the_host_wait() {
    Machine::default().run(|gpu| {
        let network = Network::new(gpu, Some(96 * MIB), &layers());
        settled(gpu, &network, || _ = network.passes(1));
        let gate = gpu.block(gpu.stream);
        network.passes(1);
        gate.open();
    });
}

#[test]
fn an_order_is_learned_whatever_the_order_of_declaration() {
    Machine::default().run(|gpu| {
        let (network, mut order) = (Network::new(gpu, Some(96 * MIB), &layers()), (0..48).collect::<Vec<_>>());
        Rng::with_seed(1).shuffle(&mut order);
        // The first weight is tied to the last, and a backward pass follows.
        order.push(order[0]);
        settled(gpu, &network, || network.run(order.iter().chain(order.iter().rev()).copied()));
    });
}

#[test]
fn a_declared_order_is_prefetched_from_the_first_pass() {
    Machine::default().run(|gpu| {
        let (network, mut order) = (Network::new(gpu, Some(96 * MIB), &layers()), Order::default());
        (0..24).rev().for_each(|pair| order.push(&[2 * pair, 2 * pair + 1]));
        gpu.models.set_order(network.model, order.clone()).unwrap();
        order.steps().for_each(|step| network.step_on(step, gpu.stream));
        assert_eq!(network.stats().demand_loads, 1);
    });
}

#[test]
fn weights_may_be_packed_at_the_callers_offsets() {
    Machine::default().run(|gpu| {
        let (mut network, mut offset, mut rng) = (Network::empty(gpu, Some(64 * MIB)), 0, Rng::with_seed(2));
        for size in (0..120).map(|_| 32 * rng.usize(1..3 * MIB / 32)) {
            network.declare(size, Some(offset));
            offset += size;
        }
        assert_eq!(network.weights[119].address + network.weights[119].size, network.stats().base + offset);
        settled(gpu, &network, || _ = network.passes(1));
    });
}

#[test]
fn activations_take_memory_from_the_model_which_then_settles() {
    Machine::capped(256 * MIB).run(|gpu| {
        let network = Network::new(gpu, None, &layers());
        assert_eq!(network.passes(2).streamed_bytes, 0);
        let mut cache = Vec::new();
        for _ in 0..12 {
            cache.push(gpu.alloc(10 * MIB));
            network.passes(1);
        }
        assert!(settled(gpu, &network, || _ = network.passes(1)) > 0);
        cache.into_iter().for_each(|block| gpu.free(block));
        gpu.trim();
        assert_eq!(network.passes(8).streamed_bytes, 0);
    });
}

/// Allocates blocks of these many MiB, and then frees them.
fn live_together(gpu: &Gpu, sizes: &[usize]) {
    let blocks: Vec<_> = sizes.iter().map(|size| gpu.alloc(size * MIB)).collect();
    blocks.into_iter().for_each(|block| gpu.free(block));
}

#[test]
fn a_growing_heap_keeps_modest_gaps_and_takes_only_from_a_model_that_streams_anyway() {
    Machine::capped(576 * MIB).run(|gpu| {
        let (resident, streaming) = (Network::new(gpu, None, &[16 * MIB; 4]), Network::new(gpu, None, &[18 * MIB; 30]));
        (0..3).for_each(|_| _ = (resident.passes(1), streaming.passes(1)));
        gpu.cuda.synchronize().unwrap();
        live_together(gpu, &[24, 24]);
        live_together(gpu, &[96, 96]);
        let maps = gpu.books().maps;
        live_together(gpu, &[24, 24, 96, 96]);
        assert_eq!((gpu.books().maps, resident.stats().resident_bytes), (maps, 64 * MIB));
    });
}

#[test]
fn a_growing_heap_takes_a_gap_sooner_than_wait_for_a_streaming_model() {
    Machine::capped(512 * MIB).run(|gpu| {
        let network = Network::new(gpu, None, &[18 * MIB; 30]);
        settled(gpu, &network, || (live_together(gpu, &[96, 96]), _ = network.passes(1)).0);
        let gate = gpu.block(gpu.stream);
        let resident = network.passes(1).resident_bytes;
        live_together(gpu, &[30, 30]);
        assert_eq!(network.stats().resident_bytes, resident);
        gate.open();
    });
}

#[test]
fn activations_cost_the_model_little_more_than_their_peak() {
    const CAP: usize = 1024 * MIB;
    Machine::capped(CAP).run(|gpu| {
        let network = Network::new(gpu, None, &[[18 * MIB, 18 * MIB, 36 * MIB, 24 * MIB]; 10].concat());
        let alloc = |size| gpu.cuda.alloc_async(size * MIB, gpu.stream).unwrap();
        let free = |address| gpu.cuda.free_async(address, gpu.stream).unwrap();
        // The tensors of a diffusion transformer's block. The live ones peak at 405 MiB.
        let block = |hidden, first| {
            let [normed, expanded] = [27, 108].map(alloc);
            network.run([first]);
            let [gated, query, key, value] = [108, 27, 27, 27].map(alloc);
            free(expanded);
            network.run([first + 1]);
            [54; 3].map(alloc).into_iter().for_each(free);
            let attended = alloc(27);
            [query, key, value].into_iter().for_each(free);
            let joined = alloc(135);
            network.run([first + 2, first + 3]);
            let next = alloc(27);
            [normed, gated, attended, joined, hidden].into_iter().for_each(free);
            next
        };
        settled(gpu, &network, || free((0..40).step_by(4).fold(alloc(27), block)));
        let settled = network.stats();
        assert!(settled.budget >= CAP - 405 * MIB * 11 / 8, "{settled:?}");
        gpu.trim();
        gpu.models.load(network.model, 0).unwrap();
        assert!(network.stats().budget < settled.budget + 64 * MIB, "it planned for the activations' memory");
    });
}

#[test]
fn a_small_gain_is_taken_if_it_ends_the_streaming() {
    Machine::capped(256 * MIB).run(|gpu| {
        let (network, block) = (Network::new(gpu, None, &layers()), gpu.alloc_plain(64 * MIB));
        assert!(network.passes(4).streamed_bytes > 0);
        gpu.free_plain(block);
        assert_eq!(network.passes(8).streamed_bytes, 0);
    });
}

#[test]
fn models_that_take_turns_keep_their_shares_and_one_that_runs_alone_takes_over() {
    Machine::capped(288 * MIB).run(|gpu| {
        let [first, second] = [(); 2].map(|()| Network::new(gpu, None, &layers()));
        settled(gpu, &first, || _ = (first.passes(1), second.passes(1)));
        assert!(first.stats().streamed_bytes + second.stats().streamed_bytes < 240 * MIB);
        assert_eq!(first.passes(20).streamed_bytes, 0);
        assert_eq!(second.passes(20).streamed_bytes, 0);
    });
}

fn play(gpu: &'static Gpu, seed: u64) {
    let mut rng = Rng::with_seed(seed);
    let sizes: Vec<_> = (0..24).map(|_| [512, 700 * KIB, 2 * MIB, 5 * MIB + 4][rng.usize(..4)]).collect();
    let (mut network, streams) = (Network::new(gpu, None, &sizes), [gpu.stream, gpu.new_stream(), Stream::PER_THREAD]);
    let (mut held, mut blocks, mut next) = (Vec::new(), Vec::new(), 0);
    for _ in 0..500 {
        let stream = streams[rng.usize(..3)];
        match rng.u8(..100) {
            ..50 if held.len() < 3 => {
                next = if rng.u8(..5) == 0 { rng.usize(..24) } else { (next + 1) % 24 };
                match gpu.models.acquire(network.model, &[next], stream) {
                    Ok(()) => held.push((next, stream)),
                    Err(error) => assert!(error.kind == ErrorKind::OutOfMemory && blocks.len() > 1, "{error}"),
                }
            }
            ..90 if !held.is_empty() => {
                let (id, stream) = held.swap_remove(rng.usize(..held.len()));
                gpu.check(network.weights[id], stream);
                gpu.models.release(network.model, &[id], stream).unwrap();
            }
            90..93 => blocks.extend(gpu.try_alloc_on(10 * MIB, gpu.stream)),
            93..97 => blocks.pop().into_iter().for_each(|block| gpu.free(block)),
            97 => gpu.models.set_budget(network.model, [None, Some(12 * MIB), Some(30 * MIB)][rng.usize(..3)]).unwrap(),
            98 => _ = gpu.models.load(network.model, 8 * MIB).unwrap(),
            99 if held.iter().all(|(id, _)| *id != next) => {
                let size = 4 * rng.usize(1..MIB);
                let (source, tag) = network.source(size);
                network.weights[next] =
                    Block::of(gpu.models.redeclare(network.model, next, &source, None).unwrap(), size, tag);
            }
            _ => {}
        }
        gpu.assert_books_balance();
    }
    blocks.into_iter().for_each(|block| gpu.free(block));
    network.destroy();
    gpu.verify();
    gpu.assert_nothing_is_left();
}

#[test]
fn any_use_on_any_stream_under_any_pressure_finds_the_right_bytes() {
    Machine::capped(48 * MIB).run(|gpu| {
        for seed in 0..std::env::var("VRAMP_TEST_SEEDS").map_or(10, |seeds| seeds.parse().unwrap()) {
            eprint!("\rseed {seed} ");
            play(gpu, seed);
        }
    });
}

#[test]
fn a_release_during_a_capture_covers_the_work_from_before_it() {
    Machine::default().simulate(|gpu| {
        let (network, side) = (Network::new(gpu, Some(4 * MIB), &[4 * MIB; 4]), gpu.new_stream());
        gpu.models.acquire(network.model, &[0], gpu.stream).unwrap();
        gpu.check(network.weights[0], gpu.stream);
        gpu.capture(|| gpu.models.release(network.model, &[0], gpu.stream).unwrap());
        network.step_on(&[1], side);
        gpu.cuda.finish(side).unwrap();
    });
}

#[test]
fn memory_above_the_budget_goes_once_its_weights_are_released() {
    Machine::default().run(|gpu| {
        let (network, all) = (Network::new(gpu, None, &[4 * MIB; 32]), (0..32).collect::<Vec<_>>());
        for _ in 0..2 {
            gpu.models.acquire(network.model, &all, gpu.stream).unwrap();
            gpu.models.set_budget(network.model, Some(32 * MIB)).unwrap();
            gpu.models.release(network.model, &all, gpu.stream).unwrap();
            let stats = network.passes(3);
            assert!(stats.resident_bytes + stats.ring_bytes <= 32 * MIB, "{stats:?}");
        }
    });
}

#[test]
fn one_step_above_the_budget_does_not_fail_the_others() {
    Machine::default().run(|gpu| {
        let network = Network::new(gpu, Some(16 * MIB), &[4 * MIB; 12]);
        for _ in 0..10 {
            network.step_on(&[0, 1, 2, 3, 4], gpu.stream);
            network.run(5..12);
        }
        assert_eq!(network.stats().acquires, 80);
    });
}

#[test]
fn weights_that_are_held_in_batches_settle_on_a_larger_ring() {
    Machine::default().run(|gpu| {
        let network = Network::new(gpu, Some(160 * MIB), &[4 * MIB; 64]);
        let pass = || {
            for batch in (0..64).collect::<Vec<_>>().chunks(8) {
                batch.iter().for_each(|id| gpu.models.acquire(network.model, &[*id], gpu.stream).unwrap());
                batch.iter().for_each(|id| gpu.check(network.weights[*id], gpu.stream));
                gpu.models.release(network.model, batch, gpu.stream).unwrap();
            }
        };
        settled(gpu, &network, pass);
    });
}

#[test]
fn an_estimate_changes_no_plan() {
    Machine::capped(320 * MIB).simulate(|gpu| {
        let run = |estimates: bool| {
            let (live, next) = (Network::new(gpu, None, &[8 * MIB; 32]), Network::new(gpu, None, &[8 * MIB]));
            for id in (0..32).cycle().take(12 * 32) {
                live.run([id]);
                match id {
                    16 => gpu.free(gpu.alloc(128 * MIB)),
                    30 if estimates => {
                        [&live, &next].iter().for_each(|it| _ = gpu.models.estimate(it.model, None, 0.0, 0.0))
                    }
                    31 => gpu.cuda.finish(gpu.stream).unwrap(),
                    _ => {}
                }
            }
            let stats = live.stats();
            [live, next].into_iter().for_each(Network::destroy);
            gpu.assert_nothing_is_left();
            (stats.plans, stats.evicted_bytes, stats.copied_bytes)
        };
        // The first run starts with a heap that has never been used.
        let [_, alone, beside_estimates] = [false, false, true].map(run);
        assert_eq!(beside_estimates, alone);
    });
}

#[test]
fn a_first_pass_out_of_order_copies_little_more_than_it_uses() {
    Machine::default().run(|gpu| {
        let network = Network::new(gpu, Some(128 * MIB), &[512 * KIB; 512]);
        let mut order: Vec<_> = (0..512).collect();
        fastrand::Rng::with_seed(1).shuffle(&mut order);
        network.run(order);
        assert!(network.stats().copied_bytes < 256 * MIB * 3 / 2, "{:?}", network.stats());
    });
}

#[test]
fn a_first_pass_out_of_order_is_not_taken_for_timings() {
    Machine::default().run(|gpu| {
        let network = Network::new(gpu, Some(100 * MIB), &[512 * KIB; 400]);
        let mut order: Vec<_> = (0..400).collect();
        Rng::with_seed(1).shuffle(&mut order);
        network.run([order[0]]);
        let before = network.stats().plans;
        network.run(order[1..].iter().copied());
        assert_eq!(network.stats().plans, before);
        gpu.verify();
    });
}
