//! Declaring, changing and misusing a model's weights.

use crate::support::*;

#[test]
fn a_weight_can_be_resized_a_thousand_times_without_touching_its_neighbours() {
    Machine::default().run(|gpu| {
        let mut network = Network::new(gpu, None, &[40 * KIB, 100 * KIB, 40 * KIB]);
        let variants = [120 * KIB, 100 * KIB].map(|size| (size, network.source(size)));
        let mut addresses = std::collections::HashSet::new();
        for (size, (source, tag)) in variants.iter().cycle().take(1000) {
            let address = gpu.models.redeclare(network.model, 1, source, None).unwrap();
            network.weights[1] = Block::of(address, *size, *tag);
            network.passes(2);
            addresses.insert(address);
        }
        assert_eq!((addresses.len(), network.stats().copied_bytes), (1, 80 * KIB + 1000 * 110 * KIB));
    });
}

#[test]
fn an_estimate_loads_nothing_and_too_small_a_budget_is_refused_with_one_that_works() {
    Machine::default().run(|gpu| {
        let network = Network::new(gpu, None, &[8 * MIB, 20 * MIB, 8 * MIB, 8 * MIB]);
        let estimate = |budget| gpu.models.estimate(network.model, budget, 0.0, 1e9);
        assert_eq!(estimate(None).unwrap().streamed_bytes, 0);
        let tight = estimate(Some(32 * MIB)).unwrap();
        assert!(tight.seconds >= 12.0 * MIB as f64 / 1e9 && gpu.books().held_bytes == 0, "{tight:?}");
        let error = gpu.models.set_budget(network.model, Some(10 * MIB)).unwrap_err();
        assert!(error.kind == ErrorKind::OutOfMemory && error.message.contains("20 MiB"), "{error}");
        gpu.models.set_budget(network.model, Some(tight.least_budget)).unwrap();
        network.passes(3);
        assert_eq!(gpu.books().peak_held_bytes, 20 * MIB);
    });
}

#[test]
fn a_load_in_parts_leaves_the_first_pass_nothing_to_copy() {
    Machine::default().run(|gpu| {
        let network = Network::new(gpu, None, &[4 * MIB; 6]);
        assert_eq!([(); 3].map(|()| gpu.models.load(network.model, 8 * MIB).unwrap()), [16 * MIB, 8 * MIB, 0]);
        assert_eq!((network.passes(1).copied_bytes, network.stats().demand_loads), (24 * MIB, 0));
    });
}

#[test]
fn a_capture_can_use_only_weights_that_were_acquired_before_it() {
    Machine::default().run(|gpu| {
        let network = Network::new(gpu, Some(16 * MIB), &[4 * MIB; 8]);
        gpu.models.acquire(network.model, &[0], gpu.stream).unwrap();
        let executable = gpu.capture(|| {
            network.run([0]);
            assert_eq!(gpu.models.acquire(network.model, &[1], gpu.stream).unwrap_err().kind, ErrorKind::Unsupported);
        });
        network.passes(3);
        gpu.cuda.launch(executable, gpu.stream).unwrap();
    });
}

#[test]
fn misuse_has_a_name_and_changes_nothing() {
    Machine::default().run(|gpu| {
        let network = Network::new(gpu, None, &[MIB, MIB]);
        let (model, (source, _)) = (network.model, network.source(MIB));
        gpu.models.acquire(model, &[0], gpu.stream).unwrap();
        let refusals = [
            gpu.models.acquire(model, &[1, 2], gpu.stream),
            gpu.models.release(model, &[0, 1], gpu.stream),
            gpu.models.declare(model, &source, Some(MIB / 2)).map(drop),
            gpu.models.declare(model, &source, Some(usize::MAX)).map(drop),
            gpu.models.redeclare(model, 0, &source, None).map(drop),
            gpu.models.redeclare(model, 1, &source, Some(0)).map(drop),
        ];
        let mut expected = [ErrorKind::InvalidArgument; 6];
        expected[1] = ErrorKind::NotPinned;
        assert_eq!(refusals.map(|refusal| refusal.unwrap_err().kind), expected);
        gpu.models.release(model, &[0], gpu.stream).unwrap();
        assert_eq!(network.passes(1).weights, 2);
        network.destroy();
        assert_eq!(gpu.models.acquire(model, &[0], gpu.stream).unwrap_err().kind, ErrorKind::InvalidHandle);
    });
}

#[test]
#[cfg_attr(windows, ignore = "Windows does not let a mapped file be cut short")]
fn a_file_that_is_cut_short_fails_the_acquire_and_another_source_mends_it() {
    Machine::default().run(|gpu| {
        let path = std::env::temp_dir().join(format!("vramp-weights-{}", std::process::id()));
        std::fs::write(&path, 7u32.to_le_bytes().repeat(4 * MIB)).unwrap();
        let mut network = Network::empty(gpu, Some(4 * MIB));
        for offset in (0..16 << 20).step_by(4 * MIB) {
            let source = gpu.copies.transfers().file(&path, offset, 4 * MIB).unwrap();
            network.weights.push(Block::of(gpu.models.declare(network.model, &source, None).unwrap().1, 4 * MIB, 7));
        }
        network.passes(2);
        gpu.verify();
        std::fs::File::options().write(true).open(&path).unwrap().set_len(5 << 20).unwrap();
        for _ in 0..2 {
            let error = gpu.models.acquire(network.model, &[2], gpu.stream).unwrap_err();
            assert!(error.kind == ErrorKind::File && error.message.contains("vramp-weights"), "{error}");
        }
        let (source, tag) = network.source(4 * MIB);
        network.weights[2] = Block::of(gpu.models.redeclare(network.model, 2, &source, None).unwrap(), 4 * MIB, tag);
        network.run([2]);
        std::fs::remove_file(path).unwrap();
    });
}

#[test]
fn a_failing_driver_call_fails_at_most_one_acquire() {
    Machine::default().simulate(|gpu| {
        let network = Network::new(gpu, Some(12 * MIB), &[4 * MIB, 3 * MIB, 100 * KIB, 4 * MIB, 4 * MIB, 4 * MIB]);
        for call in 1..400 {
            gpu.models.set_budget(network.model, Some([12 * MIB, 16 * MIB][call / 6 % 2])).unwrap();
            gpu.sim().set("fail_call", call / 6 % 24 + 1);
            let acquired = gpu.models.acquire(network.model, &[call % 6], gpu.stream);
            gpu.sim().set("fail_call", 0);
            acquired.or_else(|_| gpu.models.acquire(network.model, &[call % 6], gpu.stream)).unwrap();
            gpu.check(network.weights[call % 6], gpu.stream);
            gpu.models.release(network.model, &[call % 6], gpu.stream).unwrap();
            gpu.assert_books_balance();
        }
        assert!(gpu.sim().get("injected") > 50);
        network.destroy();
        gpu.assert_nothing_is_left();
    });
}

#[test]
fn holding_the_whole_model_does_not_teach_it_a_step_that_cannot_stream() {
    Machine::default().run(|gpu| {
        let network = Network::new(gpu, None, &[4 * MIB; 8]);
        (0..40).for_each(|_| network.step_on(&[0, 1, 2, 3, 4, 5, 6, 7], gpu.stream));
        gpu.models.set_budget(network.model, Some(12 * MIB)).unwrap();
        assert!(network.passes(2).streamed_bytes > 0);
    });
}

#[test]
fn a_removed_weight_gives_up_its_memory_and_its_number() {
    for budget in [None, Some(12 * MIB)] {
        Machine::default().run(move |gpu| {
            let mut network = Network::new(gpu, budget, &[4 * MIB, 3 * MIB, 4 * MIB, 5 * MIB, 4 * MIB]);
            network.passes(3);
            gpu.models.acquire(network.model, &[1], gpu.stream).unwrap();
            assert_eq!(gpu.models.undeclare(network.model, 1).unwrap_err().kind, ErrorKind::InvalidArgument);
            gpu.models.release(network.model, &[1], gpu.stream).unwrap();
            gpu.models.undeclare(network.model, 1).unwrap();
            let refusals =
                [gpu.models.acquire(network.model, &[1], gpu.stream), gpu.models.undeclare(network.model, 1)];
            assert_eq!(refusals.map(|refusal| refusal.unwrap_err().kind), [ErrorKind::InvalidArgument; 2]);
            (0..3).for_each(|_| network.run([0, 2, 3, 4]));
            assert_eq!((network.stats().weights, network.stats().weight_bytes), (4, 17 * MIB));

            let (source, tag) = network.source(6 * MIB);
            let (id, address) = gpu.models.declare(network.model, &source, None).unwrap();
            network.weights[id] = Block::of(address, 6 * MIB, tag);
            assert_eq!((id, network.passes(3).weights), (1, 5));
            (0..5).for_each(|id| gpu.models.undeclare(network.model, id).unwrap());
            assert_eq!((network.stats().resident_bytes, network.stats().ring_bytes), (0, 0));
        });
    }
}

#[test]
fn a_weight_is_read_from_its_source_with_no_device_memory() {
    Machine::default().run(|gpu| {
        let network = Network::in_file(gpu, &[MIB, 5 * MIB]);
        let mut bytes = vec![0; 5 * MIB - 4];
        gpu.models.read(network.model, 1, 4, &mut bytes).unwrap();
        assert!(bytes.chunks(4).all(|word| word == network.weights[1].tag.to_ne_bytes()));
        for (id, offset) in [(1, 5), (1, usize::MAX), (2, 0)] {
            let error = gpu.models.read(network.model, id, offset, &mut bytes).unwrap_err();
            assert_eq!(error.kind, ErrorKind::InvalidArgument);
        }
        assert_eq!(gpu.books().peak_held_bytes, 0);
    });
}

#[test]
fn a_ring_gives_way_while_one_of_its_weights_is_held() {
    Machine::default().variable("VRAMP_MAX_VRAM", "64M").run(|gpu| {
        let network = Network::new(gpu, None, &[8 * MIB; 12]);
        // Weights that are held together make the ring large.
        let widen = || {
            (0..4).for_each(|_| {
                (0..4).for_each(|step| network.step_on(&[3 * step, 3 * step + 1, 3 * step + 2], gpu.stream))
            })
        };
        for held in 0..12 {
            widen();
            assert!(network.stats().ring_bytes > 8 * MIB);
            gpu.models.acquire(network.model, &[held], gpu.stream).unwrap();
            let block = gpu.alloc(56 * MIB);
            gpu.check(network.weights[held], gpu.stream);
            gpu.models.release(network.model, &[held], gpu.stream).unwrap();
            gpu.free(block);
        }
    });
}

#[test]
fn a_default_stream_is_the_model_devices_whatever_context_the_thread_has() {
    Machine::with_devices(&[GIB, GIB]).simulate(|gpu| {
        let network = Network::new(gpu, Some(4 * MIB), &[4 * MIB; 3]);
        let on_a_new_thread = |device: Option<Ordinal>, call: &(dyn Fn() -> vramp::error::Result<()> + Sync)| {
            let work = || {
                device.into_iter().for_each(|device| _ = gpu.cuda.use_device(device).unwrap());
                let before = gpu.cuda.current_context();
                call().unwrap();
                assert_eq!(gpu.cuda.current_context(), before);
            };
            std::thread::scope(|threads| _ = threads.spawn(work));
        };
        for (id, device) in [None, Some(Ordinal(1)), None].into_iter().enumerate() {
            on_a_new_thread(device, &|| gpu.models.acquire(network.model, &[id], Stream::LEGACY));
            gpu.check(network.weights[id], Stream::LEGACY);
            on_a_new_thread(device, &|| gpu.models.release(network.model, &[id], Stream::LEGACY));
        }
    });
}

#[test]
fn a_file_that_is_written_under_a_queued_copy_fails_the_acquire() {
    Machine::default().simulate(|gpu| {
        let network = Network::in_file(gpu, &[4 * MIB; 3]);
        gpu.models.set_budget(network.model, Some(4 * MIB)).unwrap();
        network.passes(3);
        // The next weight's copy is queued behind this one's use, which waits at the gate.
        gpu.models.acquire(network.model, &[0], gpu.stream).unwrap();
        let gate = gpu.block(gpu.stream);
        gpu.models.release(network.model, &[0], gpu.stream).unwrap();
        let writer = std::fs::File::options().write(true).open(&network.file).unwrap();
        vramp::os::file::write_at(&writer, &[0; MIB], 4 * MIB as u64).unwrap();
        gate.open_soon();
        for _ in 0..2 {
            assert_eq!(gpu.models.acquire(network.model, &[1], gpu.stream).unwrap_err().kind, ErrorKind::File);
        }
    });
}
