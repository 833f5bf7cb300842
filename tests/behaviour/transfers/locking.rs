//! What is page-locked, and when it is let go.

use super::*;

#[test]
fn a_file_is_locked_as_it_is_needed_and_released_with_its_last_source() {
    Machine::default().run(|gpu| {
        let sample = Sample::across_two_pieces();
        let (whole, other) = (sample.source(gpu), sample.source(gpu));
        let (front, back) = (whole.slice(0..2 * MIB), other.slice(2 * MIB..8 * MIB));
        #[cfg(target_os = "linux")]
        assert_eq!(sample.descriptors_and_mappings(), [1, 0]);
        gpu.assert_arrives(&front, &sample.bytes[..2 * MIB], true);
        assert!(front.is_file() && front.is_locked() && !back.is_locked());

        assert!(back.join(&front).is_none());
        gpu.assert_arrives(&front.join(&back).unwrap(), &sample.bytes, false);
        assert!(!back.is_locked(), "it has been read only once");
        gpu.assert_arrives(&back, &sample.bytes[2 * MIB..], false);
        assert!(whole.is_locked());
        #[cfg(target_os = "linux")]
        assert_eq!(sample.descriptors_and_mappings(), [1, 1]);
        drop((whole, other, front, back));
        #[cfg(target_os = "linux")]
        assert_eq!(sample.descriptors_and_mappings(), [0, 0]);
    });
}

#[test]
fn locking_a_tensor_leaves_its_neighbours_copyable() {
    Machine::default().run(|gpu| {
        let all = unaligned_noise(3 * MIB);
        let source = gpu.memory(&all[MIB..2 * MIB]);
        gpu.assert_arrives(&source, &all[MIB..2 * MIB], true);
        let address = gpu.cuda.alloc(MIB).unwrap();
        for neighbour in [&all[..MIB], &all[2 * MIB..]] {
            assert!(!gpu.cuda.is_page_locked(&(neighbour.as_ptr().addr()..neighbour.as_ptr().addr() + 1)));
            gpu.cuda.upload(address, neighbour).unwrap();
            gpu.assert_holds(address, neighbour, Stream::LEGACY);
        }
    });
}

#[test]
fn sources_that_overlap_share_registrations() {
    Machine::default().simulate(|gpu| {
        let all = unaligned_noise(3 * MIB);
        let (middle, whole) = (gpu.memory(&all[MIB..2 * MIB]), gpu.memory(all));
        gpu.assert_arrives(&middle, &all[MIB..2 * MIB], true);
        gpu.assert_arrives(&gpu.memory(&all[MIB + 9000..]), &all[MIB + 9000..], false);
        gpu.assert_arrives(&whole, all, true);
        drop(middle);
        assert!(whole.is_locked());
        gpu.assert_arrives(&whole.slice(77..2 * MIB), &all[77..2 * MIB], true);
        // The program may now free the rest, and new memory there must not be taken for the locked pages.
        let part = gpu.memory(&all[..MIB / 2]);
        gpu.assert_arrives(&part, &all[..MIB / 2], true);
        drop(whole);
        gpu.assert_arrives(&part, &all[..MIB / 2], true);
        assert!(part.is_locked() && !gpu.cuda.is_page_locked(&host_bytes(&all[MIB / 2..][..1]).range().addresses()));
        drop(part);
        assert_eq!(gpu.sim().get("registered_bytes"), 0);
    });
}

#[test]
fn memory_that_the_program_locked_is_used_as_it_is() {
    Machine::default().run(|gpu| {
        let all = &unaligned_noise(4 * MIB + 100)[100..];
        let theirs = host_bytes(&all[..2 * MIB]);
        gpu.cuda.register(theirs.range(), false).unwrap();
        let (inside, across) = (gpu.memory(&all[5..MIB]), gpu.memory(&all[MIB..]));
        assert!(inside.is_locked() && !across.is_locked());
        gpu.assert_arrives(&inside, &all[5..MIB], true);
        gpu.assert_arrives(&across, &all[MIB..], true);
        gpu.cuda.unregister(theirs.range()).unwrap();
        assert!(!inside.is_locked());
        gpu.assert_arrives(&inside, &all[5..MIB], true);
        assert!(inside.is_locked());
    });
}

#[test]
fn a_copy_across_the_edge_of_what_could_be_locked_arrives_whole() {
    Machine::default().knob("max_registered_bytes", FILE_PIECE).simulate(|gpu| {
        let sample = Sample::across_two_pieces();
        let source = sample.source(gpu);
        gpu.assert_arrives(&source.slice(0..1), &sample.bytes[..1], true);
        gpu.assert_arrives(&source, &sample.bytes, true);
        let attempts = gpu.sim().get("calls:cuMemHostRegister_v2");
        gpu.assert_arrives(&source, &sample.bytes, true);
        assert_eq!(gpu.sim().get("calls:cuMemHostRegister_v2"), attempts);
        assert!(source.slice(0..MIB).is_locked() && !source.is_locked());

        let bytes = unaligned_noise(MIB);
        let memory = gpu.memory(bytes);
        gpu.assert_arrives(&memory, bytes, true);
        assert!(!memory.is_locked());
        gpu.free(gpu.alloc(MIB));
        drop(source);
        gpu.assert_arrives(&memory, bytes, true);
        assert!(memory.is_locked());
    });
}

#[test]
fn without_read_only_locking_files_use_the_ring_and_memory_is_still_locked() {
    Machine::default().knob("read_only_registration", 0).simulate(|gpu| {
        let (sample, bytes) = (Sample::new(3, 5 * MIB), unaligned_noise(MIB));
        let (file, memory) = (sample.source(gpu), gpu.memory(bytes));
        gpu.assert_arrives(&file, &sample.bytes, true);
        gpu.assert_arrives(&memory, bytes, true);
        assert_eq!([file.is_locked(), memory.is_locked()], [false, true]);
    });
}

#[test]
fn a_second_reading_locks_up_to_half_the_limit_and_what_is_repeated_gets_the_rest() {
    Machine::default().variable("VRAMP_MAX_LOCKED", "10M").run(|gpu| {
        let samples = [(); 3].map(|()| Sample::new(0, 4 * MIB));
        let sources = samples.each_ref().map(|sample| sample.source(gpu));
        for (repeated, locked) in [(false, [false; 3]), (false, [true, false, false]), (true, [true, true, false])] {
            sources.iter().zip(&samples).for_each(|(source, file)| gpu.assert_arrives(source, &file.bytes, repeated));
            assert_eq!(sources.each_ref().map(Source::is_locked), locked);
        }
    });
}

#[test]
fn prepared_sources_become_locked_and_may_be_dropped_at_any_time() {
    Machine::default().simulate(|gpu| {
        let sample = Sample::new(0, 4 * MIB);
        let sources = [sample.source(gpu), gpu.memory(unaligned_noise(MIB))];
        gpu.assert_arrives(&sources[0], &sample.bytes, false);
        gpu.copies.transfers().prepare(gpu.context(), &sources);
        while !sources.iter().all(Source::is_locked) {
            std::thread::sleep(Duration::from_millis(1));
        }
        drop(sources);
        let bytes = unaligned_noise(MIB);
        for _ in 0..200 {
            let source = gpu.memory(bytes);
            gpu.copies.transfers().prepare(gpu.context(), std::slice::from_ref(&source));
            std::thread::yield_now();
            drop(source);
            assert_eq!(gpu.sim().get("registered_bytes"), 0);
        }
    });
}

#[test]
fn locking_that_is_still_queued_when_its_context_ends_is_dropped() {
    Machine::default().simulate(|gpu| {
        let sources: Vec<_> = (0..64).map(|_| gpu.memory(unaligned_noise(256 * KIB))).collect();
        gpu.copies.transfers().closing(|| {
            gpu.copies.transfers().prepare(gpu.context(), &sources);
            gpu.copies.transfers().forget_context(gpu.context());
        });
        let later = [gpu.memory(unaligned_noise(MIB))];
        gpu.copies.transfers().prepare(gpu.context(), &later);
        while !later[0].is_locked() {
            std::thread::sleep(Duration::from_millis(1));
        }
        assert!(!sources.iter().any(Source::is_locked));
    });
}

#[test]
#[cfg(target_os = "linux")]
fn a_private_mapping_of_a_file_is_locked_without_the_call_that_never_returns() {
    Machine::default().run(|gpu| {
        let sample = Sample::new(0, 3 * MIB);
        let (file, options) = (File::open(&sample.path).unwrap(), memmap2::MmapOptions::new());
        // SAFETY: nothing changes the file.
        let mappings: [&'static [u8]; 3] = unsafe {
            [
                Box::leak(Box::new(options.map_copy(&file).unwrap())),
                Box::leak(Box::new(options.map_copy_read_only(&file).unwrap())),
                Box::leak(Box::new(options.map(&file).unwrap())),
            ]
        };
        for mapping in mappings {
            let source = gpu.memory(&mapping[100..]);
            gpu.assert_arrives(&source, &sample.bytes[100..], true);
            assert!(source.is_locked());
        }
    });
}

#[test]
fn a_copy_is_booked_once_and_outlives_what_it_was_made_from() {
    Machine::default().run(|gpu| {
        let sample = Sample::new(5, 5 * MIB + 3);
        gpu.free(gpu.alloc(MIB));
        let copy = gpu.copies.transfers().copy_of(&sample.source(gpu)).unwrap();
        sample.writer().set_len(0).unwrap();
        assert_eq!(gpu.books().host_bytes, sample.bytes.len());
        gpu.assert_arrives(&copy, &sample.bytes, true);
        assert_eq!((copy.is_locked(), gpu.books().host_bytes), (true, sample.bytes.len()));
        drop(copy);
        assert_eq!(gpu.books().host_bytes, 0);
    });
}

#[test]
fn past_the_host_budget_a_copy_of_memory_stays_pageable_and_a_copy_of_a_file_is_refused() {
    Machine::default().variable("VRAMP_MAX_HOST", "4M").run(|gpu| {
        let (sample, bytes) = (Sample::new(0, 5 * MIB), unaligned_noise(5 * MIB));
        assert_eq!(gpu.copies.transfers().copy_of(&sample.source(gpu)).err().unwrap().kind, ErrorKind::OutOfHostMemory);
        let copy = gpu.copies.transfers().copy_of(&gpu.memory(bytes)).unwrap();
        gpu.assert_arrives(&copy, bytes, true);
        assert!(!copy.is_locked());
    });
}
