"""The `covey` command. Heavy imports wait until the arguments have been checked."""

import signal
import sys
from pathlib import Path
from types import FrameType
from typing import Annotated, NoReturn

import typer

import covey
from covey.recipe import bundled_names, load_recipe

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
data_app = typer.Typer(help="Prepare a dataset.", no_args_is_help=True, rich_markup_mode=None)
app.add_typer(data_app, name="data")

RecipeArgument = Annotated[
    str, typer.Argument(metavar="RECIPE", help=f"A YAML file, or a bundled recipe: {', '.join(bundled_names())}.")
]
OverridesArgument = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Settings to change, such as optimizer.lr=1e-5.")
]


def _show_version(asked: bool) -> None:
    if asked:
        print(f"covey {covey.__version__}")
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Post-train language models by reinforcement learning."""


@app.command()
def train(recipe: RecipeArgument, overrides: OverridesArgument = None) -> None:
    """Train a model."""
    covey.train(recipe, overrides or ())


@app.command()
def check(recipe: RecipeArgument, overrides: OverridesArgument = None) -> None:
    """Check a recipe's settings, data, template and reward, without loading weights."""
    resolved = load_recipe(recipe, overrides or ())

    from covey import commands

    commands.check(resolved)


@data_app.command()
def gsm8k(
    out: Annotated[Path, typer.Option(help="The folder to write to.")] = Path("~/data/gsm8k"),
    source: Annotated[
        Path | None, typer.Option(help="A folder with train.jsonl and test.jsonl, to read in place of the Hub.")
    ] = None,
) -> None:
    """Write GSM8K as train.parquet and test.parquet."""
    from covey.data.gsm8k import prepare

    for path, num_rows in prepare(out.expanduser(), source and source.expanduser()).items():
        print(f"Wrote {num_rows:,} rows to {path}.")


def _stop(number: int, _: FrameType | None) -> NoReturn:
    """Unwind, so that the workers are ended. A second signal does not wait for that."""
    signal.signal(number, signal.SIG_DFL)
    sys.exit(128 + number)


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _stop)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        signal.signal(signal.SIGHUP, _stop)
    try:
        app(prog_name="covey")
    except (covey.UserError, covey.RunError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, covey.UserError) else 1)
