"""Whether an outside engine is installed, and in a version that its adapter has run against."""

import logging
from collections.abc import Sequence
from importlib import metadata

from covey import extras

logger = logging.getLogger(__name__)


def require(engine: str, tested: Sequence[str], setting: str) -> None:
    """Its package, its extra and its value of `setting` all have the engine's name, in lower case."""
    package = engine.lower()
    extras.require(package, package, f"{setting}={package}")
    if (version := metadata.version(package)).partition("+")[0] not in tested:
        logger.warning(
            f"{engine} {version} is installed, but covey has been tested only with {', '.join(tested)}. "
            f"If it fails, or rollout_corr/k3_kl is high, install that, or set {setting}=covey."
        )
