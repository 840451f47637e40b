"""The page: what a browser shows of real runs, how it keeps up with one, and what it makes of odd folders."""

import json
import math
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import tokenizers
import torch
import transformers

import covey
import pages
import tiny
import tiny_pipelines
from covey.diffusion.samples import Picture
from covey.report.curves import MAX_POINTS, Curve
from covey.report.page import report
from covey.report.pictures import thumbnail
from covey.report.reader import RunReader
from covey.report.settings import as_shown

STORED = Path(__file__).parent / "stored"
MARKUP = [
    "</script><script>window.ran=1</script>",
    "<img src=x onerror='window.ran=1'>",
    "<!--<script>",
    "<u>&amp;$data${script}</u>",
    "\u2028\u2029",
]
HOSTILE = "".join(MARKUP)
BROKEN = f"{HOSTILE}\ud83d"  # no tokenizer gives half of a surrogate pair, but a reward function may


@pytest.fixture(scope="module")
def browser():
    """Playwright runs an event loop on this thread for as long as it is open."""
    with pages.chromium() as browser:
        yield browser


def write_run(folder, steps, settings="seed: 0\n"):
    folder.mkdir()
    (folder / "recipe.yaml").write_text(settings)
    append(folder, steps)
    return folder


def append(folder, steps):
    with (folder / "metrics.jsonl").open("a") as file:
        file.writelines(json.dumps({"step": step, "data": data}) + "\n" for step, data in steps.items())


def test_a_text_run_in_a_browser(recipe, tmp_path, browser):
    words = [*tiny.WORDS[:50], *(f"{MARKUP[index % len(MARKUP)]}{index}" for index in range(50))]
    tokenizer = transformers.AutoTokenizer.from_pretrained(recipe["model"]["tokenizer"])
    tokenizer.backend_tokenizer.model = tokenizers.models.BPE({word: i for i, word in enumerate(words)}, [])
    tokenizer.save_pretrained(recipe["model"]["tokenizer"])
    truth = {"ground_truth": HOSTILE}
    recipe["data"]["val_files"] = tiny.write_rows(tmp_path / "val.jsonl", ["v", "w"], reward_model=truth)
    recipe["run"]["dir"] = str(tmp_path / "<u>run")

    def reward(solution_str):
        return {"score": len(solution_str) % 7, "remark": BROKEN, HOSTILE: 1.0}

    run = covey.train(recipe, ["train.steps=3", "algorithm.kl_coef=0.1", "validation.every=2"], reward=reward)

    metrics, lines = tiny.read_metrics(run), tiny.read_lines(run / "samples" / "3.jsonl")[:4]
    lines.sort(key=lambda line: -line["score"])
    scores = [line["score"] for line in lines]
    mean = sum(scores) / 4
    deviation = math.sqrt(sum((score - mean) ** 2 for score in scores) / 3)
    with pages.opened(browser, run / "report.html") as page:
        assert pages.texts(page, "h1") == ["<u>runfinished"]
        charts = {
            "Reward": "critic/score/mean",
            "Validation": "val-core/tiny/reward/mean@1",
            "Response length": "response_length/mean",
            "KL to the reference": "actor/kl_loss",
            "Entropy": "actor/entropy",
            "Gradient norm": "actor/grad_norm",
            "Sampler gap": "rollout_corr/k3_kl",
            "Seconds a step": "timing_s/step",
            "Peak memory, GiB": "perf/max_memory_allocated_gb",
        }
        for title, name in charts.items():
            steps, values, *_ = pages.plotted(page, title)
            logged = {step: data[name] for step, data in metrics.items() if name in data}
            assert dict(zip(steps, values, strict=True)) == pytest.approx(logged, rel=1e-4)
        shares = [float(share[:-1]) for share in pages.texts(page, ".keys b")]
        assert sum(shares) == pytest.approx(100, abs=3)

        group = page.locator("#groups .group").first
        assert pages.texts(group, ".output") == [line["output"] for line in lines]
        assert all(part in "".join(pages.texts(page, ".output")) for part in MARKUP)
        assert pages.texts(group, ".reading pre") == [BROKEN] * 4
        assert list(map(float, pages.texts(group, ".score"))) == scores
        advantages = [(score - mean) / deviation for score in scores]
        assert list(map(float, pages.texts(group, ".advantage"))) == pytest.approx(advantages, rel=1e-2)

        problem = page.locator("#validation .group").first
        assert pages.texts(problem, ".passage pre") == ["v", HOSTILE]
        answers = [tiny.read_lines(run / "validation" / f"{step}.jsonl")[0]["output"] for step in (0, 2, 3)]
        assert pages.texts(problem, ".output") == answers

        page.locator("#groups").get_by_role("button", name="step 1").click()
        first = {line["output"] for line in tiny.read_lines(run / "samples" / "1.jsonl")}
        assert set(pages.texts(page, "#groups .output")) <= first
        page.get_by_text("All metrics").click()
        page.get_by_role("searchbox").fill("reward/</script")
        assert pages.texts(page, "#metrics figcaption b") == [f"reward/{HOSTILE}/mean"]
        page.get_by_role("button", name="dark").click()
        page.reload()
        assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(16, 19, 24)"


def test_an_image_run_in_a_browser_after_its_folder_has_moved(tmp_path, browser):
    def reward(solution_image):
        return {"score": tiny_pipelines.brightness(solution_image), "transcription": BROKEN}

    recipe = tiny_pipelines.make_recipe(tmp_path)
    recipe["data"]["val_files"] = recipe["data"]["train_files"]
    run = covey.train(recipe, ["validation.every=1"], reward=reward).rename(tmp_path / "moved")

    (live,), (again,) = pages.runs_in(run / "report.html"), pages.runs_in(report([run], tmp_path / "again.html"))
    assert (again["training"], again["validation"]) == (live["training"], live["validation"])
    with pages.opened(browser, run / "report.html") as page:
        problem = page.locator("#validation .group").nth(1)
        pictures = problem.locator("img").evaluate_all("all => all.map(i => [i.src, i.naturalWidth, i.naturalHeight])")
        assert pictures == [[thumbnail(run / f"validation/{step}/1.jpg")["picture"], 48, 32] for step in range(3)]
        assert pages.texts(problem, ".reading pre") == [BROKEN] * 3
        assert [page.locator(f"#groups {part}").count() for part in ("img", ".advantage")] == [4, 4]
        assert pages.plotted(page, "Reward")[0] == [1, 2]


def test_odd_values_and_a_diagnosis_in_a_browser(tmp_path, browser):
    odd = [0.5, None, math.nan, math.inf, -1.7e308, 1.7e308, 1.7e308, 0.25]
    others = {"actor/entropy": None, "actor/grad_norm": 1e-300, "actor/ppo_kl": 5, "__proto__": 1, BROKEN: 1e300}
    run = write_run(tmp_path / "run", {step: {"critic/score/mean": v, **others} for step, v in enumerate(odd, 1)})
    with pages.opened(browser, report([run])) as page:
        assert pages.plotted(page, "Reward") == [[1, 5, 6, 7, 8], [0.5, -1e30, 1e30, 1e30, 0.25]]
        faults = ["mean: not finite at 3 steps, up to step 4", "nats a token: not finite at 8 steps, up to step 8"]
        assert pages.texts(page, ".fault") == faults
        assert pages.texts(page, "main > :nth-child(2) h3") == ["The KL has blown upfirst at step 3, last at step 8"]
        assert pages.texts(page, ".diagnosis code") == ["optimizer.lr", "train.prompts_per_update"]
        page.get_by_text("All metrics").click()
        assert pages.plotted(page, "__proto__")[1] == [1] * 8


@pytest.mark.parametrize(("num_steps", "verdict"), [(4, "Too early to tell. "), (5, "No diagnoses. ")])
def test_a_run_is_called_healthy_only_once_a_fault_could_have_shown(tmp_path, browser, num_steps, verdict):
    run = write_run(tmp_path / "run", {step: {"critic/score/mean": step / 10} for step in range(1, num_steps + 1)})
    with pages.opened(browser, report([run])) as page:
        assert pages.texts(page, "#diagnoses b") == [verdict]


def test_runs_are_compared_without_torch_and_old_folders_are_read(tmp_path, browser):
    old = [shutil.copytree(STORED / name / "run", tmp_path / name / "run") for name in ("format-1", "format-2")]
    write_run(tmp_path / "long", {s: {"critic/score/mean": 9 * (s == 7777)} for s in range(1, 10_001)}, "seed: 5")
    program = "import sys; sys.modules['torch'] = None; from covey.cli import main; main()"
    command = [sys.executable, "-c", program, "report", "format-1/run", "format-2/run", "long"]
    assert subprocess.check_output(command, cwd=tmp_path, text=True) == "comparison.html\n"

    with pages.opened(browser, tmp_path / "comparison.html") as page:
        assert pages.texts(page, ".summary .run") == ["format-1/run", "format-2/run", "long"]
        assert pages.texts(page, ".settings tr:has(td:text-is('seed')) td") == ["seed", "1", "1", "5"]
        steps, first, second, means, highs, _ = pages.plotted(page, "Reward")
        rewards = [tiny.read_metrics(run)[1]["critic/score/mean"] for run in old]
        assert [first[0], second[0]] == pytest.approx(rewards, rel=1e-4)
        assert (steps[-1], max(filter(None, means)), max(filter(None, highs))) == (10_000, 9 / 16, 9)


def test_the_page_follows_a_run_and_says_how_it_ended(recipe, tmp_path):
    path, seen = tmp_path / "run" / "report.html", []

    def step(step):
        if step.number == 2:
            while not path.exists():
                time.sleep(0.05)
            seen.extend(pages.runs_in(path))
        if step.number == 3:
            raise KeyboardInterrupt
        step.update(step.sample(step.draw()))

    with pytest.raises(KeyboardInterrupt):
        covey.train(recipe, ["train.steps=4"], step=step)
    told = [(run["status"], run["step"], run["numSteps"]) for run in (*seen, *pages.runs_in(path))]
    assert told == [("running", 1, 4), ("stopped", 2, 4)]


def test_a_resumed_runs_page_has_each_step_once_and_an_earlier_runs_is_kept(recipe, tmp_path):
    run = covey.train(recipe, ["train.steps=3", "checkpoint.every=1"])
    page = (run / "report.html").read_bytes()
    recipe["data"]["val_files"] = recipe["data"]["train_files"]
    covey.train(recipe, ["checkpoint.every=1", f"checkpoint.resume={run / 'global_step_1'}"])
    (shown,) = pages.runs_in(run / "report.html")
    assert shown["curves"]["critic/score/mean"]["steps"] == [1, 2]
    assert [[dump["step"] for dump in shown[kind]] for kind in ("training", "validation")] == [[1, 2], [1, 2]]
    assert sorted(path.name for path in (run / "advantages").iterdir()) == ["1.json", "2.json"]
    assert (run / "earlier-1" / "report.html").read_bytes() == page


@pytest.mark.parametrize("fault", ["cannot write", "killed", "hangs"])
def test_a_page_that_fails_leaves_the_run_whole(recipe, tmp_path, capsys, monkeypatch, fault):
    def block_the_page():
        (path := tmp_path / "run" / "report.html").unlink(missing_ok=True)
        path.mkdir()

    def step(step):
        if step.number == 2:
            (writer,) = (one for one in psutil.Process().children() if "covey.report" in " ".join(one.cmdline()))
            harm = {"cannot write": block_the_page, "killed": writer.kill, "hangs": writer.suspend}
            harm[fault]()
        step.update(step.sample(step.draw()))

    if fault == "hangs":
        monkeypatch.setattr("covey.run.live_page.LAST_PAGE_SECONDS", 0.1)
    before = psutil.Process().children()
    run = covey.train(recipe, step=step)
    assert list(tiny.read_metrics(run)) == [1, 2]
    assert (run / "model").is_dir()
    assert capsys.readouterr().out.count("The run is not affected") == 1
    assert (psutil.Process().children(), list(run.glob("*.partial"))) == (before, [])


def test_each_line_is_read_once_it_is_whole_and_again_only_if_the_file_is_rewritten(tmp_path):
    run = write_run(tmp_path / "run", {1: {"a": 1}, 2: {"a": 2}})
    reader, path = RunReader(run), run / "metrics.jsonl"

    def values():
        return reader.catch_up(), reader.as_json()["curves"]["a"]["values"]

    assert [values(), values()] == [(True, [1, 2]), (False, [1, 2])]
    path.write_text(path.read_text().replace('"a": 1', '"a": 7') + '{"step": 3, "da')
    assert values() == (False, [1, 2])
    path.write_text(path.read_text() + 'ta": {"a": 3}}\n')
    assert values() == (True, [1, 2, 3])
    path.write_text(path.read_text().replace('"a": 3', '"a": 3, "b": 0'))
    assert values() == (True, [7, 2, 3])


def test_a_curve_keeps_its_total_and_its_extremes_in_few_points():
    curve = Curve()
    for step in range(1, 5002):
        curve.add(step, step)
    kept = curve.as_json()
    assert MAX_POINTS / 2 <= len(kept["steps"]) <= MAX_POINTS
    assert [[kept[name][i] for name in ("steps", "lows", "values", "highs")] for i in (0, -1)] == [
        [8, 1, 4.5, 8],
        [5001] * 4,
    ]
    assert kept["total"] == pytest.approx(5001 * 5002 / 2, rel=1e-4)


def test_a_few_steps_responses_are_shown_from_all_through_a_run(tmp_path):
    run = write_run(tmp_path / "run", {step: {} for step in range(1, 101)})
    (run / "samples").mkdir()
    lines = [{"input": "q", "output": "a" * 9999, "score": uid * n, "uid": uid} for uid in (0, 1) for n in range(20)]
    for step in range(1, 101):
        (run / "samples" / f"{step}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines) + '{"inp')
    (shown,) = pages.runs_in(report([run]))
    assert [dump["step"] for dump in shown["training"]] == [1, 17, 33, 49, 65, 81, 97, 100]
    untied, tied = shown["training"][0]["groups"]
    assert (untied["id"], tied["id"], len(untied["responses"])) == ("1", "0", 16)
    assert untied["responses"][0]["text"] == f"{'a' * 1500}\n[... 6,999 characters ...]\n{'a' * 1500}"


def test_a_video_gives_its_first_frame_and_a_missing_picture_a_note(tmp_path):
    video = Picture(torch.full((3, 3, 16, 32), 200, dtype=torch.uint8)).save(tmp_path / "0")
    assert thumbnail(video)["picture"].startswith("data:image/jpeg;base64,")
    assert thumbnail(tmp_path / "1.jpg") == {"note": f"{tmp_path.name}/1.jpg is missing or cannot be read."}


def test_credentials_stay_off_the_page():
    settings = {
        "reward.options": {"api_key": "sk-1", "headers": {"Authorization": "Bearer 2"}, "max_tokens": 5},
        "judge.url": "https://me:3@judge.example/v1?key=4",
        "data.prompt_key": "question",
    }
    assert as_shown(settings) == {
        "reward.options": '{"api_key": "(hidden)", "headers": {"Authorization": "(hidden)"}, "max_tokens": 5}',
        "judge.url": "https://(hidden)@judge.example/v1?(hidden)",
        "data.prompt_key": "question",
    }


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("recipe.yaml", None, "recipe.yaml: No such file or directory. Name a run folder"),
        ("recipe.yaml", "a: [", "recipe.yaml is not the YAML"),
        ("metrics.jsonl", None, "has no steps"),
        ("metrics.jsonl", '{"step": 1, "data": {}}\nstep 2\n', "metrics.jsonl, line 2 is not like"),
        ("metrics.jsonl", '{"step": 1, "data": {"a": "b"}}\n', "line 1 .* a metric is not a number"),
        ("metrics.jsonl", '{"step": 1, "data": {}}\n' * 2, "line 2 .* step 1 comes after step 1"),
    ],
)
def test_a_folder_that_is_not_a_runs_is_refused_with_the_cause(tmp_path, name, text, said):
    run = write_run(tmp_path / "run", {1: {}})
    (run / name).unlink() if text is None else (run / name).write_text(text)
    with pytest.raises(covey.UserError, match=said):
        report([run])


def test_the_page_cannot_take_the_place_of_a_runs_own_file(tmp_path):
    run = write_run(tmp_path / "run", {1: {}})
    with pytest.raises(covey.UserError, match=r"ends in \.html"):
        report([run], run / "metrics.jsonl")
