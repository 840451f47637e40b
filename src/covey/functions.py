"""Users' own functions, named as `file.py:name` or `package.module:name`."""

import asyncio
import importlib
import sys
import traceback
import zlib
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path
from types import ModuleType
from typing import Any


def load_function(reference: str, default_name: str = "") -> Callable[..., Any]:
    """This runs the user's code, so it can raise anything."""
    location, colon, name = reference.rpartition(":")
    if not colon:
        location, name = reference, default_name
    module = load_module(location)
    if not callable(getattr(module, name, None)):
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        fix = f"; to use one, write {location}:{own[-1]}" if own and not colon else ""
        raise LookupError(f"{location} has no function {name!r}; it defines {', '.join(own) or 'none'}{fix}")
    return getattr(module, name)


def load_module(location: str) -> ModuleType:
    """A file is run again on each call."""
    is_file = location.endswith(".py") or "/" in location
    return _import_file(Path(location).expanduser()) if is_file else importlib.import_module(location)


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise FileNotFoundError(f"there is no file {path.absolute()}")
    if (folder := str(path.resolve().parent)) not in sys.path:
        sys.path.append(folder)  # so that it can import its neighbours
    loader = SourceFileLoader(f"covey_user_{zlib.crc32(bytes(path.resolve())):x}", str(path))
    spec = spec_from_loader(loader.name, loader)
    assert spec is not None
    module = sys.modules[loader.name] = module_from_spec(spec)
    loader.exec_module(module)
    return module


def describe_error(error: BaseException) -> str:
    """The error, and the line of the user's file that it came from."""
    ours = (f"{Path(__file__).parent}/", importlib.__file__, "<frozen", str(Path(asyncio.__file__).parent))
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(ours)]
    if not frames and type(error) in (LookupError, TypeError, FileNotFoundError):  # covey's own words, not a crash
        return str(error)[:500]
    in_same_file = [frame for frame in frames if frame.filename == frames[0].filename]
    where = f" (at {in_same_file[-1].filename}, line {in_same_file[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {str(error)[:500]}{where}"
