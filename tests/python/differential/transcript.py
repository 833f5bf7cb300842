"""Makes driver calls, and prints one line for each that holds no address or handle."""

from dataclasses import dataclass

from cuda.bindings import driver as cu

SUCCESS = cu.CUresult.CUDA_SUCCESS


@dataclass(eq=False)
class Named:
    """An argument that differs between runs, with a name that does not."""

    name: str
    value: object


def show(argument):
    return getattr(argument, "name", str(argument))


def ask(function, *arguments, describe=None):
    """Returns the call's outputs, or None if it failed. `describe` turns them into the rest of its line."""
    # The call is printed first, so that a crash leaves its name behind.
    print(f"{function}({', '.join(map(show, arguments))}) -> ", end="", flush=True)
    code, *outputs = getattr(cu, function)(*(each.value if isinstance(each, Named) else each for each in arguments))
    answer = f" {describe(*outputs)}" if describe and code == SUCCESS else ""
    print(code.name.removeprefix("CUDA_").removeprefix("ERROR_") + answer)
    return outputs if code == SUCCESS else None


def succeeds(function, *arguments):
    return ask(function, *arguments) is not None


def require(function, *arguments, describe=None):
    """For a call without which the later ones would be incorrect. Returns its output, if it has one."""
    outputs = ask(function, *arguments, describe=describe)
    if outputs is None:
        raise SystemExit(f"the sequence cannot go on without {function}")
    return outputs[0] if outputs else None


def note(subject, answer):
    print(f"{subject} -> {answer}")
