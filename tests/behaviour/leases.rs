//! Weights that are used with no acquire, for as long as vramp does not want their memory.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use crate::support::*;

const WEIGHT: usize = 8 * MIB;

#[derive(Clone, Copy)]
struct Lease(&'static [AtomicU32; 2]);

impl Lease {
    fn ask(gpu: &Gpu, network: &Network, id: usize) -> Self {
        // SAFETY: the two words last as long as the weight, and no test uses them after that.
        Self(unsafe { &*std::ptr::with_exposed_provenance(gpu.models.lease(network.model, id).unwrap()) })
    }

    /// Runs `work` if the lease is granted, and says whether it was.
    fn using(self, work: impl FnOnce()) -> bool {
        let [users, is_granted] = self.0;
        users.fetch_add(1, Ordering::SeqCst);
        let has_run = (is_granted.load(Ordering::SeqCst) == 1).then(work).is_some();
        users.fetch_sub(1, Ordering::SeqCst);
        has_run
    }

    fn is_granted(self) -> bool {
        self.using(|| ())
    }
}

fn leases(gpu: &Gpu, network: &Network) -> Vec<Lease> {
    network.passes(6);
    gpu.cuda.synchronize().unwrap();
    (0..network.weights.len()).map(|id| Lease::ask(gpu, network, id)).collect()
}

#[test]
fn a_model_that_streams_grants_none() {
    Machine::default().run(|gpu| {
        let network = Network::new(gpu, Some(6 * WEIGHT), &[WEIGHT; 8]);
        assert!(!leases(gpu, &network).into_iter().any(Lease::is_granted));
    });
}

#[test]
fn an_allocation_takes_every_weight_but_the_one_in_use() {
    Machine::capped(10 * WEIGHT).run(|gpu| {
        let network = Network::new(gpu, None, &[WEIGHT; 8]);
        let leases = leases(gpu, &network);
        assert!(leases[7].using(|| {
            let block = gpu.alloc_plain(9 * WEIGHT);
            assert!(gpu.try_alloc_on(WEIGHT, gpu.stream).is_err() && gpu.models.undeclare(network.model, 7).is_err());
            gpu.check(network.weights[7], gpu.stream);
            gpu.free_plain(block);
        }));
        assert!(!leases.into_iter().any(Lease::is_granted));
        gpu.free_plain(gpu.alloc_plain(10 * WEIGHT));
        network.passes(2);
        gpu.verify();
        network.destroy();
        gpu.assert_nothing_is_left();
    });
}

#[test]
fn memory_is_not_reused_before_the_work_that_a_lease_queued_has_run() {
    Machine::capped(10 * WEIGHT).run(|gpu| {
        let (network, stream) = (Network::new(gpu, None, &[WEIGHT; 8]), gpu.new_stream());
        let (leases, gate) = (leases(gpu, &network), gpu.block(stream));
        assert!(leases.iter().zip(&network.weights).all(|(lease, weight)| lease.using(|| gpu.check(*weight, stream))));
        gate.open_soon();
        gpu.alloc(10 * WEIGHT);
        gpu.verify();
    });
}

#[test]
fn a_capture_a_sleep_a_budget_and_a_new_source_each_end_them() {
    Machine::default().run(|gpu| {
        let network = Network::new(gpu, None, &[WEIGHT; 8]);
        let endings: [&dyn Fn(); 4] = [
            &|| _ = gpu.capture(|| assert!(!Lease::ask(gpu, &network, 0).is_granted())),
            &|| gpu.sleep().and_then(|()| gpu.wake()).unwrap(),
            &|| gpu.models.set_budget(network.model, Some(8 * WEIGHT)).unwrap(),
            &|| _ = gpu.models.redeclare(network.model, 1, &network.source(WEIGHT).0, None).unwrap(),
        ];
        for end in endings {
            let leases = leases(gpu, &network);
            assert!(leases.iter().all(|lease| lease.is_granted()));
            gpu.verify();
            end();
            assert!(!leases.into_iter().any(Lease::is_granted));
        }
    });
}

#[test]
fn a_thread_that_keeps_allocating_never_takes_a_weight_from_under_a_use() {
    Machine::capped(10 * WEIGHT).run(|gpu| {
        let (network, is_over) = (Network::new(gpu, None, &[WEIGHT; 8]), AtomicBool::new(false));
        let (mut leases, leased_uses) = (leases(gpu, &network), AtomicU32::new(0));
        let other = gpu.new_stream();
        std::thread::scope(|threads| {
            threads.spawn(|| {
                for round in 1..=10 {
                    while leased_uses.load(Ordering::SeqCst) < 8 * round && !is_over.load(Ordering::SeqCst) {
                        std::thread::yield_now();
                    }
                    gpu.free_on(gpu.alloc_on(8 * WEIGHT, other), other);
                }
            });
            for id in (0..8).cycle().take(2400) {
                if leases[id].using(|| gpu.check(network.weights[id], gpu.stream)) {
                    leased_uses.fetch_add(1, Ordering::SeqCst);
                } else {
                    network.run([id]);
                    leases[id] = Lease::ask(gpu, &network, id);
                }
            }
            is_over.store(true, Ordering::SeqCst);
        });
        assert!(network.stats().evicted_bytes > 0);
        gpu.verify();
    });
}
