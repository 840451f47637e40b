"""Which checks there are, how their findings are shown, and how the command ends."""

import json
import tempfile
import textwrap
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path

from covey.doctor import credentials, installation, isolation
from covey.doctor.findings import REPORT_IT, Finding, Status
from covey.doctor.isolation import Check
from covey.errors import RunError, UserError, gist
from covey.run.console import Console

_WITHOUT_TORCH: dict[str, Callable[[], Finding]] = {
    "versions": installation.versions,
    "packages": installation.packages,
    "extras": installation.extras,
    "launchers": installation.launchers,
    "shared memory": installation.shared_memory,
    "credentials": credentials.present,
}
_STYLES = {Status.SKIPPED: "dim", Status.WARNING: "yellow", Status.PROBLEM: "red", Status.FAILED: "red"}
_INDENT = 25  # the columns of the status and the name
_LINES_SHOWN = 12  # of a failed check's output


def report(num_devices: int | None, as_json: bool) -> None:
    """Raises `UserError` if the set-up has a problem, or else `RunError` if a check failed."""
    console, secrets, findings = Console(), credentials.known_secrets(), {}
    with (
        tempfile.TemporaryDirectory(prefix="covey-doctor-", ignore_cleanup_errors=True) as folder,
        closing(_examine(Path(folder), num_devices)) as results,
    ):
        for name, finding in results:
            findings[name] = replace(Finding(**credentials.redacted(asdict(finding), secrets)), status=finding.status)
            if not as_json:
                console.print(_as_text(name, findings[name]), _STYLES.get(finding.status))
    if as_json:
        print(_as_json(findings))
    if bad := [name for name, finding in findings.items() if finding.is_bad]:
        is_in_set_up = any(findings[name].status is Status.PROBLEM for name in bad)
        raise (UserError if is_in_set_up else RunError)(f"These checks did not pass: {', '.join(bad)}.")
    if not as_json:
        warned = [name for name, finding in findings.items() if finding.status is Status.WARNING]
        console.print(f"This machine is ready to train{', with the warnings above' if warned else ''}.")


def _examine(folder: Path, num_devices: int | None) -> Generator[tuple[str, Finding], None, None]:
    for name, check in _WITHOUT_TORCH.items():
        try:
            finding = check()
        except Exception as error:  # a broken installation is what this command is run on
            finding = Finding(Status.FAILED, gist(error), REPORT_IT)
        yield name, finding
    yield from isolation.run(_with_torch(folder, num_devices))


def _with_torch(folder: Path, num_devices: int | None) -> list[Check]:
    """The time limits allow for a cold network disk, and for a compiler with an empty cache."""
    libraries, hardware = "covey.doctor.libraries", "covey.doctor.hardware"
    operations, training = "covey.doctor.operations", "covey.doctor.training"
    checks = [
        Check("torch", f"{libraries}:torch", 180, fix=installation.INSTALL_TORCH),
        Check("torchvision", f"{libraries}:torchvision", 120, ["torch"], fix=installation.REMOVE_TORCHVISION),
        Check("visibility", f"{hardware}:visibility", 120, ["torch"]),
        Check("devices", f"{hardware}:inventory", 120, ["visibility"]),
        Check("toolkit", f"{hardware}:toolkit", 120, ["devices"]),
        Check("matrix product", f"{operations}:matrix_product", 120, ["devices"]),
        Check("attention", f"{operations}:attention", 120, ["matrix product"]),
        Check("Triton", f"{operations}:triton", 180, ["matrix product"]),
        Check("kernels", f"{operations}:kernels", 300, ["Triton"]),
        Check("compilation", f"{operations}:compilation", 300, ["Triton"]),
        Check("graphs", f"{operations}:graphs", 120, ["Triton"]),
        Check("training", f"{training}:one_process", 600, ["torchvision", "compilation", "graphs"], [folder / "one"]),
    ]
    if num_devices:
        arguments = [folder / "ranks", num_devices]
        # The first child holds a device, which a card in exclusive mode would then deny to its rank.
        checks.append(Check("ranks", f"{training}:ranks", 900, ["training"], arguments, starts_afresh=True))
    return checks


def _as_json(findings: dict[str, Finding]) -> str:
    loose = json.dumps({name: asdict(finding) for name, finding in findings.items()})
    return json.dumps(json.loads(loose, parse_constant=str), indent=2)  # a bare NaN is not JSON, so it becomes text


def _as_text(name: str, finding: Finding) -> str:
    lines = [finding.detail, *finding.output.splitlines()[-_LINES_SHOWN:], *[f"Fix: {finding.fix}"] * bool(finding.fix)]
    body = textwrap.indent("\n".join(lines), " " * _INDENT).lstrip()
    return f"{finding.status:<9}{name}".ljust(_INDENT) + body
