"""A model in training -> files."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor
from transformers.dynamic_module_utils import custom_object_save

from covey.run.storage import ADAPTER, DESCRIPTION
from covey.text.models import CausalModel
from covey.text.tokenizer import Tokenizer
from covey.training.optimizer import Optimizer
from covey.types import State


@dataclass(frozen=True)
class ModelFiles:
    model: CausalModel  # for its configs
    tokenizer: Tokenizer
    origin: str  # a fingerprint of the weights that the run started from
    buffers: Mapping[str, Tensor]  # what a whole model's file holds besides its parameters
    save_weights: Callable[[Path], None] | None = None  # writes the master weights as their library loads them
    is_adapter: bool = False
    in_checkpoints: bool = False  # whether those are wanted in every checkpoint

    def export(self, folder: Path) -> None:
        assert self.save_weights
        self.save_weights(folder)
        self.tokenizer.save(folder)

    def describe(self, folder: Path) -> None:
        """Write what turns a checkpoint's tensors back into a model."""
        description = folder / DESCRIPTION
        config = copy.deepcopy(self.model.config)
        description.mkdir(parents=True, exist_ok=True)
        if self.model.is_remote_code():
            custom_object_save(self.model, description, config)
        config.save_pretrained(description)
        self.model.generation_config.to_json_file(description / "generation_config.json")
        self.tokenizer.save(description)
        if self.save_weights and (self.is_adapter or self.in_checkpoints):
            self.save_weights(folder / ADAPTER if self.is_adapter else description)

    def state(self, optimizer: Optimizer) -> State:
        state = optimizer.training_state()
        return State(state.values, {**state.tensors, "model": {**self.buffers, **state.tensors["model"]}}, self.origin)
