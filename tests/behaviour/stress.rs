//! Sixteen threads on sixteen streams, with memory short. `VRAMP_TEST_OPERATIONS=1000000` is the long form.

use std::sync::atomic::{AtomicU64, Ordering};

use fastrand::Rng;
use parking_lot::Mutex;
use vramp::api::RegionHandle;

use crate::support::*;

const THREADS: u64 = 16;
const OPERATIONS_PER_ROUND: u64 = 400;
const SIZES: [usize; 8] = [64, 512, 4 * KIB, 40 * KIB, 200 * KIB, 9 * MIB, 12 * MIB, 40 * MIB];
const WEIGHT: usize = 32 * MIB;
const WEIGHTS: usize = 4;

/// Blocks on their way to another thread, each with the stream that used it last.
type Mailbox = Mutex<Vec<(Block, Stream)>>;

struct Worker {
    rng: Rng,
    stream: Stream,
    region: RegionHandle,
    uploaded: [Option<(u64, Block)>; WEIGHTS],
}

impl Worker {
    fn use_weight(&mut self, gpu: &Gpu) {
        let index = self.rng.usize(..WEIGHTS);
        gpu.regions.prioritize(self.region).unwrap();
        let Some(signature) = gpu.regions.fault(self.region, index * WEIGHT, WEIGHT).unwrap() else { return };
        let kept = self.uploaded[index].filter(|(known, _)| *known == signature).map(|(_, block)| block);
        let block = kept.unwrap_or_else(|| gpu.fill(gpu.base(self.region) + index * WEIGHT, WEIGHT, self.stream));
        gpu.check(block, self.stream);
        gpu.regions.unpin(self.region, index * WEIGHT, WEIGHT, &[self.stream]).unwrap();
        self.uploaded[index] = Some((signature, block));
    }

    fn round(&mut self, gpu: &Gpu, mailbox: &Mailbox, refusals: &AtomicU64) {
        let (graph, mut live) = (gpu.graphs.create(self.stream, Default::default()).unwrap(), Vec::new());
        let mut in_pass = false;
        for _ in 0..OPERATIONS_PER_ROUND {
            let size = SIZES[self.rng.usize(..SIZES.len())];
            match self.rng.u8(..100) {
                ..44 if live.len() < 4 => {
                    let made = if self.rng.u8(..8) == 0 {
                        gpu.cuda.alloc(size)
                    } else {
                        gpu.cuda.alloc_async(size, self.stream)
                    };
                    match made {
                        Ok(address) => live.push(gpu.fill(address, size, self.stream)),
                        Err(error) => {
                            (assert_eq!(error.code, Code::OUT_OF_MEMORY), refusals.fetch_add(1, Ordering::Relaxed)).0
                        }
                    }
                }
                ..80 => live.pop().into_iter().for_each(|block| gpu.free_on(block, self.stream)),
                80..84 => mailbox.lock().extend(live.pop().map(|block| (block, self.stream))),
                84..90 => {
                    let Some((block, sender)) = mailbox.lock().pop() else { continue };
                    gpu.cuda.order_after(self.stream, sender).unwrap();
                    gpu.free_on(block, self.stream);
                }
                90..95 => self.use_weight(gpu),
                _ if std::mem::replace(&mut in_pass, false) => _ = gpu.graphs.pop_scope(graph).unwrap(),
                _ => in_pass = gpu.graphs.begin_pass(graph).map(|()| true).unwrap(),
            }
        }
        gpu.graphs.destroy(graph).unwrap();
        mailbox.lock().extend(live.into_iter().map(|block| (block, self.stream)));
    }
}

#[test]
fn nothing_is_corrupted_stuck_or_leaked() {
    Machine::capped(512 * MIB).run(|gpu| {
        let operations: u64 = std::env::var("VRAMP_TEST_OPERATIONS").map_or(20_000, |count| count.parse().unwrap());
        let worker = |seed| Worker {
            rng: Rng::with_seed(seed),
            stream: gpu.new_stream(),
            region: gpu.region(WEIGHTS * WEIGHT),
            uploaded: [None; WEIGHTS],
        };
        let (mut workers, mailbox, refusals) =
            ((0..THREADS).map(worker).collect::<Vec<_>>(), Mailbox::default(), AtomicU64::new(0));
        for _ in 0..operations.div_ceil(THREADS * OPERATIONS_PER_ROUND) {
            std::thread::scope(|threads| {
                for worker in &mut workers {
                    threads.spawn(|| {
                        gpu.cuda.use_device(Ordinal(0)).map(|_| worker.round(gpu, &mailbox, &refusals)).unwrap()
                    });
                }
            });
            mailbox.lock().drain(..).for_each(|(block, sender)| gpu.free_on(block, sender));
            gpu.verify();
            gpu.assert_books_balance();
            assert!(gpu.books().address_bytes <= 256 * GIB);
            assert!(!gpu.is_simulated() || gpu.sim().get("events") < 2000);
        }
        let books = gpu.books();
        assert!(books.evicted_bytes > 0 && books.peak_held_bytes <= books.cap_bytes, "{books:?}");
        assert!(refusals.into_inner() < books.frees / 2, "{books:?}");
        workers.into_iter().for_each(|worker| gpu.regions.destroy(worker.region).unwrap());
        gpu.assert_nothing_is_left();
    });
}
