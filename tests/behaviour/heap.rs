//! Allocations outside a malloc graph.

use crate::support::*;

#[test]
fn a_warm_pair_on_one_stream_makes_no_driver_call() {
    Machine::default().simulate(|gpu| {
        let pair = |size| gpu.cuda.free_async(gpu.cuda.alloc_async(size, gpu.stream).unwrap(), gpu.stream).unwrap();
        let sizes = [100, 4 * MIB, 100 * MIB];
        sizes.into_iter().for_each(pair);
        let calls = gpu.sim().get("calls");
        sizes.into_iter().cycle().take(300).for_each(pair);
        assert_eq!(gpu.sim().get("calls"), calls);
    });
}

#[test]
fn plain_blocks_of_sizes_that_come_round_again_are_not_remapped() {
    Machine::default().run(|gpu| {
        let round = || [4 * MIB, 32 * MIB, 100 * MIB].map(|size| gpu.free_plain(gpu.alloc_plain(size)));
        (0..4).for_each(|_| _ = round());
        let maps = gpu.books().maps;
        round();
        assert_eq!(gpu.books().maps, maps);
    });
}

fn odd_sizes_are_aligned_and_apart(gpu: &Gpu) {
    let sizes = [1, 128, 6912, MIB, MIB + 1, 2 * MIB - 1, 2 * MIB, 2 * MIB + 1, 32 * MIB + 1];
    let blocks: Vec<_> = sizes.into_iter().flat_map(|size| [gpu.alloc(size), gpu.alloc_plain(size)]).collect();
    for (index, block) in blocks.iter().enumerate() {
        assert_eq!(block.address % 512, 0);
        assert!(!blocks[..index].iter().any(|other| other.overlaps(block)));
    }
    blocks.into_iter().for_each(|block| gpu.free(block));
    assert_eq!(gpu.cuda.alloc(0).map_err(|error| error.code), if is_hip() { Ok(0) } else { Err(Code::INVALID_VALUE) });
    assert_eq!(gpu.cuda.alloc_async(0, gpu.stream), Ok(0));
    for size in [usize::MAX, usize::MAX - MIB, 1 << 50] {
        assert_eq!(gpu.cuda.alloc(size).unwrap_err().code, Code::OUT_OF_MEMORY);
        assert_eq!(gpu.cuda.alloc_async(size, gpu.stream).unwrap_err().code, Code::OUT_OF_MEMORY);
    }
    gpu.assert_nothing_is_left();
}

#[test]
fn sizes_need_not_be_multiples_of_the_granularity() {
    Machine::default().run(odd_sizes_are_aligned_and_apart);
}

#[test]
fn a_fine_granularity_changes_nothing() {
    Machine::default().knob("granularity", 4 * KIB).simulate(odd_sizes_are_aligned_and_apart);
}

#[test]
fn a_coarse_granularity_changes_nothing() {
    Machine::default().knob("granularity", 64 * MIB).simulate(odd_sizes_are_aligned_and_apart);
}

#[test]
fn small_blocks_share_pages() {
    Machine::default().run(|gpu| {
        for _ in 0..100_000 {
            gpu.cuda.alloc(256).unwrap();
            gpu.cuda.alloc_async(256, gpu.stream).unwrap();
        }
        assert_eq!(gpu.books().held_bytes, 2 * (100_000 * 512usize).next_multiple_of(2 * MIB));
    });
}

#[test]
fn a_block_stays_with_its_stream_until_its_free_is_done() {
    Machine::default().run(|gpu| {
        let other = gpu.new_stream();
        for size in [KIB, 4 * MIB, 64 * MIB] {
            let (first, gate) = (gpu.alloc(size), gpu.block(gpu.stream));
            gpu.free(first);
            let second = gpu.alloc_on(size, other);
            assert!(!second.overlaps(&first));
            gate.open();
            gpu.free_on(second, other);
        }
    });
}

#[test]
fn a_full_device_makes_the_stream_wait_for_another_streams_free_and_not_the_host() {
    Machine::capped(128 * MIB).run(|gpu| {
        let other = gpu.new_stream();
        // One block, part of one, and the pages of several that lie apart.
        for (freed, wanted) in [(&[128 * MIB][..], 128 * MIB), (&[128 * MIB], 3 * KIB), (&[32 * MIB; 4], 64 * MIB)] {
            let (blocks, gate): (Vec<_>, _) =
                (freed.iter().map(|size| gpu.alloc(*size)).collect(), gpu.block(gpu.stream));
            blocks.iter().step_by(2).for_each(|block| gpu.free(*block));
            if blocks.len() > 1 && is_hip() {
                gate.open_soon();
            }
            let taken = gpu.alloc_on(wanted, other);
            gate.open();
            gpu.free_on(taken, other);
            blocks.iter().skip(1).step_by(2).for_each(|block| gpu.free(*block));
            gpu.assert_nothing_is_left();
        }
    });
}

#[test]
fn a_large_free_can_be_followed_although_memory_was_not_short() {
    Machine::capped(8 * GIB).run(|gpu| {
        let (other, first, gate) = (gpu.new_stream(), gpu.alloc(4 * GIB), gpu.block(gpu.stream));
        gpu.free(first);
        let second = gpu.alloc_on(5 * GIB, other);
        gate.open();
        gpu.free_on(second, other);
    });
}

#[test]
fn no_stream_is_made_to_wait_for_a_late_event() {
    Machine::capped(GIB).simulate(|gpu| {
        let other = gpu.new_stream();
        // Too small for an event of its own. The next one covers the blocked work too.
        gpu.free(gpu.alloc(8 * MIB));
        let (_rest, gate) = (gpu.alloc_plain(GIB - 8 * MIB), gpu.block(gpu.stream));
        gate.open_soon();
        gpu.free_on(gpu.alloc_on(8 * MIB, other), other);
        assert_eq!(gpu.sim().get("calls:cuStreamWaitEvent"), 0);
    });
}

#[test]
fn streams_that_keep_a_cap_nearly_full_are_not_refused() {
    Machine::capped(GIB).run(|gpu| {
        let (share, mut random) = (GIB * 95 / 100 / 4, fastrand::Rng::with_seed(1));
        let mut streams = [(); 4].map(|()| (gpu.new_stream(), Vec::<Block>::new()));
        for turn in 0..4000 {
            let ((stream, live), size) = (&mut streams[turn % 4], random.usize(MIB..share));
            while live.iter().map(|block| block.size).sum::<usize>() + size > share {
                gpu.cuda.free_async(live.swap_remove(random.usize(..live.len())).address, *stream).unwrap();
                gpu.cuda.finish(*stream).unwrap();
            }
            live.push(Block::of(gpu.cuda.alloc_async(size, *stream).unwrap(), size, 0));
        }
    });
}

#[test]
fn freed_memory_goes_back_after_a_second_of_disuse_but_not_while_it_is_used() {
    Machine::default().simulate(|gpu| {
        let lasting = gpu.alloc(64 * MIB);
        let round = |size| {
            gpu.free(gpu.alloc(size));
            gpu.cuda.finish(gpu.stream).unwrap();
            gpu.watch.look_around();
            gpu.books()
        };
        let busy = [(); 12].map(|()| round(512 * MIB));
        assert_eq!((busy[11].maps, busy[11].held_bytes), (busy[0].maps, 576 * MIB));
        assert!([(); 6].map(|()| round(KIB))[5].held_bytes <= 128 * MIB + 2 * MIB);
        (0..6).for_each(|_| gpu.watch.look_around());
        assert_eq!(gpu.books().held_bytes, 64 * MIB);
        gpu.free(lasting);
    });
}

#[test]
fn a_full_device_does_not_wait_for_work_queued_after_the_free() {
    Machine::capped(128 * MIB).run(|gpu| {
        let other = gpu.new_stream();
        gpu.free(gpu.alloc(128 * MIB));
        let gate = gpu.block(gpu.stream);
        gpu.free_on(gpu.alloc_on(128 * MIB, other), other);
        gate.open();
    });
}

#[test]
fn a_plain_free_waits_for_every_stream() {
    Machine::default().run(|gpu| {
        let (block, gate) = (gpu.alloc_plain(4 * MIB), gpu.block(gpu.stream));
        gpu.check(block, gpu.stream);
        gate.open_soon();
        gpu.cuda.free(block.address).unwrap();
        assert!(gate.is_open());
    });
}

#[test]
fn a_destroyed_streams_handle_does_not_inherit_its_frees() {
    Machine::default().run(|gpu| {
        let doomed = gpu.new_stream();
        let (first, gate) = (gpu.alloc_on(4 * MIB, doomed), gpu.block(doomed));
        gpu.free_on(first, doomed);
        gpu.cuda.destroy_stream(doomed).unwrap();
        assert!(!gpu.alloc_on(4 * MIB, gpu.new_stream()).overlaps(&first));
        gate.open();
    });
}

#[test]
fn each_thread_has_a_default_stream_of_its_own() {
    Machine::default().run(|gpu| {
        let (first, gate) = (gpu.alloc_on(4 * MIB, Stream::PER_THREAD), gpu.block(Stream::PER_THREAD));
        gpu.free_on(first, Stream::PER_THREAD);
        gpu.on_another_thread(|| {
            gpu.cuda.use_device(Ordinal(0)).unwrap();
            assert!(!gpu.cuda.alloc_async(4 * MIB, Stream::PER_THREAD).is_ok_and(|address| address == first.address));
        });
        gate.open();
    });
}

#[test]
fn stale_and_interior_pointers_are_refused() {
    Machine::default().run(|gpu| {
        for block in [gpu.alloc_plain(KIB), gpu.alloc_plain(4 * MIB), gpu.alloc(4 * MIB)] {
            assert_eq!(gpu.cuda.free(block.address + 512).unwrap_err().code, Code::INVALID_VALUE);
            gpu.free_plain(block);
            assert_eq!(gpu.cuda.free(block.address).unwrap_err().code, Code::INVALID_VALUE);
        }
        assert_eq!((gpu.cuda.free(0), gpu.cuda.free_async(0, gpu.stream)), (Ok(()), Ok(())));
    });
}

#[test]
fn scattered_free_pages_serve_one_large_block() {
    Machine::capped(256 * MIB).run(|gpu| {
        let blocks: Vec<_> = (0..64).map(|_| gpu.alloc(4 * MIB)).collect();
        blocks.iter().step_by(2).for_each(|block| gpu.free(*block));
        gpu.free(gpu.alloc(128 * MIB));
        blocks.iter().skip(1).step_by(2).for_each(|block| gpu.free(*block));
        gpu.assert_nothing_is_left();
    });
}

#[test]
fn large_gaps_are_moved_to_spare_growth_until_the_heap_comes_to_rest() {
    Machine::capped(16 * GIB).run(|gpu| {
        let round = || {
            let [gap, bystander] = [GIB, 64 * MIB].map(|size| gpu.alloc(size));
            gpu.free(gap);
            gpu.free(gpu.alloc(2 * GIB));
            gpu.free(bystander);
            gpu.books()
        };
        assert_eq!(round().peak_held_bytes, 2 * GIB + 64 * MIB);
        let maps: Vec<_> = (0..12).map(|_| round().maps).collect();
        assert_eq!(maps[9], maps[11]);
    });
}

#[test]
fn at_the_cap_a_block_uses_the_gaps_between_larger_ones() {
    Machine::capped(1056 * MIB).run(|gpu| {
        for (size, count, smaller) in [(33 * MIB, 32, 30 * MIB), (1536 * KIB, 704, MIB)] {
            let mut blocks: Vec<_> = (0..count).map(|_| gpu.cuda.alloc_async(size, gpu.stream).unwrap()).collect();
            blocks.iter().step_by(2).for_each(|block| gpu.cuda.free_async(*block, gpu.stream).unwrap());
            blocks.iter_mut().step_by(2).for_each(|block| *block = gpu.cuda.alloc_async(smaller, gpu.stream).unwrap());
            blocks.into_iter().for_each(|block| gpu.cuda.free_async(block, gpu.stream).unwrap());
            gpu.assert_nothing_is_left();
        }
    });
}

#[test]
fn at_the_cap_a_stream_reuses_its_own_frees_of_another_size_without_waiting() {
    Machine::capped(256 * MIB).run(|gpu| {
        for [first, second] in [[256 * MIB, 16 * MIB], [16 * MIB, 256 * MIB]] {
            let gate = gpu.block(gpu.stream);
            for size in [first, second] {
                (0..256 * MIB / size)
                    .map(|_| gpu.alloc(size))
                    .collect::<Vec<_>>()
                    .into_iter()
                    .for_each(|block| gpu.free(block));
            }
            gate.open();
            gpu.assert_nothing_is_left();
        }
    });
}

#[test]
fn a_free_that_is_hidden_behind_seconds_of_later_work_is_still_waited_for() {
    Machine::capped(256 * MIB).simulate(|gpu| {
        gpu.free(gpu.alloc(160 * MIB));
        let gate = gpu.block(gpu.stream);
        std::thread::spawn(move || (std::thread::sleep(std::time::Duration::from_millis(3500)), gate.open()));
        assert!(gpu.try_alloc_on(160 * MIB, gpu.new_stream()).is_ok());
    });
}
