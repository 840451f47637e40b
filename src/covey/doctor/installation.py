"""What is installed, as files and metadata tell it. Nothing here imports what it looks at."""

import platform
import shutil
import sys
from importlib import metadata
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import InvalidVersion, Version

from covey.doctor.findings import Finding, Status
from covey.version import __version__

SHARED_MEMORY, ENOUGH_SHARED_MEMORY = Path("/dev/shm"), 2**30
INSTALL_TORCH = "Install the build of torch that suits your device, as docs/install.md says."
REMOVE_TORCHVISION = "covey does not need torchvision, so run: pip uninstall -y torchvision"
_UNLISTED = ("bench", "dev", "gpu", "train", "vllm-omni")  # for developers, or only other names for the rest
_ENGINES = ("veomni", "vllm")  # whose extras can make pip swap a vendor's torch for PyPI's
_LAUNCHERS = {"verl": "verl", "verl_omni": "verl-omni"}  # each module, and the real distribution that has it
_SHIM_MARK = b"+covey."  # in its version


def versions() -> Finding:
    facts = {"covey": __version__, "python": platform.python_version(), "system": platform.platform()}
    detail = f"covey {__version__}, Python {facts['python']}, {facts['system']}"
    return Finding(Status.OK, detail, facts=facts | {"executable": sys.executable})


def packages() -> Finding:
    if (required := _requirements("")) is None:
        return _not_installed()
    facts = {requirement.name: installed(requirement.name) for requirement in required}
    # A missing torch has its own check, because the one that pip would fetch may be for another vendor.
    if unmet := [one for one in required if not _is_met(one) and (one.name != "torch" or facts["torch"])]:
        fix = "In covey's checkout, run: pip install ."
        if any(requirement.name == "torch" for requirement in unmet):
            fix = f"{INSTALL_TORCH} {fix}"
        return Finding(Status.PROBLEM, "; ".join(map(_shortfall, unmet)), fix, facts)
    shown = (f"{name} {facts[name]}" for name in ("transformers", "huggingface-hub", "numpy") if name in facts)
    return Finding(Status.OK, ", ".join(shown), facts=facts)


def extras() -> Finding:
    if (core := _requirements("")) is None:
        return _not_installed()
    offered = metadata.metadata("covey").get_all("Provides-Extra", [])
    added = {name: set(_requirements(name) or ()) - set(core) for name in offered if name not in _UNLISTED}
    facts = {name: dict(sorted((one.name, installed(one.name)) for one in added[name])) for name in added}
    whole = [name for name in added if all(facts[name].values())]
    absent = [name for name in added if name not in whole]
    detail = f"installed: {', '.join(whole) or 'none'}; absent: {', '.join(absent) or 'none'}"
    if outdated := [name for name in whole if not all(map(_is_met, added[name]))]:
        unmet = sorted({_shortfall(one) for name in outdated for one in added[name] if not _is_met(one)})
        return Finding(Status.WARNING, "; ".join([*unmet, detail]), _how_to_update(outdated), facts)
    return Finding(Status.OK, detail, facts=facts)


def launchers() -> Finding:
    found = {module: _what_python_runs(module) for module in _LAUNCHERS}
    facts = {module: file and str(file) for module, file in found.items()}
    real = [name for name in _LAUNCHERS.values() if installed(name)]
    removal = f"pip uninstall -y {' '.join(real)} && " if real else ""
    fix = f"In covey's checkout, run: {removal}pip install --force-reinstall --no-deps ./shim"
    if foreign := [file.parent for file in found.values() if file and _SHIM_MARK not in file.read_bytes()]:
        if strays := [str(folder.parent) for folder in foreign if not _is_installed_at(folder)]:
            elsewhere = f"Work in a folder other than {strays[0]}, and keep that out of PYTHONPATH."
            fix = f"{elsewhere} {fix}" if real or not installed("covey-verl") else elsewhere
        detail = f"`python -m {foreign[0].name}...` runs the real one, at {foreign[0]}, and not covey."
        # With no shim, it may be there on purpose, and covey's own commands work beside it.
        return Finding(Status.PROBLEM if installed("covey-verl") else Status.WARNING, detail, fix, facts)
    if not all(found.values()):
        return Finding(Status.WARNING, "covey-verl is not installed, so verl's commands will not run.", fix, facts)
    if real:
        detail = f"verl's commands run covey, but a real {real[0]} is installed too, and their files may be mixed."
        return Finding(Status.WARNING, detail, fix, facts)
    return Finding(Status.OK, "verl's and VeRL-Omni's commands run covey", facts=facts)


def shared_memory() -> Finding:
    if not SHARED_MEMORY.is_dir():
        return Finding(Status.SKIPPED, f"this system has no {SHARED_MEMORY}")
    total, _, free = shutil.disk_usage(SHARED_MEMORY)
    detail = f"{SHARED_MEMORY} has {free / 2**20:,.0f} of {total / 2**20:,.0f} MiB free"
    facts = {"free": free, "total": total}
    if free >= ENOUGH_SHARED_MEMORY:
        return Finding(Status.OK, detail, facts=facts)
    fix = (
        "Start the container with --ipc=host or --shm-size=16g. In Kubernetes, mount an emptyDir with medium: Memory."
        if total < ENOUGH_SHARED_MEMORY
        else f"Delete the files that finished programs have left in {SHARED_MEMORY}."
    )
    return Finding(Status.WARNING, f"{detail}. Runs on several devices exchange data through it.", fix, facts)


def installed(distribution: str) -> str | None:
    """Its version."""
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def _not_installed() -> Finding:
    return Finding(Status.SKIPPED, "covey runs from a folder and is not installed, so its requirements are not known")


def _how_to_update(outdated: list[str]) -> str:
    fixes = []
    if engines := [name for name in outdated if name in _ENGINES]:
        fixes.append(
            f"Only a run that names {' or '.join(engines)} uses it. For such a run, follow docs/reference/engines.md: "
            "a plain pip install may replace your torch."
        )
    if others := [name for name in outdated if name not in _ENGINES]:
        fixes.append(f"In covey's checkout, run: pip install '.[{','.join(others)}]'")
    return " ".join(fixes)


def _requirements(extra: str) -> list[Requirement] | None:
    """Those that apply on this system, with the core's."""
    if not installed("covey"):
        return None
    declared = map(Requirement, metadata.requires("covey") or ())
    return [one for one in declared if not one.marker or one.marker.evaluate({"extra": extra})]


def _is_met(requirement: Requirement) -> bool:
    try:  # vendors number their builds of 2.9.0 as 2.9.0a0+abc, which would count as older
        return Version(Version(installed(requirement.name) or "").base_version) in requirement.specifier
    except InvalidVersion:
        return False


def _shortfall(requirement: Requirement) -> str:
    version = installed(requirement.name)
    return f"covey needs {requirement.name}{requirement.specifier}, but {version or 'none'} is installed"


def _what_python_runs(module: str) -> Path | None:
    """`python -m` looks in the working directory first, which the `covey` command does not."""
    specs = PathFinder.find_spec(module, [str(Path.cwd())]), find_spec(module)
    return next((Path(spec.origin) for spec in specs if spec and spec.origin), None)


def _is_installed_at(package: Path) -> bool:
    """Whether pip put it there, and so can take it away."""
    return any(metadata.distributions(name=_LAUNCHERS[package.name], path=[str(package.parent)]))
