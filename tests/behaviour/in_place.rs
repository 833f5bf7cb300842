//! Weights that kernels read where they lie, on the device or across the link.

use fastrand::Rng;
use vramp::error::ErrorKind;

use crate::support::*;

/// Each weight's source is vramp's own copy.
fn copied(gpu: &'static Gpu, budget: Option<usize>, sizes: &[usize]) -> Network {
    let mut network = Network::empty(gpu, budget);
    for size in sizes {
        let (source, tag) = network.source(*size);
        let copy = gpu.copies.transfers().copy_of(&source).unwrap();
        let (_, address) = gpu.models.declare(network.model, &copy, None).unwrap();
        network.weights.push(Block::of(address, *size, tag));
    }
    network
}

/// Checks a weight where it lies, and says whether that was on the host.
fn read(gpu: &Gpu, network: &Network, id: usize) -> bool {
    let (weight, stream) = (network.weights[id], gpu.stream);
    let address = gpu.models.acquire_in_place(network.model, id, stream).unwrap();
    gpu.check(Block::of(address, weight.size, weight.tag), stream);
    gpu.models.release(network.model, &[id], stream).unwrap();
    address != weight.address
}

fn on_host(gpu: &Gpu, network: &Network) -> Vec<usize> {
    (0..network.weights.len()).filter(|id| read(gpu, network, *id)).collect()
}

#[test]
fn spare_memory_goes_to_whole_weights_with_the_largest_shares() {
    Machine::default().run(|gpu| {
        let network = copied(gpu, Some(40 * MIB), &[4 * MIB, 16 * MIB, 16 * MIB, 16 * MIB, 4 * MIB]);
        for (id, share) in [(1, 0.1), (2, 0.01), (3, 0.2)] {
            gpu.models.set_share(network.model, id, share).unwrap();
        }
        (0..3).for_each(|_| assert_eq!(on_host(gpu, &network), [2]));
        let resident = [0, 1, 2].map(|id| gpu.models.resident_bytes(network.model, id).unwrap());
        assert_eq!(resident, [4 * MIB, 16 * MIB, 0]);
        let stats = network.stats();
        assert_eq!((stats.copied_bytes, stats.ring_bytes, stats.demand_loads), (40 * MIB, 0, 1), "{stats:?}");
        gpu.verify();
        network.destroy();
        gpu.assert_nothing_is_left();
    });
}

#[test]
fn a_weight_larger_than_the_budget_is_read_while_the_others_stream() {
    Machine::default().run(|gpu| {
        let network = copied(gpu, Some(12 * MIB), &[4 * MIB, 4 * MIB, 32 * MIB, 4 * MIB, 4 * MIB]);
        let refused = gpu.models.acquire_in_place(network.model, 0, gpu.stream).unwrap_err();
        assert_eq!(refused.kind, ErrorKind::OutOfMemory);
        gpu.models.set_share(network.model, 2, 1.0).unwrap();
        (0..4).for_each(|_| assert_eq!(on_host(gpu, &network), [2]));
        let stats = network.stats();
        assert!(stats.ring_bytes > 0 && stats.ring_bytes + stats.resident_bytes <= 12 * MIB, "{stats:?}");
        gpu.verify();
    });
}

#[test]
fn a_resident_weight_leaves_the_device_once_its_share_is_one() {
    Machine::default().run(|gpu| {
        let network = copied(gpu, None, &[4 * MIB, 16 * MIB]);
        for (share, expected) in [(0.1, &[][..]), (1.0, &[1]), (0.1, &[])] {
            gpu.models.set_share(network.model, 1, share).unwrap();
            assert_eq!(on_host(gpu, &network), expected);
            assert_eq!(network.stats().resident_bytes, 20 * MIB - expected.len() * 16 * MIB);
        }
        gpu.verify();
    });
}

#[test]
fn weights_on_the_host_come_back_when_memory_does() {
    Machine::capped(256 * MIB).run(|gpu| {
        let network = copied(gpu, None, &[32 * MIB; 6]);
        (0..6).for_each(|id| gpu.models.set_share(network.model, id, 0.1).unwrap());
        assert!(on_host(gpu, &network).is_empty());
        let block = gpu.cuda.alloc(192 * MIB).unwrap();
        assert!((0..20).map(|_| on_host(gpu, &network).len()).all(|count| count >= 4));
        gpu.cuda.free(block).unwrap();
        assert!((0..200).any(|_| on_host(gpu, &network).is_empty()), "{:?}", network.stats());
        gpu.verify();
    });
}

#[test]
fn a_copy_that_cannot_be_locked_streams() {
    Machine::default().with_host().simulate(|gpu| {
        Host::set_available(700 * GIB, 0);
        Host::set_container_limit(8 * MIB);
        let network = copied(gpu, Some(16 * MIB), &[8 * MIB; 4]);
        (0..4).for_each(|id| gpu.models.set_share(network.model, id, 0.1).unwrap());
        (0..3).for_each(|_| assert!(on_host(gpu, &network).is_empty()));
        gpu.verify();
    });
}

#[test]
fn any_mix_of_shares_acquires_and_budgets_gives_the_right_bytes() {
    Machine::default().run(|gpu| {
        let mut random = Rng::with_seed(7);
        let sizes: Vec<_> = (0..16).map(|_| 256 * random.usize(1..24 * KIB)).collect();
        let network = copied(gpu, None, &sizes);
        for _ in 0..1500 {
            let id = random.usize(..sizes.len());
            match random.u8(..20) {
                0..3 => gpu.models.set_share(network.model, id, f64::from(random.u8(..3)) / 2.0).unwrap(),
                3 => gpu.models.set_budget(network.model, Some(random.usize(24..64) * MIB)).unwrap(),
                4 => {
                    let address = gpu.models.acquire_in_place(network.model, id, gpu.stream).unwrap();
                    network.run([id, (id + 1) % sizes.len()]);
                    gpu.check(Block::of(address, sizes[id], network.weights[id].tag), gpu.stream);
                    gpu.models.release(network.model, &[id], gpu.stream).unwrap();
                }
                5 => network.run([id]),
                _ => _ = read(gpu, &network, id),
            }
        }
        gpu.verify();
        network.destroy();
        gpu.assert_nothing_is_left();
    });
}
