"""Kinds of option that several sections use."""

import math
from typing import Any

from oslo_config import cfg, types


class FiniteFloat(types.Float):
    """A float that refuses `nan` and `inf`, which would silently spoil every weight."""

    def __call__(self, value: Any) -> Any:
        number = super().__call__(value)
        if number is not None and not math.isfinite(number):
            raise ValueError(f"{value} is not a finite number")
        return number


def number(
    name: str,
    default: float,
    help: str,
    minimum: float | None = None,
    maximum: float | None = None,
    **details: Any,
) -> cfg.Opt:
    return cfg.Opt(name, type=FiniteFloat(minimum, maximum), default=default, help=help, **details)


def formerly(*names: str) -> list[cfg.DeprecatedOpt]:
    """Declares the names that an option had in `[DEFAULT]` of older Nova releases."""
    return [cfg.DeprecatedOpt(name, group="DEFAULT") for name in names]
