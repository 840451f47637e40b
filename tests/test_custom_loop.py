"""A user's own step."""

import itertools
import runpy
import statistics
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import covey
import tiny
import tiny_pipelines
from clusters import ray_cluster  # noqa: F401
from covey import Column
from covey.recipe.loading import to_yaml
from test_checkpoints import cut_back, outcome
from test_cluster import GRPO, assert_same_run

EXAMPLE = Path(__file__).parents[1] / "examples" / "custom_loop.py"
adaptive_sampling = runpy.run_path(str(EXAMPLE))["adaptive_sampling"]


def test_the_names_for_a_step_load_torch_only_when_used():
    code = "import covey, sys; assert 'torch' not in sys.modules and not hasattr(covey, 'Supply')"
    subprocess.run([sys.executable, "-c", code], check=True)
    assert all(getattr(covey, name) for name in covey.__all__)


def test_calling_the_roles_by_hand_in_any_order_gives_the_built_in_run(recipe, tmp_path):
    def by_hand(step):
        draws = step.draw()
        first = step.policy.annotate(step.sample(draws))
        assert len(step.sample(draws[:1])) == 1  # with the sampler paused
        groups = step.critic.annotate(step.reference.annotate(first))
        assert {Column.OLD_LOGPROB, Column.ENTROPY, Column.REFERENCE_LOGPROB, Column.VALUE} < groups[0].columns.keys()
        step.update(step.annotate(step.annotate(groups)))

    overrides = ["algorithm.advantage=gae", "kl_penalty.coef=0.1", "kl_penalty.target=0.01", "kl_penalty.horizon=20"]
    overrides += ["correction.weights=token", "correction.reject.token_k1=[1, 2]"]
    metrics, files = outcome(covey.train(recipe, overrides, step=by_hand))
    expected_metrics, expected_files = outcome(covey.train(recipe, [*overrides, f"run.dir={tmp_path / 'built-in'}"]))
    assert files == expected_files
    for (_, ours), (_, theirs) in zip(metrics, expected_metrics, strict=True):
        assert theirs["rollout_corr/rollout_rs_masked_fraction"] > 0
        assert theirs.items() <= ours.items()


def test_a_draw_that_is_sampled_again_gets_new_samples_and_trains_as_a_group_of_its_own(recipe):
    def again(step):
        (draw, *_) = step.draw()
        first, second, third = step.sample([draw, draw, replace(draw, n=6)])
        halves = [third.select([0, 1, 2]), third.select([3, 4, 5])]
        groups = [covey.join([first, second]), *halves]
        step.update(g.with_columns({Column.ADVANTAGE: 3.0 * g.columns[Column.MASK]}) for g in groups)
        step.log("mine", torch.tensor(0.5))

    run = covey.train(recipe, ["optimizer.lr=0", "data.max_train_rows=4", "data.shuffle=false"], step=again)
    lines = [line for step in (1, 2) for line in tiny.read_lines(run / "samples" / f"{step}.jsonl")]
    assert len({line["input"] for line in lines}) == 1
    assert len({line["output"] for line in lines}) == 28
    assert [line["uid"] for line in lines] == [0] * 8 + [-2] * 3 + [-3] * 3 + [4] * 8 + [-5] * 3 + [-6] * 3
    step = tiny.read_metrics(run)[2]
    assert (step["actor/pg_loss"], step["mine"]) == (pytest.approx(-3), 0.5)


def test_misuse_is_explained_and_harms_nothing(recipe, tmp_path):
    earlier = []

    def refused(message, function, *arguments):
        with pytest.raises(covey.UserError, match=message):
            function(*arguments)

    def clumsy(step):
        draws = step.draw()
        refused("takes a list of Draws, but was given a Draw", step.sample, draws[0])
        refused("n=0", step.sample, [replace(draws[0], n=0)])
        first, *rest = groups = step.sample(draws)
        mask = first.columns[Column.MASK]
        for message, columns in [
            (r"line \d, has a Column.ADVANTAGE of shape \[4\]", {Column.ADVANTAGE: torch.ones(4)}),
            ("not a plain tensor", {Column.ADVANTAGE: mask.numpy()}),
            ("no gradient", {Column.ADVANTAGE: mask.float().requires_grad_()}),
            ("a member of covey.Column", {"bonus": mask}),
            ("MASK of booleans", {Column.MASK: mask.float()}),
            ("only if correction.weights is set", {Column.WEIGHT: mask.float()}),
        ]:
            refused(message, step.update, [first.with_columns(columns)])
        refused("whether it has Column.ADVANTAGE", step.update, [*step.annotate([first]), *rest])
        refused("has 4 samples, 1 scores", step.update, [replace(first, scores=first.scores[:1])])
        refused("holds a Draw", step.policy.annotate, draws)
        refused("no groups", step.update, [])
        refused("groups of one prompt", covey.join, groups)
        refused("algorithm.kl_coef", getattr, step, "reference")
        refused("critic.enabled=true", getattr, step, "critic")
        refused("one finite number", step.log, "mine", torch.ones(2))
        for other in earlier:
            refused("step 1, which is over", other.log, "late", 1)
        earlier.append(step)
        step.update(groups)
        refused(r"called update after its update.*train\.passes", step.update, groups)
        refused("called draw after its update", step.draw)

    _, files = outcome(covey.train(recipe, step=clumsy))
    assert files == outcome(covey.train(recipe, [f"run.dir={tmp_path / 'built-in'}"]))[1]


async def asynchronous(step):
    pass


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda step: step.draw(), "returned from step 1 with no update"),
        (lambda: None, "a function of one covey.Step"),
        (asynchronous, "is async"),
        ("mine.py:step", r"set train\.step_function"),
    ],
)
def test_a_function_that_is_no_step_is_refused(recipe, function, message):
    with pytest.raises(covey.UserError, match=message):
        covey.train(recipe, step=function)


def test_the_example_balances_its_groups_and_resumes_to_the_bit_but_not_without_its_step(recipe, tmp_path, monkeypatch):
    overrides = ["train.steps=3", "checkpoint.every=1"]
    (tmp_path / "recipe.yaml").write_text(to_yaml(recipe))
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE), str(tmp_path / "recipe.yaml"), *overrides])
    runpy.run_path(str(EXAMPLE), run_name="__main__")

    run = tmp_path / "run"
    lines = tiny.read_lines(run / "samples" / "2.jsonl")
    assert [sum(line["score"] > 0.5 for line in lines[start : start + 4]) for start in range(0, 16, 4)] == [2] * 4
    assert all(4 < step["adaptive/samples_per_prompt"] < 16 for step in tiny.read_metrics(run).values())

    overrides.append(f"run.dir={cut_back(run, tmp_path / 'resumed', 1)}")
    with pytest.raises(covey.UserError, match="had its own step, <python> adaptive_sampling"):
        covey.train(recipe, overrides)
    with pytest.raises(covey.UserError, match="Give it again"):
        covey.train(run / "recipe.yaml")
    assert outcome(covey.train(recipe, [*overrides, f"train.step_function={EXAMPLE}:adaptive_sampling"])) == outcome(
        run
    )
    chosen = covey.train(recipe, [*overrides, "train.step_function=null", "train.steps=4"])
    assert "adaptive/samples_per_prompt" not in tiny.read_metrics(chosen)[4]


def test_the_example_learns_from_sparse_rewards_with_lag(recipe):
    def starts_with_a_digit(solution_str):
        return solution_str[:1].isdigit()

    overrides = ["train.steps=16", "optimizer.lr=0.01", "sampling.max_response_length=2", "train.max_lag=1"]
    run = covey.train(recipe, overrides, reward=starts_with_a_digit, step=adaptive_sampling)
    rewards = [step["critic/score/mean"] for step in tiny.read_metrics(run).values()]
    assert statistics.mean(rewards[-3:]) > statistics.mean(rewards[:3]) + 0.4


def test_the_example_trains_a_diffusion_model(tmp_path):
    calls = itertools.count()

    def every_other_round(solution_image):  # not by its pixels, which differ with the processor's rounding
        return next(calls) // 8 % 2

    recipe = tiny_pipelines.make_recipe(tmp_path)
    run = covey.train(recipe, ["algorithm.kl_coef=0.1"], reward=every_other_round, step=adaptive_sampling)
    step = tiny.read_metrics(run)[2]
    assert step["adaptive/samples_per_prompt"] == 8
    assert (step["perf/total_num_images"], step["rollout_corr/logprob_abs_diff_max"]) == (8, pytest.approx(0, abs=1e-4))
    assert step["actor/grad_norm"] > 0


@pytest.mark.usefixtures("ray_cluster")
@pytest.mark.slow
def test_the_example_gives_the_same_run_on_two_ranks(recipe, tmp_path):
    two = covey.train(recipe, [*GRPO, "cluster.devices=2"], step=adaptive_sampling)
    assert_same_run(two, covey.train(recipe, [*GRPO, f"run.dir={tmp_path / 'one'}"], step=adaptive_sampling))
