//! A file that is short, changed or closed.

use super::*;

#[test]
fn closing_a_file_waits_for_its_copies_on_every_device() {
    Machine::with_devices(&[GIB, GIB]).simulate(|gpu| {
        let sample = Sample::new(0, 2 * MIB);
        let source = sample.source(gpu);
        gpu.assert_arrives(&source, &sample.bytes, false);
        gpu.cuda.use_device(Ordinal(1)).unwrap();
        let stream = gpu.new_stream();
        let gate = gpu.block(stream);
        let address = gpu.try_send(&source, stream, false).unwrap();
        gate.open_soon();
        drop(source);
        assert!(gate.is_open());
        gpu.assert_holds(address, &sample.bytes, stream);
    });
}

#[test]
fn a_range_that_the_file_lacks_is_refused_at_once() {
    Machine::default().run(|gpu| {
        let sample = Sample::new(0, 1000);
        for (offset, len) in [(0, 1001), (999, 2), (1001, 0), (5, usize::MAX), (usize::MAX, 1)] {
            sample.assert_blamed(gpu.copies.transfers().file(&sample.path, offset as u64, len), offset, "ends at 1000");
        }
        sample.writer().set_len(0).unwrap();
        gpu.assert_arrives(&gpu.copies.transfers().file(&sample.path, 0, 0).unwrap(), &[], true);
        fs::remove_file(&sample.path).unwrap();
        sample.assert_blamed(gpu.copies.transfers().file(&sample.path, 7, 1), 7, "os error 2");
        fs::create_dir(&sample.path).unwrap();
        sample.assert_blamed(gpu.copies.transfers().file(&sample.path, 7, 1), 7, "not a regular file");
        fs::remove_dir(&sample.path).unwrap();
    });
}

fn assert_every_change_is_an_error(gpu: &Gpu) {
    type Change = fn(&Sample);
    let changes: [(&str, Change); 6] = [
        ("cut short", |sample| sample.writer().set_len(100).unwrap()),
        ("changed", |sample| write_at(&sample.writer(), b"new", 5000).unwrap()),
        ("changed", |sample| {
            let date = fs::metadata(&sample.path).and_then(|facts| facts.modified()).unwrap();
            // Past the tick of the file system's clock in which the file was made.
            std::thread::sleep(Duration::from_millis(20));
            write_at(&sample.writer(), b"new", 5000).and_then(|()| sample.writer().set_modified(date)).unwrap();
        }),
        ("replaced", |sample| fs::rename(&Sample::new(4096, 3 * MIB).path, &sample.path).unwrap()),
        ("moved", |sample| fs::rename(&sample.path, TemporaryFile::new()).unwrap()),
        ("deleted", |sample| fs::remove_file(&sample.path).unwrap()),
    ];
    for ((reason, change), was_sent) in changes.into_iter().flat_map(|change| [(change, false), (change, true)]) {
        let sample = Sample::new(4096, 3 * MIB);
        let source = sample.source(gpu);
        if was_sent {
            gpu.assert_arrives(&source, &sample.bytes, true);
        }
        // Windows may refuse these, or put them off, while the file is open or mapped.
        if cfg!(windows) && (["replaced", "deleted"].contains(&reason) || (reason == "cut short" && was_sent)) {
            continue;
        }
        change(&sample);
        gpu.copies.transfers().prepare(gpu.context(), std::slice::from_ref(&source));
        sample.assert_blamed(source.verify(), 4096, reason);
        sample.assert_blamed(gpu.try_send(&source, gpu.stream, true), 4096, reason);
    }
}

#[test]
fn a_mapped_file_that_changes_is_an_error_and_not_a_bus_error() {
    Machine::default().run(assert_every_change_is_an_error);
}

#[test]
fn a_file_that_changes_is_an_error_through_the_ring_too() {
    Machine::default().variable("VRAMP_MAX_LOCKED", 0).run(assert_every_change_is_an_error);
}

#[test]
fn a_file_that_is_cut_short_while_it_is_read_is_an_error_and_the_ring_recovers() {
    Machine::default().variable("VRAMP_MAX_LOCKED", 0).simulate(|gpu| {
        let sample = Sample::new(70 * MIB, MIB);
        let (source, gate) = (gpu.copies.transfers().whole_file(&sample.path).unwrap(), gpu.block(gpu.stream));
        let outcome = std::thread::scope(|threads| {
            threads.spawn(|| {
                while gpu.sim().get("calls:cuEventSynchronize") == 0 {
                    std::thread::sleep(Duration::from_millis(1));
                }
                sample.writer().set_len(0).unwrap();
                gate.open();
            });
            gpu.try_send(&source, gpu.stream, false)
        });
        assert!(outcome.is_err_and(|error| error.kind == ErrorKind::File && error.message.contains("cut short")));
        let next = Sample::new(0, 5 * MIB);
        gpu.assert_arrives(&next.source(gpu), &next.bytes, false);
    });
}

#[test]
#[cfg_attr(windows, ignore = "Windows does not tell a new link from a write")]
fn a_new_link_is_no_change_and_a_rewritten_file_can_be_opened_again() {
    Machine::default().run(|gpu| {
        let mut sample = Sample::new(0, 2 * MIB);
        let (old, link) = (sample.source(gpu), sample.path.with_extension("link"));
        fs::hard_link(&sample.path, &link).unwrap();
        let by_link = gpu.copies.transfers().whole_file(&link).unwrap();
        gpu.assert_arrives(&old, &sample.bytes, true);
        fs::rename(link, TemporaryFile::new()).unwrap();
        assert!(old.verify().is_ok() && by_link.verify().is_err_and(|error| error.message.contains(".link, at")));
        sample.bytes = noise(2 * MIB);
        write_at(&sample.writer(), &sample.bytes, 0).unwrap();
        gpu.assert_arrives(&sample.source(gpu), &sample.bytes, true);
        sample.assert_blamed(old.verify(), 0, "changed");
    });
}
