"""MLflow. A project is one of its experiments, and a resumed run is found again by a tag."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import mlflow

from covey.run.trackers.client import Run, Sample

_ID_TAG = "covey_run_id"


class Tracker:
    warning = None

    def __init__(self, run: Run) -> None:
        # MLflow's own default is a database, which mlflow-skinny cannot open. Plain files have to be asked for.
        os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")
        mlflow.set_tracking_uri(os.environ.get("MLFLOW_TRACKING_URI") or Path("mlruns").absolute())
        mlflow.set_experiment(run.project)
        earlier = mlflow.search_runs(filter_string=f"tags.{_ID_TAG} = '{run.id}'", max_results=1, output_format="list")
        started = mlflow.start_run(
            earlier[0].info.run_id if earlier else None, run_name=run.name, tags={_ID_TAG: run.id}
        )
        # A resumed run may have other settings, but MLflow refuses to change a parameter.
        mlflow.log_params({name: text for name, text in _flatten(run.config) if name not in started.data.params})
        store = re.sub(r"//[^/]*@", "//", mlflow.get_tracking_uri())  # it may hold a password
        self.location = f"run {started.info.run_id} in {store}"

    def log(self, step: int, values: Mapping[str, float]) -> None:
        mlflow.log_metrics({_allowed(name): value for name, value in values.items()}, step=step)

    def show(self, step: int, samples: Sequence[Sample]) -> None:
        name, records = f"val_step{step}", [sample._asdict() for sample in samples]
        for number, sample in enumerate(samples):
            if isinstance(sample.output, Path):
                records[number]["output"] = _upload(sample.output, name, f"{number}{sample.output.suffix}")
        mlflow.log_text(json.dumps(records, indent=2), f"{name}.json")

    def close(self, succeeded: bool) -> None:
        mlflow.end_run("FINISHED" if succeeded else "FAILED")


def _upload(path: Path, folder: str, name: str) -> str:
    """From a copy, since an artifact takes its file's name."""
    with tempfile.TemporaryDirectory() as scratch:
        mlflow.log_artifact(shutil.copyfile(path, Path(scratch, name)), folder)
    return f"{folder}/{name}"


def _flatten(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}/")
        else:
            yield _allowed(f"{prefix}{key}"), str(value)


def _allowed(name: str) -> str:
    """A name must be a plain relative path, and may hold a data source's. One bad name would cost its whole step."""
    name = re.sub(r"[^\w/.: -]", "_", name.replace("@", "_at_"))
    return "/".join(part for part in name.split("/") if part.strip("."))
