"""For tests that need a driver of their own: another set of devices, a reset, or injected failures."""

import functools
import inspect

from support import output, python, simulated


def isolated(*options, size="1G"):
    """Runs the test in a new process under `vramp run`, with the simulated driver as its first argument."""

    def decorate(test):
        @functools.wraps(test)
        def in_child(**parameters):
            source = f"""
                import simulated, {test.__module__} as tests
                cuda = simulated.start()
                tests.{test.__name__}.__wrapped__(cuda, **{parameters!r})
                print(cuda.simulator["violations"])
            """
            assert output(*simulated(*options, size=size), *python(source)) == "0\n"

        in_child.__signature__ = inspect.Signature(list(inspect.signature(test).parameters.values())[1:])
        return in_child

    return decorate
