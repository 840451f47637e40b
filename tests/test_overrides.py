"""What is typed in a recipe, an override or one of verl's commands is what the run gets."""

import json
from functools import reduce

import pytest
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf

from covey import UserError
from covey.compat import grammar
from covey.recipe import load_recipe
from covey.recipe.loading import load_yaml, to_yaml

MINIMAL = "model: {path: m}\ndata: {task: lookup}\n"
PROGRAM = grammar.Program("home", "config", {}, lambda _: False, lambda *_: False, lambda _: None)

NAMES = st.sampled_from("abc")
TRAPS = st.sampled_from(
    ["yes", "null", "~", "010", "09", "1e5", "1.50", "1:30", "2025-01-31", "#### 5", "a, b", "[", ""]
)
TEXTS = TRAPS | st.text("a1e.-_ :,=#[]{}é/~", max_size=6)
SCALARS = TEXTS | st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False)
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, min_size=1), max_leaves=5
)
NOISE = st.text("a1.=+~@$:,'\"\\[]{}()*&!?| -", max_size=12)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("optimizer.lr: 1e-6", 1e-6),
        ("optimizer.lr: 5E-7", 5e-7),
        ("data.shuffle_val: yes", True),
        ("data.shuffle: Off", False),
        ("train.steps: 010", 10),
        ("run.name: 007", "007"),
        ("run.name: 1.50", "1.50"),
        ("run.dir: 2025-01-31", "2025-01-31"),
        ("lora.target_parameters: [01, 1e5]", ["01", "1e5"]),
        ("reward.options: {code: 010, time: 1:30, rate: 1e-3}", {"code": "010", "time": "1:30", "rate": 0.001}),
    ],
)
def test_a_recipe_means_what_it_seems_to(tmp_path, line, expected):
    (tmp_path / "mine.yaml").write_text(MINIMAL + line)
    assert reduce(getattr, line.partition(":")[0].split("."), load_recipe(tmp_path / "mine.yaml")) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("run: {samples_dir: no}", "run.samples_dir should be text, but is False.* put it in quotes"),
        ("train: {steps: 1:30}", "train.steps is '1:30', but should be a valid integer"),
        ("cluster: {pools: {rollout: 2}}", "cluster.pools has the key 'rollout', but its keys should be"),
        ("# café", "line 3 is not valid YAML in UTF-8.* Save it as UTF-8"),
    ],
)
def test_a_recipe_that_is_in_doubt_is_refused(tmp_path, content, message):
    (tmp_path / "mine.yaml").write_text(MINIMAL + content, "cp1252")
    with pytest.raises(UserError, match=message):
        load_recipe(tmp_path / "mine.yaml")


@given(name=TEXTS.filter(lambda text: text not in ("", "null")), options=st.dictionaries(NAMES, VALUES))
def test_a_recipes_overrides_arrive_as_typed_and_are_stored_so(name, options):
    recipe = load_recipe(load_yaml(MINIMAL), [f"run.name={name}", f"reward.options={json.dumps(options)}"])
    stored = load_yaml(to_yaml({"run": {"name": recipe.run.name}, "reward": {"options": recipe.reward.options}}))
    assert stored == {"run": {"name": name}, "reward": {"options": options}}


@given(key=st.sampled_from(["seed", "optimizer.betas", "data.val_files", "reward", "reward.options.a"]), text=NOISE)
def test_any_override_of_a_recipe_is_taken_or_explained(key, text):
    try:
        load_recipe(load_yaml(MINIMAL), [f"{key}={text}"])
    except UserError as error:
        assert str(error)  # noqa: PT017 (either outcome will do)


def in_hydras_words(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{name}:{in_hydras_words(inner)}" for name, inner in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(in_hydras_words, value)) + "]"
    return json.dumps(value, ensure_ascii=False)


@given(st.lists(st.tuples(st.lists(NAMES, min_size=1, max_size=3), VALUES), min_size=1, max_size=4))
def test_verls_overrides_build_the_tree_that_hydra_builds(assignments):
    overrides, expected = [], OmegaConf.create()
    for names, value in assignments:
        override, trial = f"++top.{'.'.join(names)}={in_hydras_words(value)}", expected.copy()
        try:
            ConfigLoaderImpl._apply_overrides_to_config(OverridesParser.create().parse_overrides([override]), trial)
        except Exception:  # Hydra will not merge a list and a map
            continue
        overrides, expected = [*overrides, override], trial
    assert grammar.parse(overrides, PROGRAM)["top"] == OmegaConf.to_container(expected)["top"]


@given(start=st.sampled_from(["", "a=", "+a.b=", "~a="]), text=NOISE)
def test_any_override_of_verls_is_taken_or_explained(start, text):
    try:
        grammar.parse([start + text], PROGRAM)["a"]
    except UserError as error:
        assert str(error)  # noqa: PT017 (either outcome will do)
