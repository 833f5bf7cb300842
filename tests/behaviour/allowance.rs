//! Windows moves what does not fit to system memory, and says nothing. `tests/windows/dxgi.c` stands in for DXGI.

use crate::support::*;

fn machine() -> Machine {
    Machine::with_devices(&[4 * GIB, 2 * GIB]).knob("overcommits", 1)
}

#[test]
fn weights_give_way_at_once_to_a_program_that_the_driver_does_not_see() {
    machine().simulate(|gpu| {
        let region = gpu.loaded_region(3 * GIB);
        gpu.verify();
        gpu.sim().set("foreign_bytes:1", 2 * GIB);
        gpu.another_program_holds(0);
        assert_eq!(gpu.resident(region), 3 * GIB, "the other device's budget was taken for this one's");
        gpu.another_program_holds(3 * GIB);
        assert_eq!(gpu.sim().get("used_bytes:0"), 768 * MIB);
        assert_eq!(gpu.cuda.memory_info().unwrap().free, 256 * MIB);
        assert_eq!((gpu.sweep(region), gpu.resident(region)), (72, 768 * MIB));
        gpu.another_program_holds(0);
        assert_eq!(gpu.sweep(region), 0);
    });
}

#[test]
fn an_allocation_beyond_the_budget_succeeds_as_on_the_bare_driver_but_not_beyond_the_cap() {
    machine().simulate(|gpu| {
        let region = gpu.loaded_region(512 * MIB);
        gpu.verify();
        gpu.another_program_holds(3 * GIB);
        let blocks = [gpu.alloc_plain(2 * GIB), gpu.alloc(GIB)];
        assert_eq!((gpu.resident(region), gpu.books().driver_fallbacks), (0, 2));
        gpu.change_settings(&[("max_vram", "3584M")]).unwrap();
        assert_eq!(gpu.cuda.alloc(GIB).unwrap_err().code, Code::OUT_OF_MEMORY);
        blocks.into_iter().for_each(|block| gpu.free(block));
        gpu.assert_nothing_is_left();
    });
}
