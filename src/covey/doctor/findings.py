"""What a check finds."""

from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import Any


class Status(StrEnum):
    OK = auto()
    SKIPPED = auto()
    WARNING = auto()  # runs will work, but some more slowly, or not every kind
    PROBLEM = auto()  # in the set-up, with a known cause
    FAILED = auto()  # it gave a wrong result, raised, crashed or hung


@dataclass(frozen=True)
class Finding:
    status: Status
    detail: str
    fix: str = ""
    facts: dict[str, Any] = field(default_factory=dict)  # JSON, for bug reports
    output: str = ""  # the last lines of a check that did not return

    @property
    def is_bad(self) -> bool:
        return self.status in (Status.PROBLEM, Status.FAILED)


REPORT_IT = (
    "Check that the driver and torch are those in docs/install.md. If they are, report it with `covey doctor --json`."
)


def problem(message: str, facts: dict[str, Any] | None = None) -> Finding:
    """From one of covey's own messages, which give a cause and end with a sentence on the fix."""
    cause, stop, fix = message.rpartition(". ")
    return Finding(Status.PROBLEM, *((f"{cause}.", fix) if stop else (message, REPORT_IT)), facts or {})
