//! The lock protocol under shuttle: the real process, on the simulator, in many orders of its threads.
//! `VRAMP_TEST_SEEDS` sets how many hundreds.

use std::sync::{Arc, LazyLock};

use shuttle::scheduler::{PctScheduler, RandomScheduler};

use super::Process;
use crate::clients::model::ModelOptions;
use crate::clients::region::RegionOptions;
use crate::cuda::allocate::Warmly;
use crate::cuda::{self, Answer};
use crate::driver::{Client, Code, Driver, HostBytes, Ordinal, Stream};
use crate::error::ErrorKind;
use crate::os::{Library, SIMULATOR_LIBRARY};
use crate::report::DeviceStats;
use crate::settings::Settings;
use crate::size::{KIB, MIB};
use crate::sync::Mutex;

const BLOCK: usize = 32 * MIB;

/// A program that calls the process as the hooks do.
struct Program {
    process: Process,
    cuda: &'static Client,
    /// Stands for a lock of the host's, which it holds while it allocates and which its callbacks take.
    interpreter: Mutex<()>,
    /// Blocks that one thread leaves for another to free.
    handed_over: Mutex<Vec<usize>>,
}

type Part = fn(&Arc<Program>, Stream);

impl Program {
    fn take_block(&self, size: usize, stream: Stream) -> Option<usize> {
        let answer = match cuda::allocate::warmly(&self.process.devices, size, stream) {
            Warmly::Served(address) => Answer::Served(address),
            Warmly::BesideGraphs(on) => cuda::allocate::in_graph(&self.process.devices, on, size, &|| unreachable!()),
            Warmly::Not => self.process.pools.allocate(size, stream, &|| unreachable!()),
        };
        match answer {
            Answer::Served(address) => Some(address),
            _ => None,
        }
    }

    fn free_block(&self, address: usize, stream: Stream) {
        if !cuda::free::warmly(&self.process.devices, address, stream) {
            let answer = cuda::free::ordered(&self.process.devices, address, stream, &|| unreachable!());
            assert!(matches!(answer, Answer::Served(())));
        }
    }

    fn use_ordered_block(&self, size: usize, stream: Stream) {
        if let Some(address) = self.take_block(size, stream) {
            self.cuda.fill(address, 1, 1, stream).unwrap();
            self.free_block(address, stream);
        }
    }

    fn allocate(&self) {
        let _held = self.interpreter.lock();
        if let Answer::Served(address) = cuda::allocate::plain(&self.process.devices, BLOCK, &|| unreachable!()) {
            assert!(matches!(
                cuda::free::plain(&self.process.devices, address, &|| unreachable!()),
                Answer::Served(())
            ));
        }
    }

    fn page_weights(self: &Arc<Self>, stream: Stream) {
        let program = self.clone();
        let save = move |_, _| (program.interpreter.lock(), program.use_ordered_block(MIB, stream), true).2;
        let options = RegionOptions { size: 2 * BLOCK, page_out: Some(Arc::new(save)), ..RegionOptions::default() };
        let region = self.process.regions.create(Ordinal(0), &options).unwrap();
        for offset in [0, BLOCK, 0] {
            if self.process.regions.fault(region, offset, BLOCK).unwrap().is_some() {
                self.cuda.fill(self.process.regions.stats(region).unwrap().base + offset, 1, 1, stream).unwrap();
                self.process.regions.unpin(region, offset, BLOCK, &[stream]).unwrap();
            }
        }
        while self.process.regions.destroy(region).is_err_and(|error| error.kind == ErrorKind::Timeout) {}
    }

    fn stream_a_model(&self, stream: Stream) {
        let (models, options) = (&self.process.models, ModelOptions { capacity: BLOCK, ..ModelOptions::default() });
        let (bytes, ()) = HostBytes::filled(4, |bytes| bytes.fill(7)).unwrap();
        let (model, source) =
            (models.create(Ordinal(0), options).unwrap(), self.process.copies.transfers().memory(bytes));
        let weights = [0, 1, 2].map(|page| models.declare(model, &source, Some(page * 2 * MIB)).unwrap());
        for (id, address) in weights.iter().cycle().take(5) {
            if models.acquire(model, &[*id], stream).is_ok() {
                self.cuda.fill(*address, 0x0707_0707, 1, stream).unwrap();
                models.release(model, &[*id], stream).unwrap();
            }
        }
        models.destroy(model).unwrap();
    }

    fn replay(&self, stream: Stream) {
        let graph = self.process.graphs.create(stream, Default::default()).unwrap();
        for _ in 0..2 {
            self.process.graphs.begin_pass(graph).unwrap();
            self.use_ordered_block(8 * MIB, stream);
            self.process.graphs.pop_scope(graph).unwrap();
        }
        self.process.graphs.destroy(graph).unwrap();
    }

    fn capture(&self, stream: Stream) {
        let begin = || self.cuda.begin_capture(stream).map(|()| Code::SUCCESS).unwrap();
        let end = || self.cuda.end_capture(stream).map(|_| Code::SUCCESS).expect("the capture was lost");
        assert!(
            cuda::capture::begin(&self.process.devices, stream, begin).succeeded()
                && cuda::capture::end(&self.process.devices, stream, end).succeeded()
        );
    }

    fn change_settings(&self) {
        self.process.change_settings(&[("max_vram", "80M")]).unwrap();
        cuda::pointers::describe(&self.process.devices, 1 << 40);
        self.process.watch.look_around();
        self.process.trim();
    }

    /// Allocates and frees warm blocks, and passes one on.
    fn churn(&self, stream: Stream) {
        (0..4).for_each(|_| self.free_block(self.take_block(KIB, stream).unwrap(), stream));
        let address = self.take_block(KIB, stream).unwrap();
        let mut handed_over = self.handed_over.lock();
        assert!(!handed_over.contains(&address), "two live blocks have one address");
        let others = handed_over.pop();
        handed_over.push(address);
        drop(handed_over);
        others.into_iter().for_each(|address| self.free_block(address, stream));
    }

    fn sleep_and_wake(&self) {
        self.process.sleep().and_then(|()| self.process.wake()).unwrap();
    }
}

/// Runs each part on a thread and a stream of its own, and has `judge` look at the books once all is given back.
fn explore(cap: &'static str, parts: &'static [Part], judge: fn(&DeviceStats)) {
    static DRIVER: LazyLock<(Client, Driver)> = LazyLock::new(|| {
        let simulator = std::env::current_exe().unwrap().with_file_name(SIMULATOR_LIBRARY);
        Library::open(crate::os::launch::under_name(&simulator, crate::os::CUDA_LIBRARY).unwrap()).unwrap();
        (Client::open().unwrap(), Driver::open(&crate::driver::chosen()).unwrap())
    });
    static ONE_SIMULATOR: parking_lot::Mutex<()> = parking_lot::Mutex::new(());
    let (_alone, (cuda, driver)) = (ONE_SIMULATOR.lock(), &*DRIVER);
    cuda.use_device(Ordinal(0)).unwrap();
    let one_order = move || {
        let settings = Settings { max_vram: cap.parse().unwrap(), watch: false, explain: false, ..Settings::default() };
        let (process, interpreter, handed_over) =
            (Process::new(driver, settings, || ()), Mutex::new(()), Mutex::default());
        let program = Arc::new(Program { process, cuda, interpreter, handed_over });
        let start = |part: &'static Part| {
            let program = program.clone();
            shuttle::thread::spawn(move || part(&program, cuda.create_stream().unwrap()))
        };
        parts.iter().map(start).collect::<Vec<_>>().into_iter().for_each(|thread| thread.join().unwrap());
        program.handed_over.lock().drain(..).for_each(|address| program.free_block(address, Stream::LEGACY));
        // Work that found its memory unmapped fails here.
        cuda.synchronize().unwrap();
        program.process.trim();
        let (books, device) = (program.process.stats(Ordinal(0)).unwrap(), cuda.memory_info().unwrap());
        assert!(books.held_bytes == 0 && books.live_allocations == 0 && device.free == device.total, "{books:?}");
        judge(&books);
        program.process.devices.locked().for_each(|mut state| _ = state.residency.arena.addresses.free_empty_pieces(0));
    };
    let orders = 100 * std::env::var("VRAMP_TEST_SEEDS").map_or(3, |seeds| seeds.parse().unwrap());
    let mut config = shuttle::Config::new();
    config.stack_size = MIB;
    shuttle::Runner::new(RandomScheduler::new_from_seed(1, orders), config.clone()).run(one_order);
    // This one holds a thread back for long stretches, which chance almost never does.
    shuttle::Runner::new(PctScheduler::new_from_seed(1, 3, orders), config).run(one_order);
}

#[test]
fn no_order_of_threads_deadlocks_loses_a_capture_or_unbalances_the_books() {
    let parts: &[Part] = &[
        Program::page_weights,
        Program::page_weights,
        |program, stream| program.stream_a_model(stream),
        |program, stream| program.replay(stream),
        |program, stream| program.capture(stream),
        |program, stream| (program.use_ordered_block(BLOCK, stream), program.allocate()).1,
        |program, _| program.change_settings(),
    ];
    explore("96M", parts, |books| assert!(books.peak_held_bytes <= 96 * MIB, "{books:?}"));
}

#[test]
fn no_order_of_threads_loses_a_stashed_block_or_a_count() {
    let churn: Part = |program, stream| program.churn(stream);
    let parts =
        vec![churn, churn, churn, |program, _| program.process.trim(), |program, stream| program.capture(stream)];
    explore("1G", parts.leak(), |books| assert_eq!((books.ordered_allocations, books.frees), (15, 15)));
}

#[test]
fn no_order_of_sleeps_wakes_and_frees_unmaps_what_is_being_copied() {
    let sleeper: Part = |program, _| program.sleep_and_wake();
    let user: Part = |program, stream| {
        let blocks = [KIB, 2 * MIB].map(|size| program.take_block(size, stream));
        for address in blocks.into_iter().flatten() {
            program.free_block(address, stream);
            program.process.trim();
        }
    };
    explore("1G", vec![sleeper, sleeper, user].leak(), |books| assert_eq!(books.sleeping_bytes, 0));
}
