"""What the commands do with a recipe. A run never imports `previewing` or `evaluating`."""

from covey.commands.checking import check
from covey.commands.training import train

__all__ = ["check", "train"]
