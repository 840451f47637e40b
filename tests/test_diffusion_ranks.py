"""Sharded diffusion learners against one process: on gloo ranks with the same groups, and in whole runs on Ray."""

import asyncio
import itertools
import warnings
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import diffusers
import numpy as np
import PIL.Image
import psutil
import pytest
import safetensors.torch
import torch
from torch.distributed.tensor import DTensor

import covey
import tiny
import tiny_pipelines
from clusters import ray_cluster  # noqa: F401
from covey import assemble
from covey.assemble.diffusion import roles, sharded
from covey.assemble.diffusion.spec import Spec, switches
from covey.data.order import Sizes
from covey.diffusion.advantages import Advantages
from covey.diffusion.source import Source
from covey.ranks import Place
from covey.recipe import Recipe, load_recipe
from covey.run import storage
from covey.run.summaries import STALENESS
from covey.types import Column, Score
from gloo import on_ranks

# AdamW would turn the rounding in a gradient of about 0 into a whole step.
COMMON = ["optimizer.lr=1e-2", "optimizer.eps=1e-3", "sampling.n=3", "train.prompts_per_step=3"]
LORA = ["lora.rank=3"]
KL, IN_PAIRS = "algorithm.kl_coef=0.1", "system.micro_batch_images=2"
CASES = {
    "flow_grpo": ("qwen_image", *LORA, "lora.targets=[to_q, add_v_proj]", KL, "system.attention=_native_math"),
    "grpo_guard": ("sd3", "diffusion.method=grpo_guard", IN_PAIRS, "system.recompute=true", "denoising.window=1"),
    "nft": ("qwen_image", "diffusion.method=nft", KL, "nft.decay=0.5", "nft.timestep_share=0.3", IN_PAIRS),
    "dpo": ("sd3", *LORA, "diffusion.method=dpo", "diffusion.dpo_beta=10"),
    "flow_dppo": (
        *("wan", "diffusion.method=flow_dppo", "denoising.window=1", "denoising.frames=1"),
        *("system.dtype=bfloat16", "system.recompute=true", "system.offload_optimizer=true"),
    ),
}
RARER_CASES = {
    "tables": ("qwen_image", *LORA, "lora.targets=[to_q, to_v]", KL, "system.dtype=bfloat16", "system.recompute=true"),
    "mixed_adapter": (
        "wan",
        *LORA,
        KL,
        "system.dtype=bfloat16",
        "denoising.window=1",
        "system.attention=[nonesuch, native]",
    ),
    "copies": ("sd3", *LORA, "diffusion.method=nft", "nft.timestep_share=0.3", "cluster.shards=1"),
    "idle_ranks": ("qwen_image", "diffusion.method=dpo", "diffusion.dpo_beta=10", "system.offload_optimizer=true"),
}


class Job(NamedTuple):
    recipe: Recipe
    sizes: Sizes
    groups: list
    folder: Path
    checkpoint: Path | None = None  # to start from


class Outcome(NamedTuple):
    columns: list  # that the reference and the old pass gave
    metrics: dict
    weights: dict  # that the sampler is sent
    latents: torch.Tensor  # that it draws with them


def draw(sampler, draws):
    async def all_of_them():
        return await asyncio.gather(*map(sampler.sample, draws))

    return asyncio.run(all_of_them())


def one_step(models, job):
    """Two updates, so that the second would show weights that had been left gathered."""
    policy, groups = models.policy, job.groups
    if job.checkpoint:
        policy.load(job.checkpoint / "actor")
        policy.restore(storage.Checkpoint.open(job.checkpoint).roles["actor"]["values"])
    step = policy.weights().version + 1
    groups = models.reference.annotate(groups) if models.reference else groups
    columns = [group.columns for group in policy.annotate(groups)]
    metrics = policy.update([groups[:2], groups[1:]], step)
    policy.save(job.folder / "checkpoint" / "actor")
    policy.export(job.folder / "exported")
    models.sampler.load(policy.weights())
    return Outcome(
        columns,
        {name: stat.value for name, stat in metrics.items() if not name.startswith(("timing", "perf/m"))},
        {name: weight.detach().clone() for name, weight in policy.weights().tensors},
        draw(models.sampler, [replace(groups[0].draw, n=1)])[0].samples[0].latents,
    )


def seal(job, state):
    storage.seal(job.folder / "checkpoint", 1, job.recipe.model_dump(mode="json"), {"actor": state})


def sharded_steps(place, jobs):
    warnings.filterwarnings("error", "FSDP2")
    outcomes = {}
    for name, job in jobs.items():
        with switches():
            models = sharded.build_models(Spec.read(job.recipe, job.sizes), place)
            outcomes[name] = one_step(models, job)
        place.ranks.gather("saved")
        if place.ranks.index == 0:
            seal(job, models.policy.state())
        if models.reference:
            assert_at_rest(models.reference._replay.denoiser, beside=models.policy.objective._replay.denoiser)
    return outcomes


def assert_at_rest(reference, beside):
    for denoiser in (reference, beside):
        assert all(isinstance(weight, DTensor) for weight in denoiser.transformer.parameters())
    assert not reference.transformer._get_fsdp_state()._comm_ctx.post_forward_order
    ours, theirs = (denoiser.transformer.proj_out.weight.to_local() for denoiser in (reference, beside))
    assert ours.data_ptr() == theirs.data_ptr() or reference.team.ranks.index == 2  # FSDP2 pads a short shard


def alone(job):
    with switches():
        return roles.build_models(Spec.read(job.recipe, job.sizes), Place(torch.device("cpu")))


def uneven_groups(sampler, draws):
    """Qwen-Image guides only the rows that have a negative prompt. The last group has lost an image."""
    draws[1] = replace(draws[1], row=replace(draws[1].row, others={}))
    groups = [replace(group, scores=[*map(Score, (0, 3, 1))]) for group in draw(sampler, draws)]
    return Advantages(normalize=True, global_std=False).annotate([*groups[:2], groups[2].select([0, 2])])


def steps_alone(cases, tmp_path_factory):
    """By case, the job and its outcome."""
    found, settings = {}, {}
    for name, (family, *overrides) in cases.items():
        if family not in settings:
            settings[family] = tiny_pipelines.make_recipe(tmp_path_factory.mktemp(family), family)
        recipe = load_recipe(settings[family], [*COMMON, *overrides])
        with assemble.prepare(recipe, tiny_pipelines.brightness) as preparation:
            models = roles.build_models(preparation, Place(torch.device("cpu")))
            groups = uneven_groups(models.sampler, preparation.plan.draws(1))
            job = Job(recipe, preparation.sizes, groups, tmp_path_factory.mktemp(name))
            found[name] = job, one_step(models, job)
            seal(job, models.policy.state())
    return found


@pytest.fixture(scope="module")
def in_one_process(tmp_path_factory):
    return steps_alone(CASES, tmp_path_factory)


def on_several(count, jobs, folder):
    jobs = {name: job._replace(folder=folder / name) for name, job in jobs.items()}
    outcomes = on_ranks(count, sharded_steps, jobs, timeout=600)
    return {name: (job, [each[name] for each in outcomes]) for name, job in jobs.items()}


@pytest.fixture(scope="module")
def on_two_ranks(in_one_process, tmp_path_factory):
    """By case, the job and each rank's outcome."""
    return on_several(2, {name: job for name, (job, _) in in_one_process.items()}, tmp_path_factory.mktemp("two"))


def tolerance(name):
    is_rounded = "system.dtype=bfloat16" in (CASES | RARER_CASES)[name]
    return {"rtol": 2e-2, "atol": 2e-3} if is_rounded else {"rtol": 1e-3, "atol": 2e-5}


def assert_same_outcome(outcomes, expected, name):
    first, close = outcomes[0], tolerance(name)
    for other in outcomes[1:]:
        assert other.metrics == first.metrics
        torch.testing.assert_close(other._replace(metrics={}), first._replace(metrics={}), rtol=0, atol=0)
    assert first.metrics == pytest.approx(expected.metrics, rel=close["rtol"], abs=close["atol"])
    torch.testing.assert_close(first.weights, expected.weights, **close)
    torch.testing.assert_close(first.latents, expected.latents, rtol=0, atol=50 * close["atol"])


@pytest.mark.parametrize("name", CASES)
def test_two_ranks_take_one_processs_step(in_one_process, on_two_ranks, name):
    (_, expected), (_, outcomes) = in_one_process[name], on_two_ranks[name]
    assert expected.metrics["actor/grad_norm"] > 1e-4
    assert_same_outcome(outcomes, expected, name)
    torch.testing.assert_close(outcomes[0].columns, expected.columns, rtol=0, atol=0)
    if Column.OLD_MEAN in (whole := outcomes[0].columns[0]):
        assert torch.equal(whole[Column.OLD_MEAN], whole[Column.SAMPLER_MEAN])


@pytest.mark.parametrize("name", CASES)
def test_two_ranks_save_and_export_the_same(in_one_process, on_two_ranks, name):
    folders = on_two_ranks[name][0].folder, in_one_process[name][0].folder
    found, expected = (storage.Checkpoint.open(folder / "checkpoint") for folder in folders)
    assert found.roles["actor"]["origin"] == expected.roles["actor"]["origin"]
    for part in ("model", "optimizer", *["old_policy"] * (name == "nft")):
        torch.testing.assert_close(found.read("actor", part), expected.read("actor", part), **tolerance(name))

    ours, theirs = ({p.relative_to(f): p for p in (f / "exported").rglob("*.*")} for f in folders)
    assert ours.keys() == theirs.keys()
    for file, path in ours.items():
        if file.suffix == ".safetensors":
            torch.testing.assert_close(*map(safetensors.torch.load_file, (path, theirs[file])), **tolerance(name))
        else:
            assert path.read_bytes() == theirs[file].read_bytes()


def test_a_checkpoint_of_two_ranks_goes_on_with_three_or_one(on_two_ranks, tmp_path):
    job = on_two_ranks["nft"][0]
    job = job._replace(folder=tmp_path / "one", checkpoint=job.folder / "checkpoint")
    expected = one_step(alone(job), job)
    assert expected.metrics["actor/loss"] != pytest.approx(on_two_ranks["nft"][1][0].metrics["actor/loss"], rel=1e-3)
    assert_same_outcome(on_several(3, {"nft": job}, tmp_path)["nft"][1], expected, "nft")


@pytest.mark.slow
@pytest.mark.parametrize("name", RARER_CASES)
def test_three_ranks_take_one_processs_step(tmp_path_factory, tmp_path, name):
    job, expected = steps_alone({name: RARER_CASES[name]}, tmp_path_factory)[name]
    outcomes = on_several(3, {name: job}, tmp_path)[name][1]
    assert_same_outcome(outcomes, expected, name)
    torch.testing.assert_close(outcomes[0].columns, expected.columns, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_mapped_transformer_is_a_view_of_its_files(tmp_path, dtype):
    tiny_pipelines.wan().save_pretrained(tmp_path)
    stored = diffusers.WanTransformer3DModel.from_pretrained(tmp_path / "transformer", dtype=dtype)
    stored.save_pretrained(tmp_path / "resaved", max_shard_size="20KB")
    (tmp_path / "transformer").rename(tmp_path / "first")
    (tmp_path / "resaved").rename(tmp_path / "transformer")
    model = Source(str(tmp_path)).map_model("transformer")
    maps = [one for one in psutil.Process().memory_maps(grouped=False) if str(tmp_path / "transformer") in one.path]
    spans = [range(*(int(end, 16) for end in one.addr.split("-"))) for one in maps]
    assert model.dtype == dtype
    assert all(any(weight.data_ptr() in span for span in spans) for weight in model.parameters())


@pytest.fixture
def recipe(tmp_path):
    """Four images of one prompt in each mini-batch, and the same prompt in every step."""
    recipe = tiny_pipelines.make_recipe(tmp_path)
    prompts = tiny_pipelines.write_prompts(tmp_path / "same.jsonl", tiny_pipelines.PROMPTS[:1] * 2)
    recipe["data"] |= {"train_files": prompts, "val_files": prompts}
    return recipe | {"optimizer": {"lr": 1e-3, "eps": 1e-3}, "checkpoint": {"every": 2}}


def train(recipe, folder, *overrides):
    return covey.train(recipe, [f"run.dir={folder}", KL, IN_PAIRS, *overrides], reward=tiny_pipelines.brightness)


def pictures(folder):
    paths = sorted(folder.rglob("*.jpg"))
    return {str(path.relative_to(folder)): torch.tensor(np.array(PIL.Image.open(path))).float() for path in paths}


def results(run):
    steps, timings = tiny.read_metrics(run).items(), ("timing", "perf/")
    return {(step, name): v for step, values in steps for name, v in values.items() if not name.startswith(timings)}


def assert_same_run(ours, theirs):
    found, expected = pictures(ours), pictures(theirs)
    assert found.keys() == expected.keys()
    assert all((found[name] - expected[name]).abs().mean() < 0.5 for name in found)
    assert results(ours) == pytest.approx(results(theirs), rel=1e-2, abs=1e-4)
    found, expected = (storage.Checkpoint.open(run / "global_step_2").read("actor", "model") for run in (ours, theirs))
    torch.testing.assert_close(found, expected, rtol=0, atol=2e-5)
    assert not any(values.get("perf/replayed_images") for values in tiny.read_metrics(ours).values())


@pytest.mark.usefixtures("ray_cluster")
def test_f4_a_run_on_two_devices_is_the_run_on_one(recipe, tmp_path):
    run = train(recipe, tmp_path / "two", "cluster.devices=2")
    assert_same_run(run, train(recipe, tmp_path / "one"))
    drawn = pictures(run / "samples").values()
    assert len(drawn) == 16
    assert all((a - b).abs().mean() > 5 for a, b in itertools.combinations(drawn, 2))
    validated = pictures(run / "validation").values()  # by both workers, before training and after
    assert len(validated) == 4
    assert all((a - b).abs().mean() < 5 for a, b in itertools.combinations(validated, 2))


@pytest.mark.slow
@pytest.mark.usefixtures("ray_cluster")
@pytest.mark.parametrize(
    "overrides", [["cluster.pools.reference=1"], [*LORA, "diffusion.method=nft", "nft.decay=0.5"]], ids=["grpo", "nft"]
)
def test_a_run_with_pools_is_the_run_on_one_device(recipe, tmp_path, overrides):
    run = train(recipe, tmp_path / "pools", "cluster.devices=2", "cluster.pools.sampler=1", *overrides)
    assert_same_run(run, train(recipe, tmp_path / "one", *(each for each in overrides if "cluster" not in each)))


@pytest.mark.slow
@pytest.mark.usefixtures("ray_cluster")
@pytest.mark.parametrize("where", ["cluster.pools.sampler=1", "cluster.devices=2"])
def test_a_run_with_lag_trains_on_older_images(recipe, tmp_path, where):
    metrics = tiny.read_metrics(train(recipe, tmp_path / "run", where, "train.max_lag=1", "train.steps=4"))
    lags = [metrics[step][f"{STALENESS}/max"] for step in range(1, 5)]
    assert (lags[0], max(lags)) == (0, 1)
    assert all(metrics[step]["actor/grad_norm"] > 0 for step in range(1, 5))
