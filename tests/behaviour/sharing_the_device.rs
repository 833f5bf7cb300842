//! Another program takes device memory, and gives it back.

use std::time::Duration;

use crate::support::*;

fn machine() -> Machine {
    Machine::with_devices(&[GIB]).variable("VRAMP_HEADROOM", "256M")
}

#[test]
fn an_idle_process_gives_weights_back_and_regains_them() {
    machine().variable("VRAMP_WATCH", 1).simulate(|gpu| {
        let wait_until = |is_done: &dyn Fn() -> bool| {
            while !is_done() {
                std::thread::sleep(Duration::from_millis(10));
            }
        };
        let region = gpu.loaded_region(768 * MIB);
        gpu.sim().set("foreign_bytes:0", 192 * MIB);
        wait_until(&|| gpu.sim().get("used_bytes:0") <= 576 * MIB);
        assert_eq!((gpu.sweep(region), gpu.resident(region)), (6, 576 * MIB));
        gpu.sim().set("foreign_bytes:0", 0);
        wait_until(&|| gpu.sweep(region) == 0);
    });
}

#[test]
fn idle_pages_go_before_weights() {
    machine().simulate(|gpu| {
        let region = gpu.loaded_region(512 * MIB);
        gpu.free(gpu.alloc(256 * MIB));
        gpu.verify();
        gpu.another_program_holds(256 * MIB);
        assert_eq!((gpu.resident(region), gpu.sim().get("used_bytes:0")), (512 * MIB, 512 * MIB));
    });
}

#[test]
fn a_model_streams_meanwhile_and_is_resident_again_afterwards() {
    machine().simulate(|gpu| {
        let network = Network::new(gpu, None, &[8 * MIB; 16]);
        assert_eq!(network.passes(2).resident_bytes, 128 * MIB);
        gpu.verify();
        gpu.another_program_holds(704 * MIB);
        assert!(gpu.sim().get("used_bytes:0") <= 64 * MIB);
        assert!(network.passes(3).streamed_bytes >= 64 * MIB);
        gpu.another_program_holds(0);
        assert_eq!(network.passes(12).resident_bytes, 128 * MIB);
    });
}

#[test]
fn weights_come_back_even_if_an_allocation_noticed_first() {
    machine().simulate(|gpu| {
        let region = gpu.loaded_region(768 * MIB);
        gpu.verify();
        gpu.watch.look_around();
        gpu.sim().set("foreign_bytes:0", 192 * MIB);
        gpu.free_plain(gpu.alloc_plain(32 * MIB));
        gpu.trim();
        assert_eq!(gpu.resident(region), 544 * MIB);
        gpu.another_program_holds(0);
        assert_eq!(gpu.sweep(region), 0);
    });
}
