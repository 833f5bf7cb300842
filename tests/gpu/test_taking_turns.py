"""Unmodified PyTorch programs are put to sleep and take turns. They take the whole device, so no other test may run."""

import contextlib
import json
import signal
import subprocess
import time

import pytest
from on_gpu import ALLOCATORS, allocator, leaving_only, needs, program
from support import COMMAND, GIB, MIB, environment, output, run

pytestmark = [needs("torch"), needs("transformers")]


class Server:
    def __init__(self, process):
        self.process, self.is_started = process, False

    def begin(self, answers=1):
        print(*[0] * (not self.is_started), answers, sep="\n", file=self.process.stdin, flush=True)
        self.is_started = True

    def hear(self):
        return self.process.stdout.readline().strip()

    def answer(self):
        self.begin()
        return self.hear()

    def stats(self):
        programs = json.loads(output(COMMAND, "ps", "--json"))["programs"]
        return next(each for each in programs if each["pid"] == self.process.pid)["devices"][0]


@pytest.fixture(scope="module")
def servers():
    """All at once, since most of their time goes on imports. None touches the GPU before its first answer."""
    launchers = {flag: [COMMAND, "run", f"--{flag}", "--"] for flag in ("spill", "share")}
    with contextlib.ExitStack() as stack:

        def start(launcher, name):
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            variables = environment(VRAMP_WATCH=1, **allocator(name))
            process = stack.enter_context(subprocess.Popen([*launcher, *program("answering")], env=variables, **pipes))
            stack.callback(process.kill)
            return Server(process)

        started = {(flag, name): start(launcher, name) for flag, launcher in launchers.items() for name in ALLOCATORS}
        yield started | {"bare": start([], "native")}


@pytest.fixture(scope="module")
def expected(servers):
    answer = servers["bare"].answer()
    servers["bare"].process.communicate("")
    assert len(answer) == 64
    return answer


@pytest.mark.parametrize("name", ALLOCATORS)
def test_it_is_emptied_from_outside_and_its_next_work_brings_it_back(servers, expected, name):
    server = servers["spill", name]
    assert server.answer() == expected
    for wake in (False, True):
        assert output(COMMAND, "sleep", server.process.pid) == "" and server.stats()["held_bytes"] == 0
        assert server.stats()["sleeping_bytes"] > GIB
        assert not wake or (output(COMMAND, "wake", server.process.pid) == "" and server.stats()["held_bytes"] > GIB)
        assert server.answer() == expected

    server.begin(100)
    assert all(run(COMMAND, "sleep", server.process.pid).returncode == 0 for _ in range(5))
    assert server.hear() == expected

    output(COMMAND, "sleep", server.process.pid)
    with leaving_only(768 * MIB):
        assert server.answer() == expected and server.stats()["spilled_bytes"] > 512 * MIB
    server.process.communicate("")


def test_three_take_turns_and_outlive_each_others_faults(servers, expected):
    first, second, third = all_three = [servers["share", name] for name in ALLOCATORS]
    # Three contexts, the headroom, and the memory of about one and a quarter.
    with leaving_only(4 * GIB):
        for server in all_three * 3:
            assert server.answer() == expected and server.stats()["spilled_bytes"] == 0
        assert all(server.stats()["paged_in_bytes"] > GIB for server in all_three)

        for server in all_three:
            server.begin(150)
        assert [server.hear() for server in all_three] == [expected] * 3

        assert second.answer() == expected
        first.begin()
        time.sleep(0.02)
        second.process.send_signal(signal.SIGSTOP)
        assert first.hear() == expected
        second.process.send_signal(signal.SIGCONT)
        assert second.answer() == expected

        third.begin()
        time.sleep(0.02)
        second.process.kill()
        assert third.hear() == expected and first.answer() == expected
