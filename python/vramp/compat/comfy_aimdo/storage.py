"""What kind of storage holds a file."""

import os


def fast_disk(path: str | bytes | os.PathLike[str]) -> bool | None:
    """Always unknown, which leaves the decision to ComfyUI."""
    return None
