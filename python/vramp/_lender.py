"""Memory that stays for as long as a view of it does."""

import contextlib
import ctypes
import os
import sys
import threading
from collections.abc import Callable, Iterator

from ._resource import Destroy, Resource


class Lender(Resource):
    """A resource that cannot take back what its views cover. It gives that memory up when the last of them is gone."""

    def __init__(self, handle: ctypes.c_void_p, destroy: Destroy) -> None:
        super().__init__(handle, destroy)
        self._loan_ends: dict[int, int] = {}
        # Reentrant, since a call to the library may end by running the program's listeners.
        self._lock, self._changes_open = threading.RLock(), 0
        self._is_settled, self._process = True, os.getpid()

    def close(self) -> None:
        """Gives the memory back, or leaves that to the last view of it. Closing again does nothing."""
        with self._changing():
            if self._loan_ends:
                self._closed, self._handle = True, ctypes.c_void_p()
            super().close()

    def _lent_bytes(self) -> int:
        return max(self._loan_ends.copy().values(), default=0)

    def _give_back_spare(self) -> None:
        if self.closed and not self._loan_ends:
            self._finalizer()

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        try:
            with self._lock:
                self._changes_open += 1
                try:
                    yield
                finally:
                    self._changes_open -= 1
        finally:
            self._settle()

    def _settle(self) -> None:
        # A view can be collected at any point of any thread, so this never waits. A change that is open ends here too.
        self._is_settled = False
        while not self._is_settled and not self._changes_open and self._lock.acquire(blocking=False):
            self._changes_open += 1
            try:
                self._is_settled = True
                if self._finalizer.alive and os.getpid() == self._process:
                    self._give_back_spare()
            finally:
                self._changes_open -= 1
                self._lock.release()


class Loan:
    """Keeps the lender's first `end` bytes. A view holds it, and so do all the slices and arrays made from that."""

    def __init__(self, lender: Lender, end: int) -> None:
        self.lender = lender
        lender._loan_ends[id(self)] = end

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        del self.lender._loan_ends[id(self)]
        if not is_exiting():
            self.lender._settle()
