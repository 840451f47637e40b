"""Packages that are installed but do not load. They are built for one machine, and are imported in many places."""

import traceback

from covey.errors import gist

_FIXES = {
    "torch_npu": "Source CANN's set_env.sh, and install the torch-npu for this torch, as docs/install-ascend.md says.",
    "veomni": "Install it again, as docs/reference/engines.md says, or set system.trainer=covey.",
    "vllm": "Install its build for this machine, as docs/reference/engines.md says, or set system.engine=covey.",
}


def explain(error: BaseException) -> tuple[str, str] | None:
    """The cause and the fix, if the error comes from importing one of them, however indirectly."""
    for link in reversed(_with_causes(error)):
        if package := next((name for name in _being_imported(link) if name in _FIXES), None):
            return f"{package} is installed, but cannot be imported. {gist(link)}", _FIXES[package]
    return None


def _with_causes(error: BaseException) -> list[BaseException]:
    chain = [error]
    while (cause := chain[-1].__cause__) and cause not in chain:
        chain.append(cause)
    return chain


def _being_imported(error: BaseException) -> list[str]:
    """From the innermost package out."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__) if frame.f_code.co_name == "<module>")
    return [str(frame.f_globals.get("__name__")).partition(".")[0] for frame in frames][::-1]
