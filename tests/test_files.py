"""Data files as people have them: each gives the clean file's rows, or a message that names the cause."""

import csv
import gzip
import io
import json
import logging
from decimal import Decimal

import huggingface_hub
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

import covey
import tiny
from covey import assemble
from covey.assemble.text.supervised import read_examples
from covey.data import json_files, ocr
from covey.data.readers import read_records
from covey.data.rows import read_dataset
from covey.data.supervised import as_conversation, as_pair
from covey.recipe import load_recipe
from covey.recipe.data import DataSettings
from covey.recipe.loading import to_yaml
from covey.rewards.images import texts
from covey.supply import Supply
from hub import serving_hub

PAIRS = [("Café, or tea?", "007"), ('Say "hi";\n\ntwice', "1.50"), ("Ten to the five", "1e5"), ("None?", "NA")]
BODY = '"Café, or tea?",007\n"Say ""hi"";\n\ntwice",1.50\nTen to the five,1e5\nNone?,NA\n'
TABLE = "Question,Answer\n" + BODY
SEMICOLONS = 'Question;Answer\nCafé, or tea?;007\n"Say ""hi"";\n\ntwice";1.50\nTen to the five;1e5\nNone?;NA\n'
RECORDS = [{"Question": question, "Answer": answer} for question, answer in PAIRS]


def write(path, content):
    if isinstance(content, pyarrow.Table):
        pyarrow.parquet.write_table(content, path)
    else:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def read(name, **settings):
    return read_dataset(DataSettings(train_files=str(name), **settings), seed=0).train


def pairs(name, **settings):
    return [(row.messages[-1]["content"], row.ground_truth) for row in read(name, **settings)]


FORMS = {
    "clean.csv": TABLE,
    "bom.CSV": TABLE.encode("utf-8-sig"),
    "crlf.csv": TABLE.replace("\n", "\r\n"),
    "cr.csv": TABLE.replace("\n", "\r"),
    "utf16.csv": SEMICOLONS.replace("\n", "\r\n").encode("utf-16"),
    "blanks.csv": "\n,\nQuestion,Answer\n \n" + BODY + ",\n\n",
    "semicolons.csv": SEMICOLONS,
    "stated.csv": "sep=;\n" + SEMICOLONS,
    "title.csv": 'The "quiz", week 3\nMade by,Ann\n\n' + SEMICOLONS,
    "padded.csv": " QUESTION , answer \n" + BODY.replace(",007", ', "007"').replace(",NA", " , NA "),
    "spare_columns.csv": "Question,Answer,,\n" + BODY.replace("NA", "NA,,"),
    "index.csv": ",Question,Answer\n0," + BODY.replace("7\n", "7\n1,").replace("0\n", "0\n2,").replace("5\n", "5\n3,"),
    "joined.csv": TABLE.replace("Ten", "\ufeffQuestion,Answer\nTen"),
    "joined_in_lower_case.csv": TABLE.replace("Ten", "question,answer\nTen"),
    "titled_as_a_column.csv": "Question\n" + SEMICOLONS,
    "titled_as_wide.csv": "Made by,Ann\n" + TABLE,
    "tabs.tsv": SEMICOLONS.replace(";", "\t").replace('"\t\n', '";\n'),
    "packed.csv.gz": gzip.compress(TABLE.encode(), mtime=0),
    "lines.jsonl": "\n".join(map(json.dumps, RECORDS)),
    "array.json": json.dumps(RECORDS, indent=1),
    "table.parquet": pyarrow.Table.from_pylist(RECORDS),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_of_a_table_gives_the_same_prompts_and_answers(tmp_path, name):
    assert pairs(write(tmp_path / name, FORMS[name])) == PAIRS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", TABLE + "One, two,3\n", "line 8 has 3 cells, but the header on line 1 has 2"),
        ("a.csv", "Title\n" + TABLE + "Alone\n", "line 9 has 1 cell, but the header on line 2 has 2"),
        ("a.csv", "prompt\nOne, two", "line 2 has 2 cells.* quotes around any that holds ','"),
        ("a.csv", TABLE + '"Open,1\nNext,2\n', "line 8 has a double quote that is never closed"),
        ("a.csv", TABLE + '"Open" it says,1\n', "line 8 has a double quote that is closed before its cell ends"),
        ("a.csv", TABLE + ",4\n", "line 8: the prompt is empty"),
        ("a.csv", TABLE.encode("cp1252"), 'line 2 is not UTF-8 text; it may be Windows-1252.*"CSV UTF-8"'),
        ("a.csv", TABLE.encode("utf-16")[:-1], "starts as utf-16, but is damaged"),
        ("a.csv", "Frage;Antwort\na;b", "line 2 has no 'prompt'. Its columns are 'Frage', 'Antwort'. Set data.prompt_"),
        (
            "a.csv",
            "Text,Kind\nWhy?,question\nHow?,question",
            "line 2 has no 'prompt'. Its columns are 'Text', 'Kind'",
        ),
        ("a.csv", TABLE + "Answer,Question\n4,Why?", "line 8 repeats the header with its columns in another order"),
        ("a.csv", "prompt,answer,answer\na,b,c", "line 1: two columns are named 'answer'"),
        ("a.csv", "prompt,Answer,ANSWER\na,b,c", "has both 'Answer' and 'ANSWER'"),
        ("a.csv", "prompt\n\"[{'role': 'user'\"", "line 2: 'prompt' starts like JSON, but is not valid"),
        ("a.csv", "Question,Answer\n", "has no rows"),
        ("a.csv.gz", gzip.compress(TABLE.encode(), mtime=0)[:-9], "is damaged or cut short"),
        ("a.json", '[\n{"prompt": "a"},\n\n{"prompt": ""}]', r"row 2 \(line 4\): the prompt is empty"),
        ("a.json", '[{"prompt": "a"}\n {"prompt": "b"}]', "line 2, column 2 is not valid JSON: Expecting ',' or ']'"),
        ("a.jsonl", '{"prompt": "a"\n{"prompt": "b"}', "line 2, column 1 is not valid.* row that starts on line 1"),
        ("a.jsonl", '{"prompt": ' + "[" * 10**5, "line 1 is nested too deeply"),
        ("a.xlsx", "PK", 'save it as "CSV UTF-8"'),
    ],
    ids=lambda value: f"{value!s:.30}",
)
def test_a_bad_row_is_named_by_its_file_and_true_line(tmp_path, name, content, message):
    with pytest.raises(covey.UserError, match=message) as error:
        read(write(tmp_path / name, content))
    assert name in str(error.value)


def test_what_was_guessed_skipped_or_missing_is_said(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    assert pairs(write(tmp_path / "a.csv", "Quiz\nQuestion,Hint,Answer\na,b, 1 \nc,d,\n")) == [("a", "1"), ("c", None)]
    assert caplog.messages == [
        f"{tmp_path}/a.csv: line 2 is taken for the header, and what is above it is not read.",
        "The prompt is the column 'Question', and the answer is 'Answer'. Not read: 'Hint'.",
        f"1 of 2 rows have no answer. The first is {tmp_path}/a.csv, line 4.",
    ]


def test_a_line_within_a_cell_is_no_header(tmp_path):
    assert pairs(write(tmp_path / "a.csv", 'prompt\n"Solve this\nproblem, please"')) == [
        ("Solve this\nproblem, please", None)
    ]


def test_a_role_that_looks_mistyped_is_pointed_out(tmp_path, caplog):
    lines = [json.dumps({"prompt": [{"role": role, "content": "a"}]}) for role in ("user", "developer", "User", "User")]
    path = write(tmp_path / "a.jsonl", "\n".join(lines))
    read(path)
    assert caplog.messages == [
        f"{path}, line 3 is the first with the role 'User'. Models expect system, user, assistant, tool."
    ]


def test_columns_are_chosen_by_name(tmp_path):
    path = write(tmp_path / "a.csv", "Question,Task text,Answer,Final answer,Level\nno,yes,no,4,2\n")
    (row,) = read(path, prompt_key="task_text", answer_key="Final Answer", extra_keys="level", default_source="math")
    assert row.messages == [{"role": "user", "content": "yes"}]
    assert (row.ground_truth, row.extra_info, row.data_source) == ("4", {"level": "2"}, "math")
    with pytest.raises(covey.UserError, match=r"line 2 has no 'label'.* Check data.answer_key"):
        read(path, answer_key="label")


def test_verls_columns_win_and_keep_their_types(tmp_path):
    record = {"question": "no", "prompt": "yes", "answer": "no", "reward_model": {"ground_truth": 4}}
    assert pairs(write(tmp_path / "a.json", json.dumps(record))) == [("yes", 4)]


def test_an_answer_column_serves_the_rows_whose_reward_model_has_no_truth(tmp_path):
    models = [{"ground_truth": "4"}, {"ground_truth": None}, None]
    table = pyarrow.table({"prompt": ["a"] * 3, "answer": ["no", "5", "6"], "reward_model": models})
    assert [row.ground_truth for row in read(write(tmp_path / "a.parquet", table))] == ["4", "5", "6"]
    line = json.dumps({"prompt": "a", "answer": 7, "reward_model": {"style": "rule"}})
    assert pairs(write(tmp_path / "a.jsonl", line)) == [("a", "7")]


def test_an_answer_that_is_not_text_or_a_number_is_left_as_it_is(tmp_path):
    answers = [["a", "b"], {"target": 1}, None]
    lines = [json.dumps({"prompt": "a", "answer": answer, "Answer": "no"}) for answer in answers]
    assert [row.ground_truth for row in read(write(tmp_path / "a.jsonl", "\n".join(lines)))] == answers


@pytest.mark.parametrize("spell", [json.dumps, repr])
def test_a_cell_may_hold_messages_or_one_of_verls_objects(tmp_path, spell):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "[1, 2]"}]
    table = io.StringIO()
    csv.writer(table).writerows([["prompt", "Reward model"], [spell(messages), spell({"ground_truth": "3"})]])
    (row,) = read(write(tmp_path / "a.csv", table.getvalue()))
    assert (row.messages, row.ground_truth) == (messages, "3")


@pytest.mark.parametrize(
    ("stored", "kind", "expected"),
    [
        ([72, -100], "int64", ["72", "-100"]),
        ([70.0, 0.00001, 1e22, float("nan"), None], "float64", ["70", "0.00001", "1" + "0" * 22, None, None]),
        ([0.1], "float32", ["0.1"]),
        ([Decimal("72.00"), Decimal("1.50")], pyarrow.decimal128(5, 2), ["72", "1.5"]),
    ],
)
def test_an_answer_that_is_stored_as_a_number_is_its_text(tmp_path, stored, kind, expected):
    table = pyarrow.table({"prompt": ["a"] * len(stored), "answer": pyarrow.array(stored, kind)})
    assert [row.ground_truth for row in read(write(tmp_path / "a.parquet", table))] == expected


def test_a_pattern_or_a_folder_of_parts_is_read_in_order(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "all.parquet").mkdir()
    for index in (1, 0):
        write(tmp_path / "all.parquet" / f"{index}.parquet", pyarrow.Table.from_pylist(RECORDS[2 * index :][:2]))
    assert pairs("~/all.parquet") == pairs("~/all.parquet/*.parquet") == PAIRS


def test_a_two_column_table_trains_from_a_recipe_whose_paths_start_at_home(recipe, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    write(tmp_path / "a.csv", "Question,Answer\n" + "".join(f"what is {n}?,00{n}\n" for n in range(4)))
    write(tmp_path / "grade.py", "def compute_score(ground_truth):\n    return {'score': 1, 'truth': ground_truth}")
    recipe["data"]["train_files"], recipe["reward"]["function"] = "~/a.csv", "~/grade.py"
    write(tmp_path / "mine.yaml", to_yaml(recipe).replace(str(tmp_path), "~"))
    covey.train("~/mine.yaml", ["train.steps=1", "run.samples_dir=~/dumps"])
    assert (tmp_path / "run" / "metrics.jsonl").exists()
    lines = tiny.read_lines(tmp_path / "dumps" / "1.jsonl")
    assert {(line["input"], line["truth"]) for line in lines} == {(f"what is {n}?", f"00{n}") for n in range(4)}


def test_a_table_serves_fine_tuning_and_dpo(tmp_path):
    def examples(method, content):
        files = str(write(tmp_path / "a.csv", content))
        return read_examples(load_recipe({"model.path": "m", "data.train_files": files, "supervised.method": method}))

    def said(answered):
        return [answered.row.messages[0]["content"], *(answer[0]["content"] for answer in answered.answers)]

    assert [tuple(said(as_conversation(row))) for row in examples("sft", TABLE).train] == PAIRS
    assert said(as_pair(examples("dpo", "Prompt;Chosen;Rejected\na;007;7").train[0], "prompt")) == ["a", "007", "7"]
    with pytest.raises(covey.UserError, match="line 8: 'Answer' should be the response to learn, but is None"):
        examples("sft", TABLE + "Why?,\n")
    with pytest.raises(covey.UserError, match=r"line 2 has no 'messages'.* or data.prompt_key and data.answer_key"):
        examples("sft", "prompt,reply\na,b")


def test_the_mark_by_which_a_checkpoint_knows_its_data_never_changes(recipe):
    with assemble.prepare(load_recipe(recipe)) as preparation:
        assert Supply(preparation.plan, None).state().values["rows"] == "8:ff6bc9de"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A stand-in on loopback, with one dataset, and an empty cache."""
    files = {"README.md": b"", "main/test-00000-of-00001.csv": b"prompt\nunseen"}
    for index in (1, 0):
        shard = write(tmp_path / "shard", pyarrow.Table.from_pylist(RECORDS[2 * index :][:2]))
        files[f"main/train-0000{index}-of-00002.parquet"] = shard.read_bytes()
    with serving_hub("ann/quiz", files) as url:
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", url)
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield


def test_a_hub_datasets_files_are_fetched_and_then_read_offline(hub, monkeypatch):
    assert pairs("hf://datasets/ann/quiz@main/main/test*") == [("unseen", None)]
    assert pairs("hf://datasets/ann/quiz/main/train-*.parquet") == PAIRS
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert pairs("hf://datasets/ann/quiz/main/train-*.parquet") == PAIRS


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("ann/quiz", "If it is on the Hugging Face Hub, write hf://datasets/ann/quiz"),
        ("hf://datasets/ann/quiz", r"one of: main/test-\*.csv, main/train-\*.parquet"),
        ("hf://datasets/ann/quiz/train", "picks none of that dataset's files"),
        ("hf://datasets/ann/other/*", r"cannot be fetched \(RepositoryNotFoundError\)"),
        ("s3://bucket/a.csv", "an address that covey does not read"),
    ],
)
def test_a_wrong_name_on_the_hub_is_explained(hub, name, message):
    with pytest.raises(covey.UserError, match=message):
        read(name)


@pytest.mark.parametrize("quotes", ['""', "“”", '“"', '"”', "„“", "””", "«»"])
def test_an_ocr_prompt_may_have_curly_quotes(tmp_path, quotes):
    prompt = f"Ann\u2019s sign says {quotes[0]}Joe\u2019s Bar{quotes[1]}."
    for split in ("train", "test"):
        write(tmp_path / f"{split}.txt", f"{prompt}\r\n".encode("utf-16"))
    ocr.prepare(tmp_path, tmp_path, "sd3")
    assert pairs(tmp_path / "train.parquet") == [(prompt, "Joe\u2019s Bar")]
    assert texts.likeness("joe'sbar", texts.target(None, prompt)) == 1


ENCODINGS = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"])
ENDINGS = st.sampled_from(["\n", "\r\n", "\r"])
CELLS = st.text(st.sampled_from('a0.é😀 ,;|\t"\n\u2028\\'), max_size=8)
VALUES = st.recursive(
    CELLS | st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(CELLS, inner, max_size=3),
    max_leaves=5,
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("files")


@given(
    rows=st.lists(st.tuples(CELLS.filter(str.strip), CELLS, st.integers(0, 2)), max_size=5),
    delimiter=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    top=st.sampled_from(["", "\n", "A title, of sorts\n\n"]),
    encoding=ENCODINGS,
    ending=ENDINGS,
)
def test_any_table_comes_back_with_the_line_of_each_row(folder, rows, delimiter, quoting, top, encoding, ending):
    table, expected, path = io.StringIO(), [], folder / "a.csv"
    table.write(top)
    writer = csv.writer(table, delimiter=delimiter, quoting=quoting, lineterminator="\n")
    writer.writerow(["Prompt", "note"])
    for prompt, note, num_blanks in rows:
        table.write("\n" * num_blanks)
        line = table.getvalue().count("\n") + 1
        expected.append((f"{path}, line {line}", {"Prompt": prompt, "note": note or None}))
        writer.writerow([prompt, note])
    path.write_text(table.getvalue(), encoding, newline=ending)
    assert list(read_records(path)) == expected


@given(
    records=st.lists(st.dictionaries(CELLS, VALUES, max_size=3), max_size=4),
    options=st.fixed_dictionaries({"indent": st.sampled_from([None, 1]), "ensure_ascii": st.booleans()}),
    in_array=st.booleans(),
    piece_size=st.integers(1, 40),
    encoding=ENCODINGS,
    ending=ENDINGS,
)
def test_any_json_comes_back_wherever_its_pieces_end(folder, records, options, in_array, piece_size, encoding, ending):
    text, places, path = "[" * in_array, [], folder / "a.json"
    for number, record in enumerate(records, 1):
        text += "," * (in_array and number > 1) + "\n"
        line = text.count("\n") + 1
        places.append(f"{path}, row {number} (line {line})" if in_array else f"{path}, line {line}")
        text += json.dumps(record, **options)
    path.write_text(text + "]" * in_array, encoding, newline=ending)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_files, "PIECE_SIZE", piece_size)
        assert list(read_records(path)) == list(zip(places, records, strict=True))


@given(
    name=st.sampled_from(list(FORMS)[:-1]), at=st.integers(0, 200), cut=st.integers(0, 200), junk=st.binary(max_size=3)
)
def test_a_damaged_file_is_read_or_refused_by_name(folder, name, at, cut, junk):
    content = write(folder / name, FORMS[name]).read_bytes()
    try:
        read(write(folder / name, content[:at] + junk + content[at + cut :]))
    except covey.UserError as error:
        assert name in str(error)  # noqa: PT017 (either outcome will do)
