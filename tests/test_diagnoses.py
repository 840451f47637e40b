"""Each diagnosis fires on its fault, with its evidence and a setting, and on no healthy run."""

import math
import random
import re
from pathlib import Path

import pytest

import covey
import pages
import tiny
from covey.recipe import load_recipe
from covey.report.diagnoses import Watch
from covey.report.settings import flatten
from covey.run.alerts import diagnose_groups

REWARD, VALIDATION, GAP = "critic/score/mean", "val-core/tiny/acc/mean@1", "rollout_corr/k3_kl"
STALE = "training/off_policy/trajectory_staleness_worst/max"
IMAGES, SFT = {"diffusion.method": "flow_grpo"}, {"supervised.method": "sft"}
SETTINGS = flatten(load_recipe("quickstart").model_dump())
STEADY = {
    REWARD: 0.3,
    "critic/score/min": 0,
    "critic/score/max": 1,
    "critic/advantages/min": -1,
    "critic/advantages/max": 1,
    "actor/entropy": 1.0,
    "actor/grad_norm": 0.5,
}
TIED = {"critic/advantages/min": 0, "critic/advantages/max": 0}


def first_found(steps, settings=None):
    """Each kind's first step, and what it said then."""
    watch, found = Watch(SETTINGS | (settings or {})), {}
    for step, values in steps:
        for diagnosis in watch.see(step, values):
            found.setdefault(diagnosis.kind, (step, str(diagnosis)))
    return found


def steady_but(change, num_steps=40):
    return [(step, STEADY | change(step)) for step in range(1, num_steps + 1)]


def after_20(name, before, after):
    return lambda step: {name: before if step <= 20 else after}


def validated(step, name, value):
    return {} if step % 5 else {name: value}


FAULTS = {
    "tied": (lambda _: TIED, {}, "signal", 5, "For 5 steps, .* sampling.max_response_length"),
    "tied, with a critic": (lambda _: {REWARD: 0, "critic/score/max": 0}, {}, "signal", 5, "reward.function"),
    "tied, under a kl penalty": (lambda _: {"reward/tied_groups": 1}, {}, "signal", 5, "For 5 steps"),
    "solved from the start": (
        lambda _: TIED | {REWARD: 1, "critic/score/min": 1, "reward/acc/mean": 1},
        {},
        "signal",
        5,
        "harder problems in data.train_files",
    ),
    "tied pictures": (lambda _: TIED, IMAGES, "signal", 5, "denoising.noise_level"),
    "solved": (
        lambda step: TIED | {REWARD: 1, "critic/score/min": 1} if step > 20 else {},
        {},
        "signal",
        25,
        "harder problems in data.train_files",
    ),
    "cut off": (
        lambda _: {"response_length/clip_ratio": 0.8},
        {},
        "cut off",
        5,
        r"80% .* sampling.max_response_length \(now 12\)",
    ),
    "cut off, and only the rest learn": (
        lambda step: {"response_length/clip_ratio": 0.7, REWARD: step / 200},
        {},
        "cut off",
        10,
        "For 10 steps, 70%",
    ),
    "no answers": (lambda _: {"reward/no_answer/mean": 0.9}, {}, "no answers", 5, "90% .* reward.gsm8k_rule=lenient"),
    "entropy": (after_20("actor/entropy", 1, 0.01), {}, "entropy", 30, "from 1 to 0.01 .* algorithm.entropy_coef"),
    "kl": (after_20("actor/kl_loss", 0.01, 4), {}, "kl", 23, r"is now 4. Lower optimizer.lr \(now 2e-05\)"),
    "kl penalty": (after_20("actor/reward_kl_penalty", 0, 4), {}, "kl", 23, "actor/reward_kl_penalty has been"),
    "kl of an update": (lambda _: {"actor/ppo_kl": 0.5}, {}, "kl", 3, "train.prompts_per_update"),
    "kl of pictures": (after_20("actor/reference_kl", 0, 4), IMAGES, "kl", 23, "algorithm.kl_coef"),
    "infinite kl": (after_20("actor/kl_loss", 0, math.inf), {}, "kl", 21, "actor/kl_loss is not finite"),
    "gradient": (after_20("actor/grad_norm", 0.5, 30), {}, "actor gradient", 23, "0.5, .* 30.* optimizer.lr"),
    "gradient, slowly": (lambda step: {"actor/grad_norm": 1.03**step}, {}, "actor gradient", 163, "1.16, .* 120"),
    "gradient of sft": (after_20("actor/grad_norm", 0.5, 30), SFT, "actor gradient", 23, "optimizer.max_grad_norm"),
    "critic's gradient": (after_20("critic/grad_norm", 2, 90), {}, "critic gradient", 23, "critic_optimizer.lr"),
    "skipped": (after_20("critic/skipped_updates", 0, 1), {}, "critic skip", 21, "critic_optimizer.lr"),
    "gap": (after_20(GAP, 1e-4, 0.02), {}, "gap", 21, "is 0.02, .* system.dtype=float32"),
    "growing gap": (after_20(GAP, 4e-4, 5e-3), {}, "growing gap", 25, "0.0004 to 0.005.* correction.weights"),
    "growing stale gap": (lambda s: {STALE: 2} | after_20(GAP, 0.02, 0.3)(s), {}, "growing gap", 25, "train.max_lag"),
    "growing gap of pictures": (
        after_20("rollout_corr/logprob_abs_diff_mean", 1e-5, 1e-2),
        IMAGES,
        "growing gap",
        25,
        "system.sampler_images",
    ),
    "overfitting": (
        lambda step: {REWARD: step / 50} | validated(step, VALIDATION, 0.5 if step <= 20 else 0.3),
        {},
        "overfitting",
        30,
        "Since step 20, the training reward has gone from 0.36 to 0.56, and validation from 0.5 to 0.3.* algorithm.kl",
    ),
    "a dead tool": (
        lambda step: {"tools/failed_ratio": 1 if step > 20 else 0.2, "tools/errors": 30},
        {},
        "tools",
        25,
        "100% raised.* episode.tool_timeout",
    ),
    "a dead tool that is seldom called": (
        lambda step: {"tools/failed_ratio": 1, "tools/timeouts": 4} if step % 2 else {},
        {},
        "tools",
        19,
        "last 5 steps that had any",
    ),
    "overfitting of sft": (
        lambda step: {"train/loss": 2 - step / 50} | validated(step, "val/loss", 1 if step <= 20 else 1.5),
        SFT,
        "overfitting",
        30,
        "loss has gone from 1.64 to 1.44, and validation from 1 to 1.5.* train.epochs",
    ),
}
LOOK_ALIKES = {
    "ties under a teacher": (lambda _: TIED, {"distillation.teachers": {"big": {}}}),
    "ties that gdpo's outputs break": (lambda _: {"reward/tied_groups": 1}, {"algorithm.advantage": "gdpo"}),
    "ties that a step's own advantages break": (lambda _: {"reward/tied_groups": 1}, {"train.step_function": "a.py:b"}),
    "ties in sft": (lambda _: TIED | {"response_length/clip_ratio": 1}, SFT),
    "a fixed length": (lambda _: {"response_length/clip_ratio": 1}, {"sampling.ignore_eos": True}),
    "cuts after the answer": (lambda step: {"response_length/clip_ratio": 0.95, REWARD: step / 50}, {}),
    "calls being learnt": (lambda step: {"tools/failed_ratio": max(0, 1 - step / 40), "tools/errors": 99}, {}),
    "a few bad calls in a row": (lambda step: {"tools/failed_ratio": step % 12 > 0, "tools/errors": 2}, {}),
    "a format being learnt": (lambda step: {"reward/no_answer/mean": max(0, 1 - step / 20)}, {}),
    "low entropy once solved": (lambda step: {"actor/entropy": 0.01, REWARD: 0.97} if step > 5 else {}, {}),
    "low entropy while learning": (lambda step: {"actor/entropy": 0.01 if step > 5 else 1, REWARD: step / 50}, {}),
    "one spike": (lambda step: {"actor/grad_norm": 99 if step == 20 else 0.5, "actor/kl_loss": 9 * (step == 20)}, {}),
    "gradients after ties": (lambda step: {"actor/grad_norm": 0 if 5 < step < 30 else 0.5}, {}),
    "an adapter far from its base": (lambda _: {"actor/kl_loss": 3}, {}),
    "a summed kl": (after_20("actor/kl_loss", 0, 40), {"algorithm.reduction": "token-sum"}),
    "a gap of rounding": (after_20(GAP, 1e-12, 1e-9), {}),
    "stale samples": (lambda _: {STALE: 1, GAP: 0.05}, {}),
    "one bad validation": (lambda s: {REWARD: s / 50} | validated(s, VALIDATION, 0.2 if s == 25 else 0.5), {}),
}


@pytest.mark.parametrize(("change", "settings", "kind", "step", "said"), FAULTS.values(), ids=FAULTS)
def test_a_fault_gives_its_diagnosis_and_no_other(change, settings, kind, step, said):
    found = first_found(steady_but(change, max(40, step)), settings)
    assert {kind: step for kind, (step, _) in found.items()} == {kind: step}
    assert re.search(said, found[kind][1])
    assert set(re.findall(r"\b[a-z_]+\.[a-z][a-z0-9_]+", found[kind][1])) <= set(SETTINGS)


@pytest.mark.parametrize(("change", "settings"), LOOK_ALIKES.values(), ids=LOOK_ALIKES)
def test_what_only_looks_like_a_fault_gives_none(change, settings):
    assert first_found(steady_but(change), settings) == {}


def test_the_first_gradients_from_a_reward_are_no_blow_up_of_those_from_the_kl_loss():
    steps = steady_but(lambda step: TIED | {"actor/grad_norm": 1e-4} if step <= 20 else {})
    assert list(first_found(steps)) == ["signal"]


def test_a_run_that_validates_only_at_its_ends_can_be_seen_to_overfit():
    steps = steady_but(lambda step: {REWARD: step / 50} | ({VALIDATION: 0.3} if step == 40 else {}))
    assert list(first_found([(0, {VALIDATION: 0.5}), *steps], {"validation.every": None})) == ["overfitting"]


def test_the_quickstarts_own_metrics_give_none():
    """They are a real run's. Most of its first responses are cut off and have no answer, and its entropy falls 90%."""
    lines = tiny.read_lines(Path(__file__).parent / "stored" / "quickstart-metrics.jsonl")
    assert first_found((line["step"], line["data"]) for line in lines) == {}


@pytest.mark.parametrize("seed", range(5))
def test_a_long_and_noisy_healthy_run_gives_none(seed):
    noise = random.Random(seed)

    def at(step):
        learnt = 1 - math.exp(-step / 200)
        values = {
            REWARD: 0.3 + 0.5 * learnt + noise.gauss(0, 0.04),
            "actor/entropy": (1 - 0.8 * learnt) * noise.lognormvariate(0, 0.2),
            "actor/grad_norm": noise.lognormvariate(0, 0.7),
            "actor/kl_loss": 0.1 * learnt * noise.lognormvariate(0, 0.5),
            GAP: 6e-4 * noise.lognormvariate(0, 0.4),
        }
        if step % 10 == 0:  # of 200 problems
            values[VALIDATION] = sum(noise.random() < 0.3 + 0.4 * learnt for _ in range(200)) / 200
        return STEADY | values

    assert first_found((step, at(step)) for step in range(1, 2001)) == {}


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, 1.7e308, -1.7e308, 5e-324, 0])
def test_no_value_makes_a_rule_raise(value):
    names = {name for change, *_ in FAULTS.values() for name in STEADY | change(20)}
    for odd in (names, {REWARD, VALIDATION}):
        steps = steady_but(lambda step, odd=odd: dict.fromkeys(odd, value * (-1) ** (step // 7)))
        assert all(step >= 1 for step, _ in first_found(steps).values())


def test_the_console_and_the_page_say_the_same_of_a_real_run(recipe, capsys):
    recipe["reward"] = {"workers": 1}
    tiny.write_rows(Path(recipe["data"]["train_files"]), list("abcdefgh"), data_source="openai/gsm8k")
    overrides = ["sampling.max_response_length=4", "checkpoint.every=3"]
    covey.train(recipe, [*overrides, "train.steps=3"])
    run = covey.train(recipe, [*overrides, "train.steps=6"])  # the count of steps goes on across a restart

    output, (shown,) = capsys.readouterr().out, pages.runs_in(run / "report.html")
    spans = {found["kind"]: (found["firstStep"], found["lastStep"]) for found in shown["diagnoses"]}
    assert spans == {"signal": (5, 6), "cut off": (5, 6), "no answers": (5, 6)}
    for found in shown["diagnoses"]:
        assert output.count(f"Warning: {found['title']}. {found['evidence']} {found['advice']}") == 1
    example = shown["diagnoses"][-1]["example"]
    assert f"prompt:   {example['prompt']}\n  response: {example['responses'][0]['text'].strip()}\n" in output


def test_a_reward_that_pulls_against_validation_is_found_in_a_real_run(recipe, tmp_path, capsys):
    def reward(solution_str, data_source):
        digits = sum(map(str.isdigit, solution_str)) / 16
        return 1 - digits if data_source == "held out" else digits

    recipe["data"]["val_files"] = tiny.write_rows(tmp_path / "val.jsonl", list("vwxyz"), data_source="held out")
    covey.train(recipe, ["train.steps=14", "optimizer.lr=0.01", "sampling.n=8"], reward=reward)
    assert "Warning: The training reward rises while validation falls. Since step 0" in capsys.readouterr().out


def test_one_batch_is_judged_by_the_same_rules(recipe):
    with tiny.assembled(
        recipe, "sampling.max_response_length=2", reward=lambda ground_truth: int(ground_truth)
    ) as parts:
        found = diagnose_groups(parts.plan.recipe, parts.sample(parts.plan.draws(1)))
    assert [diagnosis.kind for diagnosis in found] == ["signal", "cut off"]
    assert all(diagnosis.evidence.startswith("In this batch") for diagnosis in found)
