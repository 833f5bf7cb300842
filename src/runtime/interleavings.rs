//! The lock protocol under shuttle: the real runtime, on the simulator, in many orders of its threads.
//! `VRAMP_TEST_SEEDS` sets how many hundreds.

use std::sync::Arc;

use shuttle::scheduler::{PctScheduler, RandomScheduler};

use super::{Answer, Runtime};
use crate::driver::{Client, Code, Driver, Ordinal, Stream};
use crate::os::{Library, SIMULATOR_LIBRARY};
use crate::settings::Settings;
use crate::size::MIB;
use crate::sync::Mutex;
use crate::weights::RegionOptions;

const BLOCK: usize = 32 * MIB;

/// A program that calls the runtime as the hooks do.
struct Program {
    runtime: Runtime,
    cuda: &'static Client,
    /// Stands for a lock of the host's, which it holds while it allocates and which its callbacks take.
    interpreter: Mutex<()>,
}

impl Program {
    /// Says whether there was room.
    fn use_ordered_block(&self, size: usize, stream: Stream) -> bool {
        let Answer::Served(address) = self.runtime.allocate_async(size, stream, &|| unreachable!()) else {
            return false;
        };
        self.cuda.fill(address, 1, 1, stream).unwrap();
        matches!(self.runtime.free_async(address, stream, &|| unreachable!()), Answer::Served(()))
    }

    fn allocate(&self) {
        let _held = self.interpreter.lock();
        if let Answer::Served(address) = self.runtime.allocate(BLOCK, &|| unreachable!()) {
            assert!(matches!(self.runtime.free(address, &|| unreachable!()), Answer::Served(())));
        }
    }

    fn page_weights(self: &Arc<Self>, stream: Stream) {
        let program = self.clone();
        let save = move |_, _| (program.interpreter.lock(), program.use_ordered_block(MIB, stream), true).2;
        let options = RegionOptions { size: 2 * BLOCK, page_out: Some(Arc::new(save)), ..RegionOptions::default() };
        let region = self.runtime.create_region(Ordinal(0), &options).unwrap();
        for offset in [0, BLOCK, 0] {
            if self.runtime.fault(region, offset, BLOCK).unwrap().is_some() {
                self.cuda.fill(self.runtime.region_stats(region).unwrap().base + offset, 1, 1, stream).unwrap();
                self.runtime.unpin(region, offset, BLOCK, &[stream]).unwrap();
            }
        }
        self.runtime.destroy_region(region).unwrap();
    }

    fn replay(&self, stream: Stream) {
        let graph = self.runtime.create_graph(stream, Default::default()).unwrap();
        for _ in 0..2 {
            self.runtime.begin_pass(graph).unwrap();
            self.use_ordered_block(8 * MIB, stream);
            self.runtime.pop_scope(graph).unwrap();
        }
        self.runtime.destroy_graph(graph).unwrap();
    }

    fn capture(&self, stream: Stream) {
        let begin = || self.cuda.begin_capture(stream).map(|()| Code::SUCCESS).unwrap();
        let end = || self.cuda.end_capture(stream).map(|_| Code::SUCCESS).expect("the capture was lost");
        assert!(
            self.runtime.begin_capture(stream, begin).succeeded() && self.runtime.end_capture(stream, end).succeeded()
        );
    }

    fn change_settings(&self) {
        self.runtime.configure(Some("80M".parse().unwrap()), None);
        self.runtime.describe(1 << 40);
        self.runtime.trim();
    }
}

#[test]
fn no_order_of_threads_deadlocks_loses_a_capture_or_unbalances_the_books() {
    let simulator = std::env::current_exe().unwrap().with_file_name(SIMULATOR_LIBRARY);
    Library::open(crate::os::launch::under_name(&simulator, crate::os::CUDA_LIBRARY).unwrap()).unwrap();
    let (cuda, driver) = (
        &*Box::leak(Box::new(Client::open().unwrap())),
        &*Box::leak(Box::new(Driver::open(&crate::driver::chosen()).unwrap())),
    );
    cuda.use_device(Ordinal(0)).unwrap();
    let one_order = move || {
        let settings =
            Settings { max_vram: "96M".parse().unwrap(), watch: false, explain: false, ..Settings::default() };
        let program = Arc::new(Program { runtime: Runtime::new(driver, settings), cuda, interpreter: Mutex::new(()) });
        let parts: [fn(&Arc<Program>, Stream); 6] = [
            Program::page_weights,
            Program::page_weights,
            |program, stream| program.replay(stream),
            |program, stream| program.capture(stream),
            |program, stream| (program.use_ordered_block(BLOCK, stream), program.allocate()).1,
            |program, _| program.change_settings(),
        ];
        let threads = parts.map(|part| {
            let program = program.clone();
            shuttle::thread::spawn(move || part(&program, cuda.create_stream().unwrap()))
        });
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        // Work that found its memory unmapped fails here.
        cuda.synchronize().unwrap();
        program.runtime.trim();
        let (books, device) = (program.runtime.stats(Ordinal(0)).unwrap(), cuda.memory_info().unwrap());
        assert!(books.held_bytes == 0 && device.free == device.total && books.peak_held_bytes <= 96 * MIB, "{books:?}");
        program.runtime.devices_in_use().for_each(|device| device.lock().arena.free_addresses());
    };
    let orders = 100 * std::env::var("VRAMP_TEST_SEEDS").map_or(3, |seeds| seeds.parse().unwrap());
    let mut config = shuttle::Config::new();
    config.stack_size = MIB;
    shuttle::Runner::new(RandomScheduler::new_from_seed(1, orders), config.clone()).run(one_order);
    // This one holds a thread back for long stretches, which chance almost never does.
    shuttle::Runner::new(PctScheduler::new_from_seed(1, 3, orders), config).run(one_order);
}
