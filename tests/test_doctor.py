"""`covey doctor`: as a real command, and each check on a machine that is broken on purpose."""

import base64
import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import psutil
import pytest
import torch

import verl
from clusters import ray_cluster  # noqa: F401
from covey import devices
from covey.doctor import compiler, credentials, hardware, installation, isolation, libraries, operations, training
from covey.doctor.findings import Finding, Status
from covey.doctor.isolation import Check
from covey.doctor.report import report
from covey.errors import RunError, UserError
from covey.kernels import logprobs

SHIM = Path(verl.__file__).parents[1]
on_a_cpu = pytest.mark.skipif(bool(devices.count()), reason="needs a machine with no accelerator")

# In every process of the command, this notes each import of torch and each use of the network.
WATCH = """
import sys

def note(event, arguments):
    uses_network = event in ("socket.connect", "socket.sendto", "socket.getaddrinfo", "socket.gethostbyname")
    if uses_network or (event == "exec" and arguments[0].co_filename.endswith("/torch/torch_version.py")):
        with open({log!r}, "a") as log:
            print(event if uses_network else "torch", file=log)

sys.addaudithook(note)
"""


def doctor(*arguments, first_on_path=None, **variables):
    path = os.pathsep.join(map(str, filter(None, [first_on_path, *sys.path])))
    command, environment = [sys.executable, "-m", "covey", "doctor"], os.environ | {"PYTHONPATH": path} | variables
    return subprocess.run([*command, *arguments], env=environment, capture_output=True, text=True)


def write_package(folder, name, text=""):
    (folder / name).mkdir(parents=True)
    (folder / name / "__init__.py").write_text(text)


def write_distribution(folder, name, version, *fields):
    information = folder / f"{name.replace('-', '_')}-{version}.dist-info"
    information.mkdir(parents=True)
    (information / "METADATA").write_text("\n".join([f"Name: {name}", f"Version: {version}", *fields]))


@on_a_cpu
def test_a_sound_machine_passes_with_one_import_of_torch_and_no_network(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(WATCH.format(log=str(tmp_path / "events")))
    (tmp_path / "temporary").mkdir()
    result = doctor("--json", first_on_path=tmp_path, HF_TOKEN="hf_private", TMPDIR=str(tmp_path / "temporary"))
    assert (result.returncode, result.stderr) == (0, ""), result.stdout
    found = json.loads(result.stdout)
    for name in ("packages", "launchers", "torch", "devices", "matrix product", "attention", "kernels", "training"):
        assert found[name]["status"] == "ok", found[name]
    assert [found[name]["status"] for name in ("Triton", "compilation", "graphs")] == ["skipped"] * 3
    assert found["torch"]["facts"]["version"] == torch.__version__
    assert 0 < max(found["attention"]["facts"]["errors"].values()) < 1e-5
    assert found["training"]["facts"]["sampler_kl"] < 1e-8
    assert found["credentials"]["facts"]["Hugging Face"] is True
    assert "hf_private" not in result.stdout
    assert (tmp_path / "events").read_text().split() == ["torch"]
    assert not list((tmp_path / "temporary").glob("covey-*"))


def test_with_no_torch_the_rest_is_reported_and_the_status_is_2(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['torch'] = None")
    result = doctor("--devices", "2", first_on_path=tmp_path)
    assert (result.returncode, result.stderr) == (2, "Error: These checks did not pass: torch.\n")
    lines = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert lines[lines.index("problem torch torch is not installed.") + 1] == f"Fix: {installation.INSTALL_TORCH}"
    assert lines[0].startswith("ok versions covey ")
    assert lines[-1] == "skipped ranks since the torch check did not pass"


@pytest.mark.parametrize(
    ("ending", "arguments", "status", "told"),
    [
        ("raise OSError(text)", [], 2, "torch cannot be imported. OSError: *** *** http://***@proxy:1 ***"),
        ("print(text); os._exit(3)", ["--json"], 1, "*** *** http://***@proxy:1 ***"),
    ],
)
def test_a_broken_torch_that_quotes_secrets_is_reported_without_them(tmp_path, ending, arguments, status, told):
    (tmp_path / "token").write_text("hf_stored\n")
    text = 'text = f\'{os.environ["WANDB_API_KEY"]} hf_stored {os.environ["https_proxy"]} p@ssword\''
    write_package(tmp_path, "torch", f"import os\n{text}\n{ending}")
    secrets = {"WANDB_API_KEY": "0123abcd", "https_proxy": "http://me:p%40ssword@proxy:1"}
    result = doctor(*arguments, first_on_path=tmp_path, HF_TOKEN_PATH=str(tmp_path / "token"), **secrets)
    assert result.returncode == status
    assert told in result.stdout
    assert not [secret for secret in ("0123abcd", "hf_stored", "ssword") if secret in result.stdout + result.stderr]


def test_checks_share_a_process_until_one_does_not_return():
    names = ["passes", "warns", "raises", "refuses", "crashes", "exits", "hangs"]
    checks = [Check(name, f"doctor_checks:{name}", 1 if name == "hangs" else 60, fix="Mend it.") for name in names]
    checks += [
        Check("dependent", "doctor_checks:passes", 60, needs=["passes", "crashes"]),
        Check("further", "doctor_checks:passes", 60, needs=["dependent"]),
        Check("later", "doctor_checks:passes", 60, needs=["warns"]),
        Check("afresh", "doctor_checks:passes", 60, starts_afresh=True),
    ]
    found = dict(isolation.run(checks))

    first, same, later, afresh = (int(found[name].detail) for name in ("passes", "warns", "later", "afresh"))
    assert first == same
    assert len({first, later, afresh}) == 3
    assert not any(map(psutil.pid_exists, (first, later, afresh)))
    assert found["refuses"] == Finding(Status.PROBLEM, "The lists clash.", "Unset one.")
    for name, detail, output in [
        ("raises", "RuntimeError: an illegal memory access", "was met"),
        ("crashes", "Its process crashed with signal 11", "in crashes"),
        ("exits", "Its process ended with status 7.", ""),
        ("hangs", "It had not finished after 1 s.", "in hangs"),
    ]:
        assert (found[name].status, found[name].fix) == (Status.FAILED, "Mend it.")
        assert found[name].detail.startswith(detail)
        assert output in found[name].output
    assert found["raises"].output.startswith("Traceback")
    assert found["dependent"] == found["further"] == Finding(Status.SKIPPED, "since the crashes check did not pass")


@pytest.mark.parametrize(
    ("statuses", "error"), [([Status.FAILED, Status.PROBLEM], UserError), ([Status.WARNING, Status.FAILED], RunError)]
)
def test_a_problem_in_the_set_up_decides_the_status_and_the_json_stays_strict(monkeypatch, capsys, statuses, error):
    findings = [(str(status), Finding(status, "", facts={"error": float("nan")})) for status in statuses]
    monkeypatch.setattr(isolation, "run", lambda _: findings)
    with pytest.raises(error):
        report(None, as_json=True)
    assert json.loads(capsys.readouterr().out, parse_constant=pytest.fail)["failed"]["facts"] == {"error": "NaN"}


@pytest.fixture
def home(tmp_path, monkeypatch):
    """With no credentials."""
    monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path)})
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_credentials_are_found_in_variables_and_login_files(home):
    assert not any(credentials.present().facts.values())
    (home / ".netrc").write_text("machine other.org password unrelated\n")
    assert not any(credentials.present().facts.values())
    (home / ".netrc").write_text("machine other.org password unrelated\nmachine api.wandb.ai\n  password weights\n")
    os.environ.update(COVEY_JUDGE_API_KEY="verdict", HF_TOKEN="")
    assert credentials.present().detail == (
        "present: W&B (a login file), judge (COVEY_JUDGE_API_KEY); absent: Hugging Face, SwanLab, MLflow, Ray, proxy"
    )
    assert credentials.redacted("unrelated weights verdict", credentials.known_secrets()) == "*** *** ***"


def test_secrets_are_hidden_in_every_form_and_nothing_else_is(home):
    os.environ.update(HTTP_PROXY="me:sesame@proxy:1", AWS_SECRET_ACCESS_KEY="a+b=c\\d", MY_TOKEN="a+b=c\\d-longer")
    os.environ.update(TOKENIZERS_PARALLELISM="false", HF_HUB_DISABLE_IMPLICIT_TOKEN="1")
    basic = base64.b64encode(b"me:sesame").decode()
    quoted = ["me:sesame@proxy", f"Basic {basic}", "a%2Bb%3Dc%5Cd", repr("a+b=c\\d"), "a+b=c\\d-longer", "s3://a:b@c/d"]
    hidden = ["***@proxy", "Basic ***", "***", "'***'", "***", "s3://***@c/d"]
    harmless = {"text": "torch 2.1, false, https://example.org/a", "number": 1}
    found = credentials.redacted({"nested": quoted, **harmless}, credentials.known_secrets())
    assert found == {"nested": hidden, **harmless}


@pytest.fixture
def site(tmp_path, monkeypatch):
    """The only folder of installed packages."""
    (tmp_path / "site").mkdir()
    monkeypatch.setattr(sys, "path", [str(tmp_path / "site"), sysconfig.get_path("stdlib")])
    for name in ("verl", "verl_omni", "torchvision"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    monkeypatch.chdir(tmp_path)
    return tmp_path / "site"


def install_shim(site):
    write_distribution(site, "covey-verl", "0.1.0")
    for name in ("verl", "verl_omni"):
        (site / name).mkdir(exist_ok=True)
        shutil.copy(SHIM / name / "__init__.py", site / name)


def test_a_real_verl_is_found_however_it_meets_the_shim(site):
    reinstall = "pip install --force-reinstall --no-deps ./shim"
    replace = f"In covey's checkout, run: pip uninstall -y verl && {reinstall}"
    found = installation.launchers()
    assert (found.status, found.fix) == (Status.WARNING, f"In covey's checkout, run: {reinstall}")

    write_package(site, "verl", "raise SystemExit('it must not be imported')")
    write_distribution(site, "verl", "0.7.1")
    found = installation.launchers()
    assert (found.status, found.fix) == (Status.WARNING, replace)
    assert f"the real one, at {site / 'verl'}" in found.detail

    install_shim(site)
    found = installation.launchers()
    assert (found.status, found.fix) == (Status.WARNING, replace)
    assert "may be mixed" in found.detail

    (site / "verl" / "__init__.py").write_text("__version__ = '0.7.1'")
    found = installation.launchers()
    assert (found.status, found.fix) == (Status.PROBLEM, replace)


def test_a_checkout_of_verl_in_the_working_directory_hides_the_shim(site, tmp_path, monkeypatch):
    install_shim(site)
    (tmp_path / "verl").mkdir()  # a folder that is not a package hides nothing
    assert installation.launchers().status is Status.OK
    write_package(tmp_path / "app", "verl")
    monkeypatch.chdir(tmp_path / "app")
    found = installation.launchers()
    assert found.status is Status.PROBLEM
    assert found.fix == f"Work in a folder other than {tmp_path / 'app'}, and keep that out of PYTHONPATH."


def test_packages_and_extras_are_held_to_the_declared_versions(site):
    assert installation.packages().status is installation.extras().status is Status.SKIPPED
    required = ["torch>=2.9", "transformers>=5.17", "peft>=0.21; extra == 'lora'", "ray; extra == 'ray'"]
    fields = [f"Requires-Dist: {one}" for one in required] + ["Provides-Extra: lora", "Provides-Extra: ray"]
    write_distribution(site, "covey", "0.1.0", *fields)
    for name, version in {"torch": "2.9.0a0+145a3a7", "transformers": "4.57.1", "peft": "0.15.0"}.items():
        write_distribution(site, name, version)
    os.utime(site, (0, 0))  # or the listing that was read above may still count as fresh

    found = installation.packages()
    assert (found.status, found.detail) == (Status.PROBLEM, "covey needs transformers>=5.17, but 4.57.1 is installed")
    assert installation.extras() == Finding(
        Status.WARNING,
        "covey needs peft>=0.21, but 0.15.0 is installed; installed: lora; absent: ray",
        "In covey's checkout, run: pip install '.[lora]'",
        {"lora": {"peft": "0.15.0"}, "ray": {"ray": None}},
    )


def test_the_vllm_in_a_vendors_image_is_not_updated_at_the_cost_of_its_torch(site):
    fields = ["Requires-Dist: peft>=0.21; extra == 'lora'", "Requires-Dist: vllm>=0.30; extra == 'vllm'"]
    write_distribution(site, "covey", "0.1.0", *fields, "Provides-Extra: lora", "Provides-Extra: vllm")
    write_distribution(site, "peft", "0.15.0")
    write_distribution(site, "vllm", "0.20.2+rocm702")

    found = installation.extras()
    assert "covey needs vllm>=0.30, but 0.20.2+rocm702 is installed" in found.detail
    assert found.fix.startswith("Only a run that names vllm uses it.")
    assert found.fix.endswith("pip install '.[lora]'")


def test_a_torchvision_for_another_torch_is_named(site, monkeypatch):
    monkeypatch.setattr(libraries.heap, "importing", torch.no_grad)  # which leaves the tests' collector alone
    assert libraries.torchvision().status is Status.SKIPPED
    write_package(site, "torchvision", "raise RuntimeError('operator torchvision::nms does not exist')")
    write_distribution(site, "torchvision", "0.29.1")
    write_distribution(site, "torch", "2.13.0+cpu")
    os.utime(site, (0, 0))
    found = libraries.torchvision()
    assert found.status is Status.PROBLEM
    assert found.detail.startswith("torchvision 0.29.1 does not work with torch 2.13.0+cpu")
    assert "pip uninstall -y torchvision" in found.fix


@pytest.mark.parametrize(
    ("total", "free", "status", "fix"),
    [(64, 64, Status.WARNING, "--shm-size"), (8192, 10, Status.WARNING, "Delete"), (8192, 8000, Status.OK, "")],
)
def test_shared_memory(monkeypatch, tmp_path, total, free, status, fix):
    monkeypatch.setattr(installation, "SHARED_MEMORY", tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: (total * 2**20, (total - free) * 2**20, free * 2**20))
    found = installation.shared_memory()
    assert found.status is status
    assert f"{free:,} of {total:,} MiB free" in found.detail
    assert fix in found.fix


@pytest.mark.skipif(bool(torch.version.cuda or torch.version.hip), reason="needs a CPU build of torch")
def test_a_cpu_build_beside_a_gpu_and_clashing_lists_are_problems(monkeypatch, tmp_path):
    monkeypatch.setattr("covey.devices.stack.DEVICE_FILES", tmp_path)
    assert hardware.toolkit().status is Status.SKIPPED
    (tmp_path / "nvidia0").touch()
    found = hardware.toolkit()
    assert (found.status, found.fix) == (Status.PROBLEM, "Install a build of torch for CUDA.")
    assert "NVIDIA GPU" in found.detail

    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "4,5")
    assert hardware.visibility().facts["ROCR_VISIBLE_DEVICES"] == "4,5"
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "4,5")
    with pytest.raises(UserError, match="counts within ROCR_VISIBLE_DEVICES"):
        hardware.visibility()


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
def test_what_triton_lacks_to_build_its_launcher(monkeypatch, tmp_path):
    monkeypatch.delenv("CC", raising=False)
    assert compiler.fault() is None
    monkeypatch.setenv("CC", "false")
    assert compiler.fault()[0].endswith("cannot compile C.")
    monkeypatch.setenv("CC", "no-such-cc")
    assert compiler.fault()[0] == "CC is 'no-such-cc', which is not a program."
    monkeypatch.delenv("CC")
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: str(tmp_path))
    assert compiler.fault()[0] == f"Python's headers are not in {tmp_path}."
    monkeypatch.setenv("PATH", str(tmp_path))
    assert compiler.fault()[0] == "There is no C compiler."


@pytest.fixture
def untried(triton_device):
    operations._trial.cache_clear()
    yield
    operations._trial.cache_clear()


@pytest.mark.usefixtures("untried")
def test_a_triton_with_no_compiler_is_a_warning_and_torchs_kernels_are_checked(monkeypatch, tmp_path):
    def launch(*_):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr("covey.kernels.triton.packed_attention.forward", launch)
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    found = operations.triton()
    assert found.status is Status.WARNING
    assert found.detail.endswith("Failed to find C compiler. There is no C compiler.")
    assert found.fix.startswith("Install gcc")
    assert operations.kernels().status is Status.OK
    assert operations.compilation() == operations.graphs() == Finding(Status.SKIPPED, "since Triton does not work")


@pytest.mark.slow
@pytest.mark.usefixtures("untried")
def test_tritons_kernels_are_measured_and_a_failed_trial_is_a_warning(monkeypatch):
    assert operations.triton().status is Status.OK
    found = operations.kernels()
    assert (found.status, found.detail[:11]) == (Status.OK, "6 in Triton")
    assert max(found.facts["errors"].values()) > 0
    assert operations.compilation().status is Status.OK
    monkeypatch.setattr(devices, "Recorder", lambda: 1 / 0)
    found = operations.graphs()
    assert found.status is Status.WARNING
    assert "ZeroDivisionError" in found.detail
    assert "system.graphs=false" in found.fix


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rounding_passes_and_wrong_arithmetic_fails(monkeypatch, dtype):
    monkeypatch.setattr(devices, "preferred_dtype", lambda _: dtype)
    for check in (operations.matrix_product, operations.attention, operations.kernels):
        assert check().status is Status.OK
    real = operations.scaled_dot_product_attention
    for wrong in (lambda *states, **_: real(*states), lambda *states, **options: real(*states, **options) * torch.nan):
        monkeypatch.setattr(operations, "scaled_dot_product_attention", wrong)
        found = operations.attention()
        assert found.status is Status.FAILED
        assert "the result is off by" in found.detail


@pytest.mark.slow
@on_a_cpu
def test_training_passes_on_the_warning_of_a_run_that_takes_a_slower_path(monkeypatch, tmp_path):
    real = logprobs._reduce_rows
    monkeypatch.setattr(logprobs, "_reduce_rows", lambda logits, *rest: real(2 * logits, *rest))
    found = training.one_process(tmp_path)
    assert found.status is Status.WARNING
    assert "plain path" in found.detail


def test_more_ranks_than_devices_is_a_problem(monkeypatch, tmp_path):
    monkeypatch.setattr(devices, "count", lambda: 2)
    found = training.ranks(tmp_path, 4)
    assert (found.status, found.detail) == (Status.PROBLEM, "--devices is 4, but this process sees 2.")


@pytest.mark.slow
@on_a_cpu
@pytest.mark.usefixtures("ray_cluster")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_two_ranks_train_as_one_does(monkeypatch, tmp_path, dtype):
    monkeypatch.setattr(devices, "preferred_dtype", lambda _: dtype)
    found = training.ranks(tmp_path, 2)
    assert not found.is_bad, found
    assert 0 < found.facts["error"] < training.MOST_RANK_ERROR[dtype] / 2


@pytest.mark.slow
@on_a_cpu
@pytest.mark.usefixtures("ray_cluster")
def test_ranks_that_lose_a_group_fail_even_in_bf16(monkeypatch, tmp_path):
    def update(step, groups, real=training.Step.update):
        real(step, groups[1:] if step._run.plan.recipe.cluster.has_workers else groups)

    monkeypatch.setattr(devices, "preferred_dtype", lambda _: torch.bfloat16)
    monkeypatch.setattr(training.Step, "update", update)
    found = training.ranks(tmp_path, 2)
    assert found.status is Status.FAILED
    assert found.facts["error"] > 0.2


@pytest.mark.slow
@on_a_cpu
def test_a_step_is_large_enough_that_a_sampler_with_stale_weights_fails_even_in_bf16(tmp_path):
    batches = []

    def sample_ahead(step):
        batches.extend(step.sample(step.draw()) for _ in range(2 if step.number == 1 else 0))
        step.update(batches[step.number - 1])

    run = training._train(training._make_task(tmp_path, torch.bfloat16, 4), tmp_path / "run", sample_ahead)
    assert run.sampler_kl > 3 * training.MOST_SAMPLER_KL[torch.bfloat16]
    assert training._fault(run, torch.bfloat16).startswith("The sampler's KL to the trainer is")


@pytest.mark.slow
@on_a_cpu
def test_the_command_checks_ranks_on_a_ray_of_its_own():
    result = doctor("--devices", "2", "--json", RAY_ADDRESS="ray://refused")
    assert result.returncode == 0, result.stdout
    assert json.loads(result.stdout)["ranks"]["facts"]["error"] < 1e-3
