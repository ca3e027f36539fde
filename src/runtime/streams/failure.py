"""Errors that happen after their work was queued, on their way to an await."""

from __future__ import annotations

import itertools
import logging

clock = itertools.count().__next__
"""Orders the moments at which waits begin and errors are raised."""


class Failure:
    """One error. It passes to whatever is ordered after the work that caused it.

    Once it has been raised, only the waits that had already begun raise it too.
    If nobody ever hears of it, it is logged, once.
    """

    def __init__(self, error: BaseException, original: Failure | None = None) -> None:
        self.error, self._original = error, original
        self._raised_at: int | None = None
        self._heard = original is not None  # the original does the logging

    def fresh_copy(self) -> Failure:
        """The same error, not yet raised, for another reader of the values that it tainted."""
        return Failure(self.error, self._original or self)

    def visible_to(self, wait_began: int) -> bool:
        return self._raised_at is None or wait_began < self._raised_at

    def mark_raised(self, error: BaseException | None = None) -> BaseException:
        """Note that it is being raised, and give the error. If another `error` is raised in its
        place, it is left to be logged."""
        (self._original or self)._heard |= error is None or error is self.error
        if self._raised_at is None:
            self._raised_at = clock()
        return self.error

    def log_unless_heard(self) -> None:
        if not self._heard:
            self._heard = True
            logging.getLogger("anabranch").error("an error was never awaited", exc_info=self.error)

    __del__ = log_unless_heard
