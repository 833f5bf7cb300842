//! What vramp locks and fills on the host stays within what is really there.

use crate::support::*;

const WEIGHT: usize = 16 * MIB;

fn machine() -> Machine {
    Machine::capped(64 * MIB).with_host()
}

fn locked(gpu: &Gpu) -> usize {
    gpu.sim().get("registered_bytes")
}

#[test]
fn a_model_beyond_the_containers_limit_keeps_a_fixed_share_and_reads_the_rest() {
    machine().simulate(|gpu| {
        Host::set_available(700 * GIB, 0);
        Host::set_container_limit(200 * MIB);
        let network = Network::in_file(gpu, &[WEIGHT; 20]);
        assert_eq!(gpu.books().max_host_bytes, 150 * MIB);
        network.passes(3);
        let read_in_a_pass = || {
            let before = gpu.books().uncached_bytes;
            network.passes(1);
            gpu.books().uncached_bytes - before
        };
        assert!((1..=256 * MIB).contains(&read_in_a_pass()));
        assert!((64 * MIB..=gpu.books().max_host_bytes).contains(&locked(gpu)), "{:?}", gpu.books());
        assert!(gpu.books().host_bytes <= gpu.books().max_host_bytes);

        let short = gpu.models.estimate(network.model, None, 1e-9, 1e15).unwrap();
        Host::set_container_limit(GIB);
        let ample = gpu.models.estimate(network.model, None, 1e-9, 1e15).unwrap();
        assert!(short.storage_bytes > 0 && ample.storage_bytes == 0 && short.seconds > ample.seconds);
    });
}

#[test]
fn a_model_that_fits_the_device_needs_only_the_ring() {
    Machine::capped(GIB).with_host().simulate(|gpu| {
        Host::set_available(32 * GIB, 0);
        let network = Network::in_file(gpu, &[WEIGHT; 20]);
        assert_eq!(network.passes(3).resident_bytes, 20 * WEIGHT);
        assert!(gpu.books().host_bytes <= 128 * MIB, "{:?}", gpu.books());
        gpu.verify();
        gpu.copies.transfers().release_staging();
        assert_eq!((gpu.books().host_bytes, locked(gpu)), (0, 0));
    });
}

#[test]
fn locks_shrink_as_the_host_fills_and_weights_fall_back_to_their_file() {
    machine().simulate(|gpu| {
        Host::set_available(32 * GIB, 0);
        let network = Network::in_file(gpu, &[WEIGHT; 16]);
        network.passes(3);
        assert!(locked(gpu) >= 192 * MIB);
        for (available, most) in [(200 * MIB, 150 * MIB), (16 * MIB, 64 * MIB)] {
            Host::set_available(available, 0);
            gpu.watch.look_around();
            network.passes(2);
            assert!(locked(gpu) <= most, "{:?}", gpu.books());
        }
    });
}

#[test]
fn models_that_fit_in_ram_stay_there_between_turns() {
    machine().simulate(|gpu| {
        Host::set_available(200 * MIB, 0);
        let networks = [(); 2].map(|()| Network::in_file(gpu, &[WEIGHT; 3]));
        networks.iter().cycle().take(10).for_each(|network| _ = network.passes(1));
        assert!(networks.iter().any(|network| network.stats().copied_bytes > 3 * WEIGHT));
        assert_eq!(gpu.books().uncached_bytes, 0);
    });
}

#[test]
fn running_out_names_host_memory_and_does_not_stop_the_device() {
    machine().variable("VRAMP_MAX_HOST", "8M").simulate(|gpu| {
        let (buffer, _) = gpu.host_buffers.create(GIB, 0).unwrap();
        gpu.host_buffers.resize(buffer, 8 * MIB).unwrap();
        let error = gpu.host_buffers.resize(buffer, 16 * MIB).unwrap_err();
        assert!(error.kind == ErrorKind::OutOfHostMemory && error.message.contains("host memory"), "{error}");
        gpu.free(gpu.alloc(64 * MIB));
        Network::in_file(gpu, &[WEIGHT; 6]).passes(2);
        assert_eq!(gpu.books().host_bytes, 8 * MIB);
        gpu.change_settings(&[("max_host", "16M")]).unwrap();
        gpu.host_buffers.resize(buffer, 16 * MIB).unwrap();
    });
}
