//! Several devices in one process.

use crate::support::*;

#[test]
fn usage_is_charged_to_the_device_that_holds_it() {
    Machine::with_devices(&[24 * GIB; 2]).simulate(|gpu| {
        let (model, first) = (gpu.loaded_region(10 * GIB), gpu.cuda.alloc(10 * GIB).unwrap());
        let context = gpu.cuda.use_device(Ordinal(1)).unwrap();
        gpu.cuda.alloc(20 * GIB).unwrap();
        gpu.cuda.free(first).unwrap();
        assert_eq!([0, 1].map(|device| gpu.stats(Ordinal(device)).unwrap().held_bytes), [10 * GIB, 20 * GIB]);
        assert_eq!((gpu.resident(model), gpu.cuda.current_context()), (10 * GIB, Some(context)));
    });
}

#[test]
fn each_device_has_its_own_cap() {
    Machine::with_devices(&[8 * GIB; 3]).variable("VRAMP_MAX_VRAM", "0=1G,1=25%").simulate(|gpu| {
        let total = |device| gpu.cuda.use_device(Ordinal(device)).and_then(|_| gpu.cuda.memory_info()).unwrap().total;
        assert_eq!([2, 1, 0].map(total), [8 * GIB, 2 * GIB, GIB]);
    });
}

#[test]
fn stream_ordered_memory_comes_from_the_streams_device() {
    Machine::with_devices(&[GIB; 2]).simulate(|gpu| {
        gpu.cuda.use_device(Ordinal(1)).unwrap();
        let (far_stream, address) = (gpu.new_stream(), gpu.cuda.alloc_async(4 * MIB, gpu.stream).unwrap());
        assert_eq!(["used_bytes:0", "used_bytes:1"].map(|key| gpu.sim().get(key)), [4 * MIB, 0]);
        gpu.cuda.free_async(address, far_stream).unwrap();
        gpu.assert_nothing_is_left();
    });
}

#[test]
fn an_unused_device_gets_no_context() {
    Machine::with_devices(&[GIB; 2]).cuda().simulate(|gpu| {
        gpu.free(gpu.alloc(MIB));
        assert_eq!(gpu.stats(Ordinal(1)).unwrap().total_bytes, 0);
        assert_eq!(gpu.scratch.create(Ordinal(1), MIB).unwrap_err().kind, ErrorKind::NoContext);
        assert_eq!(gpu.stats(Ordinal(2)).unwrap_err().kind, ErrorKind::InvalidArgument);
        gpu.trim();
        assert_eq!(gpu.sim().get("contexts"), 1);
    });
}

#[test]
fn devices_are_numbered_as_the_program_sees_them() {
    let machine = Machine::with_devices(&[GIB, 2 * GIB, 4 * GIB])
        .variable(if is_hip() { "HIP_VISIBLE_DEVICES" } else { "CUDA_VISIBLE_DEVICES" }, "2,0");
    machine.variable("VRAMP_MAX_VRAM", "0=50%").simulate(|gpu| {
        gpu.alloc(4 * MIB);
        let [used, idle] = [0, 1].map(|device| gpu.stats(Ordinal(device)).unwrap());
        assert_eq!((used.total_bytes, used.cap_bytes, used.held_bytes), (4 * GIB, 2 * GIB, 4 * MIB));
        assert_eq!((idle.total_bytes, gpu.sim().get("contexts")), (0, 1));
        assert_eq!(gpu.stats(Ordinal(2)).unwrap_err().kind, ErrorKind::InvalidArgument);
    });
}
