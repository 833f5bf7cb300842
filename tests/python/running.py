"""A program on the simulator that a test steers while it runs, through its input and through the command."""

import contextlib
import json
import subprocess
import textwrap
import time

import pytest
from support import COMMAND, SECONDS_BEFORE_HUNG, WINDOWS, environment, output, python, run, simulated

linux_only = pytest.mark.skipif(WINDOWS, reason="it needs signals, fork or a socket")
# It follows the program's own source. It runs each line of its input, and prints the value.
OBEYING = """
import os, sys
print(os.getpid(), flush=True)
for line in sys.stdin:
    try:
        print(eval(line), flush=True)
    except Exception as error:
        print(type(error).__name__, flush=True)
"""


def eventually(condition):
    deadline = time.monotonic() + SECONDS_BEFORE_HUNG / 5
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return True


class Running:
    def __init__(self, process):
        self.process, self.pid = process, int(process.stdout.readline())
        # Its thread opens the door a moment after the first allocation.
        eventually(self.listed)

    def begin(self, line):
        print(line, file=self.process.stdin, flush=True)

    def answer(self):
        return self.process.stdout.readline().strip()

    def do(self, line):
        self.begin(line)
        return self.answer()

    def listed(self):
        listing = json.loads(output(COMMAND, "ps", "--json"))
        assert (listing["format"], listing["version"]) == ("vramp-ps", 1)
        return next((program for program in listing["programs"] if program["pid"] == self.pid), None)

    def figures(self, *names):
        device = self.listed()["devices"][0]
        return [device[name] for name in names]

    def row(self):
        return next(row for row in map(str.split, output(COMMAND, "ps").splitlines()) if row[0] == str(self.pid))

    def tell(self, subcommand, *options):
        return run(COMMAND, subcommand, self.pid, *options)

    def obeys(self, subcommand, *options):
        return output(COMMAND, subcommand, self.pid, *options) == ""


@contextlib.contextmanager
def launcher(source, size="1G", **common):
    """Gives a function that starts the source under `vramp run`."""

    def start(*options, arguments=(), stderr=None, **variables):
        command = [*map(str, simulated(*options, size=size)), *python(textwrap.dedent(source) + OBEYING), *arguments]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": stderr, "text": True}
        variables = environment(**{"VRAMP_WATCH": 1} | common | variables)
        process = stack.enter_context(subprocess.Popen(command, env=variables, **pipes))
        if not WINDOWS:
            stack.callback(process.kill)
        return Running(process)

    with contextlib.ExitStack() as stack:
        yield start
