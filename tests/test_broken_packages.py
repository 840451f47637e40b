"""A package that is installed but does not load is named, with its fix, wherever it was imported."""

import importlib
import re
import sys

import pytest

from covey import broken_packages
from covey.exits import exit_status


@pytest.fixture
def importing(tmp_path, monkeypatch):
    def write_and_import(**sources):
        for name, source in sources.items():
            (tmp_path / f"{name}.py").write_text(source)
            monkeypatch.setitem(sys.modules, name, None)  # so that it is put back as it was
            del sys.modules[name]
        monkeypatch.syspath_prepend(tmp_path)
        return importlib.import_module(next(iter(sources)))

    return write_and_import


LACKS_CANN = "raise ImportError('libhccl.so: cannot open shared object file')"
AUTOLOADS = "try:\n    import torch_npu\nexcept Exception as error:\n    raise RuntimeError('a backend') from error"


@pytest.mark.parametrize(
    ("sources", "cause", "fix"),
    [
        ({"loader": AUTOLOADS, "torch_npu": LACKS_CANN}, "torch_npu is installed, but .* libhccl.so", "set_env.sh"),
        ({"vllm": "import torch_npu", "torch_npu": LACKS_CANN}, "torch_npu is installed", "set_env.sh"),
        ({"vllm": "raise OSError('libcudart.so')"}, "vllm is .* OSError: libcudart.so", "system.engine=covey"),
        ({"veomni": "import nonesuch"}, "veomni is .* No module named 'nonesuch'", "system.trainer=covey"),
    ],
)
def test_a_command_ends_with_the_cause_and_the_fix(importing, capsys, sources, cause, fix):
    with pytest.raises(SystemExit, match="2"), exit_status():
        importing(**sources)
    said, advised = capsys.readouterr().err.splitlines()
    assert re.match(f"Error: {cause}", said)
    assert fix in advised


def test_a_failure_after_the_import_keeps_its_traceback(importing):
    with pytest.raises(ZeroDivisionError) as raised, exit_status():
        importing(vllm="def step(): 1 / 0").step()
    raised.value.__cause__ = raised.value
    assert broken_packages.explain(raised.value) is None
