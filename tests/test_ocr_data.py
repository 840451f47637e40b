"""Preparing prompts for text in pictures: in Python, by `covey data ocr`, and by the scripts with VeRL-Omni's flags."""

import subprocess
import sys
from pathlib import Path

import pyarrow.parquet
import pytest

from covey import UserError
from covey.data import ocr

SCRIPTS = Path(__file__).parents[1] / "examples" / "flowgrpo_trainer" / "data_process"
SIGN = 'a door sign reading "Open Late", beside one reading "Café"'


def write_source(folder, text=f"{SIGN}\n", encoding="utf-8"):
    folder.mkdir(parents=True, exist_ok=True)
    for split in ("train", "test"):
        (folder / f"{split}.txt").write_bytes(text.encode(encoding))
    return folder


def read_rows(path):
    return pyarrow.parquet.read_table(path).to_pylist()


def python(*arguments, home):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, env={"HOME": home})


def test_a_row_has_verl_omnis_columns(tmp_path):
    assert list(ocr.prepare(tmp_path, write_source(tmp_path)).values()) == [1, 1]
    system = {"role": "system", "content": ocr.SYSTEM_PROMPT}
    assert read_rows(tmp_path / "test.parquet") == [
        {
            "data_source": "flow_grpo/ocr",
            "prompt": [system, {"role": "user", "content": SIGN}],
            "negative_prompt": [system, {"role": "user", "content": " "}],
            "ability": "ocr",
            "reward_model": {"style": "model", "ground_truth": "Open Late"},
            "extra_info": {"split": "test", "index": 0},
        }
    ]


def test_f5_prompts_without_a_target_are_reported_by_line_number(tmp_path):
    lines = [SIGN, "no quotes", "", 'empty "" quotes', 'blank " " quotes', 'one " quote', "typeset “Sale” quotes"]
    write_source(tmp_path, "\n".join(lines))
    result = python(SCRIPTS / "qwenimage_ocr.py", "--input_dir", tmp_path, "--output_dir", tmp_path, home=tmp_path)
    assert result.returncode == 0
    reported = [line.partition(" is left out")[0] for line in result.stderr.splitlines()]
    assert reported == [f"{tmp_path / split}.txt, line {n}" for split in ("train", "test") for n in (2, 4, 5, 6)]
    rows = read_rows(tmp_path / "train.parquet")
    assert [(row["extra_info"]["index"], row["reward_model"]["ground_truth"]) for row in rows] == [
        (0, "Open Late"),
        (1, "Sale"),
    ]


@pytest.mark.parametrize(("ending", "encoding"), [("\r\n", "utf-8-sig"), ("\r", "utf-8"), ("\r\n", "utf-16")])
def test_files_from_other_systems_give_the_same_prompts(tmp_path, ending, encoding):
    prompts = [SIGN, 'a line separator \u2028 ends no "prompt"']
    ocr.prepare(tmp_path, write_source(tmp_path, ending.join([*prompts, ""]), encoding), "sd3")
    assert [row["prompt"][0]["content"] for row in read_rows(tmp_path / "train.parquet")] == prompts


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "Cannot read .*test.txt.*flow_grpo"),
        (b"", "test.txt has no prompt with a target"),
        (b"no quotes\n", "test.txt has no prompt with a target"),
        (b'a "sign"\na "caf\xe9"\n', "test.txt, line 2 is not UTF-8"),
    ],
)
def test_a_bad_file_is_explained_and_nothing_is_written(tmp_path, content, message):
    path = write_source(tmp_path) / "test.txt"
    path.unlink()
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(UserError, match=message):
        ocr.prepare(tmp_path / "out", tmp_path)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("command", "layout"),
    [
        (["-m", "covey", "data", "ocr"], "qwen_image"),
        (["-m", "covey", "data", "ocr", "--layout", "sd3"], "sd3"),
        ([SCRIPTS / "qwenimage_ocr.py"], "qwen_image"),
        ([SCRIPTS / "sd3_ocr.py"], "sd3"),
    ],
)
def test_the_default_folders_are_verl_omnis(tmp_path, command, layout):
    source = write_source(tmp_path / "data" / "ocr")
    result = python(*command, home=tmp_path)
    assert (result.returncode, result.stderr) == (0, "")
    (row,) = read_rows(source / layout / "train.parquet")
    assert (len(row["prompt"]), "negative_prompt" in row) == ((1, False) if layout == "sd3" else (2, True))


def test_the_script_copies_to_a_url_and_exits_2_on_a_mistake(tmp_path):
    script = SCRIPTS / "qwenimage_ocr.py"
    missing = python(script, home=tmp_path)
    assert (missing.returncode, missing.stderr.count("\n")) == (2, 1)
    write_source(tmp_path / "data" / "ocr")
    assert python(script, "--hdfs_dir", (tmp_path / "store").as_uri(), home=tmp_path).returncode == 0
    assert len(read_rows(tmp_path / "store" / "qwen_image" / "test.parquet")) == 1


def test_all_of_flow_grpos_prompts_are_kept(shared, tmp_path, caplog):
    assert list(ocr.prepare(tmp_path, shared / "data" / "ocr").values()) == [700, 100]
    assert not caplog.records
    lines = (shared / "data" / "ocr" / "train.txt").read_text().splitlines()
    truths = [row["reward_model"]["ground_truth"] for row in read_rows(tmp_path / "train.parquet")]
    assert truths == [line.split('"')[1] for line in lines]
