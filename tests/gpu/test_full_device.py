"""With no cap, it is the device that fills. This takes nearly all of it, so no other test may run at the same time."""

import paged
from on_gpu import leaving_only, needs, program
from support import MIB

# For the program's context, the headroom and about half of its weights.
ROOM = 2048 * MIB


@needs("torch")
def test_pages_move_and_modules_load_on_a_device_that_another_process_has_filled():
    command = program("paging_late_modules")
    expected = paged.bare(command)
    with leaving_only(ROOM):
        printed, stats = paged.spilled(command)
    paged.assert_alike_and_moved(expected, printed, stats)
    assert stats["cap_bytes"] == 0 and stats["peak_held_bytes"] < ROOM
