"""A checkpoint's policy, for a sampler that has no trainer to get it from."""

from collections.abc import Mapping

from torch import Tensor

from covey.errors import UserError
from covey.run.storage import Checkpoint
from covey.types import Weights


def trained_weights(checkpoint: Checkpoint, origin: str, untrained: Mapping[str, Tensor]) -> Weights:
    """What training made of the `untrained` tensors, whose model has the fingerprint `origin`. No moments are read."""
    if origin != checkpoint.roles["actor"]["origin"].partition("+")[0]:
        raise UserError(
            f"{checkpoint.path} was trained from other weights than those in model.path. Set that to the model that "
            f"the run started from, which was at {checkpoint.recipe['model']['path']}."
        )
    stored = checkpoint.read("actor", "model")
    # A whole model's file also has weights that never change. An adapter's has none to spare.
    for name in sorted({*untrained, *(name for name in stored if ".lora_" in name)}):
        if name not in stored or name not in untrained or stored[name].shape != untrained[name].shape:
            raise UserError(
                f"{checkpoint.path} and the model that these settings make differ in {name}. Put the settings of "
                "model and lora back, or write the checkpoint as a model with `covey export --merge`, and use that."
            )
    return Weights(checkpoint.step, [(name, stored[name]) for name in untrained])
