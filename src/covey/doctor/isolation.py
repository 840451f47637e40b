"""Running checks in a child process, so that one that crashes or hangs takes only that down.

The checks share a child, and so one import of torch. After one that did not return, the rest get a new child: a
device's error can spoil all later work in its process.
"""

import faulthandler
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pkgutil import resolve_name
from typing import Any

from covey import broken_packages
from covey.doctor.findings import REPORT_IT, Finding, Status, problem
from covey.errors import UserError, gist
from covey.run import children, heap

_ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "RAY_ADDRESS": "local",  # this machine's devices, even if the user's runs join a cluster
}
_GRACE_SECONDS = 5.0
_MOST_LINES = 80


@dataclass(frozen=True)
class Check:
    name: str
    function: str  # as `package.module:name`, since the parent may not import it. It returns a `Finding`
    seconds: float  # after which it has hung
    needs: Sequence[str] = ()  # earlier checks, without which it could only fail too
    arguments: Sequence[Any] = ()
    fix: str = REPORT_IT  # if it does not return
    starts_afresh: bool = False


def run(checks: Sequence[Check]) -> Iterator[tuple[str, Finding]]:
    causes: dict[str, str] = {}  # for each check that did not pass, the first one to blame
    with ExitStack() as stack:
        child = None
        for check in checks:
            if cause := next((causes[name] for name in check.needs if name in causes), None):
                causes[check.name] = cause
                yield check.name, Finding(Status.SKIPPED, f"since the {cause} check did not pass")
                continue
            if child is None or child.is_spoilt or check.starts_afresh:
                stack.close()
                child = stack.enter_context(closing(_Child()))
            finding = child.ask(check)
            if finding.is_bad:
                causes[check.name] = check.name
            yield check.name, finding


class _Child:
    def __init__(self) -> None:
        self.is_spoilt = False
        self._log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._process, self._connection = children.start(__name__, [], _ENVIRONMENT, stdout=self._log)

    def ask(self, check: Check) -> Finding:
        self._log.seek(0)  # the child writes at the same position
        self._log.truncate()
        deadline, answer = time.monotonic() + check.seconds, None
        with suppress(EOFError, OSError):  # it has died
            self._connection.send(check)
            if self._connection.poll(check.seconds + _GRACE_SECONDS):
                answer = self._connection.recv()
        if answer is None:
            has_hung = time.monotonic() >= deadline
            self._end()
            detail = f"It had not finished after {check.seconds:g} s." if has_hung else self._cause_of_death()
            answer = Finding(Status.FAILED, detail, check.fix), False
        finding, has_returned = answer
        self.is_spoilt = not has_returned
        if finding.status is not Status.FAILED:
            return finding
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").splitlines()
        return replace(finding, output="\n".join(lines[-_MOST_LINES:]))

    def close(self) -> None:
        self._end()
        self._connection.close()
        self._log.close()

    def _end(self) -> None:
        children.kill(self._process)
        with suppress(subprocess.TimeoutExpired):  # inside a driver that has hung, even SIGKILL waits
            self._process.wait(_GRACE_SECONDS)

    def _cause_of_death(self) -> str:
        code = self._process.returncode
        if code is not None and code < 0:
            return f"Its process crashed with signal {-code} ({signal.strsignal(-code)})."
        return f"Its process ended with status {code}."


def main() -> None:
    connection = Connection(int(sys.argv[1]))
    os.set_inheritable(connection.fileno(), False)  # or the parent would not see this process die
    faulthandler.enable()
    with suppress(EOFError):
        while True:
            check = connection.recv()
            # This shows where it hangs, and ends it even if the parent has gone.
            faulthandler.dump_traceback_later(check.seconds, exit=True)
            answer = _perform(check)
            faulthandler.cancel_dump_traceback_later()
            connection.send(answer)


def _perform(check: Check) -> tuple[Finding, bool]:
    """And whether it returned."""
    try:
        with heap.importing():
            function = resolve_name(check.function)
        return function(*check.arguments), True
    except UserError as error:
        return problem(str(error)), False
    except Exception as error:  # drivers and compilers raise errors of every kind
        if explanation := broken_packages.explain(error):
            return Finding(Status.PROBLEM, *explanation), False
        traceback.print_exc()
        return Finding(Status.FAILED, gist(error), check.fix), False
