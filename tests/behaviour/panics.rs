//! What a program sees after a panic inside vramp.

use std::sync::Arc;

use vramp::clients::region::RegionOptions;

use crate::support::*;

#[test]
fn later_calls_are_refused_and_results_can_still_be_read() {
    Machine::capped(64 * MIB).run(|gpu| {
        let page_out = Some(Arc::new(|_, _| -> bool { panic!("a bug") }) as _);
        let options = RegionOptions { size: 32 * MIB, page_out, page_out_in_hooks: true, ..RegionOptions::default() };
        let (result, region) = (gpu.alloc(4 * MIB), gpu.regions.create(Ordinal(0), &options).unwrap());
        gpu.touch(region, 0, 1).unwrap();
        assert_eq!(gpu.cuda.alloc(48 * MIB).unwrap_err().code, Code::UNKNOWN);

        let other_thread = || gpu.cuda.use_device(Ordinal(0)).and_then(|_| gpu.cuda.alloc(KIB)).map(drop);
        let calls = [
            gpu.cuda.alloc_async(KIB, gpu.stream).map(drop),
            gpu.cuda.free_async(result.address, gpu.stream),
            gpu.cuda.memory_info().map(drop),
            gpu.on_another_thread(other_thread),
        ];
        assert_eq!(calls.map(|outcome| outcome.unwrap_err().code), [Code::UNKNOWN; 4]);
        gpu.check(result, gpu.stream);
    });
}
