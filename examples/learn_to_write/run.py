"""Pre-train a small Qwen-Image until it half spells, teach it by FlowGRPO against OCR, and run a control."""

import argparse
import json
import time
from pathlib import Path

import torch
from pretrain import pretrain
from report import draw_sheet, figures, read_validations
from words import split_words, write_rows

import covey
from covey.recipe import load_recipe

HERE = Path(__file__).resolve().parent
RECIPE = HERE / "recipe.yaml"
SHUFFLED = f"reward.function={HERE / 'shuffled_ocr.py'}:compute_score"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="changes to recipe.yaml, for both runs")
    parser.add_argument("--out", type=Path, default=Path("runs/learn_to_write"), help="a new folder for everything")
    parser.add_argument("--seed", type=int, default=0, help="of pre-training and of both runs")
    parser.add_argument("--held-out", choices=["dev", "test"], default="test", help="use dev to choose settings")
    parser.add_argument("--pretrain-words", type=int, default=2048, help="how many to render, up to the default")
    parser.add_argument("--vae-steps", type=int, default=1000, help="of pre-training")
    parser.add_argument("--stop-at", type=float, default=0.3, help="the OCR score at which pre-training stops")
    arguments = parser.parse_intermixed_args()
    if arguments.out.exists():
        parser.error(f"{arguments.out} exists already; remove it, or choose another --out")
    return arguments


def report(out: Path) -> None:
    before, *_, after = read_validations(out / "ocr")
    validations = {"before": before, "after": after, "control": read_validations(out / "control")[-1]}
    results = {name: figures(validation, before) for name, validation in validations.items()}
    (out / "results.json").write_text(json.dumps(results, indent=2) + "\n")
    draw_sheet(validations).save(out / "pictures.png", optimize=True)
    for name, result in results.items():
        print(f"{name:8}", *(f"{key} {value:6.3f}" for key, value in result.items()), sep="   ")


def main() -> None:
    arguments, words, start = parse_arguments(), split_words(), time.monotonic()
    out, held_out = arguments.out.resolve(), arguments.held_out
    overrides = [
        f"seed={arguments.seed}",
        f"model.path={out / 'pipeline'}",
        f"data.train_files={out / 'train.jsonl'}",
        f"data.val_files={out / held_out}.jsonl",
        *arguments.overrides,
    ]
    load_recipe(RECIPE, overrides)  # a mistyped setting should not wait for pre-training to end
    out.mkdir(parents=True)
    for split in ("train", "dev", "test"):
        write_rows(out / f"{split}.jsonl", words[split], split)

    torch.set_num_threads(1)  # a model this small gains little from more, and its numbers would depend on how many
    rendered = words["pretrain"][: arguments.pretrain_words]
    pretrain(out / "pipeline", rendered, words["probe"], arguments.vae_steps, arguments.stop_at, arguments.seed)
    covey.train(RECIPE, [*overrides, f"run.dir={out / 'ocr'}"])
    covey.train(RECIPE, [*overrides, SHUFFLED, f"run.dir={out / 'control'}"])
    report(out)
    print(f"That took {(time.monotonic() - start) / 60:.1f} minutes. See {out / 'pictures.png'}")


if __name__ == "__main__":
    try:
        main()
    except (covey.UserError, covey.RunError) as error:
        raise SystemExit(str(error)) from None
