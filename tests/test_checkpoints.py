"""Saving and resuming. On a CPU, a resumed run equals an unbroken one to the last bit."""

import errno
import json
import multiprocessing
import os
import random
import re
import shutil
import signal
import threading
import time
from pathlib import Path

import pytest
import torch

import covey
import tiny
from covey.exits import exit_status
from covey.export import export
from covey.run import storage
from covey.run.journal import Journal
from covey.text.passes import MicroBatched
from covey.text.policy import Policy

C1 = ["algorithm.kl_coef=0.1", "train.steps=null", "train.epochs=3", "optimizer.warmup_steps=3", "checkpoint.every=1"]
KINDS = {
    "grpo": [],
    "bf16": ["system.dtype=bfloat16", "system.recompute=true"],
    "lora": ["lora.rank=4"],
    "ppo": ["algorithm.advantage=gae", "kl_penalty.coef=0.1", "kl_penalty.target=0.01", "kl_penalty.horizon=20"],
    "dapo": ["train.filter_by=reward", "sampling.n=2", "sampling.max_response_length=1", "sampling.top_k=2"],
}


def train(recipe, folder, *overrides):
    return covey.train(recipe, [f"run.dir={folder}", *overrides])


def outcome(run):
    """All that a run has to show, apart from its timings."""
    lines = tiny.read_lines(run / "metrics.jsonl")
    metrics = [
        (line["step"], {k: v for k, v in line["data"].items() if not k.startswith(("timing_s", "perf"))})
        for line in lines
    ]
    files = [*run.glob("model/*.safetensors"), *run.glob("samples/*")]
    return metrics, {str(path.relative_to(run)): path.read_bytes() for path in files}


def saved_steps(run):
    return sorted(path.name.removeprefix("global_step_") for path in run.glob("global_step_*"))


def cut_back(run, folder, step):
    """A copy of the run as it would be had it died in the step after the next: logged that far, but not saved."""
    shutil.copytree(run, folder)
    for name in ["model", *(f"global_step_{later}" for later in saved_steps(run) if int(later) > step)]:
        shutil.rmtree(folder / name)
    (folder / "latest_checkpointed_iteration.txt").write_text(str(step))
    kept = [line for line in tiny.read_lines(run / "metrics.jsonl") if line["step"] <= step + 1]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in kept) + '{"step": 9, "da')
    return folder


@pytest.mark.parametrize("kind", KINDS)
def test_c1_l3_n4_a_resumed_run_equals_an_unbroken_one(recipe, tmp_path, capsys, kind):
    unbroken = train(recipe, tmp_path / "unbroken", *C1, *KINDS[kind])
    expected = outcome(unbroken)
    assert [step for step, _ in expected[0]] == [1, 2, 3, 4, 5, 6]
    for step in (2, 3):
        capsys.readouterr()
        resumed = train(recipe, cut_back(unbroken, tmp_path / f"after-{step}", step), *C1, *KINDS[kind])
        assert outcome(resumed) == expected
        output = capsys.readouterr().out
        assert f"after step {step} of 6" in output
        assert f"step:{step} " not in output
    assert (unbroken / "latest_checkpointed_iteration.txt").read_text() == "6"


def test_l3_the_log_and_the_trackers_go_on_with_one_record_for_each_step(recipe, tmp_path, monkeypatch):
    monkeypatch.setenv("VERL_FILE_LOGGER_PATH", str(tmp_path / "tracked.jsonl"))
    recipe["data"]["val_files"] = recipe["data"]["train_files"]
    overrides = ["optimizer.lr=1e-6", "train.steps=6", "checkpoint.every=4", "run.trackers=file", "seed=null"]
    first = train(recipe, tmp_path / "first", *overrides)
    resumed = train(recipe, cut_back(first, tmp_path / "resumed", 4), *overrides)
    for log in (resumed / "metrics.jsonl", tmp_path / "tracked.jsonl"):
        lines = tiny.read_lines(log)
        assert [line["step"] for line in lines] == [0, 1, 2, 3, 4, 5, 6]
        assert {line["data"]["actor/lr"] for line in lines[1:]} == {1e-6}
        assert [line["step"] for line in lines if "val-core/tiny/acc/mean@1" in line["data"]] == [0, 4, 6]
    assert (resumed / "trackers" / "run_id").read_text() == (first / "trackers" / "run_id").read_text()
    assert outcome(resumed)[1] == outcome(first)[1]  # with the seed that the first run drew


def test_c2_a_failed_save_leaves_the_older_checkpoint_and_the_limit_covers_it_later(
    recipe, tmp_path, monkeypatch, capsys
):
    run, overrides, write = (
        tmp_path / "run",
        ["train.steps=6", "checkpoint.every=2", "checkpoint.keep=1"],
        storage.write_tensors,
    )

    def fills_the_disk(folder, tensors):
        if "global_step_4" in str(folder) and folder.name == "optimizer":
            raise OSError(errno.ENOSPC, "No space left on device")
        write(folder, tensors)

    with monkeypatch.context() as patch:
        patch.setattr(storage, "write_tensors", fills_the_disk)
        with pytest.raises(covey.RunError, match=r"Cannot save step 4 .*No space left"):
            covey.train(recipe, overrides)
    assert saved_steps(run) == ["2"]

    shutil.copytree(run / "global_step_2" / "actor", run / "global_step_4.partial" / "actor")  # as a kill leaves it
    covey.train(recipe, overrides)
    output = capsys.readouterr().out
    assert "Passing over" in output
    assert "after step 2 of 6" in output
    assert saved_steps(run) == ["6"]
    assert not (run / "model-unfinished").exists()


def test_a_save_runs_beside_sampling_and_holds_the_next_update(recipe, tmp_path, monkeypatch):
    expected = train(recipe, tmp_path / "expected", "checkpoint.every=1")
    has_sampled, write, record = threading.Event(), storage.write_tensors, Journal.record_training

    def waits_for_the_next_steps_samples(folder, tensors):
        assert has_sampled.wait(60)
        time.sleep(0.2)  # an update that did not wait would change the tensors now
        write(folder, tensors)

    monkeypatch.setattr(storage, "write_tensors", waits_for_the_next_steps_samples)
    monkeypatch.setattr(
        Journal,
        "record_training",
        lambda self, step, *rest: (step == 2 and has_sampled.set()) or record(self, step, *rest),
    )
    run = covey.train(recipe, ["checkpoint.every=1"])
    ours, theirs = (
        storage.Checkpoint.open(folder / "global_step_1").read("actor", "model") for folder in (run, expected)
    )
    assert all(torch.equal(ours[name], theirs[name]) for name in theirs)


def test_large_state_is_written_in_many_files_and_none_is_a_pickle(recipe, monkeypatch):
    monkeypatch.setattr(storage, "FILE_BYTES", 20_000)
    run = covey.train(recipe, ["checkpoint.every=1", "train.steps=1", "algorithm.advantage=gae"])
    files = [path for path in (run / "global_step_1").rglob("*") if path.is_file()]
    assert {path.suffix for path in files} == {".json", ".safetensors", ".jinja"}
    assert len(list(run.glob("global_step_1/critic/optimizer/*.safetensors"))) > 5
    assert list(tiny.read_metrics(covey.train(recipe, ["checkpoint.every=1", "algorithm.advantage=gae"]))) == [1, 2]


def test_the_best_step_is_saved_and_kept_across_a_restart(recipe, tmp_path):
    recipe["data"]["val_files"] = recipe["data"]["train_files"]
    name, run = "val-core/tiny/acc/mean@1", tmp_path / "run"
    overrides = ["validation.every=1", "checkpoint.every=4", "checkpoint.keep=1", "optimizer.lr=0.01"]
    for steps in (7, 8):
        metrics = tiny.read_metrics(
            covey.train(recipe, [*overrides, f"checkpoint.best={name}", f"train.steps={steps}"])
        )
    best = max(range(1, 9), key=lambda step: metrics[step][name])
    assert best not in (4, 7, 8)
    assert saved_steps(run) == [str(best), "8"]
    assert (run / "best_checkpointed_iteration.txt").read_text() == str(best)
    covey.train(recipe, [*overrides, "train.steps=9"])  # and without the setting
    assert saved_steps(run) == [str(best), "9"]
    with pytest.raises(covey.UserError, match=f"did not log. It logged {name}"):
        train(recipe, tmp_path / "other", "checkpoint.best=accuracy")


@pytest.fixture
def saved(recipe):
    return covey.train(recipe, ["checkpoint.every=1"])


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_resume_lists_changed_settings_and_obeys_them(recipe, saved, tmp_path, capsys):
    shutil.move(tmp_path / "model", tmp_path / "moved")
    run = covey.train(recipe, ["train.steps=3", "optimizer.lr=0.5", f"model.path={tmp_path / 'moved'}"])
    output = capsys.readouterr().out
    assert "optimizer.lr: 0.001 -> 0.5" in output
    assert "train.steps: 2 -> 3" in output
    assert [step["actor/lr"] for step in tiny.read_metrics(run).values()] == [0.001, 0.001, 0.5]
    assert saved_steps(run) == ["1", "2", "3"]


def test_a_resume_that_makes_no_sense_is_refused_and_changes_nothing(recipe, saved, tmp_path):
    tiny.make_model(seed=1).save_pretrained(tmp_path / "other")
    before = snapshot(saved)
    for override, message in {
        "seed=2": "seed was 1 and is now 2",
        "train.prompts_per_step=2": "some would be repeated and some skipped",
        "lora.rank=2": "lora.rank was 0 and is now 2",
        "algorithm.advantage=gae": "that run had no critic",
        "train.steps=1": "past the end of this run",
        f"model.path={tmp_path / 'other'}": r"trained from other weights than those in model\.path",
        "checkpoint.resume=never": r"already holds global_step_1.*run\.reuse_dir=true",
        f"checkpoint.resume={saved}/global_step_9": "no checkpoint there. There are .*global_step_2",
        "checkpoint.resume=yes": "should be auto, never, or a global_step",
    }.items():
        with pytest.raises(covey.UserError, match=message):
            covey.train(recipe, [override])
    assert snapshot(saved) == before


@pytest.mark.parametrize("damage", ["missing", "cut short", "manifest", "newer", "pointer"])
def test_a_damaged_checkpoint_is_named_and_never_quietly_passed_over(recipe, saved, damage):
    (shard,), manifest = (
        saved.glob("global_step_2/actor/optimizer/*.safetensors"),
        saved / "global_step_2" / "checkpoint.json",
    )
    spoil, message = {
        "missing": (shard.unlink, f"{shard.name} is missing"),
        "cut short": (lambda: os.truncate(shard, 100), f"{shard.name} is cut short"),
        "manifest": (lambda: manifest.write_text("{"), "checkpoint.json cannot be read"),
        "newer": (lambda: manifest.write_text('{"format": 99, "covey": "9.0"}'), "has format 99, from covey 9.0"),
        "pointer": (lambda: shutil.rmtree(manifest.parent), "Write one of 1 in it"),
    }[damage]
    spoil()
    with pytest.raises(covey.UserError, match=message):
        covey.train(recipe, ["train.steps=3"])
    assert list(tiny.read_metrics(covey.train(recipe, [f"checkpoint.resume={saved / 'global_step_1'}"]))) == [1, 2]


def test_going_back_or_starting_afresh_moves_later_work_aside(recipe, saved):
    second = snapshot(saved / "global_step_2")
    (saved / "latest_checkpointed_iteration.txt").write_text("1\n")
    covey.train(recipe, ["optimizer.lr=0.1"])
    assert list(snapshot(saved / "earlier-1" / "global_step_2").values()) == list(second.values())
    assert [path.name for path in saved.glob("earlier-1/samples/*")] == ["2.jsonl"]
    assert tiny.read_metrics(saved / "earlier-1")[2]["actor/lr"] == 0.001
    assert tiny.read_metrics(saved)[2]["actor/lr"] == 0.1

    covey.train(recipe, ["checkpoint.resume=never", "run.reuse_dir=true", "train.steps=1"])
    assert (saved_steps(saved), saved_steps(saved / "earlier-2")) == ([], ["1", "2"])
    assert list(tiny.read_metrics(saved)) == [1]


def test_a_finished_run_is_not_trained_again(recipe, saved, capsys):
    expected = outcome(saved)
    assert outcome(covey.train(saved / "recipe.yaml")) == expected
    assert "There is nothing left to train." in capsys.readouterr().out


@pytest.mark.parametrize("dumps", ["run/validation", "elsewhere"])
def test_a_resume_keeps_a_validation_that_it_would_change(recipe, tmp_path, capsys, dumps):
    recipe["data"]["val_files"] = recipe["data"]["train_files"]
    recipe["run"]["validation_dir"] = str(tmp_path / dumps) if dumps == "elsewhere" else None

    def score(value, *overrides):
        run = covey.train(recipe, ["checkpoint.every=1", *overrides], reward=lambda solution_str: value)
        return run, sorted(path.name for path in run.glob("earlier-*"))

    def results(folder, dumps):
        core = [value for name, value in tiny.read_metrics(folder)[2].items() if name.startswith("val-core/")]
        return {*core, *(line["score"] for line in tiny.read_lines(dumps / "2.jsonl"))}

    assert score(1.0)[1] == score(1.0)[1] == []
    run, aside = score(0.0)
    assert aside == ["earlier-1"]
    assert results(run / "earlier-1", run / "earlier-1" / "validation") == {1.0}
    assert results(run, tmp_path / dumps) == {0.0}
    assert f"was 1.000. That result is in {run / 'earlier-1'}." in capsys.readouterr().out
    renamed = ["validation.n=2", "validation.temperature=1"]  # mean@1 becomes mean@2
    assert score(0.0, *renamed)[1] == score(0.0, *renamed)[1] == ["earlier-1", "earlier-2"]


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o077, 0o600)])
def test_weights_are_as_readable_as_the_umask_says(recipe, tmp_path, request, umask, mode):
    before = os.umask(umask)
    request.addfinalizer(lambda: os.umask(before))
    run = covey.train(recipe, ["checkpoint.every=2", "checkpoint.export=true"])
    export(run, run / "exported")
    assert {path.stat().st_mode & 0o777 for path in run.rglob("*.safetensors")} == {mode}


def test_validating_an_old_checkpoint_leaves_its_run_alone(recipe, tmp_path, monkeypatch):
    monkeypatch.setenv("VERL_FILE_LOGGER_ROOT", str(tmp_path / "run" / "logs"))
    recipe["run"]["trackers"] = "file"
    saved = covey.train(recipe, ["checkpoint.every=1"])
    recipe["train"]["prompts_per_step"] = 1024
    before = snapshot(saved)
    overrides = [f"data.val_files={recipe['data']['train_files']}", "validation.only=true", "checkpoint.keep=1"]
    run = covey.train(recipe, [*overrides, f"checkpoint.resume={saved / 'global_step_1'}"])
    assert (run, list(tiny.read_metrics(run))) == (saved / "validation-only", [1])
    assert before.items() <= snapshot(saved).items()


def test_an_error_saves_the_last_finished_step_and_the_same_command_goes_on(recipe, tmp_path):
    expected, outage = (
        outcome(train(recipe, tmp_path / "unbroken", "train.steps=3", "data.shuffle=false")),
        tmp_path / "outage",
    )
    (tmp_path / "reward.py").write_text(
        "import os\nfrom reward_functions import varied\n"
        "def compute_score(solution_str, extra_info):\n"
        f"    return None if extra_info['index'] == 5 and os.path.exists({str(outage)!r}) else varied(solution_str)\n"
    )
    overrides = ["train.steps=3", "data.shuffle=false", f"reward.function={tmp_path / 'reward.py'}"]
    outage.touch()
    with pytest.raises(covey.RunError, match="it returned None"):
        covey.train(recipe, overrides)
    assert saved_steps(tmp_path / "run") == ["1"]
    outage.unlink()
    assert outcome(covey.train(recipe, overrides)) == expected


def test_n6_weights_that_are_not_finite_or_half_updated_are_never_checkpointed(recipe, tmp_path, monkeypatch):
    with pytest.raises(covey.RunError, match="not finite after step 1, and were not saved"):
        covey.train(recipe, ["optimizer.lr=1e39", "checkpoint.every=1"])
    assert not list((tmp_path / "run").rglob("*.safetensors"))

    update = Policy.update

    def fails_after_the_critics_second(self, minibatches, step):
        return update(self, minibatches, step) if step < 2 else 1 / 0

    monkeypatch.setattr(Policy, "update", fails_after_the_critics_second)
    with pytest.raises(ZeroDivisionError):
        train(recipe, tmp_path / "torn", "algorithm.advantage=gae", "checkpoint.every=9")
    assert saved_steps(tmp_path / "torn") == []


def test_running_out_of_memory_before_any_weight_has_changed_keeps_the_last_step(recipe, tmp_path, monkeypatch):
    overrides, descend = ["train.steps=4", "checkpoint.every=100"], MicroBatched.descend

    def fails_in_step_3(self, groups, *arguments):
        if groups[0].draw.index == 8:
            raise torch.OutOfMemoryError("Out of memory")
        return descend(self, groups, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(MicroBatched, "descend", fails_in_step_3)
        with pytest.raises(covey.RunError, match="Out of memory"):
            covey.train(recipe, overrides)
    assert saved_steps(tmp_path / "run") == ["2"]
    assert outcome(covey.train(recipe, overrides)) == outcome(train(recipe, tmp_path / "unbroken", *overrides))


@pytest.mark.parametrize(("every", "name"), [(100, "model"), (1, "model-unfinished")])
def test_the_model_is_saved_even_if_the_checkpoint_cannot_be(recipe, tmp_path, monkeypatch, every, name):
    monkeypatch.setattr(storage, "write_tensors", lambda *_: Path("/dev/full").write_bytes(b"x"))
    with pytest.raises(covey.RunError, match="No space left"):
        covey.train(recipe, [f"checkpoint.every={every}"])
    assert (tmp_path / "run" / name / "model.safetensors").exists()


def test_a_resume_notices_other_prompts(recipe, saved, tmp_path, capsys):
    covey.train(recipe, ["train.steps=3"])
    assert "prompts are not those" not in capsys.readouterr().out
    tiny.write_rows(tmp_path / "train.jsonl", list("abcdefgh"))
    covey.train(recipe, ["train.steps=4"])
    assert "prompts are not those" in capsys.readouterr().out


def test_a_runs_own_recipe_resumes_it_however_it_was_started(recipe):
    run = covey.train(recipe, ["checkpoint.resume=never", "checkpoint.every=2"])
    covey.train(run / "recipe.yaml", ["train.steps=3"])
    assert saved_steps(run) == ["2", "3"]


def test_a_runs_model_is_not_mistaken_for_a_checkpoint(recipe, capsys):
    run = covey.train(recipe)
    for setting in ("model.path", "model.tokenizer", "distillation.teachers.last.path"):
        with pytest.raises(covey.UserError, match="which it would move or replace"):
            covey.train(recipe, [f"{setting}={run / 'model'}", "checkpoint.every=1"])
    covey.train(recipe, [f"data.val_files={recipe['data']['train_files']}", "validation.only=true"])
    assert "There is no checkpoint, so this validates model.path" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["format-1", "format-2"])
def test_a_run_saved_in_each_format_still_resumes(tmp_path, monkeypatch, name):
    """Each was written by the release that brought its format in, from the first one's files. Never write it again."""
    stored = Path(__file__).with_name("stored")
    shutil.copytree(stored / "format-1", tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("run"))
    shutil.copytree(stored / name / "run", tmp_path / "run")
    monkeypatch.chdir(tmp_path)
    expected = tiny.read_metrics(tmp_path / "run")[2]
    found = tiny.read_metrics(covey.train("run/recipe.yaml", ["cluster.devices=1"]))[2]
    for name in ("actor/grad_norm", "critic/grad_norm", "actor/reward_kl_penalty_coeff", "critic/score/mean"):
        assert found[name] == pytest.approx(expected[name], rel=1e-3)
    assert found["timing_s/step"] != expected["timing_s/step"]


# The rest need processes of their own. They are forked from one that has done the importing.


@pytest.fixture(scope="module")
def processes():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["covey.commands", "transformers.models.llama.modeling_llama", __name__])
    return context


def command(recipe, overrides, moment=None, number=signal.SIGTERM, stall=0):
    """Train as the command does. At `moment` in step 3, signal this process and then stall for so many seconds."""

    def signalling(function, is_the_moment):
        def wrapped(*arguments):
            if is_the_moment(*arguments):
                os.kill(os.getpid(), number)
                os.kill(os.getpid(), number)  # as a wrapper script passes it on
                time.sleep(stall)
            return function(*arguments)

        return wrapped

    if moment == "sampled":
        Journal.record_training = signalling(Journal.record_training, lambda _, step, *__: step == 3)
    elif moment == "update":
        Policy.update = signalling(Policy.update, lambda _, __, step: step == 3)
    elif moment == "validation":
        Journal.record_validation = signalling(Journal.record_validation, lambda _, step, __: step == 3)
    elif moment == "save":
        storage.seal = signalling(storage.seal, lambda _, step, *__: step == 3)
    with exit_status():
        covey.train(recipe, overrides)


def exit_code(processes, *arguments, **options):
    process = processes.Process(target=command, args=arguments, kwargs=options)
    process.start()
    process.join()
    return process.exitcode


@pytest.mark.parametrize(
    ("moment", "number", "last_step"),
    [
        ("sampled", signal.SIGTERM, 2),
        ("update", signal.SIGTERM, 3),
        ("update", signal.SIGINT, 3),
        ("validation", signal.SIGTERM, 3),
        ("save", signal.SIGTERM, 3),
    ],
)
def test_c5_a_signal_saves_the_last_finished_step(recipe, tmp_path, processes, moment, number, last_step):
    recipe["data"]["val_files"] = recipe["data"]["train_files"]
    overrides = [
        *C1,
        *KINDS["ppo"],
        f"checkpoint.every={3 if moment == 'save' else 100}",
        "validation.every=3",
        "validation.before_training=false",
    ]
    assert exit_code(processes, recipe, overrides, moment, number) == 128 + number
    assert saved_steps(tmp_path / "run") == [str(last_step)]
    assert outcome(covey.train(recipe, overrides)) == outcome(train(recipe, tmp_path / "unbroken", *overrides))


@pytest.mark.parametrize("moment", ["update", "save"])
def test_c5_when_the_grace_period_ends_first_the_older_checkpoint_stands(recipe, tmp_path, processes, moment):
    overrides = [*C1, "checkpoint.keep=1", "checkpoint.grace_seconds=0.5"]
    assert exit_code(processes, recipe, overrides, moment, stall=10_000) == 128 + signal.SIGTERM
    assert [step for step in saved_steps(tmp_path / "run") if step.isdecimal()] == ["2"]
    assert outcome(covey.train(recipe, overrides)) == outcome(train(recipe, tmp_path / "unbroken", *overrides))


def test_ctrl_c_in_python_finishes_the_update_and_raises_keyboard_interrupt(
    recipe, tmp_path, monkeypatch, request, capsys
):
    update, handler = Policy.update, signal.default_int_handler
    inherited = signal.signal(signal.SIGINT, handler)  # a background job starts with Ctrl-C ignored
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    monkeypatch.setattr(Policy, "update", lambda *arguments: signal.raise_signal(signal.SIGINT) or update(*arguments))
    with pytest.raises(KeyboardInterrupt):
        covey.train(recipe)
    assert saved_steps(tmp_path / "run") == ["1"]
    assert signal.getsignal(signal.SIGINT) is handler
    assert re.search(r"SIGINT came\..*Saved ", capsys.readouterr().out, re.DOTALL)


@pytest.mark.slow
def test_a_run_that_is_killed_again_and_again_ends_as_an_unbroken_one(recipe, tmp_path, processes):
    overrides, run = [*C1, *KINDS["ppo"], "train.epochs=15", "checkpoint.keep=2"], tmp_path / "run"
    chance, saves_cut_short = random.Random(0), 0

    def wait_until(condition):
        while process.is_alive() and not condition():
            time.sleep(0.001)

    def written():
        return (run / "recipe.yaml").stat().st_mtime_ns if (run / "recipe.yaml").exists() else 0

    for kill in range(12):
        before, process = written(), processes.Process(target=command, args=(recipe, overrides))
        process.start()
        wait_until(lambda before=before: written() != before)
        if kill % 2:
            wait_until(lambda: any(run.glob("global_step_*.partial")))
        time.sleep(chance.uniform(0, 0.03 if kill % 2 else 0.6))
        process.kill()
        process.join()
        assert process.exitcode in (0, -signal.SIGKILL)
        saves_cut_short += any(run.glob("global_step_*.partial"))
    assert saves_cut_short
    assert outcome(covey.train(recipe, overrides)) == outcome(train(recipe, tmp_path / "unbroken", *overrides))
    assert saved_steps(run) == ["29", "30"]


def test_a_kill_between_a_checkpoint_and_its_pointer_loses_nothing(recipe, saved, capsys):
    (saved / "latest_checkpointed_iteration.txt").write_text("1")
    (saved / "latest_checkpointed_iteration.next").write_text("2")
    covey.train(recipe, ["train.steps=3"])
    assert "after step 2 of 3" in capsys.readouterr().out
    assert not list(saved.glob("earlier-*"))
