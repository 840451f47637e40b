"""Sharded learners on CPU ranks, against one process on the same groups."""

import itertools
import time
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import covey
import tiny
from covey.assemble.text import checking, roles, sharded
from covey.assemble.text.spec import Spec
from covey.data.order import Sizes
from covey.ranks import Place, Ranks
from covey.recipe import load_recipe
from covey.run import storage
from covey.text.first_layers import first_layers
from covey.text.packed import PackedModel
from covey.text.passes import MicroBatched
from covey.text.samples import Ending, Prompt, TextSample
from covey.training.memory import MemoryPlan
from covey.training.team import Team, taking_turns
from covey.types import Column, Draw, Group, Row
from gloo import on_ranks

HERE = Place(torch.device("cpu"))
MODEL = tiny.make_model()
REDUCTIONS = ("token-mean", "token-sum", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm")
# The first moment is then the last gradient. AdamW would turn the rounding in one of about 0 into a whole step.
OPTIMIZERS = [f"{name}.{wish}" for name in ("optimizer", "critic_optimizer") for wish in ("betas=[0,0.9]", "eps=1e-3")]
PPO = ["algorithm.advantage=gae", "algorithm.kl_coef=0.1", "algorithm.entropy_coef=0.01"]
N1 = [(4, [1, 2]), (7, [5, 8])]
UNEVEN = [(30, [16, 16, 15]), (3, [1, 2]), (5, [3]), (9, [7, 1, 12])]


def make_groups(shapes, masked=()):
    """For each (prompt's length, responses' lengths), a group with random tokens and columns."""
    generator, groups = torch.Generator().manual_seed(0), []
    for index, (prompt_length, lengths) in enumerate(shapes):
        prompt = Prompt(torch.randint(5, 100, (prompt_length,), generator=generator), "")
        responses = [torch.randint(5, 100, (length,), generator=generator) for length in lengths]
        samples = [
            TextSample(prompt, ids, ids > 0, torch.arange(prompt_length + len(ids)), "", Ending.LENGTH)
            for ids in responses
        ]
        mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
        names = Column.ADVANTAGE, Column.RETURN, Column.SAMPLER_LOGPROB
        columns = {name: -torch.rand(mask.shape, generator=generator) * mask for name in names}
        draw = Draw(index, Row("", [], "", None, {}), len(lengths))
        groups.append(Group(draw, samples, columns | {Column.MASK: mask & (index not in masked)}))
    return groups


def build(place, recipe, overrides):
    settings = load_recipe(recipe, [*OPTIMIZERS, *overrides, f"cluster.devices={place.ranks.size}"])
    spec = Spec.read(settings, Sizes(2, 64, 16, 0, None))
    return (roles if place is HERE else sharded).build_models(spec, place)


def learners_of(models):
    return {"actor": models.policy} | ({"critic": models.critic} if models.critic else {})


def snapshot(models):
    """Whole tensors, on every rank."""
    found = {}
    for role, learner in learners_of(models).items():
        for part in ("master", "exp_avg", "exp_avg_sq"):
            parts = {name: getattr(state, part) for name, state in learner.optimizer.state.items()}
            found |= {f"{role} {part} {name}": whole.clone() for name, whole in learner.optimizer.whole(parts)}
    return found | {f"working {name}": whole.detach().clone() for name, whole in models.policy.weights().tensors}


def take_step(models, groups, step=1):
    """Two updates, so that the second has an old pass, and meets changed weights."""
    for annotator in filter(None, (models.reference, models.critic)):
        groups = annotator.annotate(groups)
    metrics = {}
    for learner in learners_of(models).values():
        metrics |= learner.update([groups, groups[::-1]], step)
    return {name: stat.value for name, stat in metrics.items() if not name.startswith(("timing", "perf/"))}


def learn(place, cases):
    results = []
    for recipe, overrides, groups in cases:
        alone = [wish for wish in overrides if not wish.startswith(("cluster.", "system.micro", "system.recompute"))]
        models = build(place, recipe, alone if place is HERE else overrides)
        results.append((take_step(models, groups), snapshot(models)))
    return results


def assert_close(found, expected, tolerance=1e-4):
    assert found[0] == pytest.approx(expected[0], rel=10 * tolerance, abs=tolerance / 10)
    assert found[1].keys() == expected[1].keys()
    for name, tensor in expected[1].items():
        assert (found[1][name] - tensor).norm() <= tolerance * (tensor.norm() + 1e-2), name


def assert_as_one_process(count, cases, tolerance=1e-4):
    first, *others = on_ranks(count, learn, cases)
    for case, found, expected in zip(cases, first, learn(HERE, cases), strict=True):
        assert found[0]["actor/grad_norm"] > 0
        try:
            assert_close(found, expected, tolerance)
        except AssertionError as error:
            raise AssertionError(f"With {case[1]}") from error
    for other in others:
        for (metrics, tensors), (first_metrics, first_tensors) in zip(other, first, strict=True):
            assert metrics == first_metrics
            torch.testing.assert_close(tensors, first_tensors, rtol=0, atol=0)


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    return tiny.make_recipe(tmp_path_factory.mktemp("tied"), tiny.make_model("qwen2"))


def test_n1_every_reduction_on_two_ranks_sharded_or_replicated(recipe):
    layouts = [
        ["system.micro_batch_tokens=1"],
        ["system.micro_batch_tokens=14", "cluster.shards=1"],
        ["system.path=plain", "system.micro_batch_tokens=30"],
    ]
    wishes = [[*PPO, f"algorithm.reduction={name}", *layout] for name in REDUCTIONS for layout in layouts]
    assert_as_one_process(2, [(recipe, each, make_groups(N1)) for each in wishes])


def gathers_and_results(place, recipe):
    found = []
    for keeps_whole in (True, False):
        models = build(place, recipe, PPO)
        for model in (models.policy.model, models.critic.model, models.reference._model):
            assert model.keeps_whole
            model.keeps_whole, model.max_tokens, model.max_scoring_tokens = keeps_whole, 1, 1
        take_step(models, make_groups(N1))
        with torch.profiler.profile() as profile:
            metrics = take_step(models, make_groups(UNEVEN), step=2)
        found.append(
            (sum(event.name == "c10d::_allgather_base_" for event in profile.events()), metrics, snapshot(models))
        )
    return found


def test_weights_that_stay_whole_are_gathered_once_and_give_the_same_steps(recipe):
    (once, *kept), (each_time, *resharded) = on_ranks(2, gathers_and_results, recipe)[0]
    torch.testing.assert_close(kept, resharded, rtol=0, atol=0)
    num_groups, num_passes = 3, 6  # two layers and the rest; a reference pass, values, and two updates of each learner
    assert once == num_groups * num_passes
    assert each_time > 5 * once


def test_x3_ranks_with_less_to_do_join_every_pass(recipe):
    assert_as_one_process(
        2,
        [
            (recipe, [*PPO, "system.micro_batch_tokens=1"], make_groups([(4, [3, 9, 2])])),
            (recipe, PPO, make_groups([(4, [3])])),
            (recipe, PPO, make_groups([(6, [4, 4]), (6, [4, 4])], masked=[1])),
            (recipe, [*PPO, "system.micro_batch_tokens=40"], make_groups(UNEVEN)),
        ],
    )


def test_adapters_offloading_recomputing_and_corrections(recipe):
    wishes = [
        [*PPO, "lora.rank=1"],  # so one rank has no rows of some weights
        [*PPO, "lora.rank=1", "system.offload_optimizer=true"],
        [*PPO, "system.offload_optimizer=true", "system.offload_reference=true", "system.recompute=true"],
        ["correction.bypass=true", "correction.weights=token", "correction.normalize=true", "algorithm.loss=gpg"],
    ]
    assert_as_one_process(2, [(recipe, each, make_groups(UNEVEN)) for each in wishes])


def test_bf16_keeps_exact_masters(recipe):
    cases = [(recipe, [*PPO, "system.dtype=bfloat16", "optimizer.lr=1e-6"], make_groups(UNEVEN))]
    ((_, found),), _ = on_ranks(2, learn, cases)
    ((_, expected),) = learn(HERE, cases)
    for name, tensor in expected.items():
        assert found[name].dtype == tensor.dtype
        if name.startswith("actor master"):
            torch.testing.assert_close(found[name], tensor, rtol=0, atol=3e-6)
            assert torch.equal(found[name].bfloat16(), found[name.replace("actor master", "working")])
    ours, theirs = (
        torch.cat([t.flatten() for n, t in each.items() if "actor exp_avg " in n]) for each in (found, expected)
    )
    assert (ours - theirs).norm() < 0.05 * theirs.norm()


@pytest.mark.slow
def test_split_sequences(recipe, tmp_path):
    capped = tiny.make_recipe(tmp_path / "capped", tiny.make_model("gemma2", num_key_value_heads=1))
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    mixture = tiny.make_recipe(tmp_path / "mixture", tiny.make_model("qwen3_moe", **experts))
    split = [*PPO, "cluster.sequence_parallel=2"]
    assert_as_one_process(
        2,
        [
            (recipe, [*split, "system.micro_batch_tokens=20", "system.recompute=true"], make_groups(UNEVEN)),
            (recipe, [*split, "algorithm.loss=gspo"], make_groups([(40, [2, 3])])),  # one rank has only the prompt
            (capped, split, make_groups(UNEVEN)),
            (mixture, split, make_groups(UNEVEN)),
        ],
    )


@pytest.mark.slow
def test_four_ranks_as_copies_of_shards_with_split_sequences(recipe):
    layouts = [[], ["cluster.shards=2", "cluster.sequence_parallel=2"], ["cluster.sequence_parallel=4"]]
    assert_as_one_process(4, [(recipe, [*PPO, *layout], make_groups(UNEVEN)) for layout in layouts])


def with_nan_on_the_last_rank(place, recipe):
    models = build(place, recipe, ["optimizer.max_skipped_updates=3"])
    groups, spoils = make_groups(UNEVEN), [False]
    for group in groups:
        group.columns[Column.ADVANTAGE][~group.columns[Column.MASK]] = torch.nan

    def spoil(module, inputs, output):
        if spoils[0] and output.requires_grad and place.ranks.index == place.ranks.size - 1:
            output.register_hook(lambda gradient: gradient * torch.nan)

    models.policy.model.model.model.get_input_embeddings().register_forward_hook(spoil)
    clean = take_step(models, groups), snapshot(models)
    spoils[0] = True
    skipped = take_step(models, groups, 2), snapshot(models)
    with pytest.raises(covey.RunError, match="not finite in 3 updates in a row"):
        take_step(models, groups, 3)
    return clean, skipped, models.policy.is_finite()


def test_n6_all_ranks_skip_an_update_that_is_not_finite_on_one(recipe):
    (expected,) = learn(HERE, [(recipe, [], make_groups(UNEVEN))])
    for clean, (metrics, tensors), is_finite in on_ranks(2, with_nan_on_the_last_rank, recipe):
        assert_close(clean, expected)
        assert metrics["actor/skipped_updates"] == 2
        torch.testing.assert_close(tensors, clean[1], rtol=0, atol=0)
        assert is_finite


def save_and_go_on(place, recipe, overrides, folder):
    models = build(place, recipe, overrides)
    take_step(models, make_groups(UNEVEN))
    for role, learner in learners_of(models).items():
        learner.save(folder / role)
    models.policy.export(folder.with_suffix(".model"))
    place.ranks.gather(None)
    if place.ranks.index == 0:
        storage.seal(folder, 1, {}, {role: learner.state() for role, learner in learners_of(models).items()})
    return take_step(models, make_groups(N1), 2), snapshot(models)


def load_and_go_on(place, recipe, overrides, folder):
    models = build(place, recipe, overrides)
    for role, learner in learners_of(models).items():
        learner.load(folder / role)
        learner.restore(storage.Checkpoint.open(folder).roles[role]["values"])
    return take_step(models, make_groups(N1), 2), snapshot(models)


@pytest.mark.parametrize("overrides", [PPO, ["lora.rank=3"]], ids=["ppo", "lora"])
def test_c3_a_checkpoint_loads_on_any_number_of_ranks(recipe, overrides, tmp_path):
    one, two = tmp_path / "one", tmp_path / "two"
    expected = save_and_go_on(HERE, recipe, overrides, one)
    on_ranks(2, save_and_go_on, recipe, overrides, two)
    assert_close(load_and_go_on(HERE, recipe, overrides, two), expected)
    assert_close(on_ranks(4, load_and_go_on, recipe, overrides, two)[0], expected)
    assert_close(on_ranks(2, load_and_go_on, recipe, overrides, one)[0], expected)

    ours, theirs = (folder.with_suffix(".model") for folder in (two, one))
    assert sorted(path.name for path in ours.iterdir()) == sorted(path.name for path in theirs.iterdir())
    for path in theirs.glob("*.safetensors"):
        found, wanted = (safetensors.torch.load_file(folder / path.name) for folder in (ours, theirs))
        torch.testing.assert_close(found, wanted, rtol=1e-3, atol=1e-5)

    (shard,) = two.glob("actor/optimizer/shard-00002-of-00002/*.safetensors")
    shard.unlink()
    with pytest.raises(covey.UserError, match=f"{shard.relative_to(two)} is missing"):
        load_and_go_on(HERE, recipe, overrides, two)


def private_bytes_after_loading(place, recipe):
    def anonymous():
        status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
        return 1024 * int(status["RssAnon"].split()[0])

    spec = Spec.read(load_recipe(recipe, ["cluster.devices=2", "algorithm.kl_coef=1"]), Sizes(2, 64, 16, 0, None))
    team, before, seen = Team.form(place, 2), anonymous(), []
    hook = torch.nn.modules.module.register_module_parameter_registration_hook(lambda *_: seen.append(anonymous()))
    with hook:
        reference = sharded._load_frozen(spec, spec.policy, place, team, torch.bfloat16, None, on_host=False)
    return (max(*seen, anonymous()) - before) / sum(weight.numel() * 2 for weight in reference.parameters())


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="needs Linux")
def test_no_rank_holds_the_whole_model_while_it_loads(tmp_path):
    model = tiny.make_model(hidden_size=512, intermediate_size=8192, num_hidden_layers=6).bfloat16()
    for share in on_ranks(2, private_bytes_after_loading, tiny.make_recipe(tmp_path, model)):
        assert 0.45 < share < 0.75


def test_the_parity_check_of_a_pool_has_a_layer_of_each_kind(tmp_path):
    kinds = ["sliding_attention"] * 5 + ["full_attention"]
    model = tiny.make_model("gemma3_text", num_hidden_layers=12, layer_types=2 * kinds)
    assert first_layers(model.config) == {"num_hidden_layers": 6, "layer_types": kinds}
    assert first_layers(transformers.GPT2Config(n_layer=9)) == {"n_layer": 4}
    spec = Spec.read(load_recipe(tiny.make_recipe(tmp_path, model)), Sizes(2, 64, 16, 0, None))
    assert checking.choose_path_for_pool(spec, spec.policy, HERE) is None


@given(
    st.lists(st.tuples(st.integers(1, 30), st.lists(st.integers(1, 30), min_size=1, max_size=5)), min_size=1),
    st.integers(1, 200),
    st.integers(2, 5),
)
def test_ranks_get_every_sample_once_in_as_few_rounds_as_the_limit_allows(shapes, max_tokens, size):
    samples = [sample for group in make_groups(shapes) for sample in group.samples]
    model, dealt = PackedModel(MODEL, None, 1), []
    for index in range(size):
        batched = MicroBatched(model, MemoryPlan(1, 0, 1), Team(batch=Ranks(index, size)))
        dealt.append(list(batched.team.deal(batched.split(samples, max_tokens), slice(0, 1))))
    assert len({len(share) for share in dealt}) == 1
    assert len(dealt[0]) <= -(-len(list(model.split(samples, max_tokens))) // size)
    parts = [samples[rows] for each in zip(*dealt, strict=True) for rows, counts in each if counts]
    assert list(itertools.chain(*parts)) == samples
    assert all(len(part) == 1 or batched.count_tokens(part) <= max_tokens for part in parts)


def test_work_is_balanced_by_tokens_and_not_by_samples():
    samples = [sample for group in make_groups([(10, [301])] + [(10, [21, 21])] * 6) for sample in group.samples]
    batched = MicroBatched(PackedModel(MODEL, None, 1), MemoryPlan(1, 0, 1), Team(batch=Ranks(0, 2)))
    assert [batched.count_tokens(samples[rows]) for rows in batched.split(samples, 4096)] == [310, 300]


def moments_in_the_block(place, host_bytes):
    with taking_turns(place, host_bytes):
        start = time.monotonic()
        time.sleep(0.05)
        return start, time.monotonic()


def test_ranks_take_turns_where_the_host_has_room_for_only_one():
    (_, first_left), (second_came, _) = on_ranks(2, moments_in_the_block, 2**60)
    assert first_left <= second_came
