"""The settings for a run's problems."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, PositiveFloat, PositiveInt, model_validator

from covey.recipe.section import Section

Files = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value or [])]


class DataSettings(Section):
    train_files: Files = []
    """Parquet, JSON Lines, JSON or CSV files: paths, patterns, or `hf://datasets/OWNER/NAME/PATTERN`."""
    val_files: Files = []
    """The same, for validation."""
    weights: list[PositiveFloat] = []
    """Mix the training files in these proportions, one for each. By default, every row is as likely as any other."""
    dataset_class: str | None = None
    """Your own class that reads the files, as `file.py:name` or `package.module:name`."""
    dataset_options: dict[str, Any] = {}
    """What that class gets as its `config`."""
    task: Literal["lookup", "counting"] | None = None
    """A generated task, with its own validation problems, in place of files. `counting` has pictures."""
    prompt_key: str = "prompt"
    """The column that holds the prompt. Where there is no `prompt`, it is `question` or `problem`."""
    answer_key: str | None = None
    """The column that holds the right answer. By default it is in `reward_model`, or is `ground_truth` or `answer`."""
    extra_keys: Files = []
    """Columns to put in each row's `extra_info`, for the reward."""
    default_source: str = "default"
    """The `data_source` of rows that have none. It picks a built-in reward, and names the metrics."""
    template_options: dict[str, Any] = {}
    """Extra variables for the chat template, such as `enable_thinking`."""
    max_prompt_length: PositiveInt = 512
    """In tokens, after the chat template."""
    overlong: Literal["error", "drop", "left", "right", "middle"] = "error"
    """What to do with a longer prompt: stop, drop its row, or cut tokens from that part of it."""
    shuffle: bool = True
    """Draw the rows in a new order in each epoch."""
    max_train_rows: PositiveInt | None = None
    """Use only this many rows: a random subset if `shuffle` is on, else the first."""
    max_val_rows: PositiveInt | None = None
    """Validate on only so many rows: the first, or a random subset if `shuffle_val` is on."""
    shuffle_val: bool = False
    """See `max_val_rows`."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.task and (self.train_files or self.val_files):
            raise ValueError("data.task replaces the data files; to use your files, set data.task=null")
        if not self.task and not self.train_files:
            raise ValueError("there is nothing to train on; set data.train_files")
        if self.weights and len(self.weights) != len(self.train_files):
            raise ValueError(
                f"data.weights needs a number for each of data.train_files: {len(self.train_files)}, not "
                f"{len(self.weights)}"
            )
        if self.task and self.dataset_class:
            raise ValueError("data.task replaces the data files; to use your dataset class, set data.task=null")
        if self.dataset_options and not self.dataset_class:
            raise ValueError("data.dataset_options are for your own class; set data.dataset_class, or leave them out")
        return self
