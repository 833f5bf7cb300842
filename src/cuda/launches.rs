//! Launches of kernels and of CUDA graphs. While memory is away, the pager sees each one first.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::driver_room::with_room;
use super::gated::pass;
use super::spill::tell_of_spill;
use crate::device::{Device, Devices, Locked, OnStream};
use crate::driver::{Arguments, Code, CudaGraph, CudaGraphExec, Kernel, Parameters, Stream};
use crate::pager::{Launch, Pointer, Verdict, touches};
use crate::residency::State;
use crate::sync::RwLock;
use crate::timeline::Lane;

/// Most words are plainly not addresses.
const ADDRESSES: Range<usize> = 1 << 28..1 << 56;

/// A launch that is being timed.
type Timed<'a> = (&'a Device, Lane);

#[derive(Default)]
struct Graph {
    /// What its kernels point at.
    pointers: Arc<[Pointer]>,
    was_launched: bool,
}

pub struct Launches {
    devices: Arc<Devices>,
    parameters: RwLock<FxHashMap<Kernel, Box<Parameters>>>,
    graphs: RwLock<FxHashMap<CudaGraphExec, Graph>>,
}

impl Launches {
    pub fn new(devices: &Arc<Devices>) -> Self {
        Self { devices: devices.clone(), parameters: Default::default(), graphs: Default::default() }
    }

    #[inline(always)]
    pub fn kernel(
        &self,
        kernel: Kernel,
        grid: [u32; 3],
        arguments: Arguments,
        stream: Stream,
        call: impl Fn() -> Code,
    ) -> Code {
        self.launch(call, || {
            let mut pointers = SmallVec::<[Pointer; 16]>::new();
            let is_new = self.read(kernel, arguments, |address| pointers.push(Pointer { address, uses: 1 }));
            let blocks = grid.map(u64::from).into_iter().fold(1, u64::saturating_mul);
            self.prepare(Launch { kernel: kernel.0 as u64, blocks, is_new }, &pointers, stream)
        })
    }

    #[inline(always)]
    pub fn graph(&self, graph: CudaGraphExec, stream: Stream, call: impl Fn() -> Code) -> Code {
        self.launch(call, || {
            let launched = |it: &mut Graph| (it.pointers.clone(), !std::mem::replace(&mut it.was_launched, true));
            let (pointers, is_new) = self.graphs.write().get_mut(&graph).map(launched)?;
            self.prepare(Launch { kernel: graph.0 as u64, blocks: 0, is_new }, &pointers, stream)
        })
    }

    #[inline(always)]
    fn launch<'a>(&'a self, call: impl Fn() -> Code, prepare: impl FnOnce() -> Option<Timed<'a>>) -> Code {
        let timed = if self.devices.gate.has_memory_away() { prepare() } else { None };
        let code = with_room(&self.devices, || pass(&self.devices, &call));
        if let Some((device, lane)) = timed {
            let State { residency, clients } = &mut *device.lock();
            clients.pager.end(residency, lane);
        }
        code
    }

    /// Shows the words that may be addresses, and says whether the kernel is new.
    fn read(&self, kernel: Kernel, arguments: Arguments, mut visit: impl FnMut(usize)) -> bool {
        let mut read = |parameters: &Parameters| {
            arguments.read(parameters, |word| _ = ADDRESSES.contains(&word).then(|| visit(word)))
        };
        if self.parameters.read().get(&kernel).map(|parameters| read(parameters)).is_some() {
            return false;
        }
        let Some(parameters) = self.devices.driver.parameters_of(kernel) else { return true };
        read(&parameters);
        self.parameters.write().insert(kernel, parameters.into());
        true
    }

    /// For a call that may unload kernels, whose handles can come back as others'. A callback may launch one meanwhile.
    pub fn unloading(&self, call: impl FnOnce() -> Code) -> Code {
        self.parameters.write().clear();
        let code = call();
        self.parameters.write().clear();
        code
    }

    /// Call once an executable graph has been made from a graph, or updated to it.
    pub fn note_graph(&self, executable: CudaGraphExec, graph: CudaGraph) {
        let mut uses = BTreeMap::<usize, usize>::new();
        let _ = self.devices.driver.visit_kernels(graph, &mut |kernel, arguments| {
            self.read(kernel, arguments, |address| *uses.entry(address).or_default() += 1);
        });
        let pointers = uses.into_iter().map(|(address, uses)| Pointer { address, uses }).collect();
        self.graphs.write().entry(executable).or_default().pointers = pointers;
    }

    pub fn forget_graph(&self, executable: CudaGraphExec) {
        self.graphs.write().remove(&executable);
    }

    #[inline(never)]
    fn prepare(&self, launch: Launch, pointers: &[Pointer], stream: Stream) -> Option<Timed<'_>> {
        let OnStream { mut state, lane } = self.devices.enter(stream)?;
        state.keeping_queue(Some(lane.queue), Locked::take_turn);
        // Another thread may have given way meanwhile, and the pager must not take that room back.
        if state.residency.paging.spilled() == 0 || state.residency.is_owed() {
            return None;
        }
        // Pages may have left to make room, with no allocation spilling.
        tell_of_spill(&self.devices, &mut state);
        if state.residency.is_stuck_for_good() {
            return None;
        }
        let is_timed = state.keeping_queue(Some(lane.queue), |state| {
            page_for(state, lane, launch, pointers, true);
            let State { residency, clients } = &mut **state;
            !residency.timeline.is_capturing() && clients.pager.begin(residency, lane)
        });
        self.devices.at(state.clients.profile.index).zip(is_timed.then_some(lane))
    }
}

fn page_for(state: &mut Locked, lane: Lane, launch: Launch, pointers: &[Pointer], may_wait: bool) {
    let State { residency, clients } = &mut **state;
    if residency.timeline.is_capturing() {
        return;
    }
    let block_around =
        |address| clients.blocks.allocations.around(address).map(|(start, _, block)| start..start + block.size);
    let is_movable = |pointer: &Pointer| residency.paging.around(pointer.address).is_some();
    let movable: SmallVec<[_; 16]> = pointers.iter().copied().filter(is_movable).collect();
    // A CUDA graph has no blocks of its own, and all its pointers count.
    let fresh = if launch.blocks == 0 { &movable } else { clients.pager.lists.fresh(launch.kernel, &movable) };
    let touches = touches(residency, fresh, block_around);
    match clients.pager.weigh(residency, lane, launch, &touches, may_wait) {
        Verdict::Go => {}
        Verdict::MoveFirst(batch) => state.move_pages(batch),
        Verdict::AwaitProbe => {
            let probe = residency.timeline.mark(lane.queue, true);
            state.await_program([probe].into_iter().collect());
            page_for(state, lane, launch, pointers, false);
        }
    }
}
