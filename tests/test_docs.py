"""The README and the docs: their blocks work, and what they point to exists."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from covey import UserError
from covey.recipe import load_recipe
from covey.recipe.loading import every_setting
from manual_pages import CHECKOUT, PAGES, README, Block, leads_somewhere, name_of, read_page
from manual_reader import Reader, Unchecked, save_stand_ins

DOCS = CHECKOUT / "docs"
SETTINGS = {key for key, _ in every_setting()}
SECTIONS = {key.partition(".")[0] for key in SETTINGS}

every_page = pytest.mark.parametrize("path", PAGES, ids=name_of)


@pytest.fixture(scope="session")
def stand_ins(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub")
    save_stand_ins(folder)
    return folder


@pytest.fixture
def start_reading(tmp_path, stand_ins, monkeypatch):
    """Every page goes on from the README's files."""

    def start(**options):
        newcomer = Reader(tmp_path, stand_ins, monkeypatch, **options)
        for block in read_page(README).blocks:
            if block.file:
                Path(block.file).write_text(block.text)
        return newcomer

    return start


def follow(newcomer, blocks):
    for block in blocks:
        newcomer.follow(block)
    if unused := newcomer.unused_files:
        raise Unchecked(f"No later block uses {', '.join(sorted(unused))}.")


@pytest.mark.parametrize("path", [path for path in PAGES if read_page(path).blocks], ids=name_of)
def test_a_pages_blocks_work_in_order(path, start_reading):
    follow(start_reading(), read_page(path).blocks)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["install.md", "scaling.md"])
def test_the_blocks_that_start_the_doctor_or_ray_work(name, start_reading):
    follow(start_reading(patient=True), read_page(DOCS / name).blocks)


@pytest.mark.slow
def test_the_readme_works_as_typed_with_the_real_model(tmp_path):
    (tmp_path / ".venv").symlink_to(sys.prefix)
    environment = os.environ | {"PATH": os.defpath}  # so that only the README's own lines can find covey
    for block in read_page(README).blocks:
        if block.file:
            (tmp_path / block.file).write_text(block.text)
        elif block.language == "python":
            answer = subprocess.check_output([sys.executable, "-c", block.text], cwd=tmp_path, text=True)
        elif not block.text.startswith("make"):  # it would install, and tests/test_pretrained.py runs the quickstart
            subprocess.run(["bash", "-ec", block.text], cwd=tmp_path, env=environment, check=True)
    assert "12" in answer


@pytest.mark.parametrize(
    ("language", "text", "file", "error"),
    [
        ("", "covey check quickstart", None, Unchecked),
        ("json", "{}", None, Unchecked),
        ("python", "", "unused.py", Unchecked),
        ("python", "import covey; covey.fit", None, AttributeError),
        ("yaml", "sampling: {m: 2}", None, UserError),
        ("sh", "frobnicate", None, Unchecked),
        ("sh", "covey train quickstart sampling.m=2", None, AssertionError),
        ("sh", "covey train quickstart cluster.devices=8 sampling.m=2", None, AssertionError),
        ("sh", "python -m verl.trainer.main_ppo data.nothing=1", None, AssertionError),
        ("sh", "sbatch slurm_script.sh trainer.nothing=1", None, UserError),
        ("sh", "pip install '.[train,nothing]'", None, AssertionError),
        ("sh", "make nothing", None, subprocess.CalledProcessError),
        ("sh", "python examples/calculator/learn.py --nothing", None, SystemExit),
    ],
)
def test_a_wrong_or_untried_block_fails(start_reading, language, text, file, error):
    with pytest.raises(error):
        follow(start_reading(), [Block("here", language, text, file)])


@every_page
def test_links_and_anchors_lead_somewhere(path):
    links = [path.name + link if link.startswith("#") else link for link in read_page(path).links if "://" not in link]
    assert [link for link in links if not leads_somewhere(path.parent, link)] == []


def test_the_readme_links_to_every_page():
    linked = {CHECKOUT / link.partition("#")[0] for link in read_page(README).links}
    assert set(DOCS.rglob("*.md")) - linked == set()


def test_the_pages_that_messages_and_comments_name_exist():
    folders = ("src", "shim", "docker", "examples", "benchmarks", "tests")
    files = [CHECKOUT / "slurm_script.sh", *(path for name in folders for path in (CHECKOUT / name).rglob("*"))]
    sources = [path for path in files if path.suffix in (".py", ".sh", ".yaml") or path.name.startswith("Dockerfile")]
    named = {link for path in sources for link in re.findall(r"docs/[\w/-]+\.md(?:#[\w-]+)?", path.read_text())}
    assert [link for link in named if not leads_somewhere(CHECKOUT, link)] == []


@every_page
def test_the_files_and_make_targets_in_the_prose_exist(path):
    spans = read_page(path).spans
    named = [name for span in spans for name in re.findall(r"(?<!\S)(?:tests|examples|benchmarks|src)/[\w./-]*", span)]
    assert [name for name in named if not (CHECKOUT / name).exists()] == []
    phony = re.search(r"^\.PHONY:(.*)", (CHECKOUT / "Makefile").read_text(), re.MULTILINE)[1]
    assert {span.split()[1] for span in spans if span.startswith("make ")} <= set(phony.split())


@pytest.mark.parametrize("path", [path for path in PAGES if path.name != "verl.md"], ids=name_of)
def test_the_settings_in_the_prose_exist(path):
    """verl's keys look like covey's, so its page is left out."""
    pattern = rf"(?<!\S)(?:{'|'.join(SECTIONS)})\.\w+"
    named = {key for span in read_page(path).spans for key in re.findall(pattern, span)}
    assert {key for key in named - SETTINGS if not re.search(r"\.(py|txt|jsonl?|csv|parquet|annotate)$", key)} == set()


def test_the_map_of_the_code_has_every_part_and_no_other():
    layout = (DOCS / "architecture.md").read_text().partition("## Layout")[2].partition("\n## ")[0]
    first_cells = " ".join(re.findall(r"^\| (`.*?) \|", layout, re.MULTILINE))
    named = {name.partition("/")[0] for name in re.findall(r"`(.*?)`", first_cells)}
    assert named == {path.name for path in (CHECKOUT / "src" / "covey").glob("[a-z]*")} - {"py.typed"}


def test_each_way_to_choose_an_algorithm_is_a_recipe():
    section = (DOCS / "training.md").read_text().partition("## Choose an algorithm")[2].partition("\n## ")[0]
    choices = re.findall(r"`([^`]+=[^`]+)`", section)
    assert len(choices) >= 5
    for choice in choices:
        load_recipe("gsm8k", choice.split())
