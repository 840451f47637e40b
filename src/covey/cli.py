"""The `covey` command. Heavy imports wait until the arguments have been checked."""

import gc
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

import covey
from covey.errors import UserError
from covey.exits import exit_status
from covey.recipe import bundled_names, load_recipe
from covey.run import heap

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
data_app = typer.Typer(help="Prepare a dataset.", no_args_is_help=True, rich_markup_mode=None)
app.add_typer(data_app, name="data")


def _not_an_option(word: str) -> str:
    """A command that takes settings lets unknown options through, and one may land here."""
    if word.startswith("-") and not Path(word).exists():
        raise UserError(f"There is no option {word}; --help lists them.")
    return word


RecipeArgument = Annotated[
    str,
    typer.Argument(
        metavar="RECIPE",
        callback=_not_an_option,
        help=f"A YAML file, or a bundled recipe: {', '.join(bundled_names())}.",
    ),
]
OverridesArgument = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Settings to change, such as optimizer.lr=1e-5.")
]
SourceOption = Annotated[
    Path | None, typer.Option(help="A folder with the dataset's files, to read in place of the Hub.")
]
OutOption = Annotated[
    Path | None,
    typer.Option(metavar="FILE.jsonl", help="Write the responses here, and any pictures to the folder FILE."),
]
Dtype = Literal["float32", "bfloat16", "float16"]

_TAKES_SETTINGS = {"ignore_unknown_options": True}  # so that `--lr` is told how a setting is written


def _show_version(asked: bool) -> None:
    if asked:
        print(f"covey {covey.__version__}")
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Post-train language and diffusion models by reinforcement learning."""


@app.command(context_settings=_TAKES_SETTINGS)
def train(recipe: RecipeArgument, overrides: OverridesArgument = None) -> None:
    """Train a model, or resume training it."""
    resolved = load_recipe(recipe, overrides or ())
    with heap.importing():
        from covey import commands
    commands.train(resolved)


@app.command(context_settings=_TAKES_SETTINGS)
def check(
    recipe: RecipeArgument,
    overrides: OverridesArgument = None,
    sample: Annotated[
        bool, typer.Option("--sample", help="Also load the model, and show a few scored groups.")
    ] = False,
    groups: Annotated[int | None, typer.Option(min=1, metavar="N", help="Sample N groups, and not 8.")] = None,
    out: OutOption = None,
) -> None:
    """Check a recipe's settings, data, template and reward. Only --sample loads weights."""
    if (groups or out) and not sample:
        raise UserError("--groups and --out are for what --sample generates. Add --sample.")
    resolved = load_recipe(recipe, overrides or ())
    with heap.importing():
        from covey import commands
    if not sample:
        commands.check(resolved)
        return
    from covey.commands.previewing import preview

    preview(resolved, groups or 8, out and out.expanduser())


@app.command("eval", context_settings=_TAKES_SETTINGS)
def evaluate(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            callback=_not_an_option,
            help="A run folder, a checkpoint, a model, an adapter, or a recipe for the model it names.",
        ),
    ],
    overrides: OverridesArgument = None,
    recipe: Annotated[
        str | None, typer.Option(help="The data, reward and limits to score it by. By default, its run's.")
    ] = None,
    data: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE", help="Score on this file, not data.val_files. It may be repeated."),
    ] = None,
    n: Annotated[
        int | None,
        typer.Option("-n", min=1, metavar="N", help="Responses to each problem, for pass@k up to N. They are sampled."),
    ] = None,
    seed: Annotated[
        int | None, typer.Option(min=0, help="Decides every sample. By default, the recipe's, or 0.")
    ] = None,
    pass_score: Annotated[
        float | None, typer.Option(metavar="SCORE", help="The least score that passes. By default, an acc of 1 does.")
    ] = None,
    out: OutOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the results as JSON.")] = False,
) -> None:
    """Score a model on validation data, with pass@k and confidence intervals."""
    with heap.importing():
        from covey.commands.evaluating import evaluate as score
        from covey.evaluation.recipes import Request
    score(Request(model, overrides or (), recipe, data or (), n, seed), pass_score, out and out.expanduser(), as_json)


@app.command("report")
def report_runs(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run folders. Several are compared.")],
    out: Annotated[
        Path | None,
        typer.Option(help="The page to write. By default, RUN/report.html, or comparison.html for several."),
    ] = None,
) -> None:
    """Write a page with a run's curves, diagnoses and responses, or one that compares runs."""
    from covey.report.page import report

    print(report([run.expanduser() for run in runs], out and out.expanduser()))


@app.command()
def doctor(
    devices: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Also check that N devices, or else N CPU ranks, train as one does."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for a bug report.")] = False,
) -> None:
    """Check this machine by running each part of training on it, and say how to fix what is wrong."""
    from covey.doctor.report import report

    report(devices, as_json)


@app.command()
def export(
    checkpoint: Annotated[Path, typer.Argument(help="A global_step_<s> folder, or a run folder for its latest.")],
    out: Annotated[Path, typer.Argument(help="The new folder to write.")],
    merge: Annotated[bool, typer.Option("--merge", help="Merge a LoRA adapter into its base model.")] = False,
    dtype: Annotated[Dtype | None, typer.Option(help="Round the weights. By default they stay as stored.")] = None,
    trust_remote_code: Annotated[bool, typer.Option("--trust-remote-code", help="Run the model's own code.")] = False,
) -> None:
    """Write a checkpoint, covey's or verl's, as a folder that Transformers, PEFT or Diffusers loads."""
    from covey.export import export as write

    print(write(checkpoint.expanduser(), out.expanduser(), "merged" if merge else "alone", dtype, trust_remote_code))


@app.command(context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False})
def translate(
    module: Annotated[str, typer.Argument(help="What follows `python -m`, such as verl.trainer.main_ppo.")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[ARG]...", help="The rest of the command.")] = None,
) -> None:
    """Print the recipe that equals a verl or VeRL-Omni command. Notices go to standard error."""
    gc.disable()  # this process lives under a second, and collecting would take a good part of that
    from covey import compat

    translation = compat.translate(module, arguments or [])
    for notice in translation.notices:
        print(f"Notice: {notice}", file=sys.stderr)
    sys.stdout.buffer.write(translation.as_yaml().encode())  # a recipe is UTF-8, whatever the locale
    gc.freeze()  # and again at its exit


@data_app.command()
def gsm8k(
    out: Annotated[Path | None, typer.Option(help="The folder to write to. By default, ~/data/gsm8k[_LAYOUT].")] = None,
    source: SourceOption = None,
    layout: Annotated[
        Literal["plain", "tool", "tool_agent", "interaction", "sft"],
        typer.Option(help="With a tool that checks answers, with a user who does, or as conversations to imitate."),
    ] = "plain",
) -> None:
    """Write GSM8K as train.parquet and test.parquet."""
    from covey.data.gsm8k import prepare
    from covey.data.script import report

    report(prepare(_folder(out, "gsm8k", layout), source and source.expanduser(), layout))


@data_app.command()
def geo3k(
    out: Annotated[Path | None, typer.Option(help="The folder to write to. By default, ~/data/geo3k[_LAYOUT].")] = None,
    source: SourceOption = None,
    layout: Annotated[
        Literal["plain", "tool"], typer.Option(help="With a tool that checks answers, or not.")
    ] = "plain",
) -> None:
    """Write Geometry3K, which has images, as train.parquet and test.parquet."""
    from covey.data.geo3k import prepare
    from covey.data.script import report

    report(prepare(_folder(out, "geo3k", layout), source and source.expanduser(), layout))


@data_app.command()
def mmk12(
    out: Annotated[Path, typer.Option(help="The folder to write to.")] = Path("~/data/mmk12"),
    source: SourceOption = None,
) -> None:
    """Write MMK12, or any problems with an image each in its columns, as train.parquet and test.parquet."""
    from covey.data.mmk12 import prepare
    from covey.data.script import report

    report(prepare(out.expanduser(), source and source.expanduser()))


@data_app.command()
def math(
    out: Annotated[Path, typer.Option(help="The folder to write to.")] = Path("~/data/math"),
    source: SourceOption = None,
) -> None:
    """Write MATH as train.parquet and test.parquet."""
    from covey.data.math import prepare
    from covey.data.script import report

    report(prepare(out.expanduser(), source and source.expanduser()))


@data_app.command()
def ocr(
    source: Annotated[Path, typer.Option(help="A folder with train.txt and test.txt.")] = Path("~/data/ocr"),
    out: Annotated[Path | None, typer.Option(help="The folder to write to. By default, SOURCE/LAYOUT.")] = None,
    layout: Annotated[
        Literal["qwen_image", "sd3"],
        typer.Option(help="sd3 has no system message or negative prompt, and suits Wan too."),
    ] = "qwen_image",
) -> None:
    """Write prompts for text in pictures as train.parquet and test.parquet.

    Each line is a prompt, and its first text in double quotes is what the picture should show. The usual prompts are
    Flow-GRPO's (Jie Liu and others, MIT licence): https://github.com/yifan123/flow_grpo/tree/main/dataset/ocr
    """
    from covey.data.ocr import prepare
    from covey.data.script import report

    report(prepare((out or source / layout).expanduser(), source.expanduser(), layout))


def _folder(out: Path | None, dataset: str, layout: str) -> Path:
    return (out or Path("~/data", dataset if layout == "plain" else f"{dataset}_{layout}")).expanduser()


def main() -> None:
    with exit_status():
        app(prog_name="covey")
