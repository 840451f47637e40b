"""A reader of the manual, who does what each block of a page says, with tiny models in place of the Hub's.

What cannot run here, such as an install or a job for eight GPUs, is checked as far as it can be. A block or a command
of any other kind is an error, so that none gets into the docs untried.
"""

import argparse
import gc
import json
import os
import re
import runpy
import subprocess
import sys
import tomllib
from contextlib import nullcontext, redirect_stdout, suppress
from functools import partialmethod
from pathlib import Path

import huggingface_hub
import transformers
import typer
import yaml

import dockerfiles
import tiny_judge
import tiny_pipelines
import tiny_vision
from covey import cli, commands, compat
from covey.compat import torchrun
from covey.recipe import load_recipe
from covey.run import heap
from manual_pages import CHECKOUT

STAND_INS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": "language",
    "Qwen/Qwen2.5-0.5B-Instruct": "language",
    "Qwen/Qwen3-0.6B": "language",
    "Qwen/Qwen3-4B-Instruct-2507": "language",
    "Qwen/Qwen3-32B": "language",
    "Skywork/Skywork-Reward-V2-Llama-3.2-3B": "classifier",
    "HuggingFaceTB/SmolVLM-256M-Instruct": "idefics3",
    "Qwen/Qwen2.5-VL-3B-Instruct": "qwen2_5_vl",
    "Qwen/Qwen3-VL-8B-Instruct": "judge",
    "Qwen/Qwen-Image": "qwen_image",
    "stabilityai/stable-diffusion-3.5-medium": "sd3",
}
EXTRAS = set(tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["optional-dependencies"])
_ASSIGNMENT = re.compile(r"[A-Z_]+=")


def save_stand_ins(folder):
    for family in ("idefics3", "qwen2_5_vl"):
        tiny_vision.save_model(folder / family, family)
    tiny_pipelines.qwen_image().save_pretrained(folder / "qwen_image")
    tiny_pipelines.sd3(with_t5=True).save_pretrained(folder / "sd3")
    tiny_judge.save_judge(folder / "judge")

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "qwen2_5_vl")  # its template knows tools
    ids = {f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in ("bos", "eos", "pad")}
    shape = tiny_vision.TEXT | ids | {"vocab_size": len(tokenizer)}
    kinds = {
        "language": transformers.Qwen2ForCausalLM(transformers.Qwen2Config(**shape)),
        "classifier": transformers.Qwen2ForSequenceClassification(transformers.Qwen2Config(**shape, num_labels=1)),
    }
    for name, model in kinds.items():
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)

    record = {"question": "1 + 1?", "answer": "#### 2", "problem": "1 + 1?", "solution": r"\boxed{2}"}
    (folder / "dataset").mkdir()
    for split, num_rows in (("train", 1024), ("test", 32)):  # verl's default batch is 1,024
        (folder / "dataset" / f"{split}.jsonl").write_text(f"{json.dumps(record)}\n" * num_rows)


def furnish(folder, stand_ins):
    """Transformers and Diffusers take a Hub name for a folder, if there is one of that name."""
    for name, kind in STAND_INS.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).symlink_to(stand_ins / kind)
    (folder / "examples").symlink_to(CHECKOUT / "examples")
    (folder / "pictures").mkdir()
    for name in ("7a", "7b"):
        (folder / "pictures" / f"{name}.png").write_bytes(tiny_vision.picture(48, 32))
    (folder / "data" / "ocr").mkdir(parents=True)
    for split in ("train", "test"):
        (folder / "data" / "ocr" / f"{split}.txt").write_text("\n".join(tiny_pipelines.PROMPTS))


def shrink(recipe):
    """The same kind of run, in a second or two."""
    changes = ["system.device=cpu", "reward.workers=1", "data.max_val_rows=2", "train.steps=2"]
    changes += [] if recipe.data.weights else ["data.max_train_rows=4"]
    changes += [f"train.prompts_per_step={min(recipe.train.prompts_per_step, 2)}", "train.prompts_per_update=null"]
    if recipe.diffusion.method:
        changes += ["sampling.n=2", "train.steps=1", "val_denoising.steps=2"]
        changes += ["denoising.height=32", "denoising.width=32", "denoising.max_text_length=32"]
        if recipe.judge.model:
            changes += ["reward.options.max_tokens=4"]
    elif not recipe.supervised.method:
        changes += [f"sampling.max_response_length={min(recipe.sampling.max_response_length, 64)}"]
    return load_recipe(recipe.model_dump(exclude_unset=True), changes)


class Unchecked(Exception):
    pass


class _Parsed(BaseException):
    """A script has accepted its arguments."""


class Reader:
    """`folder` is the working directory and the home. Only a `patient` reader starts Ray and the doctor."""

    def __init__(self, folder, stand_ins, monkeypatch, *, patient=False):
        self.monkeypatch, self.patient = monkeypatch, patient
        self.names = {"__name__": "__main__"}
        self.images = set()
        self.unused_files = set()
        self._lacks_outputs = False  # of a script that was not run to its end
        self._real_train = commands.train

        furnish(folder, stand_ins)
        monkeypatch.chdir(folder)
        for name in [name for name in os.environ if name.startswith(("WANDB_", "RAY_ADDRESS", "WORKSPACE"))]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("HOME", str(folder))
        monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
        monkeypatch.setenv("WANDB_MODE", "offline")
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: stand_ins / "dataset")
        monkeypatch.setattr(commands, "train", self._train)
        monkeypatch.setattr(heap, "importing", nullcontext)  # this process does not exist for one run

    def follow(self, block):
        self.unused_files -= {name for name in self.unused_files if name in block.text}
        try:
            if block.file:
                Path(block.file).write_text(block.text)
                self.unused_files.add(block.file)
            elif block.language == "python":
                exec(compile(block.text, block.place, "exec"), self.names)
            elif block.language == "yaml":
                load_recipe({"model": {"path": "any"}, "data": {"train_files": "any"}} | yaml.safe_load(block.text))
            elif block.language in ("sh", "bash"):
                for line in block.text.replace("\\\n", " ").splitlines():
                    self._type(line)
            else:
                raise Unchecked(f"Nothing tries a block of {block.language!r}. Make it a file, and use it.")
        except BaseException as error:
            error.add_note(f"In the block at {block.place}")
            raise

    def _train(self, recipe, *arguments, **options):
        """One that cannot run here has at least been loaded, or translated."""
        is_own = recipe.system.engine == recipe.system.trainer == "covey"
        can_run = is_own and self._can_start(sum(recipe.cluster.pool_sizes.values())) and not self._lacks_outputs
        return self._real_train(shrink(recipe), *arguments, **options) if can_run else None

    def _can_start(self, num_devices):
        return num_devices <= (2 if self.patient else 1)

    def _type(self, line):
        command, _, target = line.partition(" > ")
        words = _expand(command)
        if not target:
            self._run(words)
            return
        with Path(*_expand(target)).open("w") as file, redirect_stdout(file):
            self._run(words)

    def _run(self, words):
        match words:
            case []:
                pass
            case [assignment, *command] if _ASSIGNMENT.match(assignment):
                self._run(command)
            case ["export", assignment]:
                self.monkeypatch.setenv(*assignment.split("=", 1))
            case ["covey", "doctor", *flags]:
                options = _parse_covey(["doctor", *flags])
                if self.patient and self._can_start(options["devices"] or 1):
                    subprocess.run(words, check=True)
            case ["covey", *arguments]:
                self._main(cli.main, "covey", arguments)
            case ["python" | "python3", "-m", "pytest", *arguments] | ["pytest", *arguments]:
                _check_paths(word for word in arguments if word.startswith("tests/"))
            case [python, "-m", "pytest", *arguments] if python.endswith("/bin/python"):
                self._run(["pytest", *arguments])
            case ["python" | "python3", "-m", module, *arguments] if module.startswith("verl"):
                self._main(lambda: runpy.run_module(module, run_name="__main__"), module, arguments)
            case ["python" | "python3", script, *arguments] if "/data_p" in script:
                self._main(lambda: runpy.run_path(script, run_name="__main__"), script, arguments)
            case ["python" | "python3", script, *arguments]:
                self._check_script(CHECKOUT / script, arguments)
            case ["torchrun", "--standalone", ranks, "-m", module, *arguments]:
                torchrun.Launch(0, int(ranks.removeprefix("--nproc_per_node=")), 1).translate(module, arguments)
            case ["bash", script, *arguments]:
                self._run(_launched_by(script, arguments))
            case ["printf", *_]:
                print(subprocess.check_output(words, text=True), end="")
            case ["sbatch", *arguments]:
                _check_job(arguments)
            case ["pip", "install", *arguments] | ["uv", "pip", "install", *arguments]:
                _check_install(arguments)
            case ["pip", "uninstall", "-y", "verl", "verl-omni"]:
                pass
            case ["source", ".venv/bin/activate" | "/usr/local/Ascend/ascend-toolkit/set_env.sh"]:
                pass
            case ["make", *arguments]:
                self._make(arguments)
            case ["docker", "build", "-f", file, "-t", image, "."]:
                assert dockerfiles.read_stages(Path(file).name)
                _check_paths([file])
                self.images.add(image)
            case ["docker", "run", *_, image]:
                assert image in self.images
            case [script, *_] if script.startswith("tests/"):
                assert os.access(CHECKOUT / script, os.X_OK)
            case _:
                raise Unchecked(f"Nothing tries the command {words}. Teach it to tests/manual_reader.py.")

    def _main(self, main, name, arguments):
        with self.monkeypatch.context() as patch:
            patch.setattr(sys, "argv", [name, *arguments])
            try:
                main()
            except SystemExit as exit_:
                if exit_.code:
                    raise AssertionError(f"{name} {arguments} ended with status {exit_.code}") from exit_
            finally:  # `covey translate` leaves the collector off, as it expects the process to end
                gc.unfreeze()
                gc.enable()

    def _make(self, arguments):
        command = ["make", "--dry-run", "--silent", "ARGS=", *arguments]  # not those of an outer `make test`
        steps = subprocess.check_output(command, cwd=CHECKOUT, text=True)
        for line in steps.splitlines():
            if line.startswith(".venv/bin/covey"):
                self._type(line.removeprefix(".venv/bin/"))

    def _check_script(self, script, arguments):
        """Examples and benchmarks take minutes, and have tests of their own. This runs one as far as its arguments."""
        assert "argparse" in script.read_text()
        self._lacks_outputs, imported = True, set(sys.modules)
        with self.monkeypatch.context() as patch, suppress(_Parsed):
            patch.syspath_prepend(script.parent)
            for name in ("parse_args", "parse_intermixed_args"):
                parse = getattr(argparse.ArgumentParser, name)
                patch.setattr(argparse.ArgumentParser, name, partialmethod(_parse_and_stop, parse, arguments))
            try:
                runpy.run_path(str(script), run_name="__main__")
            finally:
                for neighbour in {path.stem for path in script.parent.glob("*.py")} - imported:
                    sys.modules.pop(neighbour, None)


def _parse_and_stop(parser, parse, arguments):
    parse(parser, arguments)
    raise _Parsed


def _expand(line):
    printed = subprocess.check_output(["bash", "-euc", f"set -- {line}\nfor word; do printf '%s\\0' \"$word\"; done"])
    return printed.decode().split("\0")[:-1]


def _parse_covey(words):
    name, *arguments = words
    return typer.main.get_command(cli.app).commands[name].make_context(name, arguments).params


def _launched_by(script, arguments):
    """The command with which a shell script ends."""
    stop_at_exec = 'exec() { printf "%s\\0" "$@"; }; source "$0"'
    return subprocess.check_output(["bash", "-c", stop_at_exec, script, *arguments], text=True).split("\0")[:-1]


def _check_paths(names):
    assert [name for name in names if not (CHECKOUT / name).exists()] == []


def _check_install(arguments):
    for argument in arguments:
        if local := re.fullmatch(r"(\.[\w/]*)(?:\[(.*)\])?", argument):
            _check_paths([f"{local[1]}/pyproject.toml"])
            assert set(local[2].split(",") if local[2] else ()) <= EXTRAS


def _check_job(arguments):
    script, *command = (word for word in arguments if not word.startswith("--"))
    _check_paths([script])
    match command:
        case ["covey", "train", recipe, *overrides]:
            load_recipe(recipe, overrides)
        case ["python3", "-m", module, *overrides]:
            compat.translate(module, overrides)
        case overrides:
            needed = ["data.train_files=any", "data.val_files=any", "actor_rollout_ref.model.path=any"]
            compat.translate("verl.trainer.main_ppo", [*needed, *overrides])
