"""Whether an outside engine is installed, and in a version that its adapter has run against."""

import logging
from collections.abc import Sequence
from importlib import metadata

from packaging.version import Version

from covey.errors import UserError

logger = logging.getLogger(__name__)


def require(engine: str, tested: Sequence[str], setting: str, oldest: str = "0") -> None:
    """Its package, its extra and its value of `setting` all have the engine's name, in lower case."""
    if lack := missing(engine, oldest):
        raise UserError(f"{setting}={engine.lower()} needs {lack}")
    if (version := metadata.version(engine)).partition("+")[0] not in tested:
        logger.warning(
            f"{engine} {version} is installed, but covey has been tested only with {', '.join(tested)}. "
            f"If it fails, or rollout_corr/k3_kl is high, install that, or set {setting}=covey."
        )


def missing(engine: str, oldest: str) -> str | None:
    """What is needed, and how to get it, unless that version or a newer one is here."""
    try:
        if Version(found := metadata.version(engine)) >= Version(oldest):
            return None
        lack = f"{engine} {oldest} or newer, and {found} is installed"
    except metadata.PackageNotFoundError:
        lack = f"{engine}, which is not installed"
    return (
        f"{lack}. In covey's checkout, run: pip install '.[{engine.lower()}]'. That may replace your torch, so on "
        "AMD and Ascend, first see docs/reference/engines.md."
    )
