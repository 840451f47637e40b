"""ROCm and Ascend with a faked environment or device, and what takes over when a GPU's features fail."""

import json
import logging
import os
import re
import subprocess
import sys
import textwrap
import threading
import types
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import covey
import fake_devices
import tiny
from covey import devices
from covey.cluster import models as cluster_models
from covey.cluster import placement
from covey.cluster.workers import Worker, Workers, describe_seats
from covey.devices import Feature, host, stack, tracing
from covey.devices.kinds import NPU
from covey.devices.variables import ASCEND, CUDA, HIP, ROCR
from covey.kernels import checks, sampling
from covey.ranks import ALONE, Ranks
from covey.recipe import load_recipe
from covey.recipe.cluster import ClusterSettings
from covey.recipe.training import OptimizerSettings
from covey.run.profiling import tabulate
from covey.text.attention import use_our_attention
from covey.text.engine.paged import Capacity, PagedGenerator
from covey.text.parity import vocabulary_of
from covey.training import trials
from covey.training.optimizer import Optimizer
from covey.training.team import Team

CPU, EIGHT = torch.device("cpu"), "0,1,2,3,4,5,6,7"
without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="test_gpu.py does this on the GPU itself")


@pytest.fixture
def environment(monkeypatch):
    """With no device hidden, and as it was afterwards."""
    monkeypatch.setattr(os, "environ", {name: value for name, value in os.environ.items() if "VISIBLE" not in name})
    return os.environ


@pytest.fixture
def rocm(monkeypatch, environment):
    """A build of torch for ROCm, on a machine with eight GPUs."""
    monkeypatch.setattr(torch.version, "hip", "7.0.51831-a3e329ad8")
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(torch.cuda._parse_visible_devices()[:8]))


@pytest.fixture
def npu(monkeypatch):
    fake_devices.take_host_for_npu(monkeypatch)


def warnings_in(output):
    return [line for line in output.splitlines() if line.startswith("Warning")]


@pytest.mark.parametrize("ray_hides", [True, False])
@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({HIP: EIGHT, ROCR: EIGHT}, range(8)),
        ({ROCR: "4,5"}, [4, 5]),
        ({ROCR: "4,5,6", HIP: "2,0"}, [6, 4]),
        ({HIP: "4,5"}, [4, 5]),
        ({CUDA: "4,5"}, [4, 5]),
        ({}, range(8)),
    ],
)
def test_v1_each_rank_gets_one_of_the_listed_amd_gpus(rocm, environment, variables, expected, ray_hides):
    manager = pytest.importorskip("ray._private.accelerators").AMDGPUAcceleratorManager
    environment.update(variables, RAY_EXPERIMENTAL_NOSET_HIP_VISIBLE_DEVICES="0" if ray_hides else "1")
    _, count = placement.private_resources(ClusterSettings(devices=len(expected)), "auto")
    assert (count, devices.resource_for("auto")) == (len(expected), "GPU")

    environment.update(devices.visibility_for_ray())
    of_node, labels = dict(environment), []
    for name in manager.get_current_process_visible_accelerator_ids() or map(str, range(count)):
        manager.set_current_process_visible_accelerator_ids([name])
        device = devices.granted(name)
        assert device.index < torch.cuda.device_count()
        labels.append(devices.label(device))
        environment.clear()
        environment.update(of_node)
    assert labels == [f"GPU {number}" for number in expected]


@pytest.mark.parametrize("inner", [HIP, CUDA])
def test_v1_a_list_that_does_not_count_within_rocrs_stops_the_run(rocm, environment, recipe, inner):
    environment.update({ROCR: "4,5", inner: "4,5"})
    said = rf"{inner} is 4,5, but it counts within {ROCR} \(4,5\).* unset {inner}, or set it to 0,1\."
    for overrides in (["system.device=auto"], ["system.device=auto", "cluster.devices=2"]):
        with pytest.raises(covey.UserError, match=said):
            covey.train(recipe, overrides)


def test_v1_other_makers_lists_mean_nothing_to_nvidias_build(monkeypatch, environment):
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    environment.update({ROCR: "4,5", HIP: "4,5", CUDA: "4,5"})
    devices.check_visibility()
    assert (devices.visibility_for_ray(), devices.label(torch.device("cuda", 1))) == ({}, "GPU 5")


def test_v1_ascends_list_must_ascend(monkeypatch, environment):
    fake_devices.install_torch_npu(monkeypatch)
    environment[ASCEND] = "3,2"
    with pytest.raises(covey.UserError, match=r"unless the list ascends\. Set it to 2,3\."):
        devices.choose("auto")


def test_v1_the_ranks_devices_are_told_node_by_node():
    seats = {Worker("policy", 0, "a", 1): "GPU 4", Worker("policy", 1, "b", 1): "GPU 0"}
    assert describe_seats(seats | {Worker("sampler", 0, "a", 2): "GPU 5"}) == [
        "On a, policy rank 0 has GPU 4, sampler rank 0 has GPU 5.",
        "On b, policy rank 1 has GPU 0.",
    ]


@pytest.fixture
def torch_npu_variables(tmp_path):
    """With these, a process finds a `torch_npu` that does what the real one does on import, and sees two NPUs."""
    package = """
        import torch, fake_devices
        torch.utils.rename_privateuse1_backend("npu")
        torch.npu = fake_devices.npu_runtime(count=2)
    """
    (tmp_path / "torch_npu.py").write_text(textwrap.dedent(package))
    path = [tmp_path, Path(__file__).parent, *filter(None, [os.environ.get("PYTHONPATH")])]
    return {"PYTHONPATH": os.pathsep.join(map(str, path)), ASCEND: "2,3"}


@without_gpu
def test_v1_auto_finds_an_npu_and_ranks_get_the_listed_ones(torch_npu_variables):
    script = f"""
        import os
        from covey import devices

        print(devices.choose("auto"), devices.choose("npu"), *devices.visible(), devices.resource_for("auto"))
        print(devices.count("npu"), devices.count("cuda"), devices.collective_backend(devices.choose("npu")))
        for left_by_ray in ("2,3", "3"):
            os.environ["{ASCEND}"] = left_by_ray
            print(device := devices.granted("3", "NPU"), devices.label(device), devices.runs_triton(device))
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    result = subprocess.run(command, env=os.environ | torch_npu_variables, capture_output=True, text=True)
    assert result.stdout.splitlines() == [
        "npu:0 npu:0 npu:0 npu:1 NPU",
        "2 0 cpu:gloo,npu:hccl",
        "npu:1 NPU 3 False",
        "npu:0 NPU 3 False",
    ], result.stderr


@pytest.mark.slow
@without_gpu
def test_v1_ray_gives_two_ranks_the_two_listed_npus(monkeypatch, tmp_path, torch_npu_variables, caplog):
    with (tmp_path / "torch_npu.py").open("a") as package:
        package.write("import covey.devices; covey.devices.collective_backend = lambda _: 'gloo'\n")
    monkeypatch.setenv(ASCEND, torch_npu_variables[ASCEND])
    monkeypatch.syspath_prepend(tmp_path)  # which workers take over
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    fake_devices.install_torch_npu(monkeypatch, count=2)
    with caplog.at_level(logging.INFO, "covey"), Workers.start(ClusterSettings(devices=2), "auto"):
        found = re.search(r"policy rank 0 has NPU (\d), policy rank 1 has NPU (\d)\.", caplog.text)
    assert sorted(found.groups()) == ["2", "3"]


def test_a_cluster_is_asked_for_the_accelerators_that_it_has(monkeypatch):
    nodes = [{"Resources": {"CPU": 8}}, {"Resources": {"CPU": 8, "NPU": 8}}]
    assert [placement._resource(name, nodes) for name in ("auto", "npu", "cuda", "cpu")] == ["NPU", "NPU", "GPU", "CPU"]
    fake_devices.install_torch_npu(monkeypatch, count=2)
    with pytest.raises(covey.UserError, match=r"asks for 4 NPUs \(cluster.devices=4\), but found 2"):
        placement.private_resources(ClusterSettings(devices=4), "auto")


def test_asking_for_an_npu_without_torch_npu_says_what_it_needs(recipe):
    with pytest.raises(covey.UserError, match=r"system.device is npu, but torch_npu is not installed\. .*CANN"):
        covey.train(recipe, ["system.device=npu"])


@pytest.mark.parametrize(
    ("file", "toolkit", "variables", "said"),
    [
        ("nvidia0", "hip", {}, "an NVIDIA GPU, but torch .* is not built for it. Install a build of torch for CUDA"),
        ("kfd", "cuda", {}, "an AMD GPU, but torch .* is not built for it. Install a build of torch for ROCm"),
        ("kfd", "hip", {HIP: "9"}, f"torch finds none with {HIP}=9"),
        ("nvidia0", "cuda", {}, "Check that its driver is loaded"),
        ("davinci0", "cuda", {}, "an Ascend NPU, but torch_npu is not installed"),
    ],
)
def test_an_accelerator_that_torch_cannot_use_is_explained(
    monkeypatch, tmp_path, environment, file, toolkit, variables, said
):
    monkeypatch.setattr(stack, "DEVICE_FILES", tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert devices.idle_hardware() is None
    for name in ("cuda", "hip"):
        monkeypatch.setattr(torch.version, name, "99.0" if name == toolkit else None)
    environment.update(variables)
    (tmp_path / file).touch()
    assert re.search(said, devices.idle_hardware())


@pytest.mark.parametrize(
    ("toolkit", "version", "card", "built", "said"),
    [
        ("cuda", "12.8", (8, 9), "sm_86 sm_90a", None),
        ("cuda", "13.0", (12, 0), "sm_90 compute_90", None),
        ("cuda", "12.8", (10, 0), "sm_90 sm_120", "has no kernels for the card, only for sm_90, sm_120"),
        ("cuda", "12.6", (9, 0), "sm_90", "This is CUDA 12.6, and covey needs CUDA 12.8 or newer"),
        ("hip", "7.0.51831-a3e", "gfx942:sramecc+:xnack-", "gfx90a gfx942", None),
        ("hip", "7.0.51831-a3e", "gfx950:sramecc+:xnack-", "gfx90a gfx942", "has no kernels for the card"),
        ("hip", "6.4.43482-0f2", "gfx942", "gfx942", "covey needs ROCm 7.0 or newer"),
    ],
)
def test_a_build_that_is_too_old_or_lacks_the_card_is_named(monkeypatch, toolkit, version, card, built, said):
    for name in ("cuda", "hip"):
        monkeypatch.setattr(torch.version, name, version if name == toolkit else None)
    monkeypatch.setattr(torch.cuda, "get_arch_list", built.split)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "card")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: card)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: types.SimpleNamespace(gcnArchName=card))
    found = devices.unsupported(torch.device("cuda", 0))
    assert said in found if said else found is None


@pytest.mark.parametrize(
    ("membership", "files", "total", "free"),
    [
        ("0::/", {"memory.max": "900", "memory.stat": "anon 100\nfile 700\nshmem 50"}, 900, 750),
        ("0::/", {"memory.max": "max"}, 5000, 4000),
        (
            "0::/job_7/task_0",
            {"job_7/task_0/memory.max": "max", "job_7/memory.max": "600", "job_7/memory.stat": "anon 200\nshmem 0"},
            600,
            400,
        ),
        (
            "5:cpu,cpuacct:/docker/a1\n4:memory:/docker/a1\n0::/",
            {"memory/memory.limit_in_bytes": "800", "memory/memory.stat": "rss 1\ntotal_rss 300\ntotal_shmem 20"},
            800,
            480,
        ),
        ("0::/", {"memory.max": "900"}, 900, 890),
    ],
    ids=["container", "no limit", "Slurm job", "version 1", "no counters"],
)
def test_the_hosts_memory_is_that_of_the_container_or_job(monkeypatch, tmp_path, membership, files, total, free):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(host, "MEMBERSHIPS", tmp_path / "membership")
    monkeypatch.setattr(host, "CONTROL_GROUPS", tmp_path)
    monkeypatch.setattr("psutil.virtual_memory", lambda: types.SimpleNamespace(total=5000, available=4000))
    monkeypatch.setattr("psutil.Process.memory_info", lambda _: types.SimpleNamespace(rss=10))
    assert (devices.total_memory(CPU), devices.free_memory(CPU)) == (total, free)


def test_amds_cards_have_their_own_peak_and_none_of_hoppers_features(rocm, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "AMD Instinct MI300X")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 4))  # as ROCm reports gfx942
    assert devices.peak_flops.__wrapped__(torch.device("cuda", 0)) == 1307e12
    assert not devices.is_hopper_class.__wrapped__(torch.device("cuda", 0))


@pytest.mark.parametrize("wait", [0.0, 0.008])
def test_a_busy_machine_still_finds_its_peak(monkeypatch, wait):
    now = [0.0]

    def multiply(matrix, _):
        now[0] += wait + 2 * len(matrix) ** 3 / 1e11

    monkeypatch.setattr(torch, "mm", multiply)
    monkeypatch.setattr(devices.arithmetic, "time", types.SimpleNamespace(perf_counter=lambda: now[0]))
    assert 0.7e11 < devices.peak_flops.__wrapped__(torch.device("cpu")) < 1.01e11


def test_v2_tritons_kernels_pass_their_trial(triton_device):
    assert trials.run(triton_device, [Feature.TRITON]) == {}


def test_the_checks_compile_side_by_side_and_their_errors_are_left_to_the_trial(monkeypatch):
    together, met = threading.Barrier(len(checks.OPERATIONS), timeout=60), []

    def operation(_):
        met.append(together.wait())
        raise RuntimeError("no compiler")

    for name in checks.OPERATIONS:
        monkeypatch.setitem(checks.OPERATIONS, name, operation)
    checks.compile_at_once(torch.device("cpu"))
    assert len(met) == len(checks.OPERATIONS)


def test_v2_a_kernel_that_runs_but_is_wrong_fails_its_trial(triton_device, monkeypatch):
    from covey.kernels.triton import packed_attention

    forward = packed_attention.forward
    monkeypatch.setattr(packed_attention, "forward", lambda *inputs: forward(*inputs[:5], 3, 0.0))  # with a window
    assert trials.run(triton_device) == {Feature.TRITON: "attention gave wrong results"}


@without_gpu
def test_v2_a_run_whose_triton_fails_is_the_run_on_torchs_kernels(tmp_path, request, monkeypatch, capsys):
    expected = tiny.read_metrics(covey.train(tiny.make_recipe(tmp_path / "torch")))
    request.getfixturevalue("triton_device")
    fake_devices.break_triton(monkeypatch)
    capsys.readouterr()

    found = tiny.read_metrics(covey.train(tiny.make_recipe(tmp_path / "broken")))

    output = capsys.readouterr().out
    (line,) = warnings_in(output)
    assert "Triton does not work here" in line
    assert "attention failed with TritonError: no build for this device" in line
    assert "on the fast path" in output
    for name in ("critic/score/mean", "actor/grad_norm"):
        assert [step[name] for step in found.values()] == [step[name] for step in expected.values()]


@without_gpu
@pytest.mark.slow
def test_v2_without_the_compiler_and_graphs_tritons_kernels_still_run(triton_device, monkeypatch, recipe, capsys):
    fake_devices.break_compiler(monkeypatch)
    fake_devices.break_graphs(monkeypatch)
    monkeypatch.setattr(checks, "fault", lambda _: None)  # these two are slow in the interpreter, and tested elsewhere
    monkeypatch.setattr("covey.assemble.text.loading.choose_path", lambda *_: None)
    brief = ["train.steps=1", "train.prompts_per_step=1", "sampling.n=2", "sampling.max_response_length=2"]

    (step,) = tiny.read_metrics(covey.train(recipe, brief)).values()

    compiling, graphs = warnings_in(capsys.readouterr().out)
    assert re.search(r"torch\.compile does not work here.*no C compiler", compiling)
    assert re.search(r"Graphs do not work here.*operation not supported", graphs)
    assert [devices.uses(feature, triton_device) for feature in Feature] == [True, False, False]
    assert step["actor/grad_norm"] > 0
    assert step["rollout_corr/k3_kl"] < 1e-8


@without_gpu
def test_v2_a_run_that_names_the_fast_path_stops_if_triton_fails(triton_device, monkeypatch, recipe):
    fake_devices.break_triton(monkeypatch)
    with pytest.raises(covey.UserError, match=r"no build for this device.*system.path=auto.*system.path=plain"):
        covey.train(recipe, ["system.path=fast"])


def test_v2_a_gpu_with_no_triton_package_says_so(triton_device, monkeypatch):
    monkeypatch.setattr(devices, "find_spec", lambda _: None)
    assert trials.run(triton_device) == {Feature.TRITON: "the triton package is not installed"}


@pytest.mark.parametrize(
    ("overrides", "wanted"),
    [
        ([], set(Feature)),
        (["system.compile=false"], {Feature.TRITON, Feature.GRAPHS}),
        (["system.graphs=false"], {Feature.TRITON, Feature.COMPILATION}),
        (["system.path=plain"], {Feature.TRITON}),
    ],
)
def test_only_what_a_run_would_use_is_tried(recipe, overrides, wanted):
    assert trials.wanted_by(load_recipe(recipe, overrides)) == wanted


def test_v2_what_fails_on_one_worker_is_given_up_by_all(recipe, monkeypatch):
    found, adopted = [{}, {Feature.GRAPHS: "one"}, {Feature.GRAPHS: "two", Feature.COMPILATION: "three"}], {}
    monkeypatch.setattr(trials, "run", lambda index, wanted: found[index])
    monkeypatch.setattr(trials, "adopt", adopted.__setitem__)
    hosts = [types.SimpleNamespace(place=types.SimpleNamespace(device=index)) for index in range(3)]
    workers = types.SimpleNamespace(
        everyone=hosts, call=lambda members, function, *arguments, **_: [function(one, *arguments) for one in members]
    )
    cluster_models.settle_on(workers, load_recipe(recipe))
    assert adopted == {index: {Feature.GRAPHS: "one", Feature.COMPILATION: "three"} for index in range(3)}


@pytest.mark.parametrize("fails_here", [True, False])
def test_a_graph_that_one_rank_cannot_record_leaves_all_with_none(monkeypatch, fails_here):
    recorded = []

    def record(step):
        recorded.append(step)
        if fails_here and len(recorded) == 2:
            raise devices.RecordingError("ours")
        return step

    class WithAnother(Ranks):
        def gather(self, value):
            return [value, "theirs" if len(recorded) == 2 else None]

    monkeypatch.setattr(devices, "can_record", lambda *_: True)
    monkeypatch.setattr(devices, "Recorder", lambda: types.SimpleNamespace(record=record))
    model = use_our_attention(tiny.make_model())
    runner = PagedGenerator(model, vocabulary_of(model.config, 100), Capacity(16, 8), ranks=WithAnother()).runner
    assert runner.try_graphs() == f"recording one failed with {'RecordingError: ours' if fails_here else 'theirs'}"
    assert (len(recorded), runner.batch_size(3)) == (2, 3)


def test_v3_an_npu_takes_the_cpus_steps_and_each_resumes_the_others_checkpoint(tmp_path, capsys):
    settings = ["checkpoint.every=1", "algorithm.kl_coef=0.1", "optimizer.max_grad_norm=0.01", "system.dtype=float32"]
    expected = tiny.read_metrics(covey.train(tiny.make_recipe(tmp_path / "cpu"), [*settings, "train.steps=4"]))
    recipe = tiny.make_recipe(tmp_path / "npu")
    covey.train(recipe, [*settings, "train.steps=1"])
    capsys.readouterr()
    with pytest.MonkeyPatch.context() as patch:
        fake_devices.take_host_for_npu(patch)
        covey.train(recipe, [*settings, "train.steps=3"])
    output = capsys.readouterr().out
    found = tiny.read_metrics(covey.train(recipe, [*settings, "train.steps=4"]))

    assert "on Ascend910B2, in float32, on the fast path" in output
    assert "runs torch's own kernels" in output
    assert found[2]["perf/max_memory_allocated_gb"] == 3
    for name in ("critic/score/mean", "actor/grad_norm", "actor/kl_loss"):
        assert [step[name] for step in found.values()] == pytest.approx([s[name] for s in expected.values()], rel=1e-3)


def test_v3_an_npu_trains_in_bf16_sharded_and_offloaded(npu, recipe, monkeypatch, capsys):
    monkeypatch.setattr(devices, "collective_backend", lambda _: "gloo")
    offloaded = ["system.offload_optimizer=true", "system.recompute=true", "cluster.shards=1"]
    steps = tiny.read_metrics(covey.train(recipe, offloaded)).values()
    output = capsys.readouterr().out
    assert "on Ascend910B2, in bfloat16, on the fast path" in output
    assert warnings_in(output) == []
    assert all(step["actor/grad_norm"] > 0 and step["rollout_corr/k3_kl"] < 3e-3 for step in steps)


@pytest.mark.parametrize("on_host", [False, True])
def test_v3_gradients_are_clipped_and_bad_ones_skipped_though_ascends_adamw_does_neither(npu, on_host):
    weight = torch.nn.Parameter(torch.ones(4))
    settings = OptimizerSettings(max_grad_norm=1.0, betas=(0.0, 0.9))
    optimizer = Optimizer({"weight": weight}, {"weight": weight.detach()}, settings, on_host=on_host)
    (weight * torch.inf).sum().backward()
    assert optimizer.step(0.1) is None
    assert (weight.tolist(), optimizer.state["weight"].step) == ([1] * 4, 0)
    (weight * 5).sum().backward()
    assert optimizer.step(0.1) == 10
    assert optimizer.state["weight"].exp_avg.tolist() == pytest.approx([0.5] * 4)


def test_v3_an_npus_memory_and_precision(npu):
    assert devices.free_memory(CPU) == 61 * fake_devices.GIB
    assert devices.widest_float(CPU) == torch.float32
    with devices.exact_float32():
        assert not torch.npu.conv.allow_hf32
    assert (torch.npu.matmul.allow_hf32, torch.npu.conv.allow_hf32) == (False, True)


def test_v3_a_device_that_cannot_run_torchs_kernels_is_refused_with_the_reason(npu, monkeypatch):
    def only_in_float32(query, *others, **options):
        if query.dtype != torch.float32:
            raise RuntimeError("call aclnnFlashAttentionScore failed")
        return torch.nn.functional.scaled_dot_product_attention(query, *others, **options)

    monkeypatch.setattr("covey.kernels.packed_attention.scaled_dot_product_attention", only_in_float32)
    with pytest.raises(covey.UserError, match=r"cannot train on this Ascend910B2.*attention failed with.*aclnnFlash"):
        trials.run(CPU)


def test_v3_a_device_whose_integers_do_not_wrap_leaves_the_hashing_to_the_host(monkeypatch, caplog):
    assert sampling._can_hash.__wrapped__(CPU)
    results = iter([torch.zeros(3), torch.ones(3)])
    monkeypatch.setattr(sampling, "_hash", lambda *_: next(results))
    assert not sampling._can_hash.__wrapped__(CPU)
    assert "random numbers are made on the host" in caplog.text


def test_v3_weights_go_between_pools_by_hccl(npu, monkeypatch):
    class ProcessGroupHCCL:
        Options = types.SimpleNamespace

        def __init__(self, store, rank, size, options):
            self.given = store, rank, size, options._timeout

    inner = types.SimpleNamespace(_distributed_c10d=types.SimpleNamespace(ProcessGroupHCCL=ProcessGroupHCCL))
    monkeypatch.setitem(sys.modules, "torch_npu", types.SimpleNamespace(_C=inner))
    assert devices.open_channel(CPU, "store", 1, 3, timedelta(days=1)).given == ("store", 1, 3, timedelta(days=1))


def test_v3_shards_are_collected_by_the_gather_that_torch_npu_puts_in_torchs_place(monkeypatch):
    def gather(tensor, gather_list=None, dst=0, group=None, async_op=False):
        for rank, piece in enumerate(gather_list):
            piece.copy_(tensor + 2 * rank)

    monkeypatch.setattr(dist, "gather", gather)
    team = Team(ranks=Ranks(0, 2), shards=Ranks(0, 2), saving=ALONE)
    assert team.collect([("weight", torch.arange(2), 3)])["weight"].tolist() == [0, 1, 2]


def test_v3_ascends_profiler_is_taken_and_its_trace_is_read(monkeypatch):
    library = types.SimpleNamespace(profile=lambda *, activities: activities, supported_activities=lambda: {"NPU"})
    monkeypatch.setitem(sys.modules, "torch_npu.profiler", library)
    monkeypatch.setattr(tracing, "present", lambda: NPU)
    assert devices.profiler(on_device=True) == {"NPU"}
    trace = """[
        {"ph": "M", "name": "process_name", "pid": 1, "tid": 0},
        {"ph": "X", "name": "phase: gen", "tid": 1, "ts": "1000.500", "dur": 9000.0, "cat": "cpu_op", "args": {}},
        {"ph": "X", "name": "aclnnMatmul", "tid": 2, "ts": "2000.0", "dur": 3000.0, "args": {"Task Type": "AI_CORE"}}
    ]"""
    table = tabulate(devices.trace_events(json.loads(trace)))
    assert "gen: 9.0 ms. Outside any inner phase, busy for 3.0 ms, in 1 calls." in table
    assert "aclnnMatmul" in table
