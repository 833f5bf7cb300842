"""Facts about the copy of the simulator that these tests load."""

from pathlib import Path

import cuda_driver as cu

SIZES = (80 * cu.GIB, cu.GIB)
FRESH = b"\xa5"


def file_mapped_at(address):
    for line in Path("/proc/self/maps").read_text().splitlines():
        fields = line.split(maxsplit=5)
        start, end = (int(bound, 16) for bound in fields[0].split("-"))
        if start <= address < end:
            return fields[-1], fields[1]
    raise LookupError(hex(address))
