"""Errors that happen after their command was queued, and which awaits raise them."""

from __future__ import annotations

import itertools
import logging

clock = itertools.count()


class Failure:
    """An error on its way to an await.

    It passes to whatever is ordered after it. Once raised it is spent: events recorded earlier
    still raise it, and later ones start clean.
    """

    def __init__(self, error: BaseException) -> None:
        self.error = error
        self.raised_at: int | None = None

    def reaches(self, recorded_at: int) -> bool:
        return self.raised_at is None or recorded_at < self.raised_at

    def log_if_unraised(self) -> None:
        if self.raised_at is None:
            self.spend()
            logging.getLogger("anabranch").error("an error was never awaited", exc_info=self.error)

    def spend(self) -> None:
        if self.raised_at is None:
            self.raised_at = next(clock)


class Outcome:
    """How the run that produces an array ends. Whatever reads the array fails if that run does."""

    def __init__(self, may_fail: bool) -> None:
        self.may_fail = may_fail
        self.succeeded = False
        self.error: BaseException | None = None

    def failures(self) -> list[Failure]:
        return [Failure(self.error)] if self.error else []
