"""An estimator or a loss, ours or the user's. Its parameters' names say what it needs."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from covey.errors import RunError, UserError
from covey.functions import describe_error, load_function
from covey.recipe.algorithm import AlgorithmSettings


class Formula:
    def __init__(
        self,
        setting: str,
        built_in: Callable[..., Any] | None,
        tensors: Collection[str],
        settings: AlgorithmSettings,
    ) -> None:
        """`setting` names it, and unless it is `built_in`, it is loaded by that name.

        It may ask for any of `tensors`, of the section's settings, and of the options.
        """
        name = getattr(settings, setting)
        self._label = f"algorithm.{setting} ({name})"
        try:
            self._function = built_in or load_function(name)
        except (Exception, SystemExit) as error:
            raise UserError(f"Cannot use {self._label}: {describe_error(error)}.") from None
        signature, constants = inspect.signature(self._function), {**dict(settings), **settings.options}
        self.asks_for = frozenset(signature.parameters)
        self._constants = {key: value for key, value in constants.items() if key in self.asks_for - {*tensors}}
        try:
            signature.bind(**dict.fromkeys(self.asks_for & {*tensors}), **self._constants)
        except TypeError as error:
            raise UserError(
                f"Cannot use {self._label}: {error}. It is called by keyword, with any of {', '.join(tensors)}, "
                "the settings under `algorithm`, and algorithm.options."
            ) from None

    def __call__(self, tensors: Mapping[str, Any]) -> tuple[Any, Any]:
        """Its result, and its optional second one."""
        try:
            result = self._function(**{key: tensors[key] for key in self.asks_for & tensors.keys()}, **self._constants)
        except (UserError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise RunError(f"{self._label} raised {describe_error(error)}.") from error
        return result if isinstance(result, tuple) and len(result) == 2 else (result, None)

    def spread(self, result: Any, mask: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        """A result for each response or each position -> one for each position."""
        if not (isinstance(result, torch.Tensor) and result.shape in (mask.shape, mask.shape[:1], (len(mask), 1))):
            found = f"shape {list(result.shape)}" if isinstance(result, torch.Tensor) else f"{result!r:.60}"
            raise UserError(
                f"{self._label} should return a tensor of shape {list(mask.shape)} or {[len(mask)]}, with a value for "
                f"each position or each response, but returned {found}."
            )
        return result.reshape(len(mask), -1).to(dtype or result.dtype).expand_as(mask)
