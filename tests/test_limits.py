"""Input past a limit is refused before it is read or expanded, and input below it is taken."""

import asyncio
import io
import json
import threading
import tracemalloc
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer

import pyarrow.parquet
import pytest
from PIL import Image

from covey import UserError, compat, limits
from covey.data import json_files
from covey.data.media_decoding import decode_image
from covey.data.media_items import Item, MediaError
from covey.data.readers import read_records
from covey.data.rows import as_messages
from covey.recipe import load_recipe
from covey.rewards.images import chat
from covey.tools.classes import load_tools
from covey.tools.service import ServiceError, post_json

MAIN = "verl.trainer.main_ppo"
TOO_MANY, TOO_DEEP = "pass the limit of 100,000 values", "nested over 40 deep"
ALIASES = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 10}]\n" for n in range(9))
MERGES = "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [{f'*a{n}, ' * 10}]}}\n" for n in range(9))
REFERENCES = "a0: x\n" + "".join(f"a{n + 1}: '{f'${{a{n}}}${{.a{n}}}' * 5}'\n" for n in range(9))
BAD_YAML = {
    "aliases": (ALIASES, f"line 6: .*{TOO_MANY}"),
    "merges": (MERGES, f"line 6: .*{TOO_MANY}"),
    "long aliases": (f"a: &a {'x' * 20_000}\nb: [{'*a, ' * 1000}]", "line 2: .*16,777,216 characters"),
    "brackets": ("a: " + "[" * 10**4, f"line 1: .*{TOO_DEEP}"),
    "a chain": ("a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(99)), TOO_DEEP),
    "a loop": ("a: &a [*a]", r"line 1: \*a is within &a"),
    "size": ("#" * (limits.CONFIG_SIZE + 1), "has over 16,777,216 bytes"),
}


def as_recipe(path):
    return load_recipe(path)


def as_config(path):
    return compat.translate(MAIN, [f"--config-path={path.parent}", f"--config-name={path.stem}"])


def as_included_config(path):
    (top := path.parents[1] / "top.yaml").write_text(f"defaults:\n- {path.parent.name}@here: {path.stem}\n- _self_")
    return as_config(top)


def as_tools(path):
    return load_tools(str(path))


@pytest.mark.parametrize("load", [as_recipe, as_config, as_included_config, as_tools])
@pytest.mark.parametrize("kind", BAD_YAML)
def test_yaml_past_a_limit_is_refused(tmp_path, load, kind):
    text, message = BAD_YAML[kind]
    (tmp_path / "group").mkdir()
    (path := tmp_path / "group" / "mine.yaml").write_text(text)
    with pytest.raises(UserError, match=f"mine.yaml.*{message}"):
        load(path)


@pytest.mark.parametrize("load", [as_config, as_tools])
def test_references_past_the_limit_are_refused(tmp_path, load):
    (path := tmp_path / "mine.yaml").write_text(REFERENCES + "tools: ['${a9}']")
    with pytest.raises(UserError, match=f"at a5: .*{TOO_MANY}"):
        load(path)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["+a=" + "[" * 2000 + "]" * 2000], TOO_DEEP),
        (["+a" + ".a" * 2000 + "=1"], TOO_DEEP),
        (["+a='" + "${" * 500 + "b" + "}" * 500 + "'"], "within one another"),
        (["+a0=x", *(f"+a{n + 1}=[{','.join([f'${{a{n}}}'] * 10)}]" for n in range(9))], TOO_MANY),
    ],
)
def test_verls_overrides_past_a_limit_are_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        compat.translate(MAIN, overrides)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("reward.options={" + ALIASES.replace("\n", ", ") + "}", TOO_MANY),
        ("reward.options.a=" + "[" * 2000, TOO_DEEP),
        ("reward.options" + ".a" * 2000 + "=1", TOO_DEEP),
    ],
    ids=["aliases", "brackets", "dots"],
)
def test_a_recipes_overrides_past_a_limit_are_refused(override, message):
    with pytest.raises(UserError, match=message):
        load_recipe("gsm8k", [override])


def test_settings_may_nest_to_the_limit_and_use_aliases(tmp_path):
    deep = "[" * (limits.CONFIG_DEPTH - 3) + "1" + "]" * (limits.CONFIG_DEPTH - 3)
    path = tmp_path / "mine.yaml"
    path.write_text(f"model: {{path: m}}\ndata: {{task: lookup, template_options: {{a: &a {deep}, b: *a}}}}")
    assert as_recipe(path).data.template_options == dict.fromkeys("ab", json.loads(deep))
    path.write_text(f"data: {{apply_chat_template_kwargs: {{a: &a {deep}, b: *a}}}}")
    assert as_config(path).recipe.data.template_options == dict.fromkeys("ab", json.loads(deep))


@pytest.mark.parametrize(
    ("name", "start", "piece", "place"),
    [
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": "', "x", "line 2"),
        ("a.json", '[{"prompt": "a"}, {"prompt": [', "1,", "row 2"),
        ("a.csv", "prompt\na\n", "x", "line 3"),
        ("a.csv", 'prompt\na\n"', "x\n", "line 3"),
    ],
)
def test_a_row_past_the_limit_is_refused_unread(tmp_path, monkeypatch, name, start, piece, place):
    monkeypatch.setattr(limits, "ROW_SIZE", 1000)
    monkeypatch.setattr(json_files, "PIECE_SIZE", 100)
    (path := tmp_path / name).write_text(start + piece * 10**7)
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match=f"{name}, {place}: the row has over 1,000 characters"):
            list(read_records(path))
        assert tracemalloc.get_traced_memory()[1] < 10**6
    finally:
        tracemalloc.stop()


def test_the_limit_is_on_a_row_and_not_on_a_file_or_a_line(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "ROW_SIZE", 200_000)
    records = [{"prompt": f"{index}" * 150_000} for index in range(9)]
    (tmp_path / "a.json").write_text(json.dumps(records))
    (tmp_path / "a.csv").write_text("\n".join(["prompt", *(record["prompt"] for record in records)]))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet")
    for path in tmp_path.iterdir():
        assert [record for _, record in read_records(path)] == records


@pytest.mark.parametrize(("size", "place"), [(2000, "row 2"), (9000, "row 1 or a later one")])
def test_a_parquet_row_past_the_limit_is_refused(tmp_path, monkeypatch, size, place):
    monkeypatch.setattr(limits, "ROW_SIZE", 1000)
    table = pyarrow.table({"prompt": ["a", "x" * size, "b"]})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet", write_statistics=False)
    with pytest.raises(UserError, match=f"{place} has over 1,000 bytes"):
        list(read_records(tmp_path / "a.parquet"))


def test_a_prompt_past_the_limit_never_reaches_the_tokenizer():
    with pytest.raises(UserError, match="line 2: 'prompt' has 16,777,217 characters"):
        as_messages("x" * (limits.MESSAGE_CHARACTERS + 1), "a.csv, line 2", "prompt")


@pytest.mark.parametrize("pillows_limit", [Image.MAX_IMAGE_PIXELS, None])
def test_an_image_past_the_limit_is_refused_by_its_header(monkeypatch, pillows_limit):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", pillows_limit)
    with pytest.raises(MediaError, match="it has over 178,956,970 pixels"):
        decode_image(Item(b"P6 20000 20000 255 ", {}))


@contextmanager
def answering_without_end(headers):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            with suppress(OSError):
                self.wfile.write(b"HTTP/1.0 200 OK\r\n" + headers + b"\r\n{")
                while not headers:
                    self.wfile.write(b" " * io.DEFAULT_BUFFER_SIZE)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.mark.parametrize("headers", [b"", b"Content-Length: 9000000000\r\n"])
def test_a_reply_past_the_limit_is_given_up(monkeypatch, headers):
    monkeypatch.setattr(limits, "SERVICE_REPLY_BYTES", 10**6)
    with answering_without_end(headers) as url:
        with pytest.raises(ServiceError, match="answered with over 1,000,000 bytes"):
            post_json(url, {}, timeout=60)
        with pytest.raises(chat.JudgeError, match="answered with over 16,777,216 bytes"):
            asyncio.run(chat.ask(url, None, [[]], {}, seconds=60))
