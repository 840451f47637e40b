"""The page: one file that holds its data, its script and its style, and may load nothing else.

Runs' text reaches it only as JSON, and the script puts that in text nodes. The policy is a second guard.
"""

import base64
import hashlib
import json
import os
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

from covey.errors import UserError
from covey.report import PAGE
from covey.report.reader import RunReader
from covey.report.series import PATIENCE
from covey.version import __version__


def report(folders: Sequence[Path], out: Path | None = None) -> Path:
    """Write the page of a run, in its folder, or of several side by side, as comparison.html. Returns where it went."""
    runs = []
    for folder in folders:
        reader = RunReader(folder)
        reader.catch_up()
        if reader.step is None:
            raise UserError(f"{folder} has no steps in metrics.jsonl. Wait for the run's first, or name another.")
        runs.append(reader.as_json())
    counts = Counter(run["name"] for run in runs)
    runs = [
        run | {"name": str(folder)} if counts[run["name"]] > 1 else run
        for run, folder in zip(runs, folders, strict=True)
    ]
    out = out or (folders[0] / PAGE if len(folders) == 1 else Path("comparison.html"))
    if out.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--out should name a file that ends in .html, but is {out}.")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        write_page(out, runs)
    except OSError as error:
        raise UserError(f"Cannot write {out}: {error.strerror}. Name another file with --out.") from None
    return out


def write_page(path: Path, runs: Sequence[Mapping[str, Any]]) -> None:
    """A reader sees the old page or the new one, and never part of either."""
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")  # a run and `covey report` may both be writing
    try:
        partial.write_text(_html(runs), encoding="utf-8", newline="\n")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _html(runs: Sequence[Mapping[str, Any]]) -> str:
    script = _asset("uplot/uPlot.iife.min.js") + "".join(
        _asset(f"{name}.js") for name in ("dom", "charts", "responses", "page")
    )
    style = _asset("uplot/uPlot.min.css") + _asset("page.css")
    data = {"version": __version__, "writtenAt": time.time(), "patience": PATIENCE, "runs": runs}
    return Template(_asset("page.html")).substitute(
        script=script,
        script_hash=_hash(script),
        style=style,
        style_hash=_hash(style),
        licence=_asset("uplot/LICENSE"),
        # It is all ASCII, and without a `<` nothing in it can end its element.
        data=json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
    )


def _asset(name: str) -> str:
    return (files("covey.report") / "assets" / name).read_text(encoding="utf-8")


def _hash(text: str) -> str:
    return f"sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}"
