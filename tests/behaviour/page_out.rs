//! Regions whose pages are saved by a callback before they go.

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use vramp::runtime::RegionHandle;
use vramp::weights::RegionOptions;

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
    let region = *own_handle.get_or_init(|| gpu.create_region(Ordinal(0), &options).unwrap());
    assert_eq!(gpu.sweep(region), 0);
    region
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
            assert_eq!(gpu.fault(region, 0, 1).unwrap_err().kind, ErrorKind::InCallback);
            sink.lock().push((offset, u32::from_le_bytes(word)));
            true
        });
        gpu.fault(region, PAGE, 4).unwrap().unwrap();
        gpu.block(gpu.stream).open_soon();
        gpu.cuda.fill(gpu.base(region) + PAGE, 77, 1, gpu.stream).unwrap();
        gpu.unpin(region, PAGE, 4, &[gpu.stream]).unwrap();
        assert_eq!(gpu.evict(region, 1).unwrap(), PAGE);
        assert_eq!(*saved.lock(), [(PAGE, 77)]);
    });
}

#[test]
fn a_failed_callback_keeps_its_page() {
    Machine::default().run(|gpu| {
        let region = saving_region(gpu, false, |_, _| false);
        let signature = gpu.touch(region, 0, 2 * PAGE);
        assert_eq!(gpu.evict(region, usize::MAX).unwrap_err().kind, ErrorKind::CallbackFailed);
        assert_eq!(gpu.touch(region, 0, 2 * PAGE), signature);
    });
}

#[test]
fn a_page_that_is_used_during_its_callback_stays() {
    Machine::default().run(|gpu| {
        let region = saving_region(gpu, false, |region, offset| {
            gpu.on_another_thread(|| gpu.touch(region, offset, 1)).is_some()
        });
        assert_eq!((gpu.evict(region, 1).unwrap(), gpu.resident(region)), (0, 2 * PAGE));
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
