//! A region that chooses which weights miss. The simulator's modelled clock plays the part of the copies and kernels.

use std::ops::Range;

use vramp::api::RegionHandle;
use vramp::clients::region::RegionOptions;
use vramp::driver::{Ordinal, Stream};

use crate::support::*;

const COUNT: usize = 24;
/// No weight starts or ends on a page.
const SIZE: usize = 21 * MIB + 512;
const ROOM: usize = 288 * MIB;
/// Nanoseconds.
const COMPUTE: usize = 1_000_000;
const COPY: usize = 1_900_000;

struct Program {
    gpu: &'static Gpu,
    region: RegionHandle,
    uploads: Vec<Option<(u64, Block)>>,
    /// A miss that is not in this range takes much longer, as if it came from a disk.
    cached: Range<usize>,
    used: Range<usize>,
}

#[derive(Debug, Default, PartialEq)]
struct Pass {
    misses: Vec<usize>,
    uploads: usize,
    nanoseconds: usize,
}

impl Program {
    fn new(gpu: &'static Gpu) -> Self {
        gpu.sim().set("link_picoseconds_per_byte", 1);
        let options = RegionOptions { size: 4 * COUNT * SIZE, spreads_misses: true, ..RegionOptions::default() };
        let region = gpu.regions.create(Ordinal(0), &options).unwrap();
        Self { gpu, region, uploads: vec![None; COUNT], cached: 0..COUNT, used: 0..COUNT }
    }

    /// Checks every weight that it is given.
    fn pass(&mut self) -> Pass {
        let (gpu, mut pass, mut last_miss) = (self.gpu, Pass::default(), 0);
        for index in self.used.clone() {
            let mut wait = 0;
            if let Some(signature) = gpu.regions.fault(self.region, index * SIZE, SIZE).unwrap() {
                let (_, block) =
                    *self.uploads[index].take().filter(|(known, _)| *known == signature).get_or_insert_with(|| {
                        pass.uploads += 1;
                        (signature, gpu.fill(gpu.base(self.region) + index * SIZE, SIZE, gpu.stream))
                    });
                self.uploads[index] = Some((signature, block));
                gpu.check(block, gpu.stream);
                gpu.regions.unpin(self.region, index * SIZE, SIZE, &[]).unwrap();
            } else {
                let copy = if self.cached.contains(&index) { COPY } else { 5 * COPY };
                wait = (last_miss + copy).saturating_sub(pass.nanoseconds);
                last_miss = pass.nanoseconds + wait;
                pass.misses.push(index);
            }
            self.spend(wait);
            gpu.free_on(gpu.alloc_on(512, Stream::LEGACY), Stream::LEGACY);
            self.spend(COMPUTE);
            pass.nanoseconds += wait + COMPUTE;
        }
        gpu.verify();
        pass
    }

    fn spend(&self, nanoseconds: usize) {
        self.gpu.cuda.synchronize().unwrap();
        self.gpu.sim().set("pause_ns", nanoseconds);
    }

    fn after(&mut self, passes: usize) -> Pass {
        (0..passes).map(|_| self.pass()).last().unwrap()
    }

    /// Gives the last pass with a plain watermark, and the first steady one after it.
    fn settle(&mut self) -> (Pass, Pass) {
        let plain = self.after(2);
        assert_eq!((&plain.misses, plain.uploads), (&(ROOM / SIZE..COUNT).collect(), 0));
        (plain, self.after(2))
    }
}

fn machine() -> Machine {
    // A little more, for the results of the operations.
    Machine::capped(ROOM + 2 * MIB)
}

#[test]
fn misses_are_spread_from_the_third_pass_and_stay_so_in_the_next_turn() {
    machine().simulate(|gpu| {
        let mut program = Program::new(gpu);
        let (plain, spread) = program.settle();
        assert!(spread.uploads == 0 && spread.nanoseconds * 6 < plain.nanoseconds * 5, "{plain:?} {spread:?}");
        assert!(spread.misses.len() <= plain.misses.len() + 1, "{spread:?}");
        (0..40).for_each(|_| assert_eq!(program.pass(), spread));
        let rival = gpu.loaded_region(ROOM);
        gpu.regions.prioritize(program.region).unwrap();
        assert_eq!((program.pass().misses, program.pass()), (spread.misses.clone(), spread));
        [rival, program.region].into_iter().for_each(|region| gpu.regions.destroy(region).unwrap());
        gpu.assert_nothing_is_left();
    });
}

#[test]
fn a_change_that_is_slower_is_taken_back() {
    machine().simulate(|gpu| {
        let mut program = Program { cached: ROOM / SIZE..COUNT, ..Program::new(gpu) };
        let (plain, slower) = program.settle();
        assert!(slower.nanoseconds > plain.nanoseconds);
        program.pass();
        (0..25).for_each(|_| assert_eq!(program.pass(), plain));
    });
}

#[test]
fn the_holes_close_once_there_is_room() {
    machine().simulate(|gpu| {
        let mut program = Program::new(gpu);
        program.settle();
        gpu.change_settings(&[("max_vram", "0")]).unwrap();
        gpu.regions.prioritize(program.region).unwrap();
        assert!(program.pass().misses.is_empty());
    });
}

#[test]
fn the_holes_close_within_a_turn_too() {
    machine().simulate(|gpu| {
        let mut program = Program::new(gpu);
        program.settle();
        gpu.change_settings(&[("max_vram", "0")]).unwrap();
        assert_eq!(program.after(20), Pass { nanoseconds: COUNT * COMPUTE, ..Pass::default() });
    });
}

#[test]
fn holes_that_no_timed_pass_confirms_last_for_one_turn() {
    machine().simulate(|gpu| {
        let mut program = Program::new(gpu);
        let (plain, spread) = program.settle();
        let mut turn = || {
            gpu.regions.prioritize(program.region).unwrap();
            program.pass().misses
        };
        assert_eq!(turn(), spread.misses);
        assert_eq!([turn(), turn()][1], plain.misses);
    });
}

#[test]
fn a_floor_in_the_middle_of_a_turn_takes_no_more_memory() {
    machine().simulate(|gpu| {
        let mut program = Program::new(gpu);
        let ((_, spread), resident) = (program.settle(), gpu.resident(program.region));
        gpu.regions.set_floor(program.region, usize::MAX).unwrap();
        assert_eq!((program.after(3), gpu.resident(program.region)), (spread, resident));
    });
}

#[test]
fn what_the_program_has_chosen_stays_as_it_chose() {
    machine().simulate(|gpu| {
        let mut program = Program::new(gpu);
        let region = program.region;
        let steerings: [(&dyn Fn(), usize); 2] = [
            (&|| gpu.regions.set_watermark(region, 128 * MIB).unwrap(), 128 * MIB),
            (&|| gpu.regions.prioritize(region).and_then(|()| gpu.regions.set_floor(region, ROOM)).unwrap(), ROOM),
        ];
        for (steer, resident) in steerings {
            gpu.regions.prioritize(region).unwrap();
            assert_ne!(program.after(6).misses[0], ROOM / SIZE);
            steer();
            assert_eq!(program.after(20).misses, Vec::from_iter(resident / SIZE..COUNT));
        }
        gpu.regions.set_floor(region, 0).unwrap();
        gpu.regions.evict(region, 64 * MIB).unwrap();
        let left = gpu.resident(region);
        program.after(20);
        assert!(gpu.resident(region) <= left && left <= ROOM - 64 * MIB);
    });
}

#[test]
fn a_pinned_weight_keeps_its_bytes_through_a_change() {
    machine().simulate(|gpu| {
        let mut program = Program::new(gpu);
        // Pins that last from before the first pass, so that they are no part of any.
        gpu.regions.fault(program.region, 0, 8 * SIZE).unwrap().unwrap();
        gpu.regions.prioritize(program.region).unwrap();
        program.after(2);
        let blocks: Vec<_> = program.uploads[..8].iter().map(|upload| upload.unwrap().1).collect();
        assert!(program.pass().misses[0] < 8);
        blocks.iter().for_each(|block| gpu.check(*block, gpu.stream));
        gpu.verify();
        let before = gpu.resident(program.region);
        gpu.regions.unpin(program.region, 0, 8 * SIZE, &[]).unwrap();
        assert!(gpu.resident(program.region) < before);
        program.after(3);
    });
}

#[test]
fn weights_are_right_through_changes_of_room_and_sleeps() {
    machine().simulate(|gpu| {
        let (mut program, mut random) = (Program::new(gpu), fastrand::Rng::with_seed(7));
        for _ in 0..40 {
            match random.u8(..5) {
                0 => gpu.change_settings(&[("max_vram", &format!("{}M", random.usize(130..600)))]).unwrap(),
                1 => gpu.free(gpu.alloc(random.usize(1..100) * MIB)),
                2 => gpu.sleep().and_then(|()| gpu.wake()).unwrap(),
                _ => gpu.regions.prioritize(program.region).unwrap(),
            }
            program.after(random.usize(1..6));
            gpu.assert_books_balance();
        }
    });
}

#[test]
fn a_first_pass_loads_nothing_that_lower_weights_would_evict() {
    machine().simulate(|gpu| {
        let region = Program::new(gpu).region;
        let hits = (0..COUNT).rev().filter(|index| gpu.touch(region, index * SIZE, SIZE).is_some());
        assert_eq!((hits.count(), gpu.books().evicted_bytes), (ROOM / SIZE, 0));
    });
}

#[test]
fn weights_that_are_never_used_keep_no_others_out_for_long() {
    machine().simulate(|gpu| {
        let mut program = Program { used: COUNT - 8..COUNT, ..Program::new(gpu) };
        assert_eq!([program.pass().misses.len(), program.after(2).misses.len()], [8, 0]);
    });
}
