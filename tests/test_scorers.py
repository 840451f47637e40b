"""The built-in rules, their start-up check, and the same rules under verl's import paths."""

import asyncio
import importlib
import json
import math
import os
import re
import subprocess
import sys
import time
from contextlib import closing
from decimal import Decimal
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import covey
from covey.recipe.rewards import RewardSettings
from covey.rewards import geo3k, rules, symbolic
from covey.rewards.checks import check_rules_apply
from covey.rewards.scorer import FunctionScorer
from covey.types import Failure, Row, Score

GSM8K, MATH, DAPO, GEO3K = "openai/gsm8k", "HuggingFaceH4/MATH-500", "math_dapo", "hiyouga/geometry3k"
SHIM = Path(__file__).parents[1] / "shim"
ENDLESS = r"\boxed{9^{9^{9^{9}}} + 1}"


def rows_of(source, *truths):
    return [Row(f"line {number}", [], source, truth, {}) for number, truth in enumerate(truths, start=1)]


def verified(source, response, truth):
    return rules.compute_score(source, response, truth, math_rule="math-verify")


@pytest.fixture
def verl(monkeypatch):
    """Imports a module of `verl.utils.reward_score`."""
    monkeypatch.syspath_prepend(SHIM)
    return lambda name="": importlib.import_module(f"verl.utils.reward_score.{name}".rstrip("."))


@pytest.mark.parametrize(
    ("response", "strict", "lenient"),
    [
        ("#### 1,250", 1, 1),
        ("#### 7\nNo, wait.\n#### 1250", 1, 1),
        ("", 0, 0),
        ("#### 1250.", 0, 1),
        ("#### 1250" + " and 4 more" * 37, 0, 1),
        ("It is 1250", 0, 1),
        ("####  **$1,250.00**", 0, 1),
        ("It lies in 1000-1250", 0, 1),
        ("#### -1250", 0, 0),
        ("#### 1250.5", 0, 0),
        ("1250, so #### 12", 0, 0),
    ],
)
def test_r1_gsm8k_rules(response, strict, lenient):
    for truth in ("1250", 1250, 1250.0):
        scores = [rules.compute_score(GSM8K, response, truth, rule)["score"] for rule in ("strict", "lenient")]
        assert scores == [strict, lenient]


@pytest.mark.parametrize("rule", ["strict", "lenient"])
@pytest.mark.parametrize("truth", ["", None, "none"])
def test_r1_two_failed_extractions_are_no_match(rule, truth):
    assert rules.compute_score(GSM8K, "none", truth, rule) == {"score": 0, "acc": 0, "no_answer": 1}


@pytest.mark.parametrize("source", [MATH, DAPO, GEO3K])
@pytest.mark.parametrize("truth", ["", None, "None", "[INVALID]"])
def test_no_answer_matches_no_truth(source, truth):
    outputs = rules.compute_score(source, "I give up.", truth)
    assert (outputs["acc"], outputs["no_answer"]) == (0, 1)


@pytest.mark.parametrize(("response", "score"), [("22", 1), ("Anna has 22.", 1), ("122", 0), ("81 - 22 =", 0), ("", 0)])
def test_the_lookup_rule_wants_the_answer_and_no_other_number(response, score):
    assert rules.compute_score("covey/lookup", response, "22")["score"] == score


@pytest.mark.parametrize(
    ("response", "answer"),
    [
        (r"\boxed{4}, or rather \boxed{\frac{a}{b^{2}}}.", r"\frac{a}{b^{2}}"),
        (r"$\boxed 9$, or rather $\boxed{4}$", "9"),
        (r"\boxed{}", ""),
        (r"\boxed{4}, or rather \boxed{\frac{4}{", None),
        (r"\fbox{4}", None),
    ],
)
def test_math_finds_the_last_box(response, answer):
    found = float(answer is not None)
    outputs = rules.compute_score(MATH, response, "4" if answer is None else answer)
    assert outputs == {"score": found, "acc": found, "no_answer": 1 - found}


@pytest.mark.parametrize(
    ("answer", "truth", "score"),
    [
        ("10,\\!\n000", "10,000", 1),
        (r"\\pi", r"\pi", 1),
        (r"\left[\tfrac{2}{7}\right]", r"[\frac27]", 1),
        (r"\frac2{71}", "2/71", 1),
        (r"\frac{71}2", "71/2", 0),
        ("-2/7", r"\frac{-2}{7}", 1),
        ("02/7", r"\frac{2}{7}", 0),
        (r"45^{\circ}", r"\$45\%", 1),
        (r"(.1, .2, \frac{.3}{4})", r"(.1,0.2,\frac{0.3}{4})", 1),
        (".50", "1/2", 0),
        ("k = .5", r"\frac12", 1),
        ("kg = 6", "6", 0),
        ("a=b=6", "6", 0),
        (r"4\sqrt21", r"4\sqrt{2}1", 1),
        (r"6\text{ feet}", "6", 1),
        (r"6\text{feet}", "6", 0),
        (r"6\text{ feet }2\text{ inches}", "6", 0),
        (r"6\text{ feet }2\text{ inches}", r"6\text{ feet }2\text{ inches}", 1),
        (r"6 \sqrt", r"6\sqrt", 0),
        (r"6 \frac", r"6\frac", 0),
        ("6", 6.0, 1),
    ],
)
def test_math_compares_tidied_text(answer, truth, score):
    assert rules.compute_score(MATH, rf"So $\boxed{{{answer}}}$.", truth)["score"] == score


@pytest.mark.parametrize(
    ("response", "truth", "pred", "right"),
    [
        ("Answer: 5\nNo.\nANSWER :\n 204\nDone.", "204", "204", True),
        ("Answer: n = m = 2,040 square feet", "2{,}040", "2040", True),
        (r"Answer: about $\textbf{8}^\circ.$ or $9$", 8, "8", True),
        (r"Answer: an 8 \mbox{m}^2", "8", "8", True),
        (r"Answer: 1, \text{and} 2x", "1,2x", "1,2x", True),
        (r"Answer: \boxed{\frac3x + \sqrt5}", r"\frac{3}{x}+\sqrt{5}", r"\frac{3}{x}+\sqrt{5}", True),
        ("Answer: 8.", "8", "8.", False),
        ("Answer: 9\n\\boxed{8}", "8", "9", False),
        ("Answer: 8\n" + "." * 290, "8", "8", True),
        ("Answer: 8\n" + "." * 291, "8", "[INVALID]", False),
        (r"\boxed{8}" + "." * 91, "8", "8", True),
        (r"\boxed{8}" + "." * 92, "8", "[INVALID]", False),
        (r"\boxed{ 8}", "8", " 8", False),
    ],
)
def test_dapo(response, truth, pred, right):
    expected = {"score": 1 if right else -1, "acc": right, "pred": pred, "no_answer": pred == "[INVALID]"}
    for source in ("math", "math_dapo", "math_dapo_reasoning", "aime", "aime_2025"):
        assert rules.compute_score(source, response, truth) == expected


@pytest.mark.parametrize(
    ("response", "score", "correct", "well_formed"),
    [
        ("<think>\nHalf.\n</think>\n\\boxed{ 0.75 }.", 1, 1, 1),
        (r"\boxed{\frac{3}{4}}", 0.9, 1, 0),
        (r" <think></think>\boxed{3/4}", 0.9, 1, 0),
        (r"<think>\boxed{3/4}</think>", 0.9, 1, 0),
        (r"<think></think>\boxed{2}", 0.1, 0, 1),
        (r"\boxed{2}", 0, 0, 0),
    ],
)
def test_geo3k(response, score, correct, well_formed):
    expected = {"score": score, "acc": score, "correct": correct, "format": well_formed, "no_answer": 0}
    assert rules.compute_score(GEO3K, response, r"\frac { 3 } { 4 }") == pytest.approx(expected)


@given(st.lists(st.sampled_from(["<think>", "</think>", "\\boxed{", "}", "\n", "x"]), max_size=8), st.booleans())
def test_geo3k_format_is_that_of_its_regular_expression(pieces, opens):
    text = "<think>" * opens + "".join(pieces)
    assert geo3k.is_well_formed(text) == bool(re.fullmatch(r"(?s)<think>.*</think>.*\\boxed\{.*\}.*", text))


@pytest.mark.parametrize(
    ("response", "truth", "right"),
    [
        (r"\boxed{0.25}", r"\frac{1}{4}", True),
        (r"\boxed{1 + x}" + " Done." * 500, "x+1", True),
        (r"The answer is $\sqrt{8}$.", r"2\sqrt2", True),
        ("**Answer:** 1,000.", 1000, True),
        (r"Answer: 2\sqrt{3}", r"\sqrt{12}", True),
        (r"Answer: 2\sqrt{3}", "2", False),
        (r"\boxed{\text{Ada}}", r"\text{Ada}", True),
        (r"\boxed{0.26}", r"\frac{1}{4}", False),
        (r"\boxed{3}", "", False),
    ],
)
def test_math_verify_judges_by_value_on_each_sources_scale(response, truth, right):
    assert verified(MATH, response, truth) == {"score": right, "acc": right, "no_answer": 0}
    outputs = verified(DAPO, response, truth)
    assert isinstance(outputs.pop("pred"), str)
    assert outputs == {"score": 1 if right else -1, "acc": right, "no_answer": 0}


def test_math_verify_reports_no_answer_and_leaves_gsm8k_alone():
    assert verified(DAPO, "No idea.", "3") == {"score": -1, "acc": 0, "pred": "[INVALID]", "no_answer": 1}
    assert verified(GSM8K, r"\boxed{3}", "3")["score"] == 0


def test_a_crash_in_math_verify_is_not_a_wrong_answer(monkeypatch):
    monkeypatch.setattr("math_verify.grader.sympy_expr_eq", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        verified(MATH, r"\boxed{2}", "3")


def test_math_verifys_failures_reach_the_run_as_failures():
    cases = [(r"\boxed{0.25}", "1/4"), (ENDLESS, "1/4"), (r"\boxed{1}", "}{")]

    async def run(scorer):
        return [await scorer.score_solution(*rows_of(MATH, truth), response) for response, truth in cases]

    with closing(FunctionScorer(RewardSettings(math_rule="math-verify", workers=1, retries=0), str)) as scorer:
        right, endless, unreadable = asyncio.run(run(scorer))
    assert right == Score(1, {"score": 1, "acc": 1, "no_answer": 0})
    assert isinstance(endless, Failure)
    assert f"math-verify ran past {symbolic.STEP_SECONDS} s" in endless.cause
    assert "finds no answer in the truth '}{'" in unreadable.cause


@pytest.mark.parametrize(
    "piece",
    [r"\boxed{", r"\[\boxed{1}", "<think></think>\\boxed{", "<think>", "{", r"\frac", r"\text{", "1,", "#", " ", "x+"],
)
def test_a_runaway_response_is_scored_quickly(piece):
    runaway = piece * (200_000 // len(piece))
    choices = [(source, {}) for source in (GSM8K, MATH, DAPO, GEO3K, "covey/lookup")]
    for source, options in [*choices, (GSM8K, {"gsm8k_rule": "lenient"}), (MATH, {"math_rule": "math-verify"})]:
        rules.compute_score(source, r"\boxed{1}", "7", **options)  # the first call imports packages
        for response in (runaway, rf"\boxed{{{runaway}}}", f"Answer: {runaway}"):
            start = time.process_time()
            assert rules.compute_score(source, response, "7", **options)["score"] < 1
            assert time.process_time() - start < 1, (source, options)


def test_the_rules_match_verls_own_results(shared, verl):
    cases = json.loads((shared / "vectors" / "llm.json").read_text())["cases"]
    cases = [case for case in cases if case["kind"] == "scorer"]
    assert cases
    for case in cases:
        params, expected = case["params"], case["expect"].get("result")
        if case["expect"].get("error"):
            with pytest.raises(NotImplementedError):
                verl().default_compute_score(**params)
            continue
        if params["data_source"] == GSM8K and not isinstance(params["ground_truth"], str):
            expected = 1  # covey takes a number as its text, where verl gives 0
        assert verl().default_compute_score(**params) == expected, case["id"]
        outputs = expected if isinstance(expected, dict) else {"score": expected, "acc": expected}
        assert outputs.items() <= rules.compute_score(**params).items(), case["id"]


@pytest.mark.parametrize("truth", [None, "", "1,250", "72 apples", ["72"]])
def test_a_gsm8k_truth_that_the_rule_could_never_match_is_refused(truth):
    with pytest.raises(covey.UserError, match="line 2: no response could be right"):
        check_rules_apply(rows_of(GSM8K, "72", truth), RewardSettings())


@pytest.mark.parametrize("source", [MATH, DAPO, GEO3K])
@pytest.mark.parametrize("math_rule", ["strict", "math-verify"])
def test_odd_truths_are_counted_unless_all_are_odd(source, math_rule, caplog):
    settings = RewardSettings(math_rule=math_rule)
    check_rules_apply(rows_of(source, r"\pi", 0, 2.5), settings)
    assert not caplog.text
    check_rules_apply(rows_of(source, r"\pi", "", None, math.nan, ["3"]), settings)
    assert f"4 of 5 {source} rows have no usable reward_model.ground_truth; the first is line 2" in caplog.text
    with pytest.raises(covey.UserError, match=r"2 of 2 .* Give each row its answer"):
        check_rules_apply(rows_of(source, None, None), settings)


def test_an_unknown_source_is_refused():
    with pytest.raises(covey.UserError, match=r"no built-in reward fits the data_source 'maths'.*math_dapo"):
        check_rules_apply(rows_of("maths", "1"), RewardSettings())


@pytest.mark.parametrize(("source", "package"), [(GEO3K, "mathruler"), (GEO3K, "pylatexenc"), (DAPO, "math_verify")])
def test_a_missing_package_stops_only_the_runs_that_need_it(monkeypatch, source, package):
    monkeypatch.setitem(sys.modules, package, None)
    check_rules_apply(rows_of(DAPO, "1"), RewardSettings())
    check_rules_apply(rows_of(GSM8K, "1"), RewardSettings(math_rule="math-verify"))
    with pytest.raises(covey.UserError, match=rf"needs the {package} package.*\[math\]"):
        check_rules_apply(rows_of(source, "1"), RewardSettings(math_rule="math-verify"))


def test_scoring_imports_sympy_only_when_needed_and_never_torch():
    script = (
        "import sys, covey.rewards.worker, verl.utils.hdfs_io\n"
        "from verl.utils.reward_score import geo3k, gsm8k, math, math_dapo, math_reward, math_verify\n"
        "assert 'sympy' not in sys.modules\n"
        "assert geo3k.compute_score('1', '1', use_boxed=False) and math_verify.compute_score('1', '1')\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], env={**os.environ, "PYTHONPATH": str(SHIM)}, check=True)


def test_verls_default_compute_score(verl):
    score = verl().default_compute_score
    assert repr(score(GSM8K, "#### 3", "3", {"index": 0}, sandbox_fusion_url=None)) == "1.0"
    assert repr(score("aime24", "Answer: 4", "3")) == "{'score': -1.0, 'acc': False, 'pred': '4'}"
    with pytest.raises(NotImplementedError, match="no built-in reward"):
        score("tacos", "", "")
    with pytest.raises(ValueError, match="only through a SandboxFusion service"):
        score("taco", "", "")


def test_verls_gsm8k(verl):
    gsm8k = verl("gsm8k")
    assert [gsm8k.extract_solution("#### 1,200 or 3,400 .", method) for method in ("strict", "flexible")] == [
        "1200",
        "3,400",
    ]
    scores = [gsm8k.compute_score(text, "3", format_score=0.25, score=2) for text in ("#### 3", "#### 4", "3")]
    assert scores == [2, 0.25, 0]
    assert gsm8k.compute_score(solution_str="3", ground_truth="3", method="flexible") == 1
    with pytest.raises(ValueError, match="'strict' or 'flexible'"):
        gsm8k.extract_solution("3", "lenient")


@pytest.mark.parametrize("name", ["math", "math_reward"])
def test_verls_math(verl, name):
    module = verl(name)
    boxes = [module.last_boxed_only_string(text) for text in (r"a \boxed{x^{2}} b", r"$\boxed 2$", r"\fbox{2}.", "2")]
    assert boxes == [r"\boxed{x^{2}}", r"\boxed 2", r"\fbox{2}", None]
    assert [module.remove_boxed(box) for box in boxes[:2]] == ["x^{2}", "2"]
    with pytest.raises(AssertionError, match="is not a box"):
        module.remove_boxed(boxes[2])
    assert [module.is_equiv(*pair) for pair in (("1/2", "0.5"), ("1", None), (None, None))] == [True, False, True]
    assert module.compute_score(solution_str=r"\boxed{\frac34}", ground_truth="3/4") == 1


def test_verls_math_dapo(verl):
    dapo = verl("math_dapo")
    assert dapo.compute_score("Answer: 3", "3") == {"score": 1, "acc": True, "pred": "3"}
    assert dapo.compute_score("3", "3") == {"score": -1, "acc": False, "pred": "[INVALID]"}
    assert dapo.compute_score("Answer: 3", "3", strict_box_verify=True) == {"score": -1, "acc": False, "pred": None}
    assert dapo.normalize_final_answer(dapo.remove_boxed(dapo.last_boxed_only_string(r"\boxed{x=3 km}"))) == "3"
    with pytest.raises(NotImplementedError, match="pause_tokens_index"):
        dapo.compute_score("", "3", pause_tokens_index=[1, 2, 3, 4])


def test_verls_geo3k(verl):
    score = verl("geo3k").compute_score
    assert score(predict_str=r"<think></think>\boxed{2}", ground_truth="3", format_score=0.25) == 0.25
    assert [score("3", "3", use_boxed=use_boxed) for use_boxed in (True, False)] == [0, 0.9]


def test_verls_math_verify(verl, caplog):
    score = verl("math_verify").compute_score
    assert [score(model_output=r"It is $\frac{2}{8}$" + " ok" * 200, ground_truth=t) for t in ("0.25", "2")] == [1, 0]
    assert score(ENDLESS, "1/4", timeout_score=-1, timeout=1) == -1
    assert "math-verify ran past 1 s" in caplog.text


@pytest.mark.parametrize(
    ("truth", "written"), [(72.0, "72"), (1e-5, "0.00001"), (Decimal("72.00"), "72"), (100, "100")]
)
def test_a_truth_that_is_stored_as_a_number_is_read_as_a_response_would_write_it(truth, written):
    assert rules.compute_score(GSM8K, f"#### {written}", truth)["score"] == 1
