"""The commands, as real processes."""

import json
import os
import pty
import re
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

import tiny
from covey.errors import RunError
from covey.exits import exit_status
from covey.run.console import Console

COVEY = [sys.executable, "-m", "covey"]


def covey(*arguments):
    return subprocess.run([*COVEY, *map(str, arguments)], capture_output=True, text=True)


@pytest.fixture
def recipe_file(recipe, tmp_path):
    (tmp_path / "tiny.yaml").write_text(json.dumps(recipe))
    return tmp_path / "tiny.yaml"


def test_a_mistake_in_a_setting_exits_2_without_importing_torch():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", *COVEY[1:], "train", "quickstart", "lr=1"], capture_output=True, text=True
    )
    assert result.returncode == 2
    assert result.stderr.endswith("Error: There is no setting lr. Did you mean optimizer.lr?\n")
    assert not re.search(r"\| +torch$", result.stderr, re.MULTILINE)


def test_a_run_that_cannot_go_on_exits_1_without_a_traceback(recipe_file, tmp_path):
    (tmp_path / "reward.py").write_text("def compute_score(): return None")
    result = covey("train", recipe_file, f"reward.function={tmp_path / 'reward.py'}")
    assert result.returncode == 1
    assert re.fullmatch("Error: The reward function failed on .*\n", result.stderr)


def test_an_error_that_quotes_a_response_cannot_steer_the_terminal(capsys):
    with pytest.raises(SystemExit), exit_status():
        raise RunError("ValueError: no answer in \x1b[2J\r\x9b1m\nthis")
    assert capsys.readouterr().err == "Error: ValueError: no answer in \\x1b[2J\\r\\x9b1m\nthis\n"


def test_check_needs_no_weights_and_writes_nothing(recipe, recipe_file, tmp_path):
    (tmp_path / "model" / "model.safetensors").unlink()
    result = covey("check", recipe_file, "system.device=cuda")
    assert (result.returncode, result.stderr) == (0, "")
    for expected in ("samples per step 16", "<s>what is 0", "would score", "Memory in bfloat16", "26,784 parameters"):
        assert expected in result.stdout
    assert not (tmp_path / "run").exists()

    result = covey("train", recipe_file)
    assert result.returncode == 2
    assert "Cannot load the model from" in result.stderr
    assert "Traceback" not in result.stderr


def test_check_tries_the_reward(recipe_file, tmp_path):
    (tmp_path / "reward.py").write_text("def compute_score(extra_info):\n    return extra_info['level']")
    result = covey("check", recipe_file, f"reward.function={tmp_path / 'reward.py'}", "reward.retries=0")
    assert result.returncode == 2
    assert "KeyError: 'level' (at " in result.stderr
    assert "reward.py, line 2" in result.stderr


def test_a_terminal_gets_progress_bars_with_the_time_left(recipe_file):
    ours, theirs = pty.openpty()
    environment = {
        "PATH": os.environ["PATH"],
        "PYTHONPATH": os.pathsep.join(sys.path),
        "TERM": "xterm",
        "COLUMNS": "120",
    }
    with subprocess.Popen([*COVEY, "train", recipe_file, "train.steps=5"], stdout=theirs, env=environment) as process:
        os.close(theirs)
        output = b""
        with suppress(OSError):  # how a terminal says that its other end has closed
            while chunk := os.read(ours, 4096):
                output += chunk
    os.close(ours)
    text = re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]", "", output.decode())
    assert process.returncode == 0
    assert re.search(r"steps .* \d/5 .* left \d:\d\d:\d\d", text)
    assert re.search(r"step 5  reward \d\.\d{3}", text)
    assert "actor/entropy" not in text


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_exits_128_plus_the_signal_and_leaves_no_process(recipe_file, tmp_path, number):
    command = [*COVEY, "train", recipe_file, "train.steps=100000"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stdout if line.startswith("step:2"))
        workers = psutil.Process(process.pid).children()
        process.send_signal(number)
        _, errors = process.communicate()
    assert (process.returncode, errors) == (128 + number, "")
    assert [worker.is_running() for worker in workers] == [False, False]
    assert len(tiny.read_metrics(tmp_path / "run")) >= 2
    assert (tmp_path / "run" / "model-unfinished" / "model.safetensors").exists()


def test_ctrl_c_saves_even_though_it_has_closed_the_output(recipe_file, tmp_path):
    with subprocess.Popen([*COVEY, "train", recipe_file, "train.steps=100000"], stdout=subprocess.PIPE) as process:
        next(line for line in process.stdout if line.startswith(b"step:2"))
        process.stdout.close()
        process.send_signal(signal.SIGINT)
    assert process.returncode == 128 + signal.SIGINT
    assert (tmp_path / "run" / "latest_checkpointed_iteration.txt").exists()
    assert (tmp_path / "run" / "model-unfinished").exists()


def test_users_text_stays_text_on_the_console(capsys):
    Console().print("[red]x[/] :smile: \x1b[2J\r")
    assert capsys.readouterr().out == "[red]x[/] :smile: \\x1b[2J\\r\n"
