"""The image benchmark, on its tiny shape."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / "benchmarks" / "image_rate.py"


@pytest.mark.slow
def test_it_runs_and_adds_a_judge_to_a_kept_pipeline_that_has_none(tmp_path):
    (tmp_path / "complete").touch()
    arguments = "--shape=tiny", "--prompts=2", "--steps=2", f"--pipeline={tmp_path}"
    result = subprocess.run([sys.executable, SCRIPT, *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "32 images in a steady step" in result.stdout
    assert "images that needed an old pass: 0" in result.stdout
    assert all((tmp_path / name).exists() for name in ("transformer", "judge", "complete"))
