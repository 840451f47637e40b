"""M2: a long run holds no more than a short one."""

import json
import subprocess
import sys

import pytest

import tiny
import tiny_pipelines

# In a process of its own, since in this one other tests' garbage would hide a leak.
PROGRAM = """
import json, os, sys, time
import psutil
import covey

def step(step):
    while step.number == 20 and not os.path.exists(sys.argv[2]):  # so that every process has loaded its code
        time.sleep(0.1)
    step.update(step.sample(step.draw()))
    if step.number in (20, 200):
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        step.log("held/memory", sum(process.memory_info().rss for process in processes))
        step.log("held/processes", len(processes))
        # The least of several, since the page's process opens files for a moment.
        step.log("held/files", min(time.sleep(0.05) or sum(p.num_fds() for p in processes) for _ in range(10)))

covey.train(json.loads(sys.argv[1]), step=step)
"""


@pytest.mark.parametrize(
    "make_recipe",
    [
        pytest.param(tiny.make_recipe, id="text"),
        pytest.param(tiny_pipelines.make_recipe, id="images", marks=pytest.mark.slow),
    ],
)
def test_m2_memory_files_and_processes_do_not_grow(tmp_path, make_recipe):
    recipe, run = make_recipe(tmp_path), tmp_path / "run"
    recipe["data"]["val_files"], recipe["validation"] = recipe["data"]["train_files"], {"every": 5, "show": 2}
    recipe["train"] |= {"steps": 200, "prompts_per_step": 2}
    if "max_response_length" in recipe["sampling"]:
        recipe["sampling"]["max_response_length"] = 4
    subprocess.run(
        [sys.executable, "-c", PROGRAM, json.dumps(recipe), run / "report.html"], check=True, stdout=subprocess.DEVNULL
    )

    steps = tiny.read_metrics(run)
    early, late = steps[20], steps[200]
    assert late["held/memory"] == pytest.approx(early["held/memory"], rel=0.05)
    assert late["held/files"] <= early["held/files"]
    assert late["held/processes"] <= early["held/processes"]
    assert [len(list(run.glob(f"{kind}/*.jsonl"))) for kind in ("samples", "validation")] == [200, 41]
    for step in range(1, 201):
        assert 0.1 < steps[step]["perf/max_memory_allocated_gb"] <= 1.01 * steps[step]["perf/max_host_memory_gb"] < 10
