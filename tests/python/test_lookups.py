"""However a program finds the driver's functions it reaches the hooks, and its other lookups are its own affair."""

import pytest
from stub_driver import PROGRAMS, compile_plain
from support import BUILD, LIBRARY, SIMULATOR, output, python

# Each link of a chain adds its digit and calls the next, as interposers do.
LINK = """
#define _GNU_SOURCE
#include <dlfcn.h>
int chain(void) {
    int (*next)(void) = dlsym(RTLD_NEXT, "chain");
    return next != dlsym(RTLD_NEXT, "chain") ? -1 : DIGIT + (next ? 10 * next() : 0);
}
"""


@pytest.mark.parametrize("preload", [[SIMULATOR], [LIBRARY, SIMULATOR]], ids=["linked", "preloaded"])
def test_each_allocation_is_seen_once_and_stream_zero_keeps_its_meaning(preload, tmp_path):
    program = compile_plain(tmp_path / "lookups", PROGRAMS / "lookups.c", SIMULATOR, LIBRARY, f"-Wl,-rpath,{BUILD}")
    assert output(program, LD_PRELOAD=":".join(map(str, preload))) == "34 plain, 64 ordered\n"


@pytest.mark.parametrize("position", range(4))
def test_an_unrelated_lookup_of_the_next_symbol_is_unchanged(position, tmp_path):
    (tmp_path / "link.c").write_text(LINK)
    preload = [
        compile_plain(tmp_path / f"link{digit}.so", "-shared", "-fPIC", f"-DDIGIT={digit}", tmp_path / "link.c")
        for digit in (1, 2, 3)
    ]
    preload.insert(position, LIBRARY)
    program = "import ctypes, vramp; vramp.init(); print(ctypes.CDLL(None).chain())"
    assert output(*python(program), LD_PRELOAD=":".join(map(str, [*preload, SIMULATOR]))) == "321\n"
