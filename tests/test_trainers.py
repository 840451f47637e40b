"""The contract that every training engine keeps: whatever it builds and shards learns as one whole model does.

VeOmni's cases are skipped where it is absent. `build_veomni.sh` installs it for a CPU.
"""

import statistics
from importlib.util import find_spec

import pytest
import torch
import transformers

import covey
import test_diffusion_ranks as diffusion
import tiny
from clusters import ray_cluster  # noqa: F401
from covey.cluster.alone import as_only_rank
from covey.types import Column
from test_sharding import (
    HERE,
    PPO,
    UNEVEN,
    assert_as_one_process,
    assert_close,
    build,
    learn,
    load_and_go_on,
    make_groups,
    save_and_go_on,
    take_step,
)

needs_veomni = pytest.mark.skipif(not find_spec("veomni"), reason="needs VeOmni; see tests/build_veomni.sh")

FAMILIES = {
    **{name: {} for name in ("llama", "qwen2", "qwen3", "gemma3_text")},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
}
KL = "algorithm.kl_coef=0.1"
WAYS = {
    "critic": PPO,
    "lora": [KL, "lora.rank=1"],
    "plain": [KL, "system.path=plain", "system.micro_batch_tokens=60"],
    "frugal": [KL, "system.offload_optimizer=true", "system.offload_reference=true", "system.recompute=true"],
}


@pytest.fixture(params=["covey", pytest.param("veomni", marks=needs_veomni)])
def trainer(request):
    return f"system.trainer={request.param}"


def on_one_rank(function, *arguments):
    with as_only_rank(torch.device("cpu")) as place:
        return function(place, *arguments)


def tied(folder):
    return tiny.make_recipe(folder, tiny.make_model("qwen2"))


@pytest.mark.parametrize("family", FAMILIES)
def test_each_familys_update_is_that_of_the_whole_model(trainer, tmp_path, family):
    recipe = tiny.make_recipe(tmp_path, tiny.make_model(family, **FAMILIES[family]))
    (found,) = on_one_rank(learn, [(recipe, [trainer, KL], make_groups(UNEVEN))])
    assert found[0]["actor/grad_norm"] > 0
    assert_close(found, *learn(HERE, [(recipe, [KL], make_groups(UNEVEN))]))


@pytest.mark.parametrize("way", WAYS)
def test_so_is_the_update_in_each_way_of_training(trainer, tmp_path, way):
    recipe = tied(tmp_path)
    (found,) = on_one_rank(learn, [(recipe, [trainer, *WAYS[way]], make_groups(UNEVEN))])
    assert_close(found, *learn(HERE, [(recipe, WAYS[way], make_groups(UNEVEN))]))


@pytest.mark.slow
def test_so_is_the_update_on_two_ranks(trainer, tmp_path):
    recipe, layouts = tied(tmp_path), [[KL, "cluster.shards=1"], [KL, "cluster.sequence_parallel=2"]]
    mixture = tiny.make_recipe(tmp_path / "mixture", tiny.make_model("qwen3_moe", **FAMILIES["qwen3_moe"]))
    cases = [*((recipe, wishes) for wishes in [*WAYS.values(), *layouts]), (mixture, [KL])]
    small = "system.micro_batch_tokens=40"
    assert_as_one_process(2, [(each, [trainer, small, *wishes], make_groups(UNEVEN)) for each, wishes in cases])


def test_in_bf16_it_computes_with_a_rounded_copy_of_exact_weights(trainer, tmp_path):
    wishes = ["system.dtype=bfloat16", "optimizer.lr=1e-6"]
    recipe, groups = tied(tmp_path), make_groups(UNEVEN)
    ((_, found),) = on_one_rank(learn, [(recipe, [trainer, *wishes], groups)])
    ((_, expected),) = learn(HERE, [(recipe, wishes, groups)])
    for name in (name for name in expected if name.startswith("actor master")):
        torch.testing.assert_close(found[name], expected[name], rtol=0, atol=3e-6)
        assert torch.equal(found[name].bfloat16(), found[name.replace("actor master", "working")])


def score_and_export(place, recipe, overrides, folder):
    models = build(place, recipe, overrides)
    take_step(models, make_groups(UNEVEN))
    models.policy.export(folder)
    return models.policy.annotate(make_groups(UNEVEN))


def test_transformers_gives_the_trained_models_log_probabilities(trainer, tmp_path):
    groups = on_one_rank(score_and_export, tied(tmp_path), [trainer, "optimizer.lr=0.1"], tmp_path / "out")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    for group in groups:
        for sample, found in zip(group.samples, group.columns[Column.OLD_LOGPROB], strict=True):
            expected = tiny.library_logprobs(model, sample.prompt.ids, sample.response_ids)
            torch.testing.assert_close(found[: len(expected)], expected, rtol=0, atol=1e-4)


def test_a_checkpoint_passes_to_and_from_one_process(trainer, tmp_path):
    recipe, ours, theirs = tied(tmp_path), tmp_path / "ours", tmp_path / "theirs"
    expected = save_and_go_on(HERE, recipe, [], ours)
    on_one_rank(save_and_go_on, recipe, [trainer], theirs)
    assert_close(load_and_go_on(HERE, recipe, [], theirs), expected)
    assert_close(on_one_rank(load_and_go_on, recipe, [trainer], ours), expected)


@pytest.mark.slow
def test_a_diffusion_update_on_two_ranks_is_that_of_the_whole_model(trainer, tmp_path_factory):
    cases = {name: (*diffusion.CASES[name], trainer) for name in ("flow_grpo", "grpo_guard", "nft")}
    alone = diffusion.steps_alone(cases, tmp_path_factory)
    together = diffusion.on_several(2, {name: job for name, (job, _) in alone.items()}, tmp_path_factory.mktemp("two"))
    for name, (_, outcomes) in together.items():
        for found in outcomes:
            expected = alone[name][1]
            assert found.metrics["actor/grad_norm"] == pytest.approx(expected.metrics["actor/grad_norm"], rel=1e-3)
            torch.testing.assert_close(found.weights, expected.weights, **diffusion.tolerance(name))


def rewards_of(recipe, *overrides):
    recipe["reward"]["function"] = recipe["reward"]["function"].replace(":varied", ":share_of_digits")
    run = covey.train(recipe, ["train.steps=20", "optimizer.lr=0.01", "sampling.n=8", *overrides])
    steps = tiny.read_metrics(run).values()
    assert max(data["rollout_corr/k3_kl"] for data in steps) < 1e-6
    return [data["critic/score/mean"] for data in steps]


def assert_rises(rewards):
    assert statistics.mean(rewards[-3:]) > statistics.mean(rewards[:3]) + 0.4


@pytest.mark.slow
def test_grpos_reward_rises_as_in_one_process(trainer, recipe, tmp_path):
    rewards = rewards_of(recipe, trainer, "cluster.shards=1")
    assert_rises(rewards)
    assert rewards == rewards_of(recipe, f"run.dir={tmp_path / 'whole'}")


@pytest.mark.slow
@pytest.mark.usefixtures("ray_cluster")
def test_grpos_reward_rises_on_workers(trainer, recipe):
    assert_rises(rewards_of(recipe, trainer, "cluster.devices=2", "algorithm.kl_coef=0.001"))
