"""Tools on their own: schemas, verl's classes and files, time limits, and the user's services."""

import asyncio
import json
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Literal

import pydantic
import pytest
from transformers.utils import get_json_schema

import episode_functions
from covey.errors import UserError
from covey.functions import load_function
from covey.recipe.episodes import EpisodeSettings
from covey.tools import service, threads
from covey.tools.calls import Call, Context, Reply, parse_calls, shorten
from covey.tools.sandbox import Execution, run_code
from covey.tools.service import ServiceError
from covey.tools.toolbox import MOST_WARNINGS, Toolbox
from covey.tools.typed import as_tool
from services import ran, serving

FILE = episode_functions.__file__
EXAMPLES = Path(__file__).parents[1] / "examples"
CONFIGS = EXAMPLES / "sglang_multiturn" / "config" / "tool_config"
PLACE = "train.jsonl, line 7"


def call_all(calls, tools_kwargs=None, **settings):
    toolbox = Toolbox(EpisodeSettings(**settings or {"tools": FILE}))
    context = Context("id", [], tools_kwargs or {}, {})

    async def together():
        return await asyncio.gather(*(toolbox.call(Call(*call), toolbox.tools, context, PLACE) for call in calls))

    return asyncio.run(together())


def texts(outcomes):
    return [outcome.reply.text for outcome in outcomes]


def test_only_well_formed_calls_are_read():
    bodies = ['{"name": "a", "arguments": {"x": 1}}', "{", '{"name": "b"}', '{"name": 1, "arguments": {}}', "[" * 9999]
    text = "".join(f"so <tool_call>\n{body}\n</tool_call>" for body in [*bodies, '{"arguments": {}, "name": "c"}'])
    assert parse_calls(text + "<tool_call>{") == [("a", {"x": 1}), ("c", {})]


def test_a_long_reply_is_cut():
    kept = [shorten("abcdefg", 4, keep) for keep in ("start", "end", "ends")]
    assert kept == ["abcd...(truncated)", "(truncated)...defg", "ab...(truncated)...fg"]
    assert (shorten("abcd", 4, "ends"), shorten("abcd", 1, "ends")) == ("abcd", "...(truncated)...")


def test_a_functions_schema_is_the_one_that_transformers_gives():
    def find(query: str, kinds: list[str], limit: int = 3, exact: bool = False):
        """Look something up.

        Args:
            query: What to find. For example: a
                word.
            kinds: Where.
            limit: How many.
            exact: Whether case counts.

        Returns:
            The hits.
        """

    assert as_tool(find).schema.as_written() == get_json_schema(find)


def test_a_pydantic_field_describes_its_parameter():
    def find(query: str = pydantic.Field(description="What to find."), limit: int = pydantic.Field(3)):
        """Look something up."""

    parameters = as_tool(find).schema.function.parameters
    assert (parameters.required, parameters.properties["query"].description) == (["query"], "What to find.")


def test_arguments_are_checked_against_the_types():
    def pick(colour: Literal["red", "blue"], times: int | None = None):
        """Pick one."""

    assert as_tool(pick).schema.function.parameters.properties["colour"].enum == ["red", "blue"]
    outcomes = call_all([("add", {"a": "3", "b": 4}), ("add", {"a": "x"}), ("add", {"a": 1, "c": 2}), ("nope", {})])
    assert [outcome.fault for outcome in outcomes] == [None, "errors", "errors", "unknown"]
    assert texts(outcomes)[0] == "7"
    assert texts(outcomes)[1].startswith("Error when executing tool: a: Input should be a valid integer")
    assert "there is no tool 'nope'; the tools are add, echo" in texts(outcomes)[3]


def test_a_tuple_gives_a_reward_and_metrics():
    [outcome] = call_all([("echo", {"text": "hello"})])
    assert (outcome.reply.text, outcome.reply.reward, outcome.reply.metrics) == ("hello", 5, {"characters": 5})
    for returned in [(), ("a", "b"), ("a", 1, [2]), (1, 2, {}, 4)]:
        with pytest.raises(TypeError, match=r"but a tuple means \(reply, reward, metrics\)"):
            Reply.of(returned)


ODD_TOOLS = """
import functools
import numpy
import PIL.Image
import covey

@covey.tool
@functools.lru_cache
def double(number: int):
    "Double it."
    return 2 * number

@covey.tool
def give(what: str):
    "Give it."
    picture = PIL.Image.new("RGB", (2, 2))
    numbers = {"sum": numpy.int64(3), "all": numpy.arange(2), "raw": b"a"}
    return {"bytes": "é".encode(), "numbers": numbers, "picture": picture, "pictures": {"all": [picture]}}[what]
"""


def test_a_cached_function_is_a_tool_and_replies_are_not_pythons_own_spellings(tmp_path):
    (file := tmp_path / "mine.py").write_text(ODD_TOOLS, encoding="utf-8")
    calls = [("double", {"number": "4"}), ("give", {"what": "bytes"}), ("give", {"what": "numbers"})]
    assert texts(call_all(calls, tools=str(file))) == ["8", "é", '{"sum": 3, "all": [0, 1], "raw": "a"}']
    for what in ("picture", "pictures"):
        with pytest.raises(UserError, match=f"gave an image or a video in a response to {PLACE}"):
            call_all([("give", {"what": what})], tools=str(file))


def test_a_tool_that_raises_is_reported_a_few_times_and_the_model_is_told(caplog):
    outcomes = call_all([("fail", {"how": "raise"})] * 10)
    assert set(texts(outcomes)) == {"Error when executing tool: my own fault"}
    assert {outcome.fault for outcome in outcomes} == {"errors"}
    assert len(caplog.messages) == MOST_WARNINGS
    assert all(part in caplog.messages[0] for part in ("The tool fail", PLACE, "ValueError", f"{FILE}, line"))
    odd = call_all([("fail", {"how": "exit"}), ("fail", {"how": "time out"})])
    assert [outcome.fault for outcome in odd] == ["errors", "errors"]


def test_tools_that_hang_hold_up_no_other_call_and_endless_loops_are_ended(caplog, monkeypatch):
    monkeypatch.setattr(threads, "GRACE_SECONDS", 0.05)
    hanging = [("fail", {"how": "spin"}), *(("stall", {"how": how}) for how in ("spin", "sleep"))]
    before = set(threading.enumerate())
    answer = ("stall", {"how": "answer"})
    first, *hung, last = call_all([answer, *hanging, answer], tools=FILE, tool_timeout=1.5)
    assert texts([first, last]) == ["here", "here"]
    assert texts(hung) == ["Error when executing tool: it did not answer in 1.5 s"] * 3
    assert all(PLACE in message and "episode.tool_timeout" in message for message in caplog.messages)
    for thread in set(threading.enumerate()) - before:
        thread.join(20)
        assert not thread.is_alive()


def test_tools_that_block_do_not_keep_the_process_from_ending():
    script = f"""
import asyncio
from covey.recipe.episodes import EpisodeSettings
from covey.tools.calls import Call
from covey.tools.toolbox import Toolbox

async def main():
    box = Toolbox(EpisodeSettings(tools={FILE!r}, tool_timeout=0.5))
    calls = [Call(name, dict(how=how)) for name, how in [("fail", "block"), ("stall", "block"), ("stall", "thread")]]
    print(*(outcome.fault for outcome in await asyncio.gather(*(box.call(c, box.tools, None, "") for c in calls))))

asyncio.run(main())
"""
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=100, check=True)
    assert ended.stdout.split() == ["timeouts"] * 3


def test_waiting_for_a_turn_is_not_counted_as_running():
    started = time.perf_counter()
    outcomes = call_all([("echo", {"text": "a", "delay": 0.2})] * 7, tools=FILE, concurrency=1, tool_timeout=1.2)
    assert time.perf_counter() - started > 1.4
    assert texts(outcomes) == ["a"] * 7


def test_a_lock_between_calls_needs_the_shared_loop():
    assert texts(call_all([("locked", {})] * 4, tools=FILE, shared_loop=True)) == ["done"] * 4
    with pytest.raises(UserError, match=rf"{PLACE}.*Set episode.shared_loop=true"):
        call_all([("locked", {})] * 4)


@pytest.mark.parametrize(
    ("source", "reference", "message"),
    [
        (None, "", "there is no file .*mine.py"),
        ("1 / 0", "", "ZeroDivisionError.*mine.py, line 1"),
        ("def f(): 'Do.'", "", "marks no function"),
        ("def f(): 'Do.'", ":g", "has no function 'g'"),
        ("def f(a: int): pass", ":f", "f in .*mine.py cannot be a tool: it has no docstring"),
        ("def f(a): 'Do.'", ":f", "parameter a has no type"),
        ("def f(**a: int): 'Do.'", ":f", "only named parameters"),
        ("def f(): 'Do.'; yield", ":f", "it yields"),
        ("from verl.tools.function_tool import *\n@function_tool('add')\ndef f(): 'Do.'", "", "Two tools are named"),
    ],
)
def test_a_bad_file_of_functions_is_named(tmp_path, source, reference, message):
    if source:
        (tmp_path / "mine.py").write_text(source)
    with pytest.raises(UserError, match=message):
        Toolbox(EpisodeSettings(tools=[FILE, f"{tmp_path}/mine.py{reference}"]))


GSM8K = "{class_name: verl.tools.gsm8k_tool.Gsm8kTool"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "there is no file"),
        ("tools: [", "cannot be read.*line 1"),
        ("- a", "should hold `tools:`"),
        ("tools: [3]", "Entry 1 .* needs a class_name"),
        ("tools: [{class_name: no.such.Tool}]", "No module named 'no'"),
        (f"tools: [{GSM8K}}}]", "it has no tool_schema"),
        (f"tools: [{GSM8K}, tool_schema: {{type: function}}}}]", "in its tool_schema, function: Field required"),
        (f"tools: [{GSM8K}, config: {{type: mcp}}}}]", "only `native` tools"),
        ((CONFIGS / "search_tool_config.yaml").read_text(), "RETRIEVAL_SERVICE_URL"),
    ],
    ids=range(9),
)
def test_a_bad_yaml_file_is_named(tmp_path, monkeypatch, text, message):
    monkeypatch.delenv("RETRIEVAL_SERVICE_URL", raising=False)
    if text:
        (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(UserError, match=message) as caught:
        Toolbox(EpisodeSettings(tool_config=str(tmp_path / "mine.yaml")))
    assert "mine.yaml" in str(caught.value)


ODD_CLASSES = """
from verl.tools.base_tool import BaseTool

class Plain(BaseTool):
    def execute(self, instance_id, parameters, **kwargs):
        return "fine", 1, {}

class Narrow(BaseTool):
    async def execute(self, instance_id, parameters): ...

class Bare:
    def __init__(self, config, tool_schema=None):
        self.tool_schema = tool_schema
"""


def test_a_classs_methods_may_be_plain_but_must_take_what_they_will_be_given(tmp_path):
    (tmp_path / "mine.py").write_text(ODD_CLASSES)

    def config(name, key="tools"):
        schema = {"type": "function", "function": {"name": "mine", "description": "Mine."}}
        entry = {"class_name": f"{tmp_path}/mine.py:{name}", "tool_schema": schema}
        (file := tmp_path / "mine.yaml").write_text(json.dumps({key: [entry]}))
        return str(file)

    assert texts(call_all([("mine", {})], tool_config=config("Plain"))) == ["fine"]
    with pytest.raises(UserError, match=r"Narrow, cannot be used: .* execute\(self, instance_id, parameters, \*\*kw"):
        call_all([], tool_config=config("Narrow"))
    with pytest.raises(UserError, match=r"Bare, cannot be used: .* create\(self, \*\*kwargs\)"):
        call_all([], tool_config=config("Bare"))
    with pytest.raises(UserError, match=r"Bare, cannot be used: .* start_interaction\("):
        call_all([], interaction_config=config("Bare", "interaction"))


USERS_CLASS = """
from verl.tools.base_tool import BaseTool
from verl.tools.schemas import OpenAIFunctionToolSchema, ToolResponse
from verl.utils.rollout_trace import rollout_trace_op

class Mine(BaseTool):
    log = []

    def get_openai_tool_schema(self):
        return OpenAIFunctionToolSchema(type="function", function={"name": "mine", "description": "Mine."})

    async def create(self, instance_id=None, **kwargs):
        self.log.append(kwargs)
        return await super().create()

    @rollout_trace_op
    async def execute(self, instance_id, parameters, agent_data):
        return ToolResponse(text=f"{self.config['greeting']} {self.log}", image=parameters["image"]), None, None

    async def release(self, instance_id):
        self.log.append("released")
"""


def test_a_users_class_is_created_executed_and_released(tmp_path):
    (tmp_path / "mine.py").write_text(USERS_CLASS)
    (path := tmp_path / "a.yaml").write_text(
        f"tools: [{{class_name: '{tmp_path}/mine.py:Mine', config: {{greeting: hi}}}}]"
    )
    options = {"mine": {"create_kwargs": {"level": 2, "of_another_row": None}}, "other": None}
    failed, second = call_all([("mine", {}), ("mine", {"image": []})], options, tool_config=str(path), concurrency=1)
    created = {"create_kwargs": {"level": 2}}
    assert (failed.fault, second.reply.text, second.reply.reward) == (
        "errors",
        f"hi {[created, 'released', created]}",
        None,
    )
    with pytest.raises(UserError, match=f"gave an image or a video in a response to {PLACE}"):
        call_all([("mine", {"image": ["picture"]})], tool_config=str(path))


@pytest.mark.parametrize(("name", "right", "wrong"), [("gsm8k", "so 72", "73"), ("geo3k", "\\boxed{72}", "7")])
def test_the_tools_that_check_answers(name, right, wrong):
    tool = f"calc_{name}_reward"
    outcomes = call_all(
        [(tool, {"answer": answer}) for answer in (72, right, wrong)],
        {tool: {"create_kwargs": {"ground_truth": "72"}}},
        tool_config=str(CONFIGS / f"{name}_tool_config.yaml"),
    )
    assert texts(outcomes)[0] == "Current parsed answer='72' reward=1.0"
    assert [outcome.reply.reward for outcome in outcomes] == [0, 0, -0.05]


def test_the_shaped_reward():
    score = load_function(f"{EXAMPLES}/sglang_multiturn/gsm8k_toolcall_shaping/gsm8k_toolcall_shaping.py:compute_score")
    assert [score(text, "7") for text in ("no", "#### 8", "#### 7", "<tool_call> #### 7")] == [0, 0.1, 1, 1.1]


def test_the_search_tool(monkeypatch):
    def retrieve(request):
        assert request == {"queries": ["a", "b"], "topk": 3, "return_scores": True}
        return {"result": [[{"document": {"contents": f"{query}\nabout {query}"}}] for query in request["queries"]]}

    with serving(retrieve) as url:
        monkeypatch.setenv("RETRIEVAL_SERVICE_URL", url)
        found = call_all([("search", {"query_list": ["a", "b"]})], tool_config=str(CONFIGS / "search_tool_config.yaml"))
    assert json.loads(texts(found)[0]) == {"result": "Doc 1 (Title: a)\nabout a\n---\nDoc 1 (Title: b)\nabout b"}


def test_the_sandbox_tool_sends_the_code_away(monkeypatch):
    requests = []
    with serving(lambda request: requests.append(request) or ran("2\n", "a warning")) as url:
        monkeypatch.setenv("SANDBOX_FUSION_URL", url)
        calls = [("code_interpreter", {"code": "print(1 + 1)", "timeout": 999})]
        outcomes = call_all(calls, tool_config=str(CONFIGS / "sandbox_fusion_tool_config.yaml"))
    assert texts(outcomes) == ["2\na warning"]
    wanted = {"code": "print(1 + 1)", "language": "python", "run_timeout": 30, "memory_limit_MB": 1024}
    assert wanted.items() <= requests[0].items()


def test_the_sandboxs_faults_are_told_from_the_codes(monkeypatch):
    monkeypatch.setattr(service, "RETRY_SECONDS", (0, 0))
    not_compiled = {"status": "Failed", "compile_result": {"status": "Finished", "return_code": 1, "stderr": "no"}}
    answers = [503, ran("1"), ran(return_code=1), ran(status="TimeLimitExceeded"), not_compiled]
    answers += [{"status": "SandboxError", "message": "full disk"}, 404, 504, 504, 504]
    with serving(lambda _: answers.pop(0)) as url:
        assert run_code(url, "") == Execution("finished", "1", "")
        assert [run_code(url, "").outcome for _ in range(3)] == ["crashed", "timed out", "not compiled"]
        for message in ("full disk", "status 404", "is busy"):
            with pytest.raises(ServiceError, match=message):
                run_code(url, "")
