"""The memory plan, what it puts on the host, and what happens when the memory runs out all the same.

As a script, this trains one of the benchmark's models under a cap: `python tests/test_memory.py FOLDER 1.5b 19`.
"""

import gc
import itertools
import math
import shutil
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import covey
import tiny
from covey import commands, devices
from covey.recipe import load_recipe
from covey.recipe.system import SystemSettings
from covey.recipe.training import OptimizerSettings
from covey.text import footprints, models
from covey.text.attention import use_our_attention
from covey.text.packed import PackedModel
from covey.text.parity import vocabulary_of
from covey.text.passes import MicroBatched
from covey.training import lora, memory, offload
from covey.training.memory import GIB, Footprint, MemoryPlan, Placement, Workload
from covey.training.optimizer import Optimizer, kept_masters
from covey.training.weights import twin
from covey.types import Column, stack
from test_trainer import SIZE, assert_equal, gradients, make_samples

sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))
import workload

GB, CPU, GPU = 10**9, torch.device("cpu"), torch.device("cuda")
DEVICES = [CPU, pytest.param(GPU, marks=pytest.mark.gpu)]
OFFLOADED = ["system.offload_optimizer=true", "system.offload_reference=true"]
PPO = ["algorithm.advantage=gae", "algorithm.kl_coef=0.1"]


def work_of(size, *overrides, longest=1252):
    recipe = load_recipe("quickstart", ["algorithm.kl_coef=0.001", *overrides])
    with torch.device("meta"):
        model = transformers.Qwen2ForCausalLM(transformers.Qwen2Config(**workload.SHAPES[size]._asdict()))
    footprint = footprints.footprint(model, torch.bfloat16, compiled=True)
    return Workload(footprint, footprint if recipe.has_critic else None, recipe, torch.bfloat16, longest)


@pytest.mark.parametrize(
    ("size", "device_gb", "host_gb", "overrides", "longest", "on_host", "tokens", "recomputed", "keeps_logits"),
    [
        ("7b", 80, 120, [], 1252, (True, True), (5000, 6500), (0, 0), False),
        ("7b", 80, 105, [], 1252, (True, False), (2500, 3500), (0, 0), False),  # the host has no room for both
        ("7b", 80, 120, [], 16_384, (True, True), (16_384, 18_000), (17, 22), False),
        ("7b", 80, 120, ["system.recompute=true"], 1252, (True, True), (35_000, 50_000), (28, 28), False),
        ("7b", 160, 120, [], 1252, (False, True), (3000, 4500), (0, 0), False),
        ("1.5b", 19, 120, [], 1252, (True, True), (2500, 3500), (0, 0), False),
        ("1.5b", 80, 120, [], 16_612, (False, False), (16_612, 22_000), (0, 0), False),
        ("0.5b", 80, 120, [], 1252, (False, False), (40_000, 50_000), (0, 0), True),
        ("0.5b", 80, 120, ["algorithm.advantage=gae"], 1252, (False, False), (35_000, 45_000), (0, 0), True),
        ("0.5b", 80, 120, OFFLOADED, 1252, (True, True), (45_000, 55_000), (0, 0), True),
        ("0.5b", 24, 1, [], 1252, (False, False), (9000, 12_000), (0, 0), False),
        ("0.5b", 13, 1, [], 1252, (False, False), (2048, 2500), (8, 14), False),  # no host to turn to
    ],
)
def test_the_plan(size, device_gb, host_gb, overrides, longest, on_host, tokens, recomputed, keeps_logits):
    work = work_of(size, *overrides, longest=longest)
    placement = memory.place(work, GPU, device_gb * GB, host_gb * GB)
    free = device_gb * GB - work.resident_bytes + work.offloaded_bytes(placement)
    plan = memory.plan_memory(work.policy, work.recipe.system, GPU, free, longest)
    assert (placement, plan.keeps_logits) == (on_host, keeps_logits)
    assert tokens[0] <= plan.micro_batch_tokens <= tokens[1]
    assert recomputed[0] <= plan.num_recomputed <= recomputed[1]
    assert plan.micro_batch_tokens <= plan.scoring_tokens <= 65_536
    assert plan.scoring_tokens > 50_000 or device_gb < 80 or placement == (True, False)


@pytest.mark.parametrize(
    ("device_gb", "host_gb", "overrides", "message"),
    [
        (80, 64, [], r"93\.\d GiB of host memory for the optimiser's state, but only 59.6 GiB.*lora.rank"),
        (40, 128, [], r"4\d\.\d GiB of the GPU's memory, but only 37.3 GiB"),
        (80, 128, ["system.offload_optimizer=false"], "GPU's memory.*leave system.offload_optimizer unset"),
    ],
)
def test_a_run_that_cannot_fit_is_told_which_memory_it_lacks(device_gb, host_gb, overrides, message):
    with pytest.raises(covey.UserError, match=message):
        memory.place(work_of("7b", *overrides), GPU, device_gb * GB, host_gb * GB)


def test_a_cpu_offloads_only_on_request():
    assert memory.place(work_of("0.5b"), CPU, 20 * GB, 20 * GB) == Placement()
    assert memory.place(work_of("0.5b", *OFFLOADED), CPU, 20 * GB, 20 * GB) == Placement(True, True)
    with pytest.raises(covey.UserError, match="GiB of memory"):
        memory.place(work_of("0.5b"), CPU, 8 * GB, 8 * GB)


@pytest.mark.parametrize(
    ("free_gib", "settings", "tokens", "num_recomputed", "scoring_tokens"),
    [
        (60, {}, 51_200, 0, 65_536),
        (600, {}, 65_536, 0, 65_536),
        (3, {}, 2362, 3, 25_395),  # a micro-batch would be too small without it
        (2, {}, 2085, 6, 11_468),
        (2, {"recompute": True}, 5734, 8, 11_468),
        (2, {"recompute": False}, 1000, 0, 11_468),
        (60, {"micro_batch_tokens": 77}, 77, 0, 77),
        (60, {"micro_batch_tokens": 60_000}, 60_000, 2, 60_000),
    ],
)
def test_micro_batches_are_sized_to_the_free_memory(free_gib, settings, tokens, num_recomputed, scoring_tokens):
    footprint = Footprint(10**9, 2**20, bytes_per_recomputed_token=2**17, num_layers=8, bytes_per_scored_token=2**16)
    plan = memory.plan_memory(footprint, SystemSettings(**settings), GPU, free_gib * GIB, 1000)
    assert plan == MemoryPlan(tokens, num_recomputed, scoring_tokens)


@pytest.mark.parametrize(
    ("free_gib", "settings", "tokens", "keeps_whole"),
    [
        (60, {}, 33_792, True),
        (40, {}, 16_384, True),
        (39, {}, 32_921, False),  # a micro-batch would be too small
        (39, {"recompute": False}, 32_921, False),
        (60, {"micro_batch_tokens": 1000}, 1000, False),
        (60, {"recompute": True}, 65_536, False),
    ],
)
def test_sharded_weights_stay_whole_only_in_spare_memory(free_gib, settings, tokens, keeps_whole):
    footprint = Footprint(10**9, 2**20, bytes_per_recomputed_token=2**17, num_layers=8)
    plan = memory.plan_sharded(footprint, SystemSettings(**settings), GPU, free_gib * GIB, 1000, whole_bytes=20 * GIB)
    assert (plan.micro_batch_tokens, plan.keeps_whole) == (tokens, keeps_whole)


def test_check_shows_the_least_memory_of_both_kinds(recipe, capsys):
    commands.check(load_recipe(recipe, ["algorithm.kl_coef=0.1"]))
    assert "the reference policy on the host: 1.0 GiB on the GPU, and 2.0 GiB on the host" in capsys.readouterr().out


def kept_per_token(model):
    """What autograd saves, in bytes."""
    packed, kept = PackedModel(model, vocabulary_of(model.config, SIZE), 1), {}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        scores = packed(make_samples([(10, [21, 21])]))
    assert scores.logprob.requires_grad
    weights = {parameter.data_ptr() for parameter in model.parameters()}
    return sum(size for address, size in kept.items() if address not in weights) / 50


WIDE = {"hidden_size": 128, "intermediate_size": 512, "head_dim": 32, "vocab_size": 101}


@pytest.mark.parametrize("family", tiny.FAST_FAMILIES)
def test_the_memory_estimate_covers_what_autograd_keeps(family):
    model = use_our_attention(tiny.make_model(family, **WIDE))
    per_token = kept_per_token(twin(model))
    assert per_token < footprints.footprint(model, torch.float32).bytes_per_token < 3 * per_token


def test_an_adapter_does_not_double_the_estimate():
    model = use_our_attention(tiny.make_model(**WIDE, num_hidden_layers=8))
    lora.add_adapter(model, load_recipe("quickstart", ["lora.rank=4"]).lora, 0)
    per_token = kept_per_token(model)
    assert per_token < footprints.footprint(model, torch.float32).bytes_per_token < 1.8 * per_token


@pytest.mark.parametrize(("family", "rank"), [("qwen2", 0), ("qwen3", 0), ("llama", 4)])
def test_the_estimate_for_compiled_layers_is_tight(triton_device, family, rank):
    torch.compiler.reset()
    shape = {"num_hidden_layers": 2, "layer_types": None, "use_sliding_window": False} if family == "qwen2" else {}
    model = use_our_attention(tiny.make_model(family, **WIDE, **shape)).to(triton_device)
    if rank:
        lora.add_adapter(model, load_recipe("quickstart", [f"lora.rank={rank}"]).lora, 0)
    for layer in models.layers_of(model):
        layer.compile(backend="aot_eager_decomp_partition")  # it chooses what to keep as the default does
    size = footprints.footprint(model, torch.float32, compiled=True)
    assert kept_per_token(model) == pytest.approx(size.bytes_per_token - size.bytes_per_scored_token, rel=0.08)


@given(
    shapes=st.lists(st.tuples(st.integers(1, 9), st.lists(st.integers(1, 9), min_size=1, max_size=3)), max_size=30),
    max_tokens=st.integers(1, 300),
)
def test_evening_out_adds_no_micro_batch_and_splits_no_more_groups(shapes, max_tokens):
    samples, batched = make_samples(shapes), MicroBatched(PackedModel(MODEL, None, 1), MemoryPlan(1, 0, 1))
    even, greedy = batched.split(samples, max_tokens), list(batched.model.split(samples, max_tokens))
    assert list(itertools.chain(*(samples[rows] for rows in even))) == samples
    assert len(even) == len(greedy)
    assert len({sum(batched.count_tokens(samples[rows]) for rows in parts) for parts in (even, greedy)}) == 1


MODEL = tiny.make_model()


def test_the_last_micro_batch_is_not_a_scrap():
    batched = MicroBatched(PackedModel(MODEL, None, 1), MemoryPlan(1, 0, 1))
    assert batched.split(make_samples([(2, [5, 5])] * 21), 200) == [slice(0, 22), slice(22, 42)]


@pytest.mark.parametrize("device", DEVICES)
def test_a_parked_model_gives_the_same_results_and_can_be_saved(device):
    model, ids = tiny.make_model("qwen2").to(device), torch.arange(9, device=device)[None]
    expected, staying = model(ids).logits, model.model.norm.weight
    address = staying.data_ptr()
    offload.park(model, device, leave=[staying])
    for _ in range(2):
        assert model.lm_head.weight.is_cpu
        assert device == CPU or model.lm_head.weight.is_pinned()
        with offload.visiting(model, device):
            assert torch.equal(model(ids).logits, expected)
    assert staying.data_ptr() == address
    assert all(weight.untyped_storage().nbytes() == weight.nbytes for weight in model.parameters())
    safetensors.torch.save(model.model.layers.state_dict())


@pytest.mark.gpu
def test_memory_that_cannot_be_pinned_is_used_as_it_is(monkeypatch, caplog):
    cudart = torch.cuda.cudart()
    register = cudart.cudaHostRegister
    monkeypatch.setattr(cudart, "cudaHostRegister", lambda address, size, _: register(address, size, 2**20))
    (tensor,) = offload.host_copies([torch.arange(5.0)], GPU)
    assert "cannot be pinned" in caplog.text
    assert (tensor.to(GPU) + 1).sum().item() == 15


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("dtype", "master_weights"), [(torch.bfloat16, True), (torch.bfloat16, False), (torch.float32, True)]
)
def test_the_streamed_optimizer_equals_the_resident_one_and_torch(monkeypatch, device, dtype, master_weights):
    scale = 1 if device == CPU else 2048  # so that copies take long enough to overtake each other, if they can
    monkeypatch.setattr(offload, "CHUNK_SIZE", 256 * scale)
    shapes = {"a": (3,), "b": (37, 41 * scale), "sometimes": (130,), "c": (256 * scale,), "d": (5, 7)}
    settings, results = OptimizerSettings(master_weights=master_weights, weight_decay=0.1), []

    def noise(seed, size=1.0):
        generator = torch.Generator().manual_seed(seed)
        return {name: (size * torch.randn(s, generator=generator)).to(device, dtype) for name, s in shapes.items()}

    # Clipped, not finite, and not clipped.
    updates = [noise(1), noise(2, math.nan), noise(3, 1e-4), noise(4)]
    del updates[0]["sometimes"], updates[3]["sometimes"]
    for on_host in (False, True):
        parameters = {name: torch.nn.Parameter(weight) for name, weight in noise(0).items()}
        exact = {name: weight.float() for name, weight in noise(0).items()}
        masters = kept_masters(parameters, exact, dtype, settings, on_host=on_host)
        optimizer = Optimizer(parameters, masters, settings, on_host=on_host, keeps_sums=False)
        for grads in updates:
            with optimizer.summing():
                for name in [*grads] * 2:
                    parameters[name].backward(grads[name] / 2)
                assert (optimizer.step(lr=0.01) is None) == (grads is updates[1])
        assert optimizer.num_updates == 3
        assert all(state.exp_avg.is_cpu for state in optimizer.state.values()) == (on_host or device == CPU)
        tensors = [tensor for state in optimizer.state.values() for tensor in vars(state).values()]
        results.append([tensor.detach().cpu() for tensor in (*tensors, *parameters.values())])
    assert all(map(torch.equal, *results))

    if master_weights:
        weights = {name: weight.float() for name, weight in noise(0).items()}
        plain = torch.optim.AdamW(weights.values(), 0.01, settings.betas, settings.eps, 0.1)
        for grads in (updates[0], *updates[2:]):
            for name, weight in weights.items():
                weight.grad = grads[name].float() if name in grads else None
            torch.nn.utils.clip_grad_norm_(weights.values(), settings.max_grad_norm)
            plain.step()
        for name, weight in weights.items():
            assert_equal(optimizer.state[name].master, weight.cpu(), 1e-6)
            assert torch.equal(parameters[name].cpu(), optimizer.state[name].master.to(CPU, dtype))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("on_host", [False, True])
def test_weights_of_two_types_are_refreshed_a_type_at_a_time(monkeypatch, device, on_host):
    def copy_like_types(targets, sources, copy=torch._foreach_copy_):
        assert len({target.dtype for target in targets}) == 1  # older versions of torch corrupt a mixed list
        copy(targets, sources)

    monkeypatch.setattr(torch, "_foreach_copy_", copy_like_types)
    dtypes, settings = {"a": torch.bfloat16, "router": torch.float32, "b": torch.bfloat16}, OptimizerSettings()
    exact = {name: torch.randn(300, device=device) for name in dtypes}
    parameters = {name: torch.nn.Parameter(exact[name].to(dtype, copy=True)) for name, dtype in dtypes.items()}
    masters = kept_masters(parameters, exact, torch.bfloat16, settings, on_host=on_host)
    optimizer = Optimizer(parameters, masters, settings, on_host=on_host)
    sum(parameter.sum() for parameter in parameters.values()).backward()
    optimizer.step(lr=0.1)
    for name, dtype in dtypes.items():
        assert torch.equal(parameters[name], masters[name].to(device, dtype))


def test_gradient_sums_exist_only_during_an_update(recipe):
    with tiny.assembled(recipe, *PPO) as parts:
        groups = parts.groups()
        for learner in (parts.roles.critic, parts.roles.policy):
            sums, alive = learner.optimizer._sums, []
            assert not sums.tensors
            with learner.model.model.register_forward_pre_hook(
                lambda *_, sums=sums, alive=alive: alive.extend(map(weakref.ref, sums.tensors.values()))
            ):
                learner.update([groups], step=1)
            assert alive
            assert all(reference() is None for reference in alive)


@pytest.mark.parametrize("overrides", [["system.dtype=bfloat16", *PPO], ["lora.rank=4", "algorithm.kl_coef=0.1"]])
def test_a_run_resumes_under_another_plan_with_the_same_result(recipe, tmp_path, monkeypatch, capsys, overrides):
    monkeypatch.setattr(offload, "CHUNK_SIZE", 1024)
    overrides = [*overrides, "train.prompts_per_update=2", "checkpoint.every=1"]
    unbroken = covey.train(recipe, [*overrides, "train.steps=3", f"run.dir={tmp_path / 'unbroken'}"])
    assert "The host holds" not in capsys.readouterr().out
    for steps, plan in enumerate([OFFLOADED, [], OFFLOADED], start=1):
        run = covey.train(recipe, [*overrides, *plan, f"train.steps={steps}"])
    assert capsys.readouterr().out.count("The host holds the optimiser's state") == 2
    actual, expected = (safetensors.torch.load_file(*(r / "model").glob("*.safetensors")) for r in (run, unbroken))
    assert actual.keys() == expected.keys()
    assert all(torch.equal(actual[name], expected[name]) for name in expected)


class Cap:
    """Raises as the allocator would, from inside the first layer: the last that a backward pass reaches."""

    def __init__(self, batched, is_over):
        self.num_raised, self._is_over, self._held = 0, is_over, lambda: None
        models.layers_of(batched.model.model)[0].mlp.register_forward_hook(self._forward)
        batched.model.register_forward_pre_hook(self._before)

    def _before(self, _, inputs):
        assert self._held() is None or not self._failed, "the failed attempt's activations are still there"
        self._samples, self._failed = inputs[0], False

    def _forward(self, _, __, output):
        self._held = weakref.ref(output)
        if output.requires_grad:
            output.register_hook(self._check)
        else:
            self._check(output)

    def _check(self, _):
        if self._is_over(self._samples):
            self.num_raised, self._failed = self.num_raised + 1, True
            raise torch.OutOfMemoryError("Out of memory")


@pytest.mark.parametrize("path", ["fast", "plain"])
def test_a_micro_batch_that_runs_out_of_memory_shrinks_with_the_same_result(recipe, caplog, path):
    results = []
    for most in (math.inf, 9):
        with tiny.assembled(recipe, f"system.path={path}", "optimizer.lr=0", "algorithm.advantage=gae") as parts:
            learners = (parts.roles.policy, parts.roles.critic)
            groups = parts.groups()
            caps = [Cap(learner.model, lambda samples, most=most: len(samples) > most) for learner in learners]
            old = stack(learners[0].annotate(groups), Column.OLD_LOGPROB)
            learners[0].model.max_tokens = 4096
            losses = [learner.update([groups], step=1) for learner in learners]
            losses = [losses[0]["actor/pg_loss"].value, losses[1]["critic/vf_loss"].value]
            results.append([old, torch.tensor(losses), *map(gradients, learners)])
            raised = [cap.num_raised for cap in caps]
            for learner in learners:
                learner.update([learner.annotate(groups)], step=2)
            assert [cap.num_raised for cap in caps] == raised  # the limits are kept
    assert all(raised)
    assert caplog.text.count("A micro-batch ran out of memory") == 3
    for actual, expected in zip(*results, strict=True):
        assert_equal(actual, expected)


def test_at_one_sequence_layers_are_recomputed_and_after_that_the_error_stands(recipe, caplog):
    with tiny.assembled(recipe, "optimizer.lr=0", "optimizer.betas=[0, 0.9]") as parts:
        policy, groups = parts.roles.policy, parts.groups()[:1]
        policy.update([groups], step=1)
        expected, policy.model.model.keeps_logits = gradients(policy), True

        def is_whole(_):
            return not any("checkpoint" in name for name, _ in policy.model.model.named_modules())

        Cap(policy.model, is_whole)
        policy.update([groups], step=1)
        assert_equal(gradients(policy), expected)
        assert "logits are not kept, and every layer is recomputed" in caplog.text

        Cap(policy.model, lambda _: True)
        with pytest.raises(torch.OutOfMemoryError):
            policy.update([groups], step=1)
        with pytest.raises(torch.OutOfMemoryError):
            policy.annotate(groups)


def cap_memory(num_bytes):
    """On top of what is allocated already."""
    devices.reclaim_memory(GPU)
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction(min(1.0, (torch.cuda.memory_reserved() + num_bytes) / total))
    torch.cuda.reset_peak_memory_stats()


@pytest.fixture
def uncapped_afterwards():
    yield
    torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.gpu
@pytest.mark.usefixtures("uncapped_afterwards")
def test_under_a_real_cap_a_micro_batch_shrinks_with_the_same_result(tmp_path, caplog):
    model = tiny.make_model("qwen3", hidden_size=256, intermediate_size=8192, head_dim=64, initializer_range=0.05)
    overrides = ["system.device=cuda", "system.dtype=float32", "system.compile=false", "system.graphs=false"]
    overrides += ["sampling.n=64", "sampling.ignore_eos=true", "optimizer.lr=0", "optimizer.betas=[0, 0.9]"]
    with tiny.assembled(tiny.make_recipe(tmp_path, model), *overrides) as parts:
        policy, groups = parts.roles.policy, parts.groups()
        policy.update([groups], step=1)  # 4,000 tokens, whose activations take over 1 GB
        expected = gradients(policy).cpu()
        cap_memory(GB // 2)
        policy.update([groups], step=1)
        assert_equal(gradients(policy), expected, 1e-4)
    assert caplog.text.count("A micro-batch ran out of memory") == 1


def train_under_a_cap(folder, shape, cap_bytes, *overrides):
    """Two steps, a validation and a save, and then a resume. With no GPU there is no cap."""
    workload.write_model(folder / "model", shape)
    workload.write_tokenizer(folder / "tokenizer", shape)
    workload.write_prompts(folder / "prompts.jsonl", shape, 32)
    recipe = {
        "model": {"path": str(folder / "model"), "tokenizer": str(folder / "tokenizer")},
        "data": dict.fromkeys(("train_files", "val_files"), str(folder / "prompts.jsonl")),
        "sampling": {"n": 5, "max_response_length": 1024},
        "reward": {"function": f"{workload.__file__}:reward", "workers": 1},
        "algorithm": {"kl_coef": 0.001},
        "optimizer": {"lr": workload.LEARNING_RATE},
        "train": {"prompts_per_step": 32, "prompts_per_update": 16},
        "validation": {"every": 2},
        "run": {"dir": str(folder / "run")},
    }
    if torch.cuda.is_available():
        cap_memory(cap_bytes)
    covey.train(recipe, [*overrides, "train.steps=2", "checkpoint.every=2"])
    gc.collect()
    metrics = tiny.read_metrics(covey.train(recipe, [*overrides, "train.steps=3", "run.save_model=false"]))
    assert any(name.startswith("val-core/") for name in metrics[2])
    for step in (1, 2, 3):
        assert metrics[step]["actor/grad_norm"] > 0
        assert metrics[step]["rollout_corr/k3_kl"] < 3e-3
    print(f"Three steps, with a peak of {metrics[3]['perf/max_memory_allocated_gb'] * GIB / GB:.1f} GB.")
    shutil.rmtree(folder / "run")  # it is large


def assert_the_plan_held(output):
    assert output.count("The host holds the optimiser's state and the reference policy") == 2
    assert "layers recomputed" not in output
    assert "ran out of memory" not in output
    assert "cannot be pinned" not in output


@pytest.mark.gpu
@pytest.mark.usefixtures("uncapped_afterwards")
def test_m1_a_small_model_under_a_cap_that_forces_offloading(tmp_path, capsys):
    shape = workload.SHAPES["0.5b"]._replace(num_hidden_layers=4)
    train_under_a_cap(tmp_path, shape, int(4.5 * GB), "system.compile=false")
    assert_the_plan_held(capsys.readouterr().out)


@pytest.mark.gpu
@pytest.mark.slow
def test_m1_a_model_of_1_5b_under_a_cap_that_forces_the_plan_of_7b(tmp_path):
    """16.2 GB is to 1.5B as 80 GB is to 7B. The workspace, the graphs and the vocabulary do not shrink with it."""
    result = subprocess.run([sys.executable, __file__, tmp_path, "1.5b", "19"], capture_output=True, text=True)
    print(result.stdout)
    assert result.returncode == 0, result.stderr
    assert_the_plan_held(result.stdout)


if __name__ == "__main__":
    destination, name, cap_gb, *settings = sys.argv[1:]
    Path(destination).mkdir(parents=True, exist_ok=True)
    train_under_a_cap(Path(destination), workload.SHAPES[name], int(float(cap_gb) * GB), *settings)
