"""A recipe -> roles. This is the one place that picks implementations."""

from covey.assemble.preparation import Preparation, prepare
from covey.assemble.roles import build_roles

__all__ = ["Preparation", "build_roles", "prepare"]
