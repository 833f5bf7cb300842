"""`vramp ps` and `vramp set`, with real processes on the simulator."""

import json
import os
import signal
import socket
from pathlib import Path

import pytest
from running import eventually, launcher, linux_only
from support import COMMAND, GIB, MIB, WINDOWS, output, python, run

PROGRAM = """
    import simulated, vramp
    from simulated import MIB
    cuda = simulated.start()
    block = cuda.cuMemAlloc_v2(64 * MIB)
    cuda.cuMemsetD8_v2(block, 7, 64 * MIB)
    region = vramp.Region(256 * MIB, name="unet")
    region.fault(0, 128 * MIB), region.unpin(0, 128 * MIB)
"""


@pytest.fixture
def start():
    with launcher(PROGRAM) as start:
        yield start


def test_ps_shows_each_programs_cap_and_what_it_holds_where(start):
    capped, free = start("--max-vram", "512M"), start(arguments=["模型"])
    assert capped.figures("cap_bytes", "heap_bytes", "weight_bytes") == [512 * MIB, 64 * MIB, 128 * MIB]
    assert capped.row()[1:11] == ["0", "awake", "512M", "192M", "64M", "0M", "128M", "0M", "0M", "0M"]
    assert free.listed()["command"][-1] == "模型" and free.row()[3] == "-"
    free.do("vramp.sleep()")
    assert free.row()[2:11] == ["asleep", "-", "0M", "64M", "0M", "0M", "0M", "0M", "64M"]


def test_a_programs_arguments_cannot_steer_the_terminal(start):
    program = start()
    assert all(letter == "\n" or letter.isprintable() for letter in output(COMMAND, "ps"))
    assert "\n" in program.listed()["command"][2] and "?" in " ".join(program.row())


def test_set_changes_the_limits_of_that_program_alone(start):
    program, other = start(), start()
    changed = program.tell("set", "--max-vram", " 128 mb", "--headroom", "25%", "--max-host", "300M")
    assert (changed.returncode, changed.stderr) == (0, "")
    names = "cap_bytes", "weight_bytes", "headroom_bytes", "max_host_bytes"
    assert program.figures(*names) == [128 * MIB, 64 * MIB, GIB // 4, 300 * MIB]
    assert other.figures(*names[:2]) == [0, 128 * MIB]
    assert program.do("cuda.cuMemAlloc_v2(128 * MIB)") == "CudaError"
    assert program.tell("set", "--max-vram", "off").returncode == 0
    assert program.do("cuda.cuMemAlloc_v2(128 * MIB)").isdigit()


def test_a_cap_that_cannot_be_met_says_what_stands_in_the_way_and_is_met_later(start):
    program = start()
    program.do("region.fault(0, 32 * MIB)")
    changed = program.tell("set", "--max-vram", "40M")
    assert changed.returncode == 0
    for part in ("56 MiB over its cap of 40 MiB", "heap 64 MiB", 'pinned weights: "unet', "--spill"):
        assert part in changed.stderr
    assert program.figures("state") == ["over-cap"] and program.do("cuda.read(block, 1)") == r"b'\x07'"
    program.do("cuda.cuMemFree_v2(block)")
    assert eventually(lambda: program.figures("state") == ["awake"])


def test_with_spill_a_lower_cap_moves_the_programs_memory_to_the_host(start):
    program = start("--spill")
    assert program.tell("set", "--max-vram", "32M").stderr == ""
    assert program.figures("held_bytes", "spilled_bytes") == [32 * MIB, 32 * MIB]
    assert "still needs 32 MiB of host memory" in program.tell("set", "--max-host", "8M").stderr
    assert program.do("set(cuda.read(block, 64 * MIB))") == "{7}"


def test_a_page_out_callback_runs_only_on_the_programs_own_thread(start):
    program = start()
    program.do("(saved := [], kept := vramp.Region(32 * MIB, page_out=lambda *page: saved.append(page)))")
    program.do("kept.fault(0, 1), kept.unpin(0, 1)")
    assert "page-out callback" in program.tell("set", "--max-vram", "64M").stderr and program.do("saved") == "[]"
    assert program.do("region.fault(0, 1), len(saved)") == "(None, 1)"


@pytest.mark.parametrize(
    ("options", "status", "cause"),
    [
        ([], 2, "--max-vram"),
        (["--headroom", "1M", "--max-vram", "8"], 2, "--max-vram: "),
        (["--max-vram", "-1G"], 2, "--max-vram: "),
        (["--headroom", "1M", "--max-vram", "3=1G"], 1, "nothing has changed"),
    ],
)
def test_a_bad_change_is_named_and_changes_nothing(start, options, status, cause):
    program = start()
    refused = program.tell("set", *options)
    assert refused.returncode == status and cause in refused.stderr
    assert program.figures("cap_bytes", "headroom_bytes") == [0, 256 * MIB]


def test_a_process_that_is_not_vramps_is_named():
    refused = run(COMMAND, "set", os.getpid(), "--max-vram", "1G")
    assert refused.returncode == 1 and f"process {os.getpid()} is not one that `vramp ps` lists" in refused.stderr


@linux_only
def test_a_stopped_program_holds_up_no_other_and_gets_no_late_change(start):
    stopped, other = start(), start()
    stopped.process.send_signal(signal.SIGSTOP)
    assert stopped.row()[2] == "stopped" and other.figures("state") == ["awake"]
    assert stopped.listed()["command"] == other.listed()["command"]
    assert "nothing has changed" in stopped.tell("set", "--max-vram", "100M").stderr
    stopped.process.send_signal(signal.SIGCONT)
    assert stopped.figures("cap_bytes") == [0]


def door_of(pid):
    sockets = {os.readlink(link) for link in Path(f"/proc/{pid}/fd").iterdir() if link.exists()}
    rows = map(str.split, Path("/proc/net/unix").read_text().splitlines())
    return next(row[-1] for row in rows if f"socket:[{row[6]}]" in sockets and row[-1].startswith("@vramp-control"))


@linux_only
def test_a_killed_program_leaves_nothing_even_if_its_child_lives_on(start):
    program = start()
    door = door_of(program.pid)
    child = int(program.do("os.fork() or (sys.stdin.close(), __import__('time').sleep(60), os._exit(0))"))
    try:
        program.process.kill()
        program.process.wait()
        assert program.listed() is None and door not in Path("/proc/net/unix").read_text()
    finally:
        os.kill(child, signal.SIGKILL)


@linux_only
@pytest.mark.parametrize(("message", "cause"), [(b"x" * 5000, "4096 bytes at most"), (b'{"set":7}\n', "malformed")])
def test_a_bad_message_is_refused_beside_an_idle_visitor(start, message, cause):
    program = start()
    with socket.socket(socket.AF_UNIX) as idle, socket.socket(socket.AF_UNIX) as visitor:
        for each in (idle, visitor):
            each.connect("\0" + door_of(program.pid)[1:])
        with visitor.makefile("rb") as lines:
            assert json.loads(lines.readline()) == {"version": 1}
            visitor.sendall(message)
            assert cause in json.loads(lines.readline())["Err"]
        assert program.figures("state") == ["awake"]


@pytest.mark.skipif(WINDOWS or os.geteuid() != 0, reason="only root can act as another user")
def test_another_user_is_told_nothing(start):
    program = start()
    source = f"""
        import os, socket
        visitor = socket.socket(socket.AF_UNIX)
        os.setuid(65534)
        visitor.connect("\\0" + {door_of(program.pid)[1:]!r})
        print(visitor.recv(100))
    """
    assert output(*python(source)) == "b''\n"


@linux_only
def test_a_program_that_closes_every_descriptor_keeps_its_own_connections(start):
    program = start()
    door = door_of(program.pid)
    program.do("os.closerange(3, 1000), (socket := __import__('socket'))")
    program.do("(own := [socket.create_server(('127.0.0.1', 0)) for _ in range(20)])")
    # This ends the wait that began before the socket was closed.
    with socket.socket(socket.AF_UNIX) as visitor:
        visitor.connect("\0" + door[1:])
    program.do("(calls := [socket.create_connection(each.getsockname()) for each in own])")
    assert program.do("len([each.settimeout(30) or each.accept() for each in own])") == "20"
