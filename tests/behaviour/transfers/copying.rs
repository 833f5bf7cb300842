//! Copies by each path, beside other work and failures.

use super::*;

#[test]
fn locked_sources_of_any_size_are_sent_without_waiting_for_the_stream() {
    Machine::default().run(|gpu| {
        let all = [0, 1, 150, 5000, 40 * KIB, 40 * MIB + 7].map(unaligned_noise);
        let sources = all.map(|bytes| (gpu.memory(bytes), gpu.cuda.alloc(bytes.len() + 1).unwrap()));
        let (context, gate) = (gpu.context(), gpu.block(gpu.stream));
        for (source, address) in sources.iter().cycle().take(100) {
            gpu.copies.transfers().upload(context, gpu.stream, *address, source, true).unwrap();
            assert!(source.is_locked());
        }
        gate.open();
        sources.iter().zip(all).for_each(|((_, address), bytes)| gpu.assert_holds(*address, bytes, gpu.stream));
    });
}

#[test]
fn a_warm_upload_makes_no_call_but_its_copies_and_two_queries() {
    Machine::default().simulate(|gpu| {
        let (source, context) = (gpu.memory(unaligned_noise(MIB)), gpu.context());
        let address = gpu.try_send(&source, gpu.stream, true).unwrap();
        let before = gpu.sim().get("calls");
        gpu.copies.transfers().upload(context, gpu.stream, address, &source, true).unwrap();
        assert_eq!(gpu.sim().get("calls") - before, 3 + 2);
    });
}

#[test]
fn with_no_locked_memory_at_all_bytes_still_go_both_ways() {
    Machine::default().knob("max_registered_bytes", 0).simulate(|gpu| {
        gpu.sim().set("fail:cuMemHostAlloc", ALWAYS);
        let sample = Sample::new(3, 5 * MIB);
        let address = gpu.try_send(&sample.source(gpu), gpu.stream, true).unwrap();
        let mut back = vec![0; 5 * MIB];
        gpu.copies.download(&mut back, address, gpu.stream).unwrap();
        assert!(back == sample.bytes);
    });
}

#[test]
fn threads_stream_different_files_to_two_devices_through_the_ring() {
    Machine::with_devices(&[GIB, GIB]).variable("VRAMP_MAX_LOCKED", 0).simulate(|gpu| {
        let samples = [(); 4].map(|()| Sample::new(11, 40 * MIB));
        let sources = samples.each_ref().map(|sample| sample.source(gpu));
        let work = |thread: usize| {
            gpu.cuda.use_device(Ordinal((thread % 2).try_into().unwrap())).unwrap();
            let stream = if thread < 2 { gpu.new_stream() } else { Stream::PER_THREAD };
            for file in [thread, (thread + 1) % 4] {
                let gate = gpu.block(stream);
                std::thread::spawn(move || {
                    std::thread::sleep(Duration::from_millis(fastrand::u64(..200)));
                    gate.open();
                });
                gpu.assert_holds(gpu.try_send(&sources[file], stream, false).unwrap(), &samples[file].bytes, stream);
            }
        };
        std::thread::scope(|threads| (0..4).for_each(|thread| drop(threads.spawn(move || work(thread)))));
        assert_eq!(gpu.sim().get("calls:cuMemHostRegister_v2"), 0);
    });
}

#[test]
fn streams_that_are_held_up_neither_stall_another_nor_grow_the_ring_without_bound() {
    Machine::default().simulate(|gpu| {
        let (held, free) = (unaligned_noise(1000), unaligned_noise(5 * MIB));
        let (context, streams) = (gpu.context(), [(); 100].map(|()| gpu.new_stream()));
        let address = gpu.cuda.alloc(free.len()).unwrap();
        let gates = streams.map(|stream| gpu.block(stream));
        let buffers = gpu.sim().get("calls:cuMemHostAlloc");
        let copies = streams.map(|stream| gpu.try_send(&gpu.memory(held), stream, false).unwrap());
        gpu.copies.transfers().upload(context, gpu.stream, address, &gpu.memory(free), false).unwrap();
        gpu.assert_holds(address, free, gpu.stream);
        assert_eq!(gpu.sim().get("calls:cuMemHostAlloc") - buffers, 64);
        gates.into_iter().for_each(Gate::open);
        streams.into_iter().zip(copies).for_each(|(stream, copy)| gpu.assert_holds(copy, held, stream));
    });
}

#[test]
fn transfers_beside_a_capture_leave_it_intact_and_unlock_only_after_it() {
    Machine::default().run(|gpu| {
        let (bytes, context, other) = (unaligned_noise(5 * MIB), gpu.context(), gpu.new_stream());
        let (address, inside) = (gpu.cuda.alloc(bytes.len()).unwrap(), bytes[MIB..].as_ptr().addr());
        let mut back = vec![0; bytes.len()];
        gpu.capture(|| {
            gpu.cuda.fill(address, 0, 1, gpu.stream).unwrap();
            let source = gpu.memory(bytes);
            let upload = |stream, repeated| gpu.copies.transfers().upload(context, stream, address, &source, repeated);
            assert_eq!(upload(gpu.stream, true).unwrap_err().kind, ErrorKind::Unsupported);
            upload(other, false).unwrap();
            gpu.on_another_thread(|| upload(other, true)).unwrap();
            gpu.copies.download(&mut back, address, other).unwrap();
            drop(source);
            assert!(gpu.cuda.is_page_locked(&(inside..inside + 1)));
        });
        assert!(back == bytes && !gpu.cuda.is_page_locked(&(inside..inside + 1)));
    });
}

#[test]
fn an_upload_survives_or_reports_a_failure_of_any_driver_call() {
    Machine::default().simulate(|gpu| {
        let (bytes, context) = (unaligned_noise(2 * MIB + 5), gpu.context());
        for (call, repeated) in (1..20).flat_map(|call| [(call, false), (call, true)]) {
            let (source, address) = (gpu.memory(bytes), gpu.cuda.alloc(bytes.len()).unwrap());
            let upload = || gpu.copies.transfers().upload(context, gpu.stream, address, &source, repeated);
            gpu.sim().set("fail_call", call);
            let outcome = upload();
            gpu.sim().set("fail_call", 0);
            outcome.or_else(|_| upload()).unwrap();
            gpu.assert_holds(address, bytes, gpu.stream);
        }
        assert_eq!(gpu.sim().get("registered_bytes"), 0);
    });
}

#[test]
fn timed_events_give_a_time_once_their_stream_has_passed_them() {
    Machine::default().run(|gpu| {
        let driver = gpu.driver();
        let (stream, [start, end]) = (driver.create_stream().unwrap(), [(); 2].map(|()| driver.create_timed_event()));
        let (start, end, opened) = (start.unwrap(), end.unwrap(), driver.create_event().unwrap());
        driver.record_event(start, stream).unwrap();
        driver.wait_for_event(start).unwrap();
        let gate = gpu.block(gpu.stream);
        driver.record_event(opened, gpu.stream).unwrap();
        driver.stream_wait_event(stream, opened).unwrap();
        driver.record_event(end, stream).unwrap();
        assert_eq!(driver.elapsed_seconds(start, end).unwrap_err().code, Code::NOT_READY);
        gate.open();
        driver.wait_for_event(end).unwrap();
        assert!(driver.elapsed_seconds(start, end).unwrap() > 0.0);
        assert_eq!(driver.elapsed_seconds(start, opened).unwrap_err().code, Code::INVALID_HANDLE);
        driver.destroy_stream(stream).unwrap();
    });
}
