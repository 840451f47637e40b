"""Where a step's time and memory go: phases, the profiler's trace, and what is said when memory runs out."""

import gc
import gzip
import json
import logging
import subprocess
import sys

import pytest
import torch

import covey
import tiny
import tiny_pipelines
from covey import assemble
from covey.run.profiling import Profiler, tabulate
from covey.text.policy import Policy, Reference
from covey.text.sampler import TextSampler


def read_trace(run, step):
    return json.loads(gzip.decompress((run / "profile" / f"{step}.json.gz").read_bytes()))["traceEvents"]


def section(table, phase):
    return next(part for part in table.split("\n\n") if part.startswith(f"{phase}: "))


def test_a_resumed_run_traces_the_step_asked_for_with_its_phases(recipe, capsys):
    overrides = ["algorithm.kl_coef=0.1", "checkpoint.every=1", "sampling.max_response_length=4", "train.steps=2"]
    run = covey.train(recipe, [*overrides, "train.steps=1", "run.profile_step=2"])
    assert "run.profile_step is 2, but this run takes steps 1 to 1" in capsys.readouterr().out
    assert not (run / "profile").exists()

    covey.train(recipe, [*overrides, "train.steps=3", "run.profile_step=3"])

    output, metrics = capsys.readouterr().out, tiny.read_metrics(run)[3]
    assert f"Wrote a trace of step 3 to {run / 'profile' / '3.json.gz'}" in output
    assert "profile_step" not in output
    assert sorted(path.name for path in (run / "profile").iterdir()) == ["3.json.gz", "3.txt"]
    timed = {name.removeprefix("timing_s/") for name in metrics if name.startswith("timing_s/")} - {"reward"}
    assert {"gen", "release", "ref", "record", "update_actor"} <= timed
    assert {f"phase: {phase}" for phase in timed} <= {event["name"] for event in read_trace(run, 3)}
    table = (run / "profile" / "3.txt").read_text()
    assert "aten::" in section(table, "gen")  # which runs in the buffer's thread
    assert "Backward" in section(table, "update_actor")
    assert "Backward" not in section(table, "ref")


@pytest.mark.gpu
def test_a_trace_has_the_kernels_that_the_buffers_thread_launched(recipe):
    run = covey.train(recipe, ["system.device=cuda", "system.compile=false", "train.steps=2", "run.profile_step=2"])
    table = (run / "profile" / "2.txt").read_text()
    assert "on the device" in table
    assert "us each" in section(table, "gen")
    assert "us each" in section(table, "update_actor")


@pytest.mark.parametrize(("steps", "taken"), [(range(4, 9), "steps 4 to 8"), (range(0), "no steps")])
def test_a_step_that_the_run_does_not_take_is_warned_of(tmp_path, caplog, steps, taken):
    with caplog.at_level(logging.WARNING):
        Profiler(tmp_path, 3, steps, on_device=False)
    assert f"run.profile_step is 3, but this run takes {taken}" in caplog.text


def test_a_trace_that_cannot_be_written_does_not_stop_the_run(tmp_path, caplog):
    (tmp_path / "profile").touch()
    with Profiler(tmp_path / "profile", 1, range(1, 2), on_device=False).watching(1):
        torch.ones(1)
    assert "Cannot write the profile of step 1" in caplog.text


def test_an_error_in_the_traced_step_stops_the_profiler(tmp_path):
    with pytest.raises(KeyError), Profiler(tmp_path, 1, range(1, 2), on_device=False).watching(1):
        raise KeyError
    assert not torch.autograd._profiler_enabled()


def test_the_table_gives_each_kernel_to_the_innermost_phase_and_counts_overlap_once():
    def span(category, name, start, end):
        return {"ph": "X", "cat": category, "name": name, "ts": 1000 * start, "dur": 1000 * (end - start), "tid": 1}

    phases = [("step", 0, 100), ("gen", 0, 40), ("update", 50, 60), ("update", 70, 90)]
    kernels = [("small", 1, 3), ("large", 10, 20), ("small", 18, 22), ("stray", 45, 46), ("adam", 71, 80)]
    table = tabulate(
        [
            {"ph": "M", "name": "process_name"},
            span("cpu_op", "aten::mm", 1, 30),
            span("gpu_user_annotation", "phase: gen", 1, 22),
            *(span("kernel", *kernel) for kernel in kernels),
            *(span("user_annotation", f"phase: {name}", start, end) for name, start, end in phases),
        ]
    )
    heading, _, *rows = section(table, "gen").splitlines()
    assert heading == "gen: 40.0 ms. Outside any inner phase, busy for 14.0 ms, in 3 calls."
    assert [row.split() for row in rows] == [["10.0", "1", "10000.0", "large"], ["6.0", "2", "3000.0", "small"]]
    assert "stray" in section(table, "step")
    assert section(table, "update").startswith("update: 30.0 ms. Outside any inner phase, busy for 9.0 ms")


@pytest.mark.parametrize(
    ("owner", "method", "validates", "phase", "option"),
    [
        (assemble, "build_roles", False, "loading the models", "lora.rank"),
        (TextSampler, "sample", False, "sampling", "system.cache_tokens"),
        (TextSampler, "sample", True, "validation", "system.cache_tokens"),
        (Reference, "annotate", False, "the reference's pass", "system.micro_batch_tokens"),
        (Policy, "_update", False, "the policy's update", "system.micro_batch_tokens"),
    ],
)
def test_m1_running_out_of_memory_names_the_phase(recipe, monkeypatch, owner, method, validates, phase, option):
    def run_out(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB. 1 GiB is free. And much more.")

    monkeypatch.setattr(owner, method, run_out)
    recipe["data"]["val_files"] = recipe["data"]["train_files"] if validates else []
    with pytest.raises(covey.RunError) as raised:
        covey.train(recipe, ["algorithm.kl_coef=0.1", "sampling.max_response_length=2"])
    assert str(raised.value).startswith(
        f"Memory ran out in {phase}. CUDA out of memory. Tried to allocate 2 GiB. 1 GiB"
    )
    assert option in str(raised.value)


def test_only_a_command_freezes_its_heap(recipe):
    before = gc.get_freeze_count()
    covey.train(recipe, ["train.steps=1", "sampling.max_response_length=2"])
    assert gc.get_freeze_count() <= before

    script = """
import gc, weakref
from covey.run import heap
with heap.importing():
    import json
class Cycle: pass
garbage = Cycle(); garbage.itself = garbage; garbage = weakref.ref(garbage)
heap.settle()
assert gc.isenabled() and garbage() is None and len(gc.get_objects()) < 100
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_diffusion_step_can_be_traced(tmp_path):
    run = covey.train(tiny_pipelines.make_recipe(tmp_path), ["train.steps=1", "run.profile_step=1"])
    table = (run / "profile" / "1.txt").read_text()
    assert "aten::" in section(table, "gen")
    assert "Backward" in section(table, "update_actor")
