//! Regions whose pages are saved by a callback before they go.

use std::sync::{Arc, Barrier, OnceLock};

use parking_lot::Mutex;
use vramp::api::RegionHandle;
use vramp::clients::region::RegionOptions;

use crate::support::*;

const PAGE: usize = 32 * MIB;

fn saving_region(
    gpu: &Gpu,
    in_hooks: bool,
    save: impl Fn(RegionHandle, usize) -> bool + Send + Sync + 'static,
) -> RegionHandle {
    let own_handle = Arc::new(OnceLock::new());
    let handle = own_handle.clone();
    let options = RegionOptions {
        size: 2 * PAGE,
        page_out: Some(Arc::new(move |offset, _| save(*handle.wait(), offset))),
        page_out_in_hooks: in_hooks,
        ..RegionOptions::default()
    };
    let region = *own_handle.get_or_init(|| gpu.regions.create(Ordinal(0), &options).unwrap());
    assert_eq!(gpu.sweep(region), 0);
    region
}

#[test]
fn no_callback_runs_during_a_sleep() {
    Machine::default().run(|gpu| {
        let region = saving_region(gpu, false, move |_, _| gpu.books().sleeping_bytes == 0);
        let block = gpu.fill(gpu.base(region) + PAGE, 4, gpu.stream);
        gpu.sleep().unwrap();
        assert_eq!(gpu.regions.evict(region, PAGE).unwrap(), 0);
        gpu.regions.set_watermark(region, 0).and_then(|()| gpu.wake()).unwrap();
        gpu.check(block, gpu.stream);
    });
}

#[test]
fn the_callback_sees_the_last_write_and_may_allocate() {
    Machine::default().run(|gpu| {
        let saved = Arc::new(Mutex::new(Vec::new()));
        let sink = saved.clone();
        let region = saving_region(gpu, false, move |region, offset| {
            let mut word = [0; 4];
            gpu.cuda.download(gpu.base(region) + offset, &mut word).unwrap();
            gpu.cuda.free(gpu.cuda.alloc(MIB).unwrap()).unwrap();
            assert_eq!(gpu.regions.fault(region, 0, 1).unwrap_err().kind, ErrorKind::InCallback);
            sink.lock().push((offset, u32::from_le_bytes(word)));
            true
        });
        gpu.regions.fault(region, PAGE, 4).unwrap().unwrap();
        gpu.block(gpu.stream).open_soon();
        gpu.cuda.fill(gpu.base(region) + PAGE, 77, 1, gpu.stream).unwrap();
        gpu.regions.unpin(region, PAGE, 4, &[gpu.stream]).unwrap();
        assert_eq!(gpu.regions.evict(region, 1).unwrap(), PAGE);
        assert_eq!(*saved.lock(), [(PAGE, 77)]);
    });
}

#[test]
fn a_failed_callback_keeps_its_page() {
    Machine::default().run(|gpu| {
        let region = saving_region(gpu, false, |_, _| false);
        let signature = gpu.touch(region, 0, 2 * PAGE);
        assert_eq!(gpu.regions.evict(region, usize::MAX).unwrap_err().kind, ErrorKind::CallbackFailed);
        assert_eq!(gpu.touch(region, 0, 2 * PAGE), signature);
    });
}

#[test]
fn a_page_that_is_used_during_its_callback_stays() {
    Machine::default().run(|gpu| {
        let region = saving_region(gpu, false, |region, offset| {
            gpu.on_another_thread(|| gpu.touch(region, offset, 1)).is_some()
        });
        assert_eq!((gpu.regions.evict(region, 1).unwrap(), gpu.resident(region)), (0, 2 * PAGE));
    });
}

#[test]
fn a_hook_runs_callbacks_last_and_only_where_the_region_allows_it() {
    Machine::capped(6 * PAGE).run(|gpu| {
        let forbidden = saving_region(gpu, false, |_, _| unreachable!("it ran in a hook"));
        let regions = [forbidden, saving_region(gpu, true, |_, _| true), gpu.loaded_region(2 * PAGE)];
        let after_taking_more =
            || (gpu.cuda.alloc(2 * PAGE).is_ok(), regions.map(|region| gpu.resident(region) / PAGE));
        assert_eq!([(); 3].map(|()| after_taking_more()), [(true, [2, 2, 0]), (true, [2, 0, 0]), (false, [2, 0, 0])]);
    });
}

#[test]
fn a_page_that_is_used_during_its_callback_does_not_end_the_search() {
    Machine::capped(2 * PAGE).run(|gpu| {
        let once = std::sync::Once::new();
        saving_region(gpu, false, move |region, offset| {
            once.call_once(|| _ = gpu.on_another_thread(|| gpu.touch(region, offset, 1)));
            true
        });
        assert!(gpu.touch(gpu.region(PAGE), 0, 1).is_some());
    });
}

#[test]
fn a_thread_that_waits_for_a_callback_keeps_its_place_among_the_streams() {
    Machine::capped(80 * MIB).simulate(|gpu| {
        let (held, gate) = (gpu.alloc(16 * MIB), Arc::new(OnceLock::new()));
        let closed = gate.clone();
        // So many streams make vramp close the queues of the threads that look idle.
        let crowd = move || {
            gpu.cuda.use_device(Ordinal(0)).unwrap();
            let streams = (0..254).map(|_| gpu.new_stream()).inspect(|stream| gpu.cuda.free_async(0, *stream).unwrap());
            let last = streams.reduce(|_, stream| stream).unwrap();
            gpu.cuda.order_after(last, gpu.stream).unwrap();
            (gpu.block(last), gpu.free_on(held, last)).0
        };
        saving_region(gpu, true, move |_, _| !closed.get_or_init(|| gpu.on_another_thread(crowd)).is_open());
        assert!(!gpu.alloc_on(16 * MIB, Stream::PER_THREAD).overlaps(&held));
        gate.wait().open();
    });
}

#[test]
fn a_callback_may_take_a_lock_that_an_allocating_thread_holds() {
    Machine::capped(4 * PAGE).run(|gpu| {
        let (interpreter, entered) = (Arc::new(Mutex::new(())), Arc::new(Barrier::new(2)));
        let (lock, signal) = (interpreter.clone(), entered.clone());
        let region = saving_region(gpu, false, move |_, _| {
            signal.wait();
            let _held = lock.lock();
            gpu.cuda.free_async(gpu.cuda.alloc_async(MIB, gpu.stream).unwrap(), gpu.stream).is_ok()
        });
        let held = interpreter.lock();
        let eviction = std::thread::spawn(move || gpu.regions.evict(region, 1));
        entered.wait();
        gpu.free(gpu.alloc(2 * PAGE));
        drop(held);
        assert_eq!(eviction.join().unwrap().unwrap(), PAGE);
    });
}
