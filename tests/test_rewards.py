"""Real scoring processes."""

import asyncio
import http.server
import math
import os
import subprocess
import sys
import threading
import time
import urllib.request
from contextlib import closing, suppress
from pathlib import Path

import psutil
import pytest

import covey
import tiny
from covey.recipe.rewards import RewardSettings
from covey.rewards.scorer import FunctionScorer
from covey.run.console import Console
from covey.types import Failure, Row, Score

ROW = Row("a file, line 1", [], "source", "42", {"level": 3})
FUNCTIONS = Path(__file__).with_name("reward_functions.py")


def score_all(function, solutions, **settings):
    settings = RewardSettings(**{"workers": 1, **settings})

    async def run(scorer):
        return await asyncio.gather(*(scorer.score_solution(ROW, solution) for solution in solutions))

    with closing(FunctionScorer(settings, str, function)) as scorer:
        return asyncio.run(run(scorer))


def values(results):
    return [result.value if isinstance(result, Score) else None for result in results]


def test_r1_a_run_records_the_rule_and_the_share_without_an_answer(recipe, tmp_path):
    recipe["data"]["train_files"] = tiny.write_rows(tmp_path / "sums.jsonl", ["sum"] * 4, data_source="openai/gsm8k")
    run = covey.train(recipe, ["reward.function=null", "reward.gsm8k_rule=lenient"])
    dump = tiny.read_lines(run / "samples" / "1.jsonl")
    share = sum(not any(map(str.isdigit, line["output"])) for line in dump) / len(dump)
    assert 0 < share == tiny.read_metrics(run)[1]["reward/no_answer/mean"] < 1
    assert "gsm8k_rule: lenient" in (run / "recipe.yaml").read_text()


@pytest.mark.parametrize(
    ("function", "is_told"),
    [(lambda solution_str: 0, True), (lambda reward_router_address: 0, False), (lambda **arguments: 0, False)],
)
def test_a_judge_that_the_function_cannot_ask_is_reported(caplog, function, is_told):
    judge = {"reward_router_address": "unused", "model_name": None}
    with closing(FunctionScorer(RewardSettings(workers=1), str, function, wait=False, judge=judge)) as scorer:
        scorer.wait_until_ready()
    assert ("does not take reward_router_address" in caplog.text) == is_told


def test_a_function_gets_the_arguments_that_it_asks_for():
    def everything(data_source, solution_str, ground_truth, extra_info, bonus):
        return {"score": bonus, "seen": repr([data_source, solution_str, ground_truth, extra_info]), "ok": True}

    (result,) = score_all(everything, ["text"], options={"bonus": 2})
    assert result == Score(2.0, {"score": 2.0, "seen": "['source', 'text', '42', {'level': 3}]", "ok": 1.0})
    assert score_all(lambda solution_str: len(solution_str), ["abc"]) == [Score(3.0, {"acc": 3.0})]
    assert values(score_all(lambda **arguments: len(arguments), [""])) == [4]


def test_options_may_be_functions():
    assert values(
        score_all(lambda solution_str, rate: rate(solution_str), ["ab"], options={"rate": lambda s: len(s)})
    ) == [2]


def test_a_plain_function_may_run_its_own_event_loop_or_return_a_coroutine():
    assert values(score_all(lambda: asyncio.run(asyncio.sleep(0, 1)), [""])) == [1]
    assert values(score_all(lambda: asyncio.sleep(0, 2), [""])) == [2]


def test_an_async_functions_calls_overlap():
    in_flight = set()

    async def count_others(solution_str):
        in_flight.add(solution_str)
        await asyncio.sleep(0.2)
        count = len(in_flight)
        in_flight.remove(solution_str)
        return count

    assert max(values(score_all(count_others, map(str, range(20)), concurrency=8))) == 8


@pytest.mark.parametrize(
    ("misbehave", "cause"),
    [
        (lambda: 1 / 0, "ZeroDivisionError: division by zero (at "),
        (lambda: None, "it returned None"),
        (lambda: math.nan, "it returned nan"),
        (lambda: "1", "it returned '1'"),
        (lambda: {"acc": 1}, "'score'"),
        (lambda: {"score": math.inf}, "'score'"),
        (lambda: {"score": 1, "acc": math.nan}, "NaN under 'acc'"),
        (lambda: os._exit(3), "ended with status 3"),
    ],
)
def test_r2_a_failure_is_never_a_reward(misbehave, cause):
    results = score_all(
        lambda solution_str: int(solution_str) if solution_str else misbehave(), ["1", "", "0"], retries=0
    )
    assert values(results) == [1, None, 0]
    assert cause in results[1].cause


@pytest.mark.parametrize(("num_errors", "expected"), [(2, 1), (3, None)])
def test_r2_server_errors_get_a_bounded_number_of_retries(num_errors, expected):
    requests = []

    class Judge(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_response(503 if len(requests) <= num_errors else 200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Judge) as server:
        threading.Thread(target=server.serve_forever).start()
        url = f"http://127.0.0.1:{server.server_port}"
        try:
            results = score_all(
                lambda: urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url).status == 200, [""]
            )
        finally:
            server.shutdown()
    assert values(results) == [expected]
    assert len(requests) == 3
    assert expected or "503" in results[0].cause


@pytest.mark.timeout(15)
@pytest.mark.parametrize("is_async", [False, True])
def test_r3_a_stuck_call_is_ended_and_harms_no_other(tmp_path, is_async):
    def plain(solution_str):
        if solution_str == "5":
            (tmp_path / "pid").write_text(str(os.getpid()))
            while True:
                pass
        time.sleep(0.1)
        return 1

    async def blocking(solution_str):
        return plain(solution_str)

    # 63 calls of 0.1 s on two workers: most wait in the queue for longer than the limit.
    results = score_all(blocking if is_async else plain, map(str, range(64)), workers=2, timeout=2)

    assert results[5] == Failure("it ran past reward.timeout, 2 s")
    assert values(results) == [1] * 5 + [None] + [1] * 58
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))


def test_r3_the_only_worker_is_usable_after_a_timeout():
    results = score_all(lambda solution_str: time.sleep(int(solution_str)) or 1, ["600", "0"], timeout=1)
    assert values(results) == [None, 1]


def score_group(function, solutions, **settings):
    """The pool is first shown that the function is quick, so the group goes to one worker in one message."""

    async def run(scorer):
        while not scorer._pool._is_quick:
            await scorer.score_solution(row, "")
        return await scorer.score_solutions(row, solutions)

    row = Row("a file, line 1", [], "source", [1, 2], {})
    with closing(FunctionScorer(RewardSettings(**{"workers": 1, **settings}), str, function)) as scorer:
        return asyncio.run(run(scorer))


def test_r3_each_call_of_a_group_fails_and_is_retried_alone(tmp_path):
    def reward(solution_str, ground_truth):
        with (tmp_path / "calls").open("a") as calls:
            calls.write(solution_str)
        if solution_str == "x":
            os._exit(3)
        if solution_str == "z":
            time.sleep(600)
        return 1 / 0 if solution_str == "r" else ground_truth.pop()

    results = score_group(reward, "axbrczd", timeout=1, retries=1)

    assert values(results) == [2, None, 2, None, 2, None, 2]
    assert results[1] == Failure("its process ended with status 3, on the last of 2 tries")
    assert "ZeroDivisionError" in results[3].cause
    assert results[5] == Failure("it ran past reward.timeout, 1 s")
    assert sorted((tmp_path / "calls").read_text()) == sorted("abcdzxxrr")


def test_a_groups_slow_calls_are_shared_among_the_workers(tmp_path):
    def reward(solution_str):
        (tmp_path / f"at-{solution_str}").touch()
        time.sleep(0.02 if solution_str else 0)
        while solution_str == "b" and not (tmp_path / "at-c").exists():  # which only another worker can make
            time.sleep(0.01)
        return 1

    assert values(score_group(reward, "abc", workers=2, timeout=10)) == [1, 1, 1]


def test_a_timeout_may_be_as_good_as_none():
    assert values(score_group(lambda: 1, "ab", timeout=1e12)) == [1, 1]


def test_outputs_of_any_size_and_text_come_back_as_they_were():
    text = "é\n\ud800" * 50_000
    results = score_group(lambda solution_str: {"score": 0.1, "seen": solution_str}, ["a", text, "b"])
    assert results == [Score(0.1, {"score": 0.1, "seen": seen}) for seen in ("a", text, "b")]


def test_a_stuck_worker_does_not_outlive_a_killed_run():
    script = (
        "import logging, sys, time; from covey.rewards.pool import Pool\n"
        "logging.basicConfig(stream=sys.stdout, level='INFO', format='%(message)s')\n"
        "def stuck():\n"
        "    import os; print(os.getpid())\n"
        "    import re; re.match('(a+)+b', 'a' * 99)\n"  # never lets go of the interpreter
        "Pool(stuck, {}, 1, 1, 600).submit([{}]); time.sleep(600)"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as run:
        worker = psutil.Process(int(run.stdout.readline()))
        run.kill()

    def is_running():
        with suppress(psutil.NoSuchProcess):
            return worker.status() != psutil.STATUS_ZOMBIE

    for _ in range(600):
        if is_running():
            time.sleep(0.05)
    survived = is_running()
    if survived:
        worker.kill()
    assert not survived


def test_what_a_function_prints_reaches_the_runs_output(capsys):
    with Console().attached():
        assert values(score_all(lambda solution_str: print("saw", solution_str) or 1, ["a", "b"])) == [1, 1]
    assert capsys.readouterr().out == "saw a\nsaw b\n"


@pytest.mark.parametrize("workers", [1, 3])
def test_r4_a_closure_that_sets_an_alarm_works_in_training(recipe, workers):
    run = covey.train(recipe, [f"reward.function={FUNCTIONS}", f"reward.workers={workers}"])
    assert [step["critic/score/min"] for step in tiny.read_metrics(run).values()] == [1, 1]


def test_a_function_can_be_named_by_its_module():
    with closing(FunctionScorer(RewardSettings(function="reward_functions:share_of_digits", workers=1), str)) as scorer:
        assert asyncio.run(scorer.score_solution(ROW, "1234")).value == 0.25


@pytest.mark.parametrize(
    ("source", "name", "message"),
    [
        (None, "compute_score", r"there is no file .*reward\.py"),
        ("def grade(solution_str): ...", "graed", "has no function 'graed'; it defines grade"),
        ("def grade(answer): ...", "grade", "missing a required argument: 'answer'.*called by keyword"),
        ("import no_such_package", "grade", r"no_such_package.*reward\.py, line 1"),
        ("def grade(:", "grade", "SyntaxError"),
        ("import os; os._exit(7)", "grade", "status 7"),
    ],
)
def test_r4_a_reward_that_cannot_load_stops_the_run_at_start_up(recipe, tmp_path, source, name, message):
    if source:
        (tmp_path / "reward.py").write_text(source)
    (Path(recipe["model"]["path"]) / "model.safetensors").unlink()  # so it must stop before the weights are read
    children = psutil.Process().children()
    with pytest.raises(covey.UserError, match=message):
        covey.train(recipe, [f"reward.function={tmp_path / 'reward.py'}:{name}"])
    assert psutil.Process().children() == children


def test_a_function_that_cannot_be_pickled_is_explained():
    lock = threading.Lock()
    with pytest.raises(covey.UserError, match="Create locks, files and clients inside the function"):
        score_all(lambda: lock.locked(), [""])
