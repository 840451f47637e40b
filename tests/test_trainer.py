"""The trainer's numbers: against plain Transformers and torch, and against itself under other splits."""

import copy
import itertools
import math
from dataclasses import replace

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import covey
import tiny
from covey import devices
from covey.algorithms.losses import POLICY_LOSSES
from covey.recipe.training import OptimizerSettings
from covey.run.alerts import Alerts
from covey.text.attention import use_our_attention
from covey.text.packed import PackedModel
from covey.text.padded import PaddedModel
from covey.text.parity import vocabulary_of
from covey.text.samples import Ending, Prompt, TextSample
from covey.training.optimizer import Optimizer
from covey.types import Column, stack

SIZE = len(tiny.WORDS)


def make_samples(shapes):
    """`shapes` has a prompt's length and its responses' lengths for each group."""
    generator, samples = torch.Generator().manual_seed(0), []
    for prompt_length, lengths in shapes:
        prompt = Prompt(torch.randint(SIZE, (prompt_length,), generator=generator), "")
        for length in lengths:
            ids, mask = torch.randint(SIZE, (length,), generator=generator), torch.ones(length, dtype=torch.bool)
            samples.append(TextSample(prompt, ids, mask, torch.arange(prompt_length + length), "", Ending.LENGTH))
    return samples


def assert_equal(actual, expected, tolerance=1e-5):
    assert (actual.cpu() - expected).norm() <= tolerance * expected.norm()


@pytest.mark.parametrize("family", tiny.FAST_FAMILIES)
def test_packed_scores_and_gradients_equal_the_padded_ones(kernel_device, family):
    model, samples = tiny.make_model(family), make_samples([(11, [1, 9, 4]), (1, [13]), (3, [1, 1])])
    fast = use_our_attention(copy.deepcopy(model)).to(kernel_device)
    expected = torch.stack(PaddedModel(model, SIZE, 0.7)(samples))
    scores = torch.stack(PackedModel(fast, vocabulary_of(model.config, SIZE), 0.7)(samples))
    grad = torch.randn(expected.shape, generator=torch.Generator().manual_seed(0))
    expected.backward(grad)
    scores.backward(grad.to(kernel_device))

    assert_equal(scores, expected)
    for ours, theirs in zip(fast.parameters(), model.parameters(), strict=True):
        assert_equal(ours.grad, theirs.grad, 1e-4)


@given(
    shapes=st.lists(st.tuples(st.integers(1, 30), st.lists(st.integers(1, 30), min_size=1, max_size=4)), max_size=5),
    max_tokens=st.integers(1, 200),
)
def test_micro_batches_cover_every_sample_within_the_budget(shapes, max_tokens):
    def packed_cost(batch):
        return sum(len(p.ids) for p in {s.prompt for s in batch}) + sum(len(s.response_ids) - 1 for s in batch)

    samples = make_samples(shapes)
    packed, padded = PackedModel(None, None, 1), PaddedModel(None, SIZE, 1)
    for model, cost in ((padded, lambda batch: len(batch) * max(map(len, batch))), (packed, packed_cost)):
        batches = [samples[rows] for rows in model.split(samples, max_tokens)]
        assert list(itertools.chain(*batches)) == samples
        assert all(len(batch) == 1 or cost(batch) <= max_tokens for batch in batches)
    for prompt in {sample.prompt for sample in samples}:  # a group that fits is never split
        if packed_cost([sample for sample in samples if sample.prompt is prompt]) <= max_tokens:
            assert sum(any(sample.prompt is prompt for sample in batch) for batch in batches) == 1


def replay(model_path, run, settings):
    """Train again from the dumps alone, with padded batches, the library's forward pass and torch's AdamW."""
    policy, reference = (transformers.AutoModelForCausalLM.from_pretrained(model_path) for _ in range(2))
    optimizer = torch.optim.AdamW(policy.parameters(), lr=settings["lr"], eps=settings["eps"], weight_decay=0.01)

    def logprobs(model, lines):
        width = max(len(line["prompt_ids"] + line["response_ids"]) for line in lines)
        ids, real, trained = (torch.zeros(len(lines), width, dtype=torch.long) for _ in range(3))
        for row, line in enumerate(lines):
            start, end = len(line["prompt_ids"]), len(line["prompt_ids"] + line["response_ids"])
            ids[row, :end], real[row, :end] = torch.tensor(line["prompt_ids"] + line["response_ids"]), 1
            trained[row, start:end] = torch.tensor(line["response_mask"])
        logits = model(ids, attention_mask=real).logits[:, :-1, :SIZE] / settings["temperature"]
        return logits.log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0], trained[:, 1:]

    for step in range(1, settings["steps"] + 1):
        dump = tiny.read_lines(run / "samples" / f"{step}.jsonl")
        groups = [list(lines) for _, lines in itertools.groupby(dump, key=lambda line: line["uid"])]
        minibatches = []
        for part in (groups[:2], groups[2:]):
            scores = [torch.tensor([line["score"] for line in group]) for group in part]
            advantages = torch.cat([(score - score.mean()) / (score.std() + 1e-6) for score in scores])[:, None]
            lines = list(itertools.chain(*part))
            with torch.no_grad():
                minibatches.append((lines, advantages, logprobs(policy, lines)[0], logprobs(reference, lines)[0]))
        norms, pg_losses, kl_losses = [], [], []
        for lines, advantages, old, ref in minibatches * settings["passes"]:
            new, mask = logprobs(policy, lines)
            ratio = (new - old).exp()
            loss = torch.maximum(-advantages * ratio, -advantages * ratio.clamp(0.8, 1.2))
            loss = torch.where(advantages < 0, torch.minimum(loss, -3 * advantages), loss)
            kl = ((ref - new).exp() - (ref - new) - 1).clamp(-10, 10)
            pg_loss, kl_loss = ((values * mask).sum() / mask.sum() for values in (loss, kl))
            optimizer.zero_grad()
            (pg_loss + settings["kl_coef"] * kl_loss).backward()
            norms.append(torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0).item())
            optimizer.step()
            pg_losses.append(pg_loss.item())
            kl_losses.append(kl_loss.item())
        found = {"actor/grad_norm": norms, "actor/pg_loss": pg_losses, "actor/kl_loss": kl_losses}
        yield {name: sum(values) / len(values) for name, values in found.items()}, policy


@pytest.mark.parametrize(
    ("passes", "overrides"),
    [(1, []), (2, ["system.micro_batch_tokens=40", "system.recompute=true"]), (1, ["system.path=plain"])],
)
def test_a_dumped_run_replays_in_plain_transformers(recipe, passes, overrides):
    # Adam divides by the gradient's size, so with the default epsilon a gradient of pure rounding error takes a step.
    settings = {"lr": 2e-3, "eps": 1e-5, "temperature": 0.8, "kl_coef": 0.3, "steps": 3, "passes": passes}
    recipe["optimizer"] = {"lr": settings["lr"], "eps": settings["eps"]}
    recipe["sampling"]["temperature"] = settings["temperature"]
    recipe["algorithm"] = {"kl_coef": settings["kl_coef"]}
    recipe["train"] |= {"prompts_per_update": 2, "steps": settings["steps"], "passes": passes}

    run = covey.train(recipe, overrides)

    logged, replayed = tiny.read_metrics(run), list(replay(recipe["model"]["path"], run, settings))
    for step, (expected, _) in enumerate(replayed, start=1):
        assert {name: logged[step][name] for name in expected} == pytest.approx(expected, rel=1e-4, abs=1e-6)
    assert logged[3]["actor/pg_clipfrac"] > 0
    assert logged[3]["actor/kl_loss"] > 1e-3
    start, ours = (
        transformers.AutoModelForCausalLM.from_pretrained(p) for p in (recipe["model"]["path"], run / "model")
    )
    for first, actual, expected in zip(*(model.parameters() for model in (start, ours, replayed[-1][1])), strict=True):
        assert_equal(actual, expected)
        assert_equal(actual - first, expected - first, 1e-3)


def with_lengths(group, lengths):
    """The group with its responses cut to these lengths."""
    samples = [
        replace(
            sample,
            response_ids=sample.response_ids[:length],
            response_mask=sample.response_mask[:length],
            positions=sample.positions[: len(sample.prompt.ids) + length],
        )
        for sample, length in zip(group.samples, lengths, strict=True)
    ]
    assert [len(sample.response_ids) for sample in samples] == lengths
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    return replace(
        group, samples=samples, columns={name: c[:, : max(lengths)] * mask for name, c in group.columns.items()}
    )


def gradients(policy):
    """After one unclipped update, Adam's first moment is a tenth of the gradient."""
    return torch.cat([10 * state.exp_avg.flatten() for state in policy.optimizer.state.values()])


@pytest.mark.parametrize("path", ["fast", "plain"])
def test_n1_n10_the_split_into_micro_batches_changes_nothing(recipe, path):
    overrides = ["optimizer.max_grad_norm=null", f"system.path={path}"]
    with tiny.assembled(recipe, *overrides) as parts:
        group = next(
            g
            for g in parts.groups()
            if all(len(s.response_ids) >= n for s, n in zip(g.samples, [1, 2, 5, 8], strict=True))
        )
    group = with_lengths(group, [1, 2, 5, 8])

    model, advantages = tiny.make_model(), group.columns[Column.ADVANTAGE][:, 0]
    logprobs = [tiny.library_logprobs(model, s.prompt.ids.tolist(), s.response_ids.tolist()) for s in group.samples]
    (-sum(a * logprob.sum() for a, logprob in zip(advantages, logprobs, strict=True)) / 16).backward()
    expected = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])

    prompt_length, splits = len(group.draw.row.prompt_ids), set()
    for max_tokens in (1, prompt_length + 5, 2 * (prompt_length + 8), 1000):
        with tiny.assembled(recipe, *overrides, f"system.micro_batch_tokens={max_tokens}") as parts:
            policy = parts.roles.policy
            splits.add(len(list(policy.model.model.split(group.samples, max_tokens))))
            metrics = policy.update([[group]], step=1)
        assert_equal(gradients(policy), expected)
        assert metrics["actor/grad_norm"].value == pytest.approx(expected.norm().item(), rel=1e-5)
        loss = -(advantages * torch.tensor([1, 2, 5, 8])).sum().item() / 16
        assert metrics["actor/pg_loss"].value == pytest.approx(loss, rel=1e-5)
    assert splits == {1, 2, 4}


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize(("family", "dropout"), [("llama", "attention_dropout"), ("opt", "dropout")])
def test_n2_ratios_are_one_until_the_weights_move(tmp_path, family, dropout, recompute):
    recipe = tiny.make_recipe(tmp_path, tiny.make_model(family, **{dropout: 0.1}))
    overrides = ["sampling.temperature=0.7", "algorithm.kl_coef=0.1", "optimizer.lr=0", f"system.recompute={recompute}"]
    # Any ratio that is not 1 within 1e-5 counts as clipped.
    with tiny.assembled(recipe, *overrides, "algorithm.clip_low=1e-5", "algorithm.clip_high=1e-5") as parts:
        policy, groups = parts.roles.policy, parts.groups()
        policy.model.max_scoring_tokens = 30
        groups[2:] = policy.annotate(groups[2:])
        policy.model.max_scoring_tokens = policy.model.max_tokens = 1000
        for minibatches in ([groups[:2]], [groups[:2], groups[2:]], [groups[2:]]):
            metrics = policy.update(minibatches, step=1)
            assert metrics["actor/pg_clipfrac"].value == 0
            assert abs(metrics["actor/ppo_kl"].value) < 1e-5
            assert metrics["actor/kl_loss"].value < 1e-6
            assert metrics["actor/grad_norm"].value > 0


@pytest.mark.parametrize("path", ["fast", "plain"])
@pytest.mark.parametrize("top_p", [1, 0.8])
def test_n3_d5_sampler_and_trainer_agree(recipe, top_p, path):
    with tiny.assembled(recipe, "sampling.temperature=0.7", f"sampling.top_p={top_p}", f"system.path={path}") as parts:
        groups = parts.roles.policy.annotate(parts.groups())
    assert (stack(groups, Column.OLD_LOGPROB) - stack(groups, Column.SAMPLER_LOGPROB)).abs().max() < 1e-4


def test_n3_the_gap_is_logged_on_every_step_and_warned_of_once(recipe, capsys):
    steps = tiny.read_metrics(covey.train(recipe, ["system.dtype=bfloat16", "run.max_sampler_kl=1e-7"]))
    for step in steps.values():
        assert 1e-7 < step["training/rollout_probs_diff_mean"] < step["training/rollout_probs_diff_max"] < 0.1
    assert capsys.readouterr().out.count("over run.max_sampler_kl") == 1


def test_n3_a_trainer_at_another_temperature_sets_off_the_default_warning(recipe, caplog):
    with tiny.assembled(recipe) as parts:
        parts.roles.policy.model.model.temperature = 1.3
        metrics = parts.roles.policy.update([parts.groups()], step=1)
    Alerts(parts.plan.recipe, {}).check_metrics(1, {name: stat.value for name, stat in metrics.items()})
    assert "The sampler and the trainer disagree" in caplog.text


@pytest.mark.parametrize("overrides", [[], ["system.path=plain"], ["system.dtype=bfloat16"]])
def test_n4_after_a_large_update_the_sampler_is_the_new_policy(recipe, tmp_path, overrides):
    with tiny.assembled(recipe, "optimizer.lr=0.05", *overrides) as parts:
        policy, greedy = parts.roles.policy, replace(parts.plan.draws(1)[0], n=1, validation=True)
        (before,) = parts.sample([greedy])
        policy.update([parts.groups()], step=1)
        parts.roles.sampler.load(policy.weights())
        (after,) = parts.sample([greedy])
        policy.export(tmp_path / "trained")

    dtype = torch.bfloat16 if "system.dtype=bfloat16" in overrides else torch.float32
    trained = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "trained", dtype=dtype)
    prompt = greedy.row.prompt_ids
    expected = trained.generate(prompt[None], max_new_tokens=16, suppress_tokens=list(range(SIZE, 128)))[
        0, len(prompt) :
    ]
    assert before.samples[0].response_ids.tolist() != after.samples[0].response_ids.tolist() == expected.tolist()
    assert (after.columns[Column.VERSION] == 1).all()


def test_n6_a_nan_in_the_padding_changes_nothing(recipe):
    results = []
    for filler in (0.0, math.nan):
        with tiny.assembled(recipe, "algorithm.kl_coef=0.1", "algorithm.entropy_coef=0.1") as parts:
            policy = parts.roles.policy
            groups = policy.annotate(parts.groups())
            assert not stack(groups, Column.MASK).all()
            for group in groups:
                for column in group.columns.values():
                    if column.is_floating_point():
                        column.masked_fill_(~group.columns[Column.MASK], filler)
            metrics = policy.update([groups], step=1)
        results.append(({name: stat for name, stat in metrics.items() if name.startswith("actor/")}, gradients(policy)))
    assert results[0][0] == results[1][0]
    assert torch.equal(results[0][1], results[1][1])


def test_n6_a_nan_gradient_is_skipped_and_a_run_of_them_stops_the_run(recipe):
    with tiny.assembled(recipe, "optimizer.max_skipped_updates=3") as parts:
        policy, groups = parts.roles.policy, parts.groups()

        def snapshot():
            return [tensor.clone() for state in policy.optimizer.state.values() for tensor in vars(state).values()]

        def poisoned_update():
            with policy.optimizer.parameters["model.norm.weight"].register_hook(lambda grad: grad * math.nan):
                return policy.update([groups], step=1)

        for _ in range(2):  # a good update starts the count again
            assert policy.update([groups], step=1)["actor/skipped_updates"].value == 0
            before = snapshot()
            assert [poisoned_update()["actor/skipped_updates"].value for _ in range(2)] == [1, 1]
            assert all(map(torch.equal, snapshot(), before))
        with pytest.raises(covey.RunError, match="not finite in 3 updates in a row"):
            poisoned_update()
        assert all(tensor.isfinite().all() for _, tensor in policy.weights().tensors)
        policy.restore(policy.state().values)  # a run that is resumed gets another try
        assert policy.update([groups], step=1)["actor/skipped_updates"].value == 0


@pytest.mark.parametrize("poisoned", [(0, 1), (1, 2), (2, 3)])
def test_n6_no_update_follows_the_one_that_reaches_the_limit(recipe, poisoned):
    with tiny.assembled(recipe, "optimizer.max_skipped_updates=2") as parts:
        policy, groups, numbers = parts.roles.policy, parts.groups(), itertools.count()
        weight = policy.optimizer.parameters["model.norm.weight"]
        weight.register_hook(lambda grad: grad * math.nan if next(numbers) in poisoned else grad)
        with pytest.raises(covey.RunError, match="not finite in 2 updates in a row"):
            policy.update([groups] * 4, step=1)
    assert policy.num_updates == policy.optimizer.state["model.norm.weight"].step == poisoned[0]


def test_the_next_mini_batch_is_queued_before_the_results_of_the_last_are_read(recipe, monkeypatch):
    events, download = [], devices.download

    def noted(tensor):
        read = download(tensor)
        return lambda: events.append("read") or read()

    with tiny.assembled(recipe) as parts:
        policy, groups = parts.roles.policy, parts.groups()
        policy.optimizer.parameters["model.norm.weight"].register_hook(lambda _: events.append("backward"))
        monkeypatch.setattr(devices, "download", noted)
        policy.update([groups[:1], groups[1:]], step=1)
    assert events[:3] == ["backward", "backward", "read"]


def test_n7_small_updates_add_up_in_the_master_weights():
    parameter = torch.nn.Parameter(torch.ones(3, dtype=torch.bfloat16))
    optimizer = Optimizer({"w": parameter}, {"w": parameter.detach().float()}, OptimizerSettings(weight_decay=0))
    for _ in range(100):
        (0.3 * parameter.sum()).backward()
        optimizer.step(lr=1e-6)
    assert (1 - optimizer.state["w"].master).tolist() == pytest.approx([1e-4] * 3, rel=0.05)


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float32])
def test_n7_a_bf16_run_saves_its_masters_and_starts_them_unrounded(tmp_path, capsys, stored):
    model = tiny.make_model().to(stored)
    run = covey.train(tiny.make_recipe(tmp_path, model), ["system.dtype=bfloat16", "optimizer.lr=1e-6"])
    trained = transformers.AutoModelForCausalLM.from_pretrained(run / "model")
    moved = (trained.lm_head.weight - model.lm_head.weight.float())[:SIZE].abs()
    assert 5e-7 < moved.median() < moved.max() < 3e-6
    assert "rounded away" not in capsys.readouterr().out


def test_n7_training_without_masters_comes_with_a_warning(recipe, capsys):
    covey.train(recipe, ["system.dtype=bfloat16", "optimizer.master_weights=false"])
    assert "small updates to the bf16 weights will be rounded away" in capsys.readouterr().out


@pytest.mark.parametrize(("num_minibatches", "passes"), [(1, 1), (2, 2)])
def test_l2_the_logged_loss_is_a_mean_over_tokens(recipe, num_minibatches, passes):
    with tiny.assembled(recipe, "optimizer.lr=0", "system.micro_batch_tokens=1", f"train.passes={passes}") as parts:
        group = next(g for g in parts.groups() if min(len(sample.response_ids) for sample in g.samples[:2]) >= 6)
        group = with_lengths(group.select([0, 1]), [2, 6])
        # At a ratio of 1, a token's loss is minus its advantage.
        group = group.with_columns({Column.ADVANTAGE: torch.tensor([[-1.0], [-3.0]]) * group.columns[Column.MASK]})
        metrics = parts.roles.policy.update(parts.plan.cut([group], step=1) * num_minibatches, step=1)
    assert metrics["actor/pg_loss"].value == pytest.approx(2.5)


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("llama", []),
        ("qwen2", []),
        ("llama", ["system.path=plain"]),
        ("llama", ["lora.rank=2", "lora.targets=[up_proj]"]),
    ],
)
def test_utilization_counts_a_shared_prompt_once(tmp_path, monkeypatch, family, overrides):
    monkeypatch.setattr(devices, "peak_flops", lambda *_: 1e9)
    recipe = tiny.make_recipe(tmp_path, tiny.make_model(family))
    run = covey.train(recipe, ["algorithm.advantage=gae", "train.steps=1", *overrides])
    step, lines = tiny.read_metrics(run)[1], tiny.read_lines(run / "samples" / "1.jsonl")

    in_layers, in_head, in_adapter = 2 * 32 * (32 + 16 + 16 + 32 + 3 * 64), 32 * 128, 2 * 2 * (32 + 64)
    num_tokens = num_pairs = num_predicted = 0
    for line in lines:
        prompt, response = len(line["prompt_ids"]), len(line["response_ids"])
        num_predicted += response
        for position in range(prompt + response - 1):
            share = 1 / 4 if position < prompt and "system.path=plain" not in overrides else 1
            num_tokens += share
            num_pairs += share * (position + 1 + min(position + 1, 6 if family == "qwen2" else math.inf))
    attention = 12 * 32 * num_pairs
    expected = {"critic": 6 * in_layers * num_tokens + attention}
    expected["actor"] = expected["critic"] + 6 * in_head * num_predicted
    if "lora.rank=2" in overrides:
        expected["actor"] = (4 * in_layers + 6 * in_adapter) * num_tokens + attention + 4 * in_head * num_predicted
    for role, flops in expected.items():
        assert step[f"perf/mfu/{role}"] * step[f"timing_s/update_{role}"] * 1e9 == pytest.approx(flops, rel=1e-3)


def test_utilization_is_logged_on_a_device_with_no_data_sheet(recipe):
    assert tiny.read_metrics(covey.train(recipe, ["train.steps=1"]))[1]["perf/mfu/actor"] > 0


def tied(group):
    return group.with_columns({Column.ADVANTAGE: torch.zeros_like(group.columns[Column.ADVANTAGE])})


@pytest.mark.parametrize(
    "overrides",
    [
        *([f"algorithm.loss={loss}"] for loss, (_, traits) in POLICY_LOSSES.items() if traits.ignores_ties),
        ["algorithm.reduction=seq-mean-token-mean", "correction.weights=token"],
        ["correction.bypass=true", "correction.weights=token", "correction.normalize=true", "algorithm.loss=gpg"],
    ],
    ids=" ".join,
)
def test_skipping_tied_groups_leaves_every_step_as_it_was(recipe, overrides):
    with tiny.assembled(recipe, "optimizer.eps=1e-5", "optimizer.weight_decay=0.5", *overrides) as parts:
        policy, (a, b, c, d) = parts.roles.policy, parts.groups()
        assert policy.skips_ties
        tensors = [tensor for state in policy.optimizer.state.values() for tensor in vars(state).values()]
        start, results, ran = [tensor.clone() for tensor in tensors], [], []
        policy.model.model.register_forward_pre_hook(lambda _, inputs: ran.extend(inputs[0]))
        for policy.skips_ties in (False, True):
            torch._foreach_copy_(tensors, start)
            ran.clear()
            # In the second pass, a group that was skipped has to stand for a mini-batch.
            metrics = policy.update([[tied(a), b], [tied(c), tied(d)], [b, tied(c)], [tied(a)]], step=1)
            results.append((metrics, [tensor.clone() for tensor in tensors], len(ran)))
    (expected, expected_tensors, num_unskipped), (metrics, actual_tensors, num_ran) = results
    for actual, wanted in zip(actual_tensors, expected_tensors, strict=True):
        assert_equal(actual, wanted, 1e-4)
    clipped = [] if "algorithm.loss=cispo" in overrides else [name for name in expected if "clipfrac" in name]
    for name in ("actor/pg_loss", "actor/grad_norm", *clipped):
        assert metrics[name].value == pytest.approx(expected[name].value, rel=1e-4)
    assert metrics.keys() == expected.keys()
    assert num_ran < num_unskipped


def test_means_are_of_the_groups_that_ran_and_a_step_of_ties_has_them_too(recipe):
    with tiny.assembled(recipe, "optimizer.lr=0", "algorithm.loss=cispo") as parts:
        policy = parts.roles.policy
        a, b, *_ = policy.annotate(parts.groups())
        b.columns[Column.OLD_LOGPROB].add_(0.5)
        metrics = policy.update([[tied(a), b]], step=1)
        assert [metrics[f"actor/{name}"].value for name in ("ppo_kl", "pg_clipfrac")] == pytest.approx([0.5, 1], 1e-4)
        metrics = policy.update([[tied(group) for group in parts.groups(2)]], step=2)
    assert metrics["actor/grad_norm"].value == 0
    assert metrics["actor/entropy"].value > 1
    assert metrics["training/rollout_probs_diff_max"].value < 1e-4


@pytest.mark.parametrize("override", ["algorithm.kl_coef=0.1", "algorithm.entropy_coef=0.1", "algorithm.loss={}:loss"])
def test_ties_are_run_if_the_loss_can_have_a_gradient_there(recipe, tmp_path, override):
    (tmp_path / "own.py").write_text("def loss(logprob):\n    return -logprob\n")
    with tiny.assembled(recipe, override.format(tmp_path / "own.py")) as parts:
        assert not parts.roles.policy.skips_ties
