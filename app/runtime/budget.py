"""Keeps a device's memory within a limit."""

import threading
import weakref
from collections.abc import Callable

from app.errors import LimitError

EXCEEDS_BUDGET = "exceeds_budget"
MEMORY_LIMIT = "memory_limit"


class BudgetFullError(LimitError):
    """The bytes are held by others for now. Unload something, and try again."""

    def __init__(self, size: int, budget: "Budget") -> None:
        super().__init__(
            f"{size:,} more bytes are needed, but {budget.used:,} are in use of the "
            f"{budget.limit:,} that {budget.origin}.",
            budget.code,
        )
        self.size, self.budget = size, budget


class Budget:
    """Bytes count from before they are allocated until their array is dropped."""

    code = EXCEEDS_BUDGET
    origin = "the device's budget leaves beside its regions (GRAPHKILN_MEMORY_BUDGET_BYTES)"

    def __init__(self, limit: int, drop_spare: Callable[[], None]) -> None:
        self.limit, self.used = limit, 0
        self._drop_spare = drop_spare
        self._lock = threading.RLock()  # an array may be collected while the lock is held

    def check(self, size: int, subject: str) -> None:
        """Refuse what could not fit even with everything else unloaded."""
        if size > self.limit:
            raise LimitError(
                f"{subject} needs {size:,} bytes, but there are only {self.limit:,} that "
                f"{self.origin}.",
                self.code,
            )

    def check_run(self, size: int) -> None:
        """Refuse a run by its activations and its outputs, though only the first are held."""

    def hold[Held](self, size: int, make: Callable[[], Held]) -> Held:
        self._charge(size)
        try:
            array = make()
        except BaseException:
            self._refund(size)
            raise
        weakref.finalize(array, self._refund, size)
        return array

    def _charge(self, size: int) -> None:
        with self._lock:
            if self.used + size > self.limit:
                self._drop_spare()
            if self.used + size > self.limit:
                raise BudgetFullError(size, self)
            self.used += size

    def _refund(self, size: int) -> None:
        with self._lock:
            self.used -= size


class PartOfBudget(Budget):
    """A lower limit for some programs, whose bytes count against the whole too."""

    code = MEMORY_LIMIT
    origin = "the flow's memory_bytes leaves its graphs on this device"

    def __init__(self, limit: int, drop_spare: Callable[[], None], whole: Budget) -> None:
        super().__init__(limit, drop_spare)
        self.whole = whole
        self._lock = whole._lock  # so that two threads never take them in opposite orders

    def check_run(self, size: int) -> None:
        self.check(size, "This run")

    def _charge(self, size: int) -> None:
        super()._charge(size)
        try:
            self.whole._charge(size)
        except BudgetFullError:
            super()._refund(size)
            raise

    def _refund(self, size: int) -> None:
        super()._refund(size)
        self.whole._refund(size)
