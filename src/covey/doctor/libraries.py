"""Whether torch and torchvision can be imported. This module must load without them."""

from importlib import import_module
from importlib.util import find_spec

from covey import broken_packages
from covey.doctor.findings import Finding, Status
from covey.doctor.installation import INSTALL_TORCH, REMOVE_TORCHVISION, installed
from covey.errors import gist
from covey.run import heap


def torch() -> Finding:
    if not find_spec("torch"):
        return Finding(Status.PROBLEM, "torch is not installed.", INSTALL_TORCH)
    try:
        with heap.importing():
            module = import_module("torch")
    except Exception as error:  # it loads native libraries, and vendors' plug-ins
        if explanation := broken_packages.explain(error):
            return Finding(Status.PROBLEM, *explanation)
        cause = f" It was caused by {gist(error.__cause__)}" if error.__cause__ else ""
        return Finding(Status.PROBLEM, f"torch cannot be imported. {gist(error)}{cause}", INSTALL_TORCH)
    version = str(module.__version__)  # the parent could not unpickle torch's own kind of string without torch
    return Finding(Status.OK, version, facts={"version": version, "file": module.__file__})


def torchvision() -> Finding:
    """Transformers imports it if it is there, so a broken one stops every model from loading."""
    if not find_spec("torchvision"):
        return Finding(Status.SKIPPED, "not installed, and not needed")
    try:
        with heap.importing():
            version = str(import_module("torchvision").__version__)
    except Exception as error:  # another torch's build fails in many ways, none of which names the cause
        facts = {name: installed(name) for name in ("torchvision", "torch")}
        pair = " does not work with ".join(f"{name} {version or ''}".strip() for name, version in facts.items())
        fix = f"{REMOVE_TORCHVISION}. Or install the one that was released with this torch, from the same index."
        return Finding(Status.PROBLEM, f"{pair}, so no model will load. {gist(error)}", fix, facts)
    return Finding(Status.OK, version, facts={"version": version})
