"""What every section of settings has in common."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, WrapValidator, field_validator
from pydantic_core.core_schema import ValidationInfo

Share = Annotated[float, Field(ge=0, le=1)]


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


def steps_or(*words: str) -> WrapValidator:
    """One message, where pydantic would give one for each member of the union."""

    def check(value: Any, validate: Any) -> Any:
        try:
            return validate(value)
        except ValidationError:
            raise ValueError(f"should be a number of steps greater than 0, or {' or '.join(words)}") from None

    return WrapValidator(check)
