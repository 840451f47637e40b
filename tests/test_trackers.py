"""The real clients are run, and what they wrote is read back. A stand-in for SwanLab's is made to misbehave."""

import gzip
import html
import json
import logging
import math
import os
import re
import signal
import struct
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil
import pytest
import torch
from PIL import Image

from covey.diffusion.samples import Picture
from covey.recipe.run import RunSettings
from covey.run import trackers as package
from covey.run.trackers import Trackers, relay

ALL = ["file", "tensorboard", "wandb", "mlflow", "swanlab"]
RUN_ID = "0123456789abcdef"
ACCURACY = "val-core/./data/a+b/acc/mean@1"
MARKUP = "<img src=x> </pre> **bold** [a](b) &lt;\n\n```\n# a | b\n```\n~~~\n<b>\n~~~"
SAMPLES = [{"input": "2 + 2?", "output": MARKUP, "score": 1.0}, {"input": "\ud800", "output": "四", "score": 0.0}]
LOSSES = [(1, 1.0), (2, 2.0), (3, 3.0), (4, 4.0), (5, 50.0), (6, 60.0)]  # step 5 had 5.0 before the resume


class Server(ThreadingHTTPServer):
    """Stands for every service, and is the clients' proxy as well, so a request meant for a real one ends here."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self.answer = lambda path, body: (503, {})

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def respond(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body
        self.server.requests.append((self.path, body))
        status, content = self.server.answer(self.path, body)
        payload = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(payload)))
        self.end_headers()
        self.wfile.write(payload)

    do_GET = do_POST = do_PUT = do_CONNECT = respond

    def log_message(self, *_):
        pass


def isolate(patch, folder, server):
    """No keys, no settings, and nothing that tells a client it is under test."""
    for name in set(os.environ) - {"PATH", "LD_LIBRARY_PATH"}:
        patch.delenv(name)
    (folder / "home").mkdir()
    patch.setenv("HOME", str(folder / "home"))
    patch.setenv("http_proxy", server.url)
    patch.setenv("https_proxy", server.url)
    patch.setenv("no_proxy", "127.0.0.1")
    patch.chdir(folder)


@pytest.fixture
def server(monkeypatch, tmp_path):
    with Server() as server:
        isolate(monkeypatch, tmp_path, server)
        yield server


def start(names, history=None, run_id=RUN_ID, steps=6):
    settings = RunSettings(trackers=names, project="team/math", name="qwen/grpo")
    return Trackers(settings, Path("run"), {"train": {"steps": steps}, "seed": 1}, run_id, history or {})


def metrics(loss):
    return {"actor/pg_loss": float(loss), "actor/lr": 1e-6, "actor/grad_norm": math.inf, "actor/kl_loss": math.nan}


def draw(folder):
    """Two pictures, whose files have one name."""
    paths = [folder / "run" / color / "0.jpg" for color in ("red", "blue")]
    for path in paths:
        path.parent.mkdir(parents=True)
        Image.new("RGB", (48, 32), path.parent.name).save(path)
    return [{"input": MARKUP, "output": paths[0], "score": 0.5}, {"input": "四", "output": paths[1], "score": -1.0}]


def film(folder):
    frames = torch.tensor([0, 255], dtype=torch.uint8).view(2, 1, 1, 1).expand(2, 3, 15, 16)
    return [{"input": "a flash", "output": Picture(frames).save(folder / "0"), "score": 0.25}]


def contents(samples):
    return [sample["output"].read_bytes() for sample in samples]


def train(names, steps=5, first_samples=(), **options):
    trackers = start(names, steps=steps, **options)
    trackers.show(1, first_samples)
    for step in range(1, steps + 1):
        trackers.log(step, metrics(step))
    trackers.close(succeeded=False)


def resume(names):
    trackers = start(names, history={step: metrics(step) for step in range(1, 5)})
    trackers.show(4, SAMPLES)
    trackers.log(4, {ACCURACY: 0.5})
    for step in (5, 6):
        trackers.log(step, metrics(10 * step))
    trackers.close(succeeded=True)


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def read_lines(path):
    return [json.loads(line, parse_constant=pytest.fail) for line in Path(path).read_text().splitlines()]


def logged_steps():
    return [line["step"] for line in read_lines("team/math/qwen/grpo.jsonl")]


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def processes_in(folder):
    """By their working directory, which finds those that have lost their parent too."""
    found = psutil.process_iter(["cwd"])
    return [process for process in found if process.info["cwd"] == str(folder) and process.pid != os.getpid()]


# Every tracker, with no keys: a run logs steps 1 to 5, and is resumed from step 4.
# It shows pictures at step 1, and text at step 4.


class Resumed(logging.Handler):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.records = folder, []

    def emit(self, record):
        self.records.append(record)


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    result = Resumed(tmp_path_factory.mktemp("resumed"))
    with pytest.MonkeyPatch.context() as patch, Server() as server:
        isolate(patch, result.folder, server)
        patch.setattr(logging.getLogger(package.__name__), "handlers", [result])
        patch.setattr(package, "CLOSE_SECONDS", 300)  # five clients start at once, perhaps on a busy machine
        result.pictures = draw(result.folder)
        train(ALL, first_samples=result.pictures)
        resume(ALL)
        result.processes = processes_in(result.folder)
        result.threads = [thread for thread in threading.enumerate() if thread.name.removeprefix("covey-") in ALL]
        result.requests = server.requests
    return result


def test_without_keys_each_start_says_how_to_sync_and_connects_to_nothing(resumed):
    told = sorted(warnings(resumed))
    assert [message.split()[1] for message in told] == ["swanlab", "swanlab", "wandb", "wandb"]
    for message in told:
        assert "has no API key" in message
        pattern = Path(message.split(" sync ")[1]).relative_to(resumed.folder / "run")
        assert len(list((resumed.folder / "run").glob(str(pattern)))) == 2
    assert resumed.requests == []


def test_nothing_outlives_close(resumed):
    assert (resumed.processes, resumed.threads) == ([], [])


def test_the_file_has_one_valid_record_for_each_step(resumed):
    lines = read_lines(resumed.folder / "team/math/qwen/grpo.jsonl")
    assert [(line["step"], line["data"]["actor/pg_loss"]) for line in lines] == LOSSES
    assert lines[3]["data"] == {**metrics(4), "actor/grad_norm": None, "actor/kl_loss": None, ACCURACY: 0.5}


def test_the_file_keeps_the_paths_of_pictures_through_a_resume_and_has_no_text(resumed):
    first, *others = read_lines(resumed.folder / "team/math/qwen/grpo.jsonl")
    assert first["samples"] == [sample | {"output": str(sample["output"])} for sample in resumed.pictures]
    assert [list(line) for line in others] == [["step", "data"]] * 5


def test_the_file_drops_the_pictures_of_steps_that_are_run_again(server, tmp_path, caplog):
    path, pictures = Path("team/math/qwen/grpo.jsonl"), [draw(tmp_path)[0] | {"score": math.nan}]
    train(["file"], steps=1, first_samples=pictures)
    assert read_lines(path)[0]["samples"][0]["score"] is None
    path.write_text(path.read_text() + '{"step": 2, "da')
    train(["file"], steps=1, history={0: metrics(0)})
    assert ([list(line) for line in read_lines(path)], warnings(caplog)) == ([["step", "data"]] * 2, [])


def read_tensorboard(folder, tag):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
    from tensorboard.util.tensor_util import make_ndarray

    events = EventAccumulator(str(folder)).Reload().Tensors(tag)
    return [(event.step, make_ndarray(event.tensor_proto)) for event in events]


def test_tensorboard_replaces_the_steps_that_are_run_again(resumed):
    folder = resumed.folder / "tensorboard_log/team/math/qwen/grpo"
    assert read_tensorboard(folder, "actor/pg_loss") == LOSSES
    assert read_tensorboard(folder, ACCURACY) == [(4, 0.5)]
    assert [float(rate) for _, rate in read_tensorboard(folder, "actor/lr")] == pytest.approx([1e-6] * 6)


@pytest.mark.parametrize("markdown", [True, False])
def test_tensorboard_shows_samples_as_text(resumed, markdown):
    from tensorboard.plugins.text.text_plugin import text_array_to_html

    [_, (step, table)] = read_tensorboard(resumed.folder / "tensorboard_log/team/math/qwen/grpo", "val/generations")
    page = text_array_to_html(table, markdown)
    assert step == 4
    assert set(re.findall(r"<(\w+)", page)) == {"table", "tbody", "tr", "td", "pre"}
    cells = [html.unescape(cell) for cell in re.findall(r"<pre>(.*?)</pre>", page, re.DOTALL)]
    assert cells == ["input", "output", "score", "2 + 2?", MARKUP, "1.0", "\\ud800", "四", "0.0"]


def cells_of(table):
    return [[html.unescape(cell.decode()[5:-6]) for cell in row] for row in table[1:]]


def test_tensorboard_shows_pictures_and_a_table_that_names_them(resumed):
    folder = resumed.folder / "tensorboard_log/team/math/qwen/grpo"
    [(step, table), _] = read_tensorboard(folder, "val/generations")
    assert (step, cells_of(table)) == (1, [[MARKUP, "val/generations/0", "0.5"], ["四", "val/generations/1", "-1.0"]])
    for number, content in enumerate(contents(resumed.pictures)):
        [(step, image)] = read_tensorboard(folder, f"val/generations/{number}")
        assert (step, list(image)) == (1, [b"48", b"32", content])


def read_wandb(folder, kind):
    """The records of one kind, from files in LevelDB's log format. These are all within its first block."""
    from wandb.proto.wandb_internal_pb2 import Record

    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        data, offset = path.read_bytes(), 7
        assert len(data) < 32768
        while offset < len(data):
            _, length, _ = struct.unpack_from("<IHB", data, offset)
            record = Record.FromString(data[offset + 7 : offset + 7 + length])
            offset += 7 + length
            if record.HasField(kind):
                yield getattr(record, kind)


def test_wandb_continues_the_run_with_rows_that_rise(resumed):
    folder = resumed.folder / "run/trackers"
    runs = {(run.run_id, run.project, run.display_name) for run in read_wandb(folder, "run")}
    assert runs == {(RUN_ID, "team_math", "qwen/grpo")}
    assert ("*", "training/global_step") in {(m.glob_name, m.step_metric) for m in read_wandb(folder, "metric")}
    assert [end.exit_code for end in read_wandb(folder, "exit")] == [1, 0]

    rows = [
        {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in history.item}
        for history in read_wandb(folder, "history")
    ]
    assert [row["_step"] for row in rows] == [1, 2, 3, 4, 5, 6, 7, 8]
    assert [row["training/global_step"] for row in rows] == [1, 2, 3, 4, 5, 4, 5, 6]
    assert [row.get("actor/pg_loss") for row in rows] == [1, 2, 3, 4, 5, None, 50, 60]
    assert (rows[5][ACCURACY], rows[7]["actor/lr"]) == (0.5, 1e-6)
    [table] = folder.glob(f"wandb/offline-run-*/files/{rows[5]['val/generations.path']}")
    assert json.loads(table.read_text())["data"] == [[4, "2 + 2?", MARKUP, 1], [4, "\\ud800", "四", 0]]


def read_wandb_media(folder):
    """The rows of the first table, with the type and the content of each one's file."""
    entries = next(read_wandb(folder, "artifact")).manifest.contents
    files = {entry.path: Path(entry.local_path).read_bytes() for entry in entries}
    [table] = [json.loads(content) for path, content in files.items() if path.endswith(".table.json")]
    return [[step, prompt, cell["_type"], files[cell["path"]], score] for step, prompt, cell, score in table["data"]]


def test_wandb_shows_pictures_in_its_table(resumed):
    red, blue = contents(resumed.pictures)
    rows = read_wandb_media(resumed.folder / "run/trackers")
    assert rows == [[1, MARKUP, "image-file", red, 0.5], [1, "四", "image-file", blue, -1]]


@pytest.fixture
def read_mlflow(monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")

    def read(folder):
        from mlflow import MlflowClient

        monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
        client = MlflowClient(folder.as_uri())
        return client, client.search_runs([client.get_experiment_by_name("team/math").experiment_id])

    return read


def test_mlflow_continues_the_run_though_a_setting_changed(resumed, read_mlflow):
    client, [run] = read_mlflow(resumed.folder / "mlruns")
    assert (run.info.run_name, run.info.status) == ("qwen/grpo", "FINISHED")
    assert run.data.params == {"train/steps": "5", "seed": "1"}
    assert (run.data.metrics["actor/lr"], run.data.metrics["val-core/data/a_b/acc/mean_at_1"]) == (1e-6, 0.5)
    points = sorted(client.get_metric_history(run.info.run_id, "actor/pg_loss"), key=lambda point: point.timestamp)
    assert list({point.step: point.value for point in points}.items()) == LOSSES
    [samples] = resumed.folder.glob("mlruns/*/*/artifacts/val_step4.json")
    assert json.loads(samples.read_text())[0] == SAMPLES[0]


def read_mlflow_media(folder):
    [index] = folder.glob("*/*/artifacts/val_step1.json")
    return [row | {"output": (index.parent / row["output"]).read_bytes()} for row in json.loads(index.read_text())]


def test_mlflow_stores_pictures_beside_their_prompts_and_scores(resumed):
    expected = [sample | {"output": sample["output"].read_bytes()} for sample in resumed.pictures]
    assert read_mlflow_media(resumed.folder / "mlruns") == expected


def read_swanlab(folder, kind):
    from swanlab.proto.swanlab.record.v1.record_pb2 import Record
    from swanlab.sdk.internal.core_python.store import DataStoreReader

    for path in sorted(folder.glob("run-*/*.swanlab")):
        reader = DataStoreReader()
        reader.open(path)
        records = [Record.FromString(data) for data in reader]
        reader.close()
        yield from (getattr(record, kind) for record in records if record.HasField(kind))


def test_swanlab_continues_the_run(resumed):
    folder = resumed.folder / "run/trackers/swanlab"
    runs = {(run.id, run.project, run.name) for run in read_swanlab(folder, "start")}
    assert runs == {(RUN_ID, "team_math", "qwen/grpo")}
    values = {(point.key, point.step): point.value.number for point in read_swanlab(folder, "scalar")}
    assert [(step, value) for (name, step), value in values.items() if name == "actor/pg_loss"] == LOSSES
    assert (values[ACCURACY, 4], values["actor/lr", 6]) == (0.5, 1e-6)
    assert f"2 + 2?\n\n{MARKUP}" in {path.read_text() for path in folder.glob("run-*/media/text/*")}


def read_swanlab_media(folder, kind):
    [media] = [media for media in read_swanlab(folder, "media") if (media.key, media.step) == ("val/generations", 1)]
    return [(item.caption, *folder.glob(f"run-*/media/{kind}/{item.filename}")) for item in media.value.items]


def test_swanlab_shows_pictures_with_captions(resumed):
    captions, paths = zip(*read_swanlab_media(resumed.folder / "run/trackers/swanlab", "image"), strict=True)
    assert captions == (f"score 0.5: {MARKUP}", "score -1: 四")
    for path, sample in zip(paths, resumed.pictures, strict=True):
        with Image.open(path) as shown, Image.open(sample["output"]) as drawn:
            assert shown.tobytes() == drawn.tobytes()


# The real clients, told where to log.


def test_the_environment_chooses_modes_and_places_and_a_video_reaches_each(
    server, monkeypatch, tmp_path, caplog, capfd, read_mlflow
):
    for name, value in {
        "VERL_FILE_LOGGER_PATH": "here/metrics.jsonl",
        "VERL_FILE_LOGGER_ROOT": "unused",
        "TENSORBOARD_DIR": "events",
        "WANDB_MODE": "offline",
        "WANDB_DIR": "weights",
        "WANDB_ENTITY": "lab",
        "MLFLOW_TRACKING_URI": (tmp_path / "store").as_uri(),
        "SWANLAB_MODE": "offline",
        "SWANLAB_LOG_DIR": "swan",
    }.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(package, "CLOSE_SECONDS", 300)
    videos = film(tmp_path)  # here, since starting the clients once more would take seconds
    train(ALL, steps=1, first_samples=videos)

    assert (warnings(caplog), server.requests, capfd.readouterr()) == ([], [], ("", ""))
    assert len(read_lines("here/metrics.jsonl")) == 1
    assert read_tensorboard("events", "actor/pg_loss") == [(1, 1.0)]
    assert {run.entity for run in read_wandb(tmp_path / "weights", "run")} == {"lab"}
    assert [run.info.status for run in read_mlflow(tmp_path / "store")[1]] == ["FAILED"]
    assert len(list(read_swanlab(tmp_path / "swan", "start"))) == 1

    [video], [content] = videos, contents(videos)
    assert read_lines("here/metrics.jsonl")[0]["samples"] == [video | {"output": str(video["output"])}]
    [(_, table)] = read_tensorboard("events", "val/generations")
    assert cells_of(table) == [["a flash", str(video["output"]), "0.25"]]
    assert read_wandb_media(tmp_path / "weights") == [[1, "a flash", "video-file", content, 0.25]]
    assert read_mlflow_media(tmp_path / "store") == [video | {"output": content}]
    [(caption, path)] = read_swanlab_media(tmp_path / "swan", "video")
    assert (caption, path.read_bytes()) == ("score 0.25: a flash", content)


def test_a_fresh_run_of_the_same_name_starts_again(server, monkeypatch, tmp_path, read_mlflow):
    monkeypatch.setenv("VERL_FILE_LOGGER_ROOT", "logs")
    train(["file", "tensorboard", "mlflow"], steps=3)
    train(["file", "tensorboard", "mlflow"], steps=1, run_id="f" * 16)
    assert len(read_lines("logs/team/math/qwen/grpo.jsonl")) == 1
    assert read_tensorboard("tensorboard_log/team/math/qwen/grpo", "actor/pg_loss") == [(1, 1.0)]
    assert len(read_mlflow(tmp_path / "mlruns")[1]) == 2


@pytest.fixture
def wandb_service(server, monkeypatch):
    """The least that W&B's client needs to hear, and a key for it in ~/.netrc."""
    project = {"name": "team_math", "entity": {"name": "lab"}}
    data = {
        "viewer": {"id": "1", "entity": "lab", "username": "me", "flags": "{}", "teams": {"edges": []}},
        "upsertBucket": {"bucket": {"id": "1", "name": RUN_ID, "displayName": "qwen/grpo", "project": project}},
        "model": {"bucket": None},  # no run to resume
        "createRunFiles": {"runID": "1", "uploadHeaders": [], "files": []},
    }
    server.answer = lambda path, body: (200, {"data": data} if path == "/graphql" else {})
    monkeypatch.setenv("WANDB_BASE_URL", server.url)
    (Path.home() / ".netrc").write_text(f"machine 127.0.0.1:{server.server_port} login user password {'a' * 40}\n")


def test_wandb_goes_online_with_a_key(server, wandb_service, caplog):
    caplog.set_level(logging.INFO, package.__name__)
    train(["wandb"], steps=2)

    assert caplog.messages == [f"The wandb tracker logs to {server.url}/lab/team_math/runs/{RUN_ID}"]
    posts = [json.loads(body) for path, body in server.requests if path.endswith(f"/{RUN_ID}/file_stream")]
    parts = [post["files"]["wandb-history.jsonl"] for post in posts if "wandb-history.jsonl" in post.get("files", {})]
    rows = [json.loads(line) for part in parts for line in part["content"]]
    assert [(row["_step"], row["actor/lr"]) for row in rows] == [(1, 1e-6), (2, 1e-6)]


def test_wandbs_helper_is_ended_if_the_service_goes_down(server, wandb_service, monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(package, "CLOSE_SECONDS", 1)
    trackers = start(["wandb"])
    trackers.log(1, metrics(1))
    wait_until(Path("run/trackers/wandb-next-row").exists)
    server.answer = lambda path, body: (503, {})
    trackers.close(succeeded=True)
    [warning] = warnings(caplog)
    assert "did not finish in time" in warning
    wait_until(lambda: not processes_in(tmp_path))


@pytest.mark.parametrize(
    ("name", "status", "environment", "expected"),
    [
        ("wandb", 503, {"WANDB_MODE": "online"}, "No API key"),
        ("wandb", 401, {"WANDB_API_KEY": "a" * 40}, "could not start"),
        ("mlflow", 503, {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0"}, "could not start"),
        ("swanlab", 503, {"SWANLAB_MODE": "cloud"}, "no API key"),
        ("swanlab", 503, {"SWANLAB_API_KEY": "a" * 21}, "cannot connect, so it logs offline"),
    ],
)
def test_a_service_that_cannot_be_used_costs_one_warning(
    server, monkeypatch, caplog, name, status, environment, expected
):
    server.answer = lambda path, body: (status, {})
    hosts = dict.fromkeys(["WANDB_BASE_URL", "MLFLOW_TRACKING_URI", "SWANLAB_API_HOST"], server.url)
    for variable, value in (hosts | environment).items():
        monkeypatch.setenv(variable, value)
    train([name, "file"])
    [warning] = warnings(caplog)
    assert warning.startswith(f"The {name} tracker")
    assert expected in warning
    assert logged_steps() == [1, 2, 3, 4, 5]


def test_a_missing_client_is_named_with_its_install_command(server, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "wandb", None)
    train(["wandb", "file", "wandb"])
    [warning] = warnings(caplog)
    assert "pip install '.[wandb]'" in warning
    assert logged_steps() == [1, 2, 3, 4, 5]


def test_a_folder_that_cannot_be_written_does_not_stop_the_run(server, caplog):
    Path("run").touch()
    train(["file"])
    assert len(warnings(caplog)) == 1


# A client that misbehaves.

_STAND_IN = """
import os, time
from unittest.mock import MagicMock

def reach(place):
    print("reached", place)
    if place in {places!r}:
        {mishap}

Settings = MagicMock()
Settings().mode = "offline"

def init(**_):
    reach("start")
    return MagicMock(mode="offline", log=lambda values, step: reach(step), finish=lambda state: reach("close"))
"""
PLACES = {"start": ["start"], "step 3": [3, 4, 5, "close"], "close": ["close"]}


@pytest.fixture
def misbehave(server, monkeypatch, tmp_path):
    def install(mishap, places):
        (tmp_path / "clients").mkdir()
        (tmp_path / "clients/swanlab.py").write_text(_STAND_IN.format(mishap=mishap, places=places))
        monkeypatch.syspath_prepend(tmp_path / "clients")

    return install


def reached():
    return re.findall(r"^reached (\w+)", Path("run/trackers/swanlab.log").read_text(), re.MULTILINE)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    ("mishap", "expected"),
    [("raise RuntimeError('no quota')", "no quota"), ("os._exit(7)", "status 7"), ("input('Key?')", "EOFError")],
)
def test_a_client_that_fails_costs_one_warning(misbehave, tmp_path, caplog, capfd, mishap, expected, place):
    misbehave(mishap, PLACES[place])
    train(["swanlab", "file"])
    [warning] = warnings(caplog)
    assert expected in warning
    assert logged_steps() == [1, 2, 3, 4, 5]
    assert (capfd.readouterr(), processes_in(tmp_path)) == (("", ""), [])


def test_a_client_that_recovers_gets_the_later_steps(misbehave):
    misbehave("raise ConnectionError", [3])
    train(["swanlab"])
    assert reached() == ["start", "1", "2", "3", "4", "5", "close"]


@pytest.mark.parametrize("place", PLACES)
def test_a_client_that_stalls_holds_up_only_close_and_not_for_long(misbehave, monkeypatch, tmp_path, caplog, place):
    misbehave("time.sleep(1000)", PLACES[place])
    monkeypatch.setattr(package, "CLOSE_SECONDS", 1)
    trackers = start(["swanlab", "file"])
    began = time.monotonic()
    for step in range(1, 6):
        trackers.log(step, {f"metric/{number}": 0.0 for number in range(30_000)})  # more than a socket holds
    assert time.monotonic() - began < 1
    file = Path("team/math/qwen/grpo.jsonl")
    wait_until(lambda: reached() and file.exists() and file.read_bytes().count(b"\n") == 5)

    began = time.monotonic()
    trackers.close(succeeded=True)
    assert time.monotonic() - began < 3
    [warning] = warnings(caplog)
    assert "swanlab tracker did not finish in time" in warning
    assert processes_in(tmp_path) == []


def test_a_stall_is_reported_while_the_run_goes_on(misbehave, monkeypatch, caplog):
    misbehave("time.sleep(1000)", ["start"])
    monkeypatch.setattr(relay, "STALL_SECONDS", 1)
    trackers = start(["swanlab"])
    wait_until(lambda: warnings(caplog))
    trackers.log(1, metrics(1))
    trackers.close(succeeded=True)
    [warning] = warnings(caplog)
    assert "hung for 1 s" in warning


def test_a_slow_step_is_not_a_stall(server, monkeypatch, caplog):
    monkeypatch.setattr(relay, "STALL_SECONDS", 1)
    trackers = start(["file"])
    wait_until(Path("team/math/qwen/grpo.jsonl").exists)
    time.sleep(1.5)
    trackers.log(1, metrics(1))
    trackers.close(succeeded=True)
    assert (warnings(caplog), logged_steps()) == ([], [1])


def test_the_backlog_is_bounded(misbehave, monkeypatch, caplog):
    misbehave("while not os.path.exists('go'): time.sleep(0.02)", ["start"])
    monkeypatch.setattr(relay, "MAX_BACKLOG", 2)
    trackers = start(["swanlab"])
    for step in range(1, 6):
        trackers.log(step, metrics(step))
    Path("go").touch()
    trackers.close(succeeded=True)
    [warning] = warnings(caplog)
    assert "too far behind" in warning
    assert reached() == ["start", "1", "2", "close"]


# A run that is signalled.

_SIGNALLED_RUN = """
import logging, signal, sys
from pathlib import Path
from covey.diffusion.samples import Picture
from covey.recipe.run import RunSettings
from covey.run.trackers import Trackers

signal.signal(signal.SIGINT, lambda *_: None)
logging.basicConfig(level="INFO", stream=sys.stdout)
trackers = Trackers(RunSettings(trackers="wandb"), Path("run"), {}, "0123456789abcdef", {})
trackers.log(1, {"loss": 1.0})
sys.stdin.readline()
trackers.log(2, {"loss": 2.0})
trackers.close(succeeded=False)
sys.exit(130)
"""


@pytest.mark.parametrize(("number", "status", "num_rows"), [(signal.SIGINT, 130, 2), (signal.SIGKILL, -9, 1)])
def test_a_signal_to_the_runs_group_loses_nothing_that_was_sent(server, tmp_path, number, status, num_rows):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", _SIGNALLED_RUN], **pipes, start_new_session=True) as run:
        wait_until(Path("run/trackers/wandb-next-row").exists)
        os.killpg(run.pid, number)
        output, errors = run.communicate(b"\n")
    assert (run.returncode, len(output.splitlines()), errors) == (status, 1, b"")
    wait_until(lambda: not processes_in(tmp_path))
    assert len(list(read_wandb(tmp_path / "run/trackers", "history"))) == num_rows
