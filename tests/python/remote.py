"""Another process on the simulator, whose driver a test calls as if it were its own. This file is both ends."""

import contextlib
import functools
import os
import pickle
import select
import subprocess
import sys

import simulated
import support


class Remote:
    """`remote.cuMemAlloc_v2(8)` and `remote.call("status.cuMemAlloc_v2", 8)` are as on a `cuda_driver.Driver`."""

    def __init__(self, *launcher, **variables):
        self.process = subprocess.Popen(
            [*map(str, launcher), sys.executable, __file__],
            env=support.environment(**variables),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )

    def __getattr__(self, name):
        return functools.partial(self.call, name)

    def send(self, name, *arguments):
        pickle.dump((name, arguments), self.process.stdin)
        self.process.stdin.flush()

    def call(self, name, *arguments):
        self.send(name, *arguments)
        answered, _, _ = select.select([self.process.stdout], [], [], support.SECONDS_BEFORE_HUNG)
        assert answered, f"{name} hangs"
        failure, answer = pickle.load(self.process.stdout)
        assert not failure, failure
        return answer

    def kill(self):
        self.process.kill()
        self.process.wait()

    def close(self):
        self.kill()
        self.process.stdout.close()
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.close()


def fork_a_child_that_exits():
    if (child := os.fork()) == 0:
        sys.exit()
    return os.waitpid(child, 0)[1]


def fork_a_child_that_lingers():
    """It lasts until the test closes this process's input."""
    if os.fork() == 0:
        hangup = select.poll()
        hangup.register(sys.stdin, select.POLLHUP)
        hangup.poll()
        os._exit(0)


def start_afresh():
    os.execv(sys.executable, [sys.executable, __file__, "restarted"])


def answer(*reply):
    pickle.dump(reply, sys.stdout.buffer)
    sys.stdout.buffer.flush()


def serve():
    import vramp

    cuda = simulated.start()
    extras = {
        "stats": vramp.stats,
        "trim": vramp.trim,
        "sleep": vramp.sleep,
        "wake": vramp.wake,
        "simulated": cuda.simulator.__getitem__,
        "simulate": cuda.simulator.__setitem__,
        "descriptors": lambda: len(os.listdir("/proc/self/fd")),
        "become_user": os.setuid,
        "exit": sys.exit,
    } | {each.__name__: each for each in (fork_a_child_that_exits, fork_a_child_that_lingers, start_afresh)}
    if "restarted" in sys.argv:
        answer(None, None)
    while sys.stdin.buffer.peek(1):
        name, arguments = pickle.load(sys.stdin.buffer)
        try:
            answer(None, (extras.get(name) or functools.reduce(getattr, name.split("."), cuda))(*arguments))
        except Exception as error:
            answer(repr(error), None)


if __name__ == "__main__":
    serve()
