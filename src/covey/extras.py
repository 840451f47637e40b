"""Packages that only some runs need."""

from importlib.util import find_spec

from covey.errors import UserError


def require(package: str, extra: str, purpose: str) -> None:
    """Stop with the way to install `package`, if it is missing. This does not import it."""
    if find_spec(package) is None:
        raise UserError(f"{purpose} needs the {package} package. In covey's checkout, run: pip install '.[{extra}]'")


def require_diffusion() -> None:
    for package in ("diffusers", "peft", "PIL"):
        require(package, "diffusion", "A diffusion model")
