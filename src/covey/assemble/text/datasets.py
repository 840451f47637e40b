"""A text run's rows, before they are encoded."""

from functools import partial
from typing import Any

import transformers

from covey.data.rows import Dataset, read_dataset
from covey.paths import location
from covey.recipe import Recipe
from covey.training.pretrained import loading


def read_rows(recipe: Recipe, conversation_key: str | None = None, keep_other_columns: bool = False) -> Dataset:
    loaders = {"tokenizer": partial(_tokenizer, recipe), "processor": partial(_processor, recipe)}
    return read_dataset(recipe.data, recipe.seed, keep_other_columns, recipe.media, loaders, conversation_key)


def _tokenizer(recipe: Recipe) -> Any:
    return _load(recipe, "tokenizer", transformers.AutoTokenizer)


def _processor(recipe: Recipe) -> Any:
    """A text model has none, and Transformers then gives its tokenizer."""
    loaded = _load(recipe, "processor", transformers.AutoProcessor)
    return loaded if isinstance(loaded, transformers.ProcessorMixin) else None


def _load(recipe: Recipe, what: str, auto: Any) -> Any:
    """A dataset class gets an instance of its own, so that nothing it does to it can change the run's."""
    model = recipe.model
    setting, path = ("model.tokenizer", model.tokenizer) if model.tokenizer else ("model.path", model.path)
    with loading(what, setting, path):
        loaded = auto.from_pretrained(location(path), trust_remote_code=model.trust_remote_code)
    if model.chat_template:
        loaded.chat_template = model.chat_template
    return loaded
