"""A real pretrained model, which is downloaded on first use (270 MB)."""

import pytest
import torch
import transformers

import covey
import pages
import tiny
from covey.data import gsm8k

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_greedy_answers_equal_generate_and_the_quickstart_takes_a_step(tmp_path, capsys):
    overrides = ["train.steps=1", "train.prompts_per_step=2", "data.max_val_rows=4", "system.device=cpu"]
    run = covey.train("quickstart", [*overrides, "run.save_model=false", f"run.dir={tmp_path}"])

    assert "on the fast path" in capsys.readouterr().out
    assert tiny.read_metrics(run)[1]["training/rollout_probs_diff_max"] < 1e-4
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    for line in tiny.read_lines(run / "validation" / "0.jsonl"):
        output = model.generate(torch.tensor([line["prompt_ids"]]), max_new_tokens=12, do_sample=False)
        assert output[0].tolist() == line["prompt_ids"] + line["response_ids"]


@pytest.mark.slow
def test_the_gsm8k_recipe_runs_on_real_rows(shared, tmp_path):
    assert list(gsm8k.prepare(tmp_path, shared / "data" / "gsm8k").values()) == [7473, 1319]
    files = [f"data.train_files={tmp_path / 'train.parquet'}", f"data.val_files={tmp_path / 'test.parquet'}"]
    sizes = [
        "train.prompts_per_step=2",
        "train.prompts_per_update=1",
        "sampling.max_response_length=48",
        "data.max_val_rows=4",
    ]

    run = covey.train(
        "gsm8k",
        [
            f"model.path={MODEL}",
            *files,
            *sizes,
            "train.steps=2",
            "system.device=cpu",
            "run.save_model=false",
            f"run.dir={tmp_path / 'run'}",
        ],
    )

    metrics = tiny.read_metrics(run)
    assert [step for step in metrics if "val-core/openai/gsm8k/acc/mean@1" in metrics[step]] == [0, 2]
    assert all(metrics[step]["training/rollout_probs_diff_max"] < 1e-4 for step in (1, 2))
    assert tiny.read_lines(run / "validation" / "2.jsonl")[0]["gts"] == "18"


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides", ["seed=0", "seed=1", "seed=2", "algorithm.advantage=gae", "lora.rank=16 optimizer.lr=3e-4"]
)
def test_the_quickstart_gains_20_points_on_unseen_problems(tmp_path, capsys, overrides):
    run = covey.train("quickstart", [*overrides.split(), "run.save_model=false", f"run.dir={tmp_path}"])
    first, *_, last = (
        data["val-core/covey/lookup/acc/mean@1"]
        for data in tiny.read_metrics(run).values()
        if "val-aux/failures" in data
    )
    assert last >= first + 0.2
    assert "no learning signal" not in capsys.readouterr().out
    if overrides == "seed=0":  # the quickstart as it comes
        assert pages.runs_in(run / "report.html")[0]["diagnoses"] == []
