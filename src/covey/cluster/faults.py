"""Telling the user which worker failed, where, and why."""

import re
import sys
import textwrap
import traceback
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from covey.cluster.inspection import Findings
from covey.errors import RunError, UserError, WorkerError

_LOST_PEER = re.compile(
    r"Connection (closed|reset|refused)|Broken pipe|remote process exited|ncclRemoteError|DistNetworkError", re.I
)
_PLUMBING = re.compile(
    r"/(threading|selectors|queue)\.py|/(concurrent/futures|asyncio|ray|tqdm)/|/cluster/worker\.py|<frozen importlib"
)
_MOST_FRAMES = 12  # of a thread, from the innermost
_MOST_NAMES = 8


@dataclass(frozen=True)
class Worker:
    pool: str
    rank: int
    node: str
    pid: int

    def __str__(self) -> str:
        return f"{self.pool} rank {self.rank} (node {self.node}, pid {self.pid})"


@dataclass(frozen=True)
class Raised:
    """An exception in a worker, as words: the object itself might not survive the journey."""

    kind: type[Exception] | None  # if the controller knows what to do with it
    message: str
    notes: list[str]
    traceback: str

    @classmethod
    def of(cls, error: BaseException) -> "Raised":
        out_of_memory = [sys.modules["torch"].OutOfMemoryError] if "torch" in sys.modules else []
        kind = next((kind for kind in (UserError, RunError, *out_of_memory) if isinstance(error, kind)), None)
        trace = error.__traceback__
        while trace and trace.tb_next and _PLUMBING.search(trace.tb_frame.f_code.co_filename):
            trace = trace.tb_next
        text = "".join(traceback.format_exception(type(error), error, trace))
        return cls(kind, str(error), getattr(error, "__notes__", []), text)

    @property
    def is_knock_on(self) -> bool:
        """Whether it only says that another worker has gone."""
        return self.kind is None and bool(_LOST_PEER.search(self.traceback))

    @property
    def is_bug(self) -> bool:
        return self.kind is None and not self.is_knock_on


def first_cause(failures: Mapping[Worker, Raised]) -> tuple[Worker, Raised]:
    """`failures` are in the order in which they came."""
    return min(failures.items(), key=lambda failure: failure[1].is_knock_on)


def as_raised(worker: Worker, raised: Raised) -> Exception:
    """The error that one process would have given."""
    assert raised.kind
    error = raised.kind(raised.message if raised.kind in (UserError, RunError) else f"On {worker}: {raised.message}")
    for note in raised.notes:
        error.add_note(note)
    return error


def after_raise(worker: Worker, raised: Raised, phase: str) -> Exception:
    """For when all the workers have been ended because of it."""
    if raised.kind is UserError:
        return UserError(f"{raised.message}\nThis came from {worker}, during {phase}.")
    if raised.kind not in (None, RunError):
        return as_raised(worker, raised)
    return WorkerError(f"The worker {worker} failed during {phase}:\n{raised.traceback.rstrip()}")


def gist(rays_error: Exception) -> str:
    """Without the identifiers, and without its guesses."""
    lines = [line for line in str(rays_error).splitlines() if line.strip() and not line.startswith("\t")]
    return textwrap.shorten(" ".join(lines).partition("Some common causes")[0], 600)


def after_death(worker: Worker, phase: str | None, reason: str, findings: Findings | None) -> WorkerError:
    parts = [f"The worker {worker} died {f'during {phase}' if phase else 'between calls'}."]
    if findings and (stack := _trim(findings.stacks)):
        cause = findings.stacks.partition("\n")[0]
        parts.append(f"{cause}. Its last stack, innermost first:\n{_indent(stack)}")
    elif findings:
        parts.append(f"It left no stack, as when the system kills a process for want of memory. Ray says: {reason}")
    else:
        parts.append(f"Its node does not answer. Ray says: {reason}")
    if findings and findings.last_output:
        parts.append(f"The last that it wrote:\n{_indent(findings.last_output)}")
    return WorkerError("\n".join(parts))


def after_stall(
    members: Sequence[Worker],
    unfinished: Collection[Worker],
    phase: str,
    seconds: float,
    findings: Mapping[Worker, Findings | None],
) -> WorkerError:
    """`findings` has every worker of the run, since those in a call may be waiting for another pool."""
    states = {worker: _state(found) for worker, found in findings.items()}
    unable = [worker for worker, found in findings.items() if found is None or found.was_stopped]
    suspects = unable or _suspects(members, unfinished, states)
    summary = f"The workers made no progress for {seconds:g} s during {phase}."
    if suspects:
        summary += f" The run seems to be waiting for {_names(suspects)}."
    parts = [f"{summary} If the work is only slow, raise cluster.stall_seconds. The stacks, innermost first:"]
    parts += [f"{_names(alike)}:\n{_indent(states[alike[0]])}" for alike in _alike(list(states), states)]
    return WorkerError("\n".join(parts))


def _suspects(members: Sequence[Worker], unfinished: Collection[Worker], states: Mapping[Worker, str]) -> list[Worker]:
    waiting = [worker for worker in members if worker in unfinished]
    outside = [worker for worker in waiting if not _in_collective(states[worker])]
    if not outside:  # so those that have finished have left one out
        outside = [worker for worker in members if worker not in unfinished]
    if outside and (len(outside) < len(members) or len(members) == 1):
        return outside
    # A device's collectives return at once, and its host waits somewhere later. Then the odd one out is the best guess.
    fewest, *others = sorted(_alike(waiting, states), key=len)
    return fewest if others and len(fewest) < len(others[0]) else []


def _in_collective(state: str) -> bool:
    return any("/torch/distributed/" in thread.partition("\n")[0] for thread in state.split("\n\n"))


def _alike(workers: Sequence[Worker], states: Mapping[Worker, str]) -> list[list[Worker]]:
    groups = defaultdict(list)
    for worker in workers:
        groups[states[worker]].append(worker)
    return list(groups.values())


def _state(findings: Findings | None) -> str:
    if findings is None:
        return "Its node did not answer."
    stack = _trim(findings.stacks) or ("Idle." if findings.stacks else "It gave no stack: it may be stuck in a driver.")
    return f"It had been stopped, by a signal or a debugger.\n\n{stack}" if findings.was_stopped else stack


def _trim(dump: str) -> str:
    """The threads that are doing something, with a blank line between them."""
    threads = []
    for section in dump.split("\n\n"):
        lines = [line.strip() for line in section.splitlines()]
        if frames := [line for line in lines if line.startswith("File ") and not _PLUMBING.search(line)]:
            threads.append("\n".join(frames[:_MOST_FRAMES] + ["..."] * (len(frames) > _MOST_FRAMES)))
    return "\n\n".join(sorted(threads))


def _names(workers: Sequence[Worker]) -> str:
    names = ", ".join(map(str, workers[:_MOST_NAMES]))
    return f"{names} and {len(workers) - _MOST_NAMES} more" if len(workers) > _MOST_NAMES else names


def _indent(text: str) -> str:
    return textwrap.indent(text, "    ")
