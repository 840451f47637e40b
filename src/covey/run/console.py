"""What the user sees: progress bars and short lines on a terminal, and complete plain lines in a log."""

import logging
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress

import rich.console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn

from covey.errors import printable

CORE = ("val-core/", "val/")  # how the names of validation's main results start
_HEADLINES = {
    "train/loss": "loss {:.4f}",
    "actor/reward_accuracy": "preferred {:.2f}",
    "actor/distillation/abs_loss": "teacher gap {:.3g}",
    "critic/score/mean": "reward {:.3f}",
    "response_length/mean": "length {:.0f}",
    "actor/entropy": "entropy {:.2f}",
    "actor/kl_loss": "kl {:.2g}",
    "critic/vf_loss": "value loss {:.3g}",
    "actor/grad_norm": "gradient {:.3g}",
    "timing_s/step": "{:.1f} s",
}
_MISHAPS = {"reward/failures": "{} unscored", "actor/skipped_updates": "{} skipped"}


def excerpt(text: str, limit: int = 300) -> str:
    """Text on one line, with its middle left out if it is long."""
    text = text.strip().replace("\n", "\\n")
    return text if len(text) <= limit else f"{text[: limit // 2]} [...] {text[-limit // 2 :]}"


class _Screen(rich.console.Console):
    def on_broken_pipe(self) -> None:
        """Ctrl-C ends `tee` too. Rich would exit here, and hide the run's own exit status."""
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python's last flush would fail too


class Console(logging.Handler):
    """Shows the records of the `covey` logger, through which every part of the package speaks."""

    def __init__(self, spell: Callable[[str], str] = str) -> None:
        super().__init__()
        self._spell = spell
        self._console = _Screen(markup=False, emoji=False, highlight=False, soft_wrap=True)
        self._progress = Progress(
            TextColumn("{task.description}"),
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            TextColumn("left"),
            TimeRemainingColumn(),
            console=self._console,
            transient=True,
            refresh_per_second=4,
            speed_estimate_period=3600,  # the default forgets a step of over 30 s, and then has no estimate
        )

    @contextmanager
    def attached(self) -> Iterator[None]:
        logger = logging.getLogger("covey")
        level, propagate = logger.level, logger.propagate
        logger.addHandler(self)
        logger.setLevel(logging.INFO)
        logger.propagate = False
        try:
            yield
        finally:
            logger.removeHandler(self)
            logger.setLevel(level)
            logger.propagate = propagate

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # the terminal or pipe may have gone with the signal that a run is now saving for
            if record.levelno >= logging.WARNING:
                self.print(f"Warning: {self._spell(record.getMessage())}", style="yellow")
            else:
                self.print(record.getMessage())

    def print(self, text: str, style: str | None = None) -> None:
        encoding = self._console.encoding
        self._console.print(printable(text).encode(encoding, "backslashreplace").decode(encoding), style=style)

    def show_step(self, step: int, values: Mapping[str, float]) -> None:
        if not self._console.is_terminal:
            self.print(" - ".join([f"step:{step}", *(f"{name}:{value}" for name, value in values.items())]))
            return
        parts = [template.format(values[name]) for name, template in _HEADLINES.items() if name in values]
        parts += [template.format(values[name]) for name, template in _MISHAPS.items() if values.get(name)]
        if parts:
            self.print("  ".join([f"step {step}", *parts]))
        if parts := [f"{name.partition('/')[2]} {values[name]:.3f}" for name in values if name.startswith(CORE)]:
            self.print("  ".join([f"step {step}", "validation", *parts]), style="bold")

    @contextmanager
    def bar(self, label: str, total: int, done: int = 0) -> Iterator[Callable[[], None]]:
        """Yields the function that advances it, which any thread may call. Bars nest."""
        if not self._console.is_terminal:
            yield lambda: None
            return
        task = self._progress.add_task(label, total=total, completed=done)
        self._progress.start()
        try:
            yield lambda: self._progress.advance(task)
        finally:
            self._progress.remove_task(task)
            if not self._progress.tasks:
                self._progress.stop()
