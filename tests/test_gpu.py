"""The whole loop on a CUDA device: bf16, compiled layers, graphs and Triton kernels."""

import copy
import re
import statistics

import pytest
import torch
import torch.distributed as dist
from diffusers.models.transformers.transformer_wan import WanTransformerBlock

import covey
import fake_devices
import tiny
import tiny_pipelines
from covey import devices
from covey.cluster.alone import as_only_rank
from covey.devices import Feature
from covey.ranks import PATIENCE
from covey.text.engine.runner import Runner
from covey.text.parity import fast_path_obstacle, vocabulary_of
from covey.training import trials
from covey.training.layers import compile_layers

pytestmark = pytest.mark.gpu

SMALL = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "initializer_range": 0.05}
ON_GPU = ["system.device=cuda", "sampling.n=8", "algorithm.kl_coef=0.001", "train.prompts_per_update=2"]


def train(tmp_path, model, *overrides):
    recipe = tiny.make_recipe(tmp_path, model.to(torch.bfloat16))
    recipe["reward"]["function"] = recipe["reward"]["function"].replace(":varied", ":share_of_digits")
    return list(tiny.read_metrics(covey.train(recipe, [*ON_GPU, *overrides])).values())


def assert_learns(steps):
    rewards = [step["critic/score/mean"] for step in steps]
    assert statistics.mean(rewards[-3:]) > statistics.mean(rewards[:3]) + 0.4
    assert max(step["rollout_corr/k3_kl"] for step in steps) < 3e-3


@pytest.mark.parametrize(("family", "recompute"), [("qwen2", False), ("gemma2", True)])
def test_reward_rises_on_the_compiled_bf16_path(tmp_path, capsys, family, recompute):
    torch.compiler.reset()
    compiled_before = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    model = tiny.make_model(family, **SMALL)

    assert_learns(train(tmp_path, model, "train.steps=25", f"system.recompute={recompute}"))

    output = capsys.readouterr().out
    assert "in bfloat16, on the fast path" in output
    assert "Warning" not in output
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > compiled_before + 1  # the start-up trial is one


@pytest.mark.parametrize(
    ("feature", "said"),
    [
        (Feature.TRITON, "Triton does not work"),
        (Feature.COMPILATION, "torch.compile does not work"),
        (Feature.GRAPHS, "Graphs do not work"),
    ],
    ids=["triton", "compilation", "graphs"],
)
def test_v2_reward_rises_when_a_feature_fails(tmp_path, monkeypatch, capsys, feature, said):
    fake_devices.BREAKERS[feature](monkeypatch)
    assert_learns_with_one_warning(tmp_path, capsys, said)


def test_v2_reward_rises_when_a_graph_fails_while_it_is_recorded(tmp_path, monkeypatch, capsys):
    draw = Runner._draw

    def draw_and_spoil(*arguments):
        if torch.cuda.is_current_stream_capturing():
            torch.cuda.current_stream().synchronize()
        return draw(*arguments)

    monkeypatch.setattr(Runner, "_draw", draw_and_spoil)
    assert_learns_with_one_warning(tmp_path, capsys, "Decoding runs without graphs, because recording one failed")
    devices.reclaim_memory(torch.device("cuda", 0))


def assert_learns_with_one_warning(tmp_path, capsys, said):
    assert_learns(train(tmp_path, tiny.make_model("qwen2", **SMALL), "train.steps=25"))
    output = capsys.readouterr().out
    assert "in bfloat16, on the fast path" in output
    (warning,) = re.findall("Warning: (?!There is no learning signal)(.*)", output)
    assert warning.startswith(said)


def test_v2_every_trial_passes():
    assert trials.run(torch.device("cuda", 0)) == {}


@pytest.mark.parametrize("recompute", [False, True])
def test_reward_rises_on_the_plain_path(tmp_path, recompute):
    model = tiny.make_model("qwen3", **SMALL)
    assert_learns(train(tmp_path, model, "train.steps=25", "system.path=plain", f"system.recompute={recompute}"))


def test_reward_rises_for_a_mixture_of_experts(tmp_path):
    model = tiny.make_model("qwen3_moe", **SMALL, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=128)
    assert_learns(train(tmp_path, model, "train.steps=25", "system.path=fast"))


PPO = ["algorithm.advantage=gae", "critic_optimizer.lr=1e-3", "algorithm.kl_coef=0", "kl_penalty.coef=0.001"]


@pytest.mark.parametrize("overrides", [PPO, ["lora.rank=8", "optimizer.lr=0.005"]], ids=["ppo", "lora"])
def test_reward_rises_on_the_compiled_path_across_a_resume(tmp_path, capsys, overrides):
    torch.compiler.reset()
    for steps in (20, 40):
        metrics = train(
            tmp_path, tiny.make_model("qwen2", **SMALL), *overrides, f"train.steps={steps}", "checkpoint.every=5"
        )
    assert_learns(metrics)
    assert metrics[20]["critic/score/mean"] > metrics[0]["critic/score/mean"] + 0.1
    output = capsys.readouterr().out
    assert "on the fast path" in output
    # The signal ends only because every response has reached the top score.
    assert re.findall("Warning: (?!There is no learning signal)(.{27})", output) == ["These settings have changed"]


def test_a_checkpoint_from_the_gpu_resumes_on_the_cpu(tmp_path):
    model = tiny.make_model("qwen3", **SMALL)
    train(tmp_path, model, *PPO, "checkpoint.every=2", "system.compile=false")
    assert len(train(tmp_path, model, *PPO, "system.device=cpu", "train.steps=3")) == 3


def test_compiled_bf16_gradients_of_the_critic_are_close_to_the_plain_fp32_ones(tmp_path):
    recipe = tiny.make_recipe(tmp_path, tiny.make_model("qwen3", **SMALL).to(torch.bfloat16))
    moments, groups = [], None
    for overrides in (["system.device=cuda"], ["system.device=cpu", "system.path=plain"]):
        with tiny.assembled(recipe, "algorithm.advantage=gae", *overrides) as parts:
            groups = groups or parts.groups()
            parts.roles.critic.update([groups], step=1)
            moments.append(
                torch.cat([state.exp_avg.cpu().flatten() for state in parts.roles.critic.optimizer.state.values()])
            )
    assert (moments[0] - moments[1]).norm() < 0.05 * moments[1].norm()


def test_n2_at_a_rate_of_zero_nothing_is_clipped_in_bf16(tmp_path):
    for step in train(tmp_path, tiny.make_model("qwen3", **SMALL), "optimizer.lr=0"):
        assert step["actor/pg_clipfrac"] == 0
        assert abs(step["actor/ppo_kl"]) < 2e-3
        assert step["actor/kl_loss"] < 2e-4


def test_compiled_bf16_gradients_are_close_to_the_plain_fp32_ones(tmp_path):
    recipe = tiny.make_recipe(tmp_path, tiny.make_model("qwen3", **SMALL).to(torch.bfloat16))
    moments, groups = [], None
    for overrides in (["system.device=cuda"], ["system.device=cpu", "system.path=plain"]):
        with tiny.assembled(recipe, *overrides) as parts:
            groups = groups or parts.groups()
            parts.roles.policy.update([groups], step=1)
            moments.append({name: state.exp_avg.cpu() for name, state in parts.roles.policy.optimizer.state.items()})
    for name, expected in moments[1].items():
        assert (moments[0][name] - expected).norm() < 0.05 * expected.norm(), name


def test_a_wide_compiled_block_has_the_right_gradients_in_one_version_for_any_length():
    """The compiler fuses more from 4,096 tokens and 5 million values, which no tiny model reaches."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        block = WanTransformerBlock(dim=1024, ffn_dim=256, num_heads=8, cross_attn_norm=True)
        images, text, time = (torch.randn(1, length, 1024, requires_grad=True) for length in (6145, 19, 6))
    compiled, versions = copy.deepcopy(block), set()
    compile_layers([compiled])

    def gradients(module, length):
        output = module(images[:, :length].clone(memory_format=torch.contiguous_format), text, time, None)
        return torch.autograd.grad(output.square().mean(), list(module.parameters()))

    for length in (6145, 1001):
        found, expected = gradients(compiled, length), gradients(block, length)
        for (name, _), one, other in zip(block.named_parameters(), found, expected, strict=True):
            assert (one - other).norm() < 1e-2 * other.norm(), name
        versions.add(torch._dynamo.utils.counters["stats"]["unique_graphs"])
    assert len(versions) == 1


def test_tf32_does_not_push_a_model_off_the_fast_path(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    model = tiny.make_model("llama", **{**SMALL, "initializer_range": 0.2}).cuda()
    assert fast_path_obstacle(model, vocabulary_of(model.config, len(tiny.WORDS)), 100) is None
    assert torch.backends.cuda.matmul.allow_tf32


@pytest.mark.parametrize(
    "overrides",
    [
        ["algorithm.advantage=gae"],
        ["system.offload_optimizer=true", "system.offload_reference=true", "system.recompute=true"],
    ],
)
def test_one_rank_of_nccl_takes_the_unsharded_step(tmp_path, capsys, overrides):
    whole, sharded = (
        train(tmp_path / name, tiny.make_model("qwen2", **SMALL), "train.steps=3", *overrides, *more)
        for name, more in (("whole", []), ("sharded", ["cluster.shards=1"]))
    )
    assert "1 rank, with FSDP2" in capsys.readouterr().out
    assert sharded[0]["critic/score/mean"] == whole[0]["critic/score/mean"]
    assert sharded[0]["actor/grad_norm"] == pytest.approx(whole[0]["actor/grad_norm"], rel=0.05)
    assert max(step["rollout_corr/k3_kl"] for step in sharded) < 3e-3  # so the sampler has each step's weights


def test_one_rank_of_nccl_replays_a_guided_image_exactly(tmp_path, capsys):
    overrides = ["system.device=cuda", "cluster.shards=1", "lora.rank=4", "optimizer.lr=0", "diffusion.clip=1e-5"]
    for step in tiny.read_metrics(covey.train(tiny_pipelines.make_recipe(tmp_path), overrides)).values():
        assert step["actor/pg_clipfrac"] == 0
        assert step["actor/grad_norm"] > 0
    assert "1 rank, with FSDP2" in capsys.readouterr().out


def test_nccl_runs_each_collective_that_several_ranks_use():
    """With one rank, covey and FSDP2 leave them all out."""
    device = torch.device("cuda", 0)
    values = torch.arange(4.0, device=device)
    with as_only_rank(device) as place:
        group = place.ranks.runs(1).group
        for collective in (dist.all_gather_into_tensor, dist.reduce_scatter_tensor, dist.all_to_all_single):
            collective(received := torch.zeros_like(values), values, group=group)
            assert received.tolist() == [0, 1, 2, 3]

        total = torch.zeros_like(values)
        replay = devices.Recorder().record(lambda: dist.all_reduce(total.copy_(values), group=group))
        values += 1
        replay()
        assert total.tolist() == [1, 2, 3, 4]
        del replay  # NCCL does not shut down while a graph holds its work

        channel = devices.open_channel(device, dist.HashStore(), 0, 1, PATIENCE)
        channel.broadcast(values, 0).wait()
        assert values.tolist() == [1, 2, 3, 4]
        channel.shutdown()
