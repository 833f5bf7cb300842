//! Callbacks that hear of dropped weights.

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use vramp::api::{Dropped, ListenerHandle};

use crate::support::*;

type Batches = Arc<Mutex<Vec<Vec<Dropped>>>>;

/// The watching thread could take a batch, and still be telling of it when the test looks.
fn unwatched(cap: usize) -> Machine {
    Machine::capped(cap).variable("VRAMP_WATCH", 0)
}

fn listen(gpu: &Gpu) -> (ListenerHandle, Batches) {
    let batches = Batches::default();
    let sink = batches.clone();
    (gpu.listeners.add(Box::new(move |batch| sink.lock().push(batch.to_vec()))).unwrap(), batches)
}

#[test]
fn one_call_tells_of_a_whole_batch_and_none_comes_inside_an_allocation() {
    unwatched(128 * MIB).run(|gpu| {
        let (region, network) = (gpu.loaded_region(64 * MIB), Network::new(gpu, None, &[32 * MIB]));
        let resident = network.passes(1).resident_bytes;
        let [(first, heard), (_, heard_too)] = [listen(gpu), listen(gpu)];
        gpu.free(gpu.alloc(128 * MIB));
        assert!(heard.lock().is_empty());
        gpu.watch.look_around();
        gpu.watch.look_around();
        assert_eq!(*heard.lock(), [[Dropped::Region(region, 64 * MIB), Dropped::Model(network.model, resident)]]);

        gpu.listeners.remove(first).unwrap();
        network.passes(1);
        gpu.sleep().unwrap();
        gpu.watch.look_around();
        assert_eq!([heard, heard_too].map(|batches| batches.lock().len()), [1, 2]);
    });
}

#[test]
fn a_listener_may_allocate_and_remove_itself() {
    unwatched(64 * MIB).run(|gpu| {
        let own = Arc::new(OnceLock::new());
        let handle = own.clone();
        let listener = gpu.listeners.add(Box::new(move |_| {
            gpu.free(gpu.alloc(MIB));
            gpu.listeners.remove(*handle.wait()).unwrap();
        }));
        own.set(listener.unwrap()).unwrap();
        gpu.loaded_region(64 * MIB);
        gpu.free(gpu.alloc(32 * MIB));
        gpu.watch.look_around();
        assert_eq!(gpu.listeners.remove(*own.wait()).unwrap_err().kind, ErrorKind::InvalidHandle);
    });
}

#[test]
fn a_lower_budget_counts_as_a_drop() {
    unwatched(256 * MIB).run(|gpu| {
        let network = Network::new(gpu, None, &[8 * MIB; 16]);
        let (before, (_, heard)) = (network.passes(3).resident_bytes, listen(gpu));
        gpu.models.set_budget(network.model, Some(64 * MIB)).unwrap();
        gpu.watch.look_around();
        assert_eq!(*heard.lock(), [[Dropped::Model(network.model, before - network.stats().resident_bytes)]]);
    });
}
