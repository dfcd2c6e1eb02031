"""What every group of settings has in common."""

from typing import Any

from pydantic import BaseModel, ConfigDict

Config = dict[str, Any]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)
