"""What every section of settings has in common."""

from typing import Any

from pydantic import BaseModel, ConfigDict, field_validator
from pydantic_core.core_schema import ValidationInfo


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    @field_validator("*", mode="wrap")
    @classmethod
    def _refuse_booleans_as_numbers(cls, value: Any, validate: Any, info: ValidationInfo) -> Any:
        """YAML reads `yes`, `on` and `off` as booleans, which would pass for 1 and 0."""
        parsed = validate(value)
        if isinstance(value, bool) and not isinstance(parsed, bool):
            raise ValueError("should be a number")
        return parsed
