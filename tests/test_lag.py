"""Sampling ahead of training. Which weights draw a token then depends on timing, so these test bounds, not bits."""

import gc
import statistics
import threading

import pytest
import yaml

import covey
import tiny
import tiny_pipelines
from clusters import ray_cluster  # noqa: F401
from covey import Column
from covey.recipe import load_recipe
from covey.recipe.notices import text_notices
from covey.text.sampler import TextSampler

WORST = "training/off_policy/trajectory_staleness_worst/max"


def prompts_of(run):
    dumps = {step: tiny.read_lines(run / "samples" / f"{step}.jsonl") for step in tiny.read_metrics(run) if step}
    return {step: [(line["uid"], line["input"]) for line in lines] for step, lines in dumps.items()}


def test_the_task_is_learnt_from_stale_responses(recipe, capsys):
    recipe["reward"]["function"] = recipe["reward"]["function"].replace(":varied", ":share_of_digits")
    run = covey.train(recipe, ["train.steps=24", "optimizer.lr=0.01", "sampling.n=8", "train.max_lag=1"])
    steps = list(tiny.read_metrics(run).values())
    rewards = [step["critic/score/mean"] for step in steps]
    assert statistics.mean(rewards[-3:]) > statistics.mean(rewards[:3]) + 0.4
    assert (steps[0][WORST], max(step[WORST] for step in steps)) == (0, 1)

    # The gap is real, and is corrected for, and is no sign of a faulty sampler.
    stale = max(steps, key=lambda step: step["rollout_corr/k3_kl"])
    assert stale["rollout_corr/k3_kl"] > 0.01 > 1e-8 > steps[0]["rollout_corr/k3_kl"]
    assert stale["rollout_corr/rollout_is_mean"] != pytest.approx(1, abs=1e-4)
    assert yaml.safe_load((run / "recipe.yaml").read_text())["correction"]["weights"] == "token"
    assert "Warning" not in capsys.readouterr().out


def test_a_faulty_sampler_is_still_noticed(recipe, capsys):
    covey.train(recipe, ["train.max_lag=1", "system.dtype=bfloat16", "run.max_sampler_kl=1e-7"])
    assert "The sampler and the trainer disagree" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("lag", "overrides"),
    [
        (2, ["algorithm.advantage=gae", "critic.warmup_steps=2", "algorithm.kl_coef=0.1"]),
        (1, ["algorithm.advantage=remax", "system.path=plain"]),
    ],
)
def test_no_token_is_older_than_the_bound_and_nothing_is_sampled_in_vain(recipe, monkeypatch, lag, overrides):
    recipe["data"]["val_files"] = recipe["data"]["train_files"]
    asked, sample, oldest, threads = [], TextSampler.sample, {}, threading.active_count()
    monkeypatch.setattr(TextSampler, "sample", lambda self, draw: asked.append(draw) or sample(self, draw))

    def watched(step):
        groups = step.sample(step.draw())
        oldest[step.number] = min(g.columns[Column.VERSION][g.columns[Column.MASK]].min().item() for g in groups)
        step.update(groups)

    overrides = [*overrides, f"train.max_lag={lag}", "train.steps=6", "validation.every=2"]
    metrics = tiny.read_metrics(covey.train(recipe, overrides, step=watched))

    warmup = load_recipe(recipe, overrides).critic.warmup_steps  # the policy is the same until that is over
    lags = [max(step - 1, warmup) - max(version, warmup) for step, version in oldest.items()]
    assert lags == [metrics[step][WORST] for step in oldest]
    assert 0 < max(lags) <= lag
    assert [draw.index for draw in asked if not (draw.validation or draw.greedy)] == list(range(24))
    assert [step for step in metrics if "val-core/tiny/acc/mean@1" in metrics[step]] == [0, 2, 4, 6]
    assert threading.active_count() == threads


def test_steps_get_the_prompts_that_they_would_with_no_lag_and_a_resume_loses_none(recipe, tmp_path, caplog):
    """Each step takes two batches. The reward fails on a batch while it is ahead, and only its own step stops."""

    def odd_rows_vary(solution_str, extra_info, broken=None):
        varied = sum(solution_str.encode()) * (extra_info["index"] % 2)
        return None if extra_info["index"] == broken else varied

    recipe["data"] = {"train_files": tiny.write_rows(tmp_path / "rows.jsonl", list("cdefghijklmnopqrstuvwxyz"))}
    common = ["train.filter_by=reward", "data.shuffle=false", "train.steps=4", "checkpoint.every=100"]
    unlagged = covey.train(recipe, [*common, f"run.dir={tmp_path / 'unlagged'}"], reward=odd_rows_vary)

    with pytest.raises(covey.RunError, match=r"rows\.jsonl, line 17"):
        covey.train(recipe, [*common, "train.max_lag=2", "reward.options.broken=16"], reward=odd_rows_vary)
    assert [path.name for path in (tmp_path / "run").glob("global_step_*")] == ["global_step_2"]
    run = covey.train(recipe, [*common, "train.max_lag=2"], reward=odd_rows_vary)

    assert prompts_of(run) == prompts_of(unlagged)
    gc.collect()
    assert "never retrieved" not in caplog.text


def test_a_run_that_stops_with_its_sampler_paused_and_work_in_flight_ends_and_saves(recipe, tmp_path):
    def stops(step):
        groups = step.annotate(step.sample(step.draw()))
        if step.number == 2:
            raise KeyboardInterrupt
        step.update(groups)

    threads = threading.active_count()
    with pytest.raises(KeyboardInterrupt):
        covey.train(recipe, ["train.max_lag=3", "train.steps=9", "system.max_sequences=4"], step=stops)
    assert (tmp_path / "run" / "global_step_1").is_dir()
    assert threading.active_count() == threads


def test_a_step_that_leaves_what_was_sampled_ahead_is_told_once_and_gets_nothing_too_old(recipe, capsys):
    kept, sizes = [], []

    def irregular(step):
        if step.number != 2:  # which replays the first
            draws = step.draw()
            kept[:] = step.sample(draws if step.number < 4 else [covey.Draw(d.index, d.row, 2) for d in draws])
        sizes.append(len(kept[0].samples))
        step.update(kept)

    run = covey.train(recipe, ["train.max_lag=1", "train.steps=4"], step=irregular)
    assert [step[WORST] for step in tiny.read_metrics(run).values()] == [0, 1, 0, 0]
    assert sizes == [4, 4, 4, 2]
    assert capsys.readouterr().out.count("that work was wasted") == 1


@pytest.mark.parametrize("method", ["flow_grpo", "nft"])
def test_diffusion_trains_on_stale_pictures(tmp_path, method):
    def after_the_next_batch_has_begun(step):
        draws = step.draw()
        groups = step.sample(draws)
        step.sample(draws[:1])  # it queues behind that batch
        step.update(groups)

    overrides = [f"diffusion.method={method}", "train.max_lag=1", "train.steps=3"]
    run = covey.train(tiny_pipelines.make_recipe(tmp_path), overrides, step=after_the_next_batch_has_begun)
    steps = list(tiny.read_metrics(run).values())
    assert [step[WORST] for step in steps] == [0, 1, 1]
    assert all(step["actor/grad_norm"] > 0 for step in steps)
    if method == "flow_grpo":
        assert steps[0]["rollout_corr/rollout_is_mean"] == 1 != steps[1]["rollout_corr/rollout_is_mean"]


DISTILLED = ["distillation.teachers={big: {path: big}}", "distillation.use_rewards=false"]


@pytest.mark.parametrize(
    ("overrides", "weights"),
    [
        (["correction.weights=sequence"], "sequence"),
        (["correction.bypass=true"], None),
        (["correction.bypass=true", "algorithm.loss=gpg"], "token"),  # which has no ratio
        (["correction.bypass=true", *DISTILLED], "token"),  # nor has the teachers' KL
        (["correction.bypass=true", *DISTILLED, "distillation.as_advantage=true"], None),
        (["diffusion.method=grpo_guard"], "token"),
        (["diffusion.method=dpo"], None),
    ],
)
def test_lag_is_corrected_once_where_there_are_log_probabilities(overrides, weights):
    assert load_recipe("gsm8k", ["train.max_lag=1", *overrides]).correction.weights == weights


@pytest.mark.parametrize(("arguments", "is_told"), [({"logprob"}, True), ({"logprob", "old_logprob"}, False)])
def test_a_users_loss_with_no_ratio_is_told_that_bypass_leaves_the_lag_uncorrected(arguments, is_told):
    recipe = load_recipe("gsm8k", ["train.max_lag=1", "correction.bypass=true", "algorithm.loss=mine.py:loss"])
    assert any("nothing corrects" in notice for notice in text_notices(recipe, False, arguments)) == is_told


def test_a_judge_on_the_trainers_devices_is_refused():
    with pytest.raises(covey.UserError, match=r"cluster\.pools\.judge.*judge\.url"):
        load_recipe("qwen-image-ocr", ["train.max_lag=1", "cluster.pools.sampler=1"])
    for fix in ("cluster.pools.judge=1", "judge.url=http://localhost:8000/v1"):
        assert load_recipe("qwen-image-ocr", ["train.max_lag=1", fix]).train.max_lag == 1


@pytest.mark.usefixtures("ray_cluster")
@pytest.mark.slow
def test_a_sampler_with_its_own_pool_works_during_the_update(recipe, tmp_path):
    recipe["data"]["val_files"] = recipe["data"]["train_files"]
    overrides = ["train.steps=4", "validation.every=2"]
    run = covey.train(recipe, [*overrides, "train.max_lag=1", "cluster.pools.sampler=1"])
    steps = [values for step, values in tiny.read_metrics(run).items() if step]
    assert (steps[0][WORST], max(step[WORST] for step in steps)) == (0, 1)
    assert all(step["rollout_corr/k3_kl"] < 1e-8 for step in steps if not step[WORST])
    assert prompts_of(run) == prompts_of(covey.train(recipe, [*overrides, f"run.dir={tmp_path / 'unlagged'}"]))
