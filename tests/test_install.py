"""The two distributions, installed into a clean environment outside the checkout. Each test installs torch."""

import subprocess
import sys
from pathlib import Path

import pytest

import tiny

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

CHECKOUT = Path(__file__).parents[1]


@pytest.mark.parametrize("source", ["wheels", "git"])
def test_it_installs_and_trains(tmp_path, source):
    def run(*command):
        subprocess.run([*map(str, command)], cwd=tmp_path, check=True)

    if source == "wheels":
        for project in (CHECKOUT, CHECKOUT / "shim"):
            run(sys.executable, "-m", "build", "--outdir", "dist", project)  # the wheel is built from the sdist
        packages = list(tmp_path.glob("dist/*.whl"))
    else:
        url = f"git+{CHECKOUT.as_uri()}"
        packages = [url, f"{url}#subdirectory=shim"]
    run(sys.executable, "-m", "venv", "clean")
    run("clean/bin/pip", "install", "--quiet", *packages)

    model = tiny.save_checkpoint(tmp_path, tiny.make_model())
    rows = tiny.write_rows(tmp_path / "rows.jsonl", list("abcd"), data_source="openai/gsm8k")
    run(
        *(
            "clean/bin/python",
            "-I",
            "-m",
            "verl.trainer.main_ppo",
            f"data.train_files={rows}",
            f"data.val_files={rows}",
        ),
        *(
            f"actor_rollout_ref.model.{key}"
            for key in (f"path={model['path']}", f"tokenizer_path={model['tokenizer']}", "lora_rank=2")
        ),
        *("data.train_batch_size=2", "data.max_response_length=8", "trainer.total_epochs=1", "trainer.save_freq=2"),
    )
    run("clean/bin/covey", "export", "checkpoints/verl_examples/gsm8k", "merged", "--merge")
    run(
        "clean/bin/covey",
        "train",
        "quickstart",
        f"model.path={model['path']}",
        f"model.tokenizer={model['tokenizer']}",
        "train.steps=1",
    )
    run("clean/bin/python", "-I", "-m", "verl_omni.trainer.main_diffusion", "--help")
    run("clean/bin/covey", "data", "ocr", "--help")
    assert (tmp_path / "merged" / "model.safetensors").exists()
    assert list(tiny.read_metrics(tmp_path / "runs" / "quickstart")) == [0, 1]
