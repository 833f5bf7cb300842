//! Reads any bytes as a program that calls the C API and the hooked allocators, with good and bad arguments.
//!
//! Each call must give an outcome that its arguments allow. After each, the books must match the simulator's, and the
//! simulator must have seen no violation.

use std::ffi::CStr;

use arbitrary::Unstructured;
use vramp::clients::graph::GraphStats;
use vramp::clients::region::RegionStats;
use vramp::report::DeviceStats;

use super::abi::*;
use crate::support::{Block, Code, GIB, Gpu, KIB, MIB, Stream};

const MOST_BLOCKS: usize = 12;
const MOST_OF_A_KIND: usize = 3;
const SIZES: [usize; 10] = [4, 300, 6912, 300 * KIB, MIB, MIB + 4, 2 * MIB, 9 * MIB, 33 * MIB, 70 * MIB];
const ODD_SIZES: [usize; 6] = [0, 1, GIB, 1 << 63, usize::MAX - MIB, usize::MAX];
const CAPS: [&CStr; 4] = [c"256M", c"64M", c"130M", c"512M"];

struct Region {
    handle: Handle,
    base: usize,
    size: usize,
    /// All its work goes here, so overlapping weights are written in order.
    stream: Stream,
    pins: Vec<(usize, usize)>,
    /// The weights that nothing has overwritten, each with its signature at the upload.
    uploads: Vec<(Block, u64)>,
}

struct Scratch {
    handle: Handle,
    base: usize,
    backed: usize,
    contents: Option<Block>,
}

struct Program<'a> {
    gpu: &'a Gpu,
    input: Unstructured<'a>,
    streams: [Stream; 4],
    /// Each with the stream that last used it.
    blocks: Vec<(Block, Stream)>,
    regions: Vec<Region>,
    scratches: Vec<Scratch>,
    graphs: Vec<Handle>,
    /// Handles that name nothing.
    dead: Vec<Handle>,
    held_before: usize,
}

#[track_caller]
fn expect(outcome: Outcome, allowed: &[Outcome]) -> bool {
    assert!(allowed.contains(&outcome), "outcome {outcome} is not among {allowed:?}: {}", last_error());
    assert!(outcome == OK || !last_error().is_empty());
    outcome == OK
}

fn set_cap(cap: &'static CStr) -> Outcome {
    vramp_init(&Settings { struct_size: size_of::<Settings>(), max_vram: Some(cap).into(), headroom: None.into() })
}

fn region_stats(region: Handle) -> RegionStats {
    let mut stats = RegionStats { struct_size: size_of::<RegionStats>(), ..RegionStats::default() };
    expect(vramp_region_stats(region, &mut stats), &[OK]);
    stats
}

fn graph_stats(graph: Handle) -> GraphStats {
    let mut stats = GraphStats { struct_size: size_of::<GraphStats>(), ..GraphStats::default() };
    expect(vramp_graph_stats(graph, &mut stats), &[OK]);
    stats
}

extern "C" fn page_out(succeeds: usize, _offset: usize, _size: usize, saved: &mut bool) {
    *saved = succeeds != 0;
}

impl Program<'_> {
    fn below(&mut self, end: usize) -> usize {
        self.input.choose_index(end).unwrap_or(0)
    }

    fn rarely(&mut self) -> bool {
        self.below(16) == 15
    }

    fn any<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    fn size(&mut self) -> usize {
        if self.rarely() { self.any(&ODD_SIZES) } else { self.any(&SIZES) }
    }

    /// Mostly the first, so that graphs see allocations.
    fn stream(&mut self) -> Stream {
        let index = self.below(8).saturating_sub(4);
        self.streams[index]
    }

    fn allocate(&mut self) {
        let (size, stream, cuda) = (self.size(), self.stream(), &self.gpu.cuda);
        match if self.below(5) == 4 { cuda.alloc(size) } else { cuda.alloc_async(size, stream) } {
            Ok(_) if size == 0 => {}
            Ok(address) => {
                let block = self.gpu.fill(address, size, stream);
                assert!(!self.blocks.iter().any(|(other, _)| other.overlaps(&block)));
                self.blocks.push((block, stream));
            }
            Err(error) => assert!(error.code == Code::OUT_OF_MEMORY || !SIZES.contains(&size), "{size}: {error}"),
        }
    }

    fn free(&mut self) {
        let (index, stream, gpu) = (self.below(self.blocks.len()), self.stream(), self.gpu);
        let (block, last_user) = self.blocks.remove(self.blocks.len() - 1 - index);
        let is_plain = self.rarely();
        let stream = if is_plain { gpu.stream } else { stream };
        if stream != last_user {
            gpu.cuda.order_after(stream, last_user).unwrap();
        }
        if is_plain { gpu.free_plain(block) } else { gpu.free_on(block, stream) }
    }

    fn create_region(&mut self) {
        let (size, page_size) = (self.size().saturating_mul(self.any(&[1, 3, 4])), self.any(&[0, 1, 6 * MIB]));
        let (page_out, user_data) = (self.rarely().then_some(page_out as _), self.below(2));
        let struct_size = size_of::<RegionOptions>();
        let options = RegionOptions { struct_size, page_size, flags: self.any(&[0, 1]), page_out, user_data };
        let mut handle = 0;
        if expect(vramp_region_create(0, size, &options, &mut handle), &[reservation_outcome(size)]) {
            let (base, stream) = (region_stats(handle).base, self.stream());
            self.regions.push(Region { handle, base, size, stream, pins: Vec::new(), uploads: Vec::new() });
        }
    }

    fn range(&mut self, index: usize) -> (usize, usize, bool) {
        let whole = self.regions[index].size;
        let offset = if self.rarely() { self.size() & !3 } else { whole / 32 * 4 * self.below(8) };
        let size = if self.rarely() { self.size() } else { whole.div_ceil(8) };
        (offset, size, size > 0 && offset.checked_add(size).is_some_and(|end| end <= whole))
    }

    fn fault(&mut self, index: usize) {
        let ((offset, size, is_valid), mut signature) = (self.range(index), 0);
        let region = &mut self.regions[index];
        let allowed: &[_] = if is_valid { &[OK, CALLBACK_FAILED] } else { &[INVALID_ARGUMENT] };
        if !expect(vramp_region_fault(region.handle, offset, size, &mut signature), allowed) || signature == 0 {
            return;
        }
        region.pins.push((offset, size));
        let wanted = (region.base + offset, size, signature);
        match region.uploads.iter().find(|(block, signature)| (block.address, block.size, *signature) == wanted) {
            Some((block, _)) => self.gpu.check(*block, region.stream),
            None => {
                let block = self.gpu.fill(region.base + offset, size, region.stream);
                region.uploads.retain(|(other, _)| !other.overlaps(&block));
                region.uploads.push((block, signature));
            }
        }
    }

    fn unpin(&mut self, index: usize) {
        let (offset, size, is_valid) = self.range(index);
        let (at_random, stream_count) = (self.rarely(), self.any(&[1, 1, 0, 2]));
        let region = &mut self.regions[index];
        let (offset, size) = region.pins.first().copied().filter(|_| !at_random).unwrap_or((offset, size));
        let pin = region.pins.iter().position(|pin| *pin == (offset, size));
        let allowed: &[_] = match pin.map(|pin| region.pins.remove(pin)) {
            Some(_) => &[OK, CALLBACK_FAILED],
            None if is_valid => &[NOT_PINNED],
            None => &[INVALID_ARGUMENT],
        };
        expect(unpin(region.handle, offset, size, &[region.stream, Stream::LEGACY][..stream_count]), allowed);
    }

    fn steer_region(&mut self) {
        let index = self.below(self.regions.len());
        let (handle, amount) = (self.regions[index].handle, self.size());
        match self.below(32) {
            ..11 => self.fault(index),
            11..23 => self.unpin(index),
            23..26 => _ = expect(vramp_region_prioritize(handle), &[OK]),
            26 => _ = expect(vramp_region_deprioritize(handle), &[OK]),
            27 => _ = expect(vramp_region_set_watermark(handle, amount), &[OK, CALLBACK_FAILED]),
            28 => _ = expect(vramp_region_set_floor(handle, amount), &[OK]),
            29 => {
                let (before, mut evicted) = (region_stats(handle).resident_bytes, 0);
                if expect(vramp_region_evict(handle, amount, Some(&mut evicted)), &[OK, CALLBACK_FAILED]) {
                    assert_eq!(region_stats(handle).resident_bytes, before - evicted);
                }
            }
            30 => {
                let (offset, size, is_valid) = self.range(index);
                expect(vramp_region_invalidate(handle, offset, size), &[if is_valid { OK } else { INVALID_ARGUMENT }]);
            }
            _ => {
                expect(vramp_region_destroy(self.regions.remove(index).handle), &[OK]);
                self.dead.push(handle);
            }
        }
    }

    fn create_scratch(&mut self) {
        let (capacity, mut handle, mut base) = (self.size(), 0, 0);
        if expect(vramp_scratch_create(0, capacity, &mut handle, &mut base), &[reservation_outcome(capacity)]) {
            self.scratches.push(Scratch { handle, base, backed: 0, contents: None });
        }
    }

    fn steer_scratch(&mut self) {
        let (index, size, destroys, gpu) =
            (self.below(self.scratches.len()), self.size(), self.below(3) == 2, self.gpu);
        let scratch = &mut self.scratches[index];
        scratch.contents.into_iter().for_each(|block| gpu.check(block, gpu.stream));
        let allowed = [OK, INVALID_ARGUMENT, OUT_OF_MEMORY, CALLBACK_FAILED];
        if destroys {
            expect(vramp_scratch_destroy(scratch.handle), &[OK]);
            self.dead.push(self.scratches.remove(index).handle);
        } else if expect(vramp_scratch_grow(scratch.handle, size, &mut scratch.backed), &allowed) {
            assert!(scratch.backed >= size);
            scratch.contents = Some(gpu.fill(scratch.base, size, gpu.stream));
        }
    }

    fn create_graph(&mut self) {
        let mut handle = 0;
        expect(vramp_graph_create(self.stream(), self.rarely().into(), &mut handle), &[OK]);
        self.graphs.push(handle);
    }

    fn steer_graph(&mut self) {
        // Mostly the open one, since a thread can have only one pass open.
        let open = self.graphs.iter().position(|graph| graph_stats(*graph).depth > 0);
        let index = open.filter(|_| !self.rarely()).unwrap_or_else(|| self.below(self.graphs.len()));
        let (graph, is_open) = (self.graphs[index], open == Some(index));
        let if_open = if is_open { OK } else { GRAPH_STATE };
        match self.below(32) {
            ..20 if open.is_none() => expect(vramp_graph_begin(graph), &[OK]),
            0 => expect(vramp_graph_begin(graph), &[GRAPH_STATE]),
            1..9 => expect(vramp_graph_push(graph, Some(self.any(&[c"a", c"b"])).into()), &[if_open, LIMIT_EXCEEDED]),
            9..24 => expect(vramp_graph_pop(graph, Some(&mut false)), &[if_open, GRAPH_BREAK]),
            24 => expect(vramp_graph_pause(graph), &[if_open]),
            25..28 => expect(vramp_graph_resume(graph), &[if_open]),
            28 => expect(vramp_graph_set_stream(graph, self.stream()), &[OK]),
            29 => expect(vramp_graph_abort(graph), &[OK]),
            30 => expect(vramp_graph_reset(graph), &[OK]),
            _ => {
                self.dead.push(self.graphs.remove(index));
                expect(vramp_graph_destroy(graph), &[OK])
            }
        };
    }

    /// Passes a dead handle, or a live one of another type.
    fn misuse_handle(&mut self) {
        let live = [
            self.regions.first().map(|region| region.handle),
            self.scratches.first().map(|scratch| scratch.handle),
            self.graphs.first().copied(),
        ];
        let (kind, owner, dead) = (self.below(3), self.below(3), self.below(self.dead.len()));
        let handle = live[owner].filter(|_| owner != kind).unwrap_or(self.dead[dead]);
        let outcome = match (kind, self.below(3)) {
            (0, 0) => vramp_region_destroy(handle),
            (0, 1) => vramp_region_fault(handle, 0, 1, &mut 0),
            (0, _) => vramp_region_evict(handle, MIB, None),
            (1, 0) => vramp_scratch_destroy(handle),
            (1, _) => vramp_scratch_grow(handle, 1, &mut 0),
            (_, 0) => vramp_graph_destroy(handle),
            (_, 1) => vramp_graph_begin(handle),
            _ => vramp_graph_pop(handle, None),
        };
        expect(outcome, &[INVALID_HANDLE]);
    }

    fn replace_stream(&mut self) {
        let (old, cuda) = (self.streams[1], &self.gpu.cuda);
        if self.regions.iter().all(|region| region.stream != old) && self.blocks.iter().all(|(_, user)| *user != old) {
            cuda.destroy_stream(old).unwrap();
            self.streams[1] = self.gpu.new_stream();
        }
    }

    fn step(&mut self) {
        match self.below(64) {
            ..14 if self.blocks.len() < MOST_BLOCKS => self.allocate(),
            ..28 if !self.blocks.is_empty() => self.free(),
            28..38 if !self.graphs.is_empty() => self.steer_graph(),
            28..39 if self.graphs.len() < MOST_OF_A_KIND => self.create_graph(),
            39..55 if !self.regions.is_empty() => self.steer_region(),
            39..56 if self.regions.len() < MOST_OF_A_KIND => self.create_region(),
            56 if !self.scratches.is_empty() => self.steer_scratch(),
            56..58 if self.scratches.len() < MOST_OF_A_KIND => self.create_scratch(),
            58 => self.misuse_handle(),
            59 => _ = expect(set_cap(self.any(&CAPS)), &[OK]),
            60 => _ = expect(vramp_trim(), &[OK]),
            61 => self.replace_stream(),
            62 => self.gpu.cuda.finish(self.stream()).unwrap(),
            _ => {}
        }
    }

    fn check_books(&mut self) {
        let mut books = DeviceStats { struct_size: size_of::<DeviceStats>(), ..DeviceStats::default() };
        expect(vramp_stats(0, &mut books), &[OK]);
        self.gpu.assert_books_balance();
        assert_eq!(self.gpu.sim().get("violations"), 0);
        assert_eq!((books.live_allocations, books.driver_allocations), (self.blocks.len(), 0));
        // A cap that was lowered may be below what is live, but then nothing more is taken.
        assert!(books.held_bytes <= books.cap_bytes.max(self.held_before), "{books:?}");
        self.held_before = books.held_bytes;
        assert_eq!(books.weight_bytes, self.regions.iter().map(Region::checked_resident_bytes).sum::<usize>());
        assert_eq!(books.scratch_bytes, self.scratches.iter().map(|scratch| scratch.backed).sum::<usize>());
    }

    fn finish(mut self) {
        while !self.blocks.is_empty() {
            self.free();
        }
        let regions = self.regions.iter().map(|region| vramp_region_destroy(region.handle));
        let scratches = self.scratches.iter().map(|scratch| vramp_scratch_destroy(scratch.handle));
        let graphs = self.graphs.iter().map(|graph| vramp_graph_destroy(*graph));
        regions.chain(scratches).chain(graphs).for_each(|outcome| _ = expect(outcome, &[OK]));
        self.gpu.cuda.destroy_stream(self.streams[1]).unwrap();
        self.gpu.verify();
        self.gpu.assert_nothing_is_left();
    }
}

impl Region {
    /// Also checks that exactly the pages under the pins are pinned.
    fn checked_resident_bytes(&self) -> usize {
        const RESIDENT_AND_PINNED: u8 = 3;
        let stats = region_stats(self.handle);
        let mut flags = vec![0; self.size.div_ceil(stats.page_size)];
        expect(pages(self.handle, &mut flags), &[OK]);
        for (start, flags) in (0..).step_by(stats.page_size).zip(flags) {
            let covers = |(offset, size): &(usize, usize)| *offset < start + stats.page_size && start < offset + size;
            assert_eq!(flags == RESIDENT_AND_PINNED, self.pins.iter().any(covers), "the page at {start}");
        }
        stats.resident_bytes
    }
}

fn reservation_outcome(size: usize) -> Outcome {
    match size {
        0 => INVALID_ARGUMENT,
        _ if size > 4 * GIB => LIMIT_EXCEEDED,
        _ => OK,
    }
}

/// It leaves nothing behind, so one process can play any number.
pub fn play(gpu: &Gpu, bytes: &[u8]) {
    expect(set_cap(CAPS[0]), &[OK]);
    let mut program = Program {
        gpu,
        input: Unstructured::new(bytes),
        streams: [gpu.stream, gpu.new_stream(), Stream::LEGACY, Stream::PER_THREAD],
        blocks: Vec::new(),
        regions: Vec::new(),
        scratches: Vec::new(),
        graphs: Vec::new(),
        dead: vec![0, usize::MAX],
        held_before: 0,
    };
    while !program.input.is_empty() {
        program.step();
        program.check_books();
    }
    program.finish();
}
