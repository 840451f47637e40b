"""A scoring process: it loads the reward function, then answers batches of calls until its connection closes.

The function runs on the main thread of a process of its own, so it may set alarms, and it can be killed. This module
is started afresh, not forked, and imports little: it never touches torch or runs the user's script a second time.

Each answer is a line of JSON, sent as soon as it is known, so that the pool can take many in one read.
"""

import asyncio
import fcntl
import inspect
import json
import math
import os
import pickle
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import cloudpickle

from covey.functions import describe_error, load_function

ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")
QUICK_SECONDS = 0.005  # a call that takes longer is worth a message and a worker of its own

Call = Callable[[dict[str, Any]], Any]  # from one sample's arguments to what the reward function returns
Binder = Callable[[Callable[..., Any], Mapping[str, Any]], Call]  # from the function and its options; runs at start-up


@dataclass(frozen=True)
class Setup:
    reward: bytes  # pickled: the function, or its `file.py:name` or `package.module:name`; its options; a `Binder`
    import_path: list[str]


@dataclass(frozen=True)
class Outcome:
    """What became of one call: its score and named outputs, or else a problem."""

    score: float = math.nan
    outputs: dict[str, float | str] = field(default_factory=dict)
    problem: str | None = None
    worth_retrying: bool = False


class Loaded(NamedTuple):
    """What became of loading the function."""

    problem: str | None = None
    is_async: bool = False
    parameters: frozenset[str] | None = None  # None if it takes any


def main() -> None:
    connection = Connection(int(sys.argv[1]))
    _die_when_closed(int(sys.argv[2]))
    setup: Setup = connection.recv()
    sys.path[:] = setup.import_path
    try:
        reference, options, bind = cloudpickle.loads(setup.reward)
        function = load_function(reference, "compute_score") if isinstance(reference, str) else reference
        call = bind(function, options)
    except (Exception, SystemExit) as error:
        connection.send(Loaded(describe_error(error)))
        return
    is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
    connection.send(Loaded(None, is_async, named_parameters(function)))

    loop = asyncio.new_event_loop()  # one for all calls, so that a function can keep its connections

    answers = os.fdopen(connection.fileno(), "wb", closefd=False)

    def send(index: int, outcome: Outcome, was_slow: bool = False) -> None:
        answers.write(json.dumps([index, vars(outcome), was_slow]).encode() + b"\n")
        answers.flush()

    async def answer(index: int, arguments: dict[str, Any]) -> None:
        try:
            outcome = _interpret(await call(arguments))
        except (Exception, asyncio.CancelledError) as error:
            outcome = _raised(error)
        send(index, outcome)

    while True:
        try:
            batch = list(map(pickle.loads, connection.recv()))
        except EOFError:
            return
        if is_async:
            loop.run_until_complete(asyncio.wait([loop.create_task(answer(*entry)) for entry in enumerate(batch)]))
            continue
        for index, arguments in enumerate(batch):
            started = time.perf_counter()
            # No loop is running here, so a plain function may start its own.
            try:
                result = call(arguments)
                outcome = _interpret(loop.run_until_complete(result) if inspect.isawaitable(result) else result)
            except Exception as error:
                outcome = _raised(error)
            send(index, outcome, was_slow := time.perf_counter() - started > QUICK_SECONDS)
            if was_slow:  # the pool deals the rest out among all its workers
                break


def _die_when_closed(lifeline: int) -> None:
    """When the run ends, however it ends, its side of this pipe closes and the kernel sends us a fatal SIGIO.

    A watching thread would not do: a call stuck in a regular expression never lets another thread run.
    """
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def named_parameters(function: Callable[..., Any]) -> frozenset[str] | None:
    """None if it takes any keyword."""
    parameters = inspect.signature(function).parameters
    return None if any(each.kind is each.VAR_KEYWORD for each in parameters.values()) else frozenset(parameters)


def by_keyword(
    function: Callable[..., Any],
    options: Mapping[str, Any],
    offered: Sequence[str] = ARGUMENTS,
    if_named: Sequence[str] = (),
) -> Call:
    """Call with `options`, and with as many of the other arguments as it takes. `**kwargs` takes only `offered`."""
    signature, takes_any = inspect.signature(function), named_parameters(function) is None
    names = [name for name in offered if takes_any or name in signature.parameters]
    names += [name for name in if_named if name in signature.parameters and name not in options]
    try:
        signature.bind(**dict.fromkeys(names), **options)
    except TypeError as error:
        raise TypeError(
            f"{error}; it is called by keyword, so name each argument as one of {', '.join([*offered, *if_named])}, "
            "or as a key of reward.options"
        ) from None
    return lambda arguments: function(**{name: arguments[name] for name in names}, **options)


def _interpret(result: Any) -> Outcome:
    outputs = dict(result) if isinstance(result, Mapping) else {"acc": result}
    plain: dict[str, float | str] = {}
    for name, value in outputs.items():
        if (number := _as_number(value)) is None:
            plain[str(name)] = str(value)
        else:
            plain[str(name)] = number
    score = plain.get("score" if isinstance(result, Mapping) else "acc")
    if not isinstance(score, float):
        return Outcome(problem=f"it returned {result!r:.200}, not a finite number or a dict with one under 'score'")
    if plain.get("acc") == "nan":  # left out of the mean, it would flatter the accuracy
        return Outcome(problem="it returned NaN under 'acc'")
    return Outcome(score, plain)


def _as_number(value: Any) -> float | None:
    try:
        return float(value) if not isinstance(value, str | bytes) and math.isfinite(value) else None
    except (TypeError, ValueError, OverflowError):
        return None


def _raised(error: BaseException) -> Outcome:
    return Outcome(problem=f"it raised {describe_error(error)}", worth_retrying=True)
