"""A worker that dies in the middle of a run, on real Ray."""

import os
import re
import signal
from pathlib import Path

import pytest
import torch

import covey
import tiny
from clusters import ray_cluster  # noqa: F401
from test_cluster import COMMON, assert_same_run

pytestmark = pytest.mark.usefixtures("ray_cluster")


def fatal_loss(logprob, advantage, fuse):
    """The second rank kills itself if the file `fuse` is there."""
    if torch.distributed.is_initialized() and torch.distributed.get_rank() == 1 and Path(fuse).exists():
        Path(fuse).unlink()
        os.kill(os.getpid(), signal.SIGKILL)
    return -advantage * logprob


def test_x2_a_run_restarts_from_its_checkpoint_as_often_as_it_may_and_then_stops(recipe, tmp_path, capsys):
    fuse, attempts = tmp_path / "fuse", []

    def step(step):
        attempts.append(step.number)
        if attempts in ([1, 2], [1, 2, 2, 3]):
            fuse.touch()
        step.update(step.sample(step.draw()))

    overrides = [*COMMON, f"algorithm.loss={__file__}:fatal_loss", f"algorithm.options.fuse={fuse}", "train.steps=3"]
    with pytest.raises(covey.RunError, match=r"In step 3: The worker policy rank 1 .* died during the policy's update"):
        covey.train(recipe, [*overrides, "cluster.devices=2", "cluster.restarts=1", "seed=null"], step=step)

    run, output = tmp_path / "run", capsys.readouterr().out
    assert re.search(r"(?s)Warning: In step 2: The worker policy rank 1 .*Restart 1 of 1: .*global_step_1,", output)
    assert "Warning" not in output.partition("Restart 1 of 1")[2]
    assert re.findall(r"To go on from step (\d)", output) == ["2"]
    assert [line["step"] for line in tiny.read_lines(run / "metrics.jsonl")] == [1, 2]

    unbroken = covey.train(run / "recipe.yaml", [f"run.dir={tmp_path / 'unbroken'}", "cluster.devices=1"], step=step)
    covey.train(run / "recipe.yaml", ["cluster.devices=1"], step=step)
    assert "settings have changed" not in capsys.readouterr().out
    assert_same_run(run, unbroken, last_step=3)


@pytest.mark.slow
def test_with_no_checkpoint_a_restart_begins_again_and_by_default_there_is_none(recipe, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("VERL_FILE_LOGGER_ROOT", str(tmp_path))
    fuse, attempts = tmp_path / "fuse", []

    def step(step):
        attempts.append(step.number)
        if attempts == [1, 2]:
            fuse.touch()
        step.update(step.sample(step.draw()))

    overrides = [f"algorithm.loss={__file__}:fatal_loss", f"algorithm.options.fuse={fuse}", "cluster.devices=2"]
    overrides += ["train.max_lag=1", "train.steps=3", "run.trackers=file"]
    run = covey.train(recipe, [*overrides, "cluster.restarts=1"], step=step)
    assert "Restart 1 of 1: going on from the start" in capsys.readouterr().out
    assert attempts == [1, 2, 1, 2, 3]
    assert [line["step"] for line in tiny.read_lines(run / "metrics.jsonl")] == [1, 2, 3]
    assert (run / "model").is_dir()

    attempts.clear()
    with pytest.raises(covey.RunError, match=r"In step 2: The worker policy rank 1 .* died during the policy's update"):
        covey.train(recipe, [*overrides, f"run.dir={tmp_path / 'stopped'}"], step=step)
    assert "Warning" not in capsys.readouterr().out
