"""Whole text runs on real Ray and gloo, against the same run in one process."""

import contextlib
import math
from pathlib import Path

import pytest
import safetensors.torch
import torch
from transformers import AutoModelForCausalLM

import covey
import tiny
from clusters import ray_cluster  # noqa: F401
from covey import assemble
from covey.cluster.models import check_shared
from covey.cluster.workers import Workers
from covey.export import export
from covey.recipe import load_recipe
from covey.recipe.cluster import ClusterSettings
from covey.run.storage import Checkpoint
from covey.training.lora import PREFIX

pytestmark = pytest.mark.usefixtures("ray_cluster")

# AdamW would turn the rounding in a gradient of about 0 into a whole step.
COMMON = ["optimizer.eps=1e-3", "critic_optimizer.eps=1e-3", "checkpoint.every=1", "train.prompts_per_update=2"]
GRPO = [*COMMON, "algorithm.kl_coef=0.1"]
PPO = [*COMMON, "algorithm.advantage=gae", "kl_penalty.coef=0.1", "critic_optimizer.lr=1e-3"]


@pytest.fixture
def recipe(tmp_path):
    recipe = tiny.make_recipe(tmp_path, tiny.make_model("qwen2"))
    recipe["data"]["val_files"] = tiny.write_rows(tmp_path / "val.jsonl", list("vwxyz"))
    return recipe


def train(recipe, folder, *overrides):
    return covey.train(recipe, [f"run.dir={folder}", *overrides])


def dumps(run):
    return {path.relative_to(run): tiny.read_lines(path) for path in sorted(run.glob("*/*.jsonl"))}


def results(run):
    steps, timings = tiny.read_metrics(run).items(), ("timing", "perf/")
    return {(step, name): v for step, values in steps for name, v in values.items() if not name.startswith(timings)}


def assert_same_run(ours, theirs, last_step=2):
    assert dumps(ours) == dumps(theirs)
    assert results(ours) == pytest.approx(results(theirs), rel=1e-3, abs=2e-5)
    assert all(map(math.isfinite, results(ours).values()))
    found, expected = (Checkpoint.open(run / f"global_step_{last_step}") for run in (ours, theirs))
    for role, state in expected.roles.items():
        assert found.roles[role]["origin"] == state["origin"]
        assert found.roles[role]["values"] == pytest.approx(state["values"])
    for role in {"actor", "critic"} & expected.roles.keys():
        for part in ("model", "optimizer"):
            torch.testing.assert_close(found.read(role, part), expected.read(role, part), rtol=1e-3, atol=2e-6)


def test_grpo_on_two_ranks(recipe, tmp_path, capsys):
    """With pitfalls N8 and N10: two samplers, micro-batches that do not divide, and five validation rows."""
    expected = train(recipe, tmp_path / "one", *GRPO)
    capsys.readouterr()
    run = train(recipe, tmp_path / "two", *GRPO, "cluster.devices=2", "system.micro_batch_tokens=50")
    assert_same_run(run, expected)
    output = capsys.readouterr().out
    assert "prompts per step 4, samples per step 16, updates per step 2, total steps 2" in output
    assert output.count("The policy's pool has 2 ranks") == 1

    assert [line["gts"] for line in tiny.read_lines(run / "validation" / "2.jsonl")] == list("01234")
    responses = [
        tuple(line["response_ids"]) for step in "12" for line in tiny.read_lines(run / f"samples/{step}.jsonl")
    ]
    long = [ids for ids in responses if len(ids) > 2]
    assert len(set(long)) == len(long) > 20
    metrics = tiny.read_metrics(run)[2]
    assert metrics["timing_s/update_weights"] > 0
    model_bytes = sum(
        weight.nbytes for weight in Checkpoint.open(run / "global_step_2").read("actor", "model").values()
    )
    assert 0 < metrics["perf/update_weights_extra_memory_gb"] * 2**30 < model_bytes / 3

    export(run, tmp_path / "exported")
    for folder in (run / "model", tmp_path / "exported"):
        found, wanted = (
            AutoModelForCausalLM.from_pretrained(path).state_dict() for path in (folder, expected / "model")
        )
        torch.testing.assert_close(found, wanted, rtol=1e-3, atol=2e-6)


def test_ppo_with_split_sequences_and_sampler_resumes_from_one_process_and_back(recipe, tmp_path):
    overrides = [*PPO, "train.steps=4", "validation.before_training=false", "validation.after_training=false"]
    expected = train(recipe, tmp_path / "one", *overrides)
    train(recipe, tmp_path / "mixed", *overrides, "train.steps=1")
    split = ["cluster.devices=2", "cluster.tensor_parallel=2", "cluster.sequence_parallel=2"]
    train(recipe, tmp_path / "mixed", *overrides, "train.steps=3", *split)
    assert_same_run(train(recipe, tmp_path / "mixed", *overrides), expected, last_step=4)


def test_each_role_in_a_pool_of_its_own(recipe, tmp_path):
    overrides = [*PPO, "lora.rank=4", "optimizer.lr=1e-2"]
    pools = ["cluster.pools={sampler: 1, critic: 1, reference: 1}"]
    assert_same_run(train(recipe, tmp_path / "pools", *overrides, *pools), train(recipe, tmp_path / "one", *overrides))


def test_the_sharded_code_runs_on_one_device_with_no_ray(recipe, tmp_path, monkeypatch):
    monkeypatch.delattr(Workers, "start")
    assert_same_run(
        train(recipe, tmp_path / "sharded", *PPO, "cluster.shards=1"), train(recipe, tmp_path / "one", *PPO)
    )
    assert not torch.distributed.is_initialized()


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        "cluster.devices=2",
        "cluster.devices=4",
        "cluster.devices=4 cluster.shards=2 cluster.tensor_parallel=2 cluster.sequence_parallel=2",
        "cluster.devices=2 cluster.pools={sampler:2,critic:2} cluster.tensor_parallel=2",
        "cluster.devices=2 system.path=plain system.offload_optimizer=true system.offload_reference=true",
    ],
)
def test_ppo_in_larger_layouts(recipe, tmp_path, layout):
    wishes = [wish.replace(":", ": ") for wish in layout.split()]
    assert_same_run(train(recipe, tmp_path / "many", *PPO, *wishes), train(recipe, tmp_path / "one", *PPO))


@pytest.mark.slow
def test_n8_on_two_ranks_a_seed_repeats_exactly_and_another_differs(recipe, tmp_path):
    first, again, other = (
        train(recipe, tmp_path / name, *GRPO, "cluster.devices=2", f"seed={seed}")
        for name, seed in (("first", 1), ("again", 1), ("other", 2))
    )
    assert (results(first), dumps(first)) == (results(again), dumps(again))
    assert dumps(first)[Path("samples/1.jsonl")] != dumps(other)[Path("samples/1.jsonl")]


def test_n10_too_few_rows_stop_the_run_before_any_worker_starts(recipe, monkeypatch):
    monkeypatch.delattr(Workers, "start")
    with pytest.raises(covey.UserError, match="is 9, but there are only 8 training rows"):
        covey.train(recipe, ["cluster.devices=2", "train.prompts_per_step=9"])


@pytest.mark.parametrize(
    ("wishes", "message"),
    [
        ("cluster.devices=3 cluster.sequence_parallel=3", r"\(3\) must divide this model's 4 attention heads"),
        ("algorithm.advantage=gae critic.path={critic}", r"\(4\) must divide this critic's 6 attention heads"),
        ("system.path=plain", "system.path=plain cannot split sequences"),
    ],
)
def test_a_split_that_cannot_work_stops_the_run_before_any_worker_starts(
    recipe, tmp_path, monkeypatch, wishes, message
):
    monkeypatch.delattr(Workers, "start")
    critic = tiny.save_checkpoint(tmp_path / "critic", tiny.make_model("qwen2", num_attention_heads=6))["path"]
    tiny.make_tokenizer().save_pretrained(critic)
    with pytest.raises(covey.UserError, match=message):
        covey.train(recipe, ["cluster.devices=4", "cluster.sequence_parallel=4", *wishes.format(critic=critic).split()])


@pytest.mark.slow
def test_a_save_that_fails_leaves_the_workers_able_to_save(recipe, tmp_path):
    settings = load_recipe(recipe, ["cluster.devices=2", "lora.rank=2"])
    (tmp_path / "file").touch()
    with assemble.prepare(settings) as preparation, assemble.running(preparation) as roles:
        with pytest.raises(OSError, match=r"Not a directory.*rank 0"):
            roles.policy.save(tmp_path / "file" / "actor")
        roles.policy.export(tmp_path / "adapter")
        weights = dict(roles.policy.weights().tensors)
    stored = safetensors.torch.load_file(tmp_path / "adapter" / "adapter_model.safetensors")
    torch.testing.assert_close({PREFIX + name.replace(".default", ""): t for name, t in weights.items()}, stored)


def test_c3_a_run_folder_that_workers_do_not_share_is_reported(tmp_path):
    if not (own := Path("/proc/self/cwd")).exists():
        pytest.skip("needs Linux")
    with Workers.start(ClusterSettings(devices=2), "cpu") as workers, contextlib.chdir(tmp_path):
        check_shared(workers, tmp_path)
        # The same path, which is another folder for each process.
        with pytest.raises(covey.UserError, match="is not shared with"):
            check_shared(workers, own)
    assert not list(tmp_path.iterdir())
