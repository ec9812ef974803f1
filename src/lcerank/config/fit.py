"""Settings of `fit` and `demo` that limit how much work the job does."""

import math
import re
from dataclasses import dataclass
from typing import Any

from lcerank.config.settings import BOOLEAN, Config, Constraint, declare_setting

_DURATION_TERM_PATTERN = re.compile(r"(\d+(?:\.\d+)?) ?(hours?|h|minutes?|min|m|seconds?|sec|s)", re.IGNORECASE)
_UNIT_SECONDS = {"h": 3600, "m": 60, "s": 1}


def _parse_duration(value: Any) -> Any:
    """Convert a string such as "1h30m" to seconds. Other values are returned unchanged."""
    if not isinstance(value, str) or _DURATION_TERM_PATTERN.sub("", value).strip():
        return value
    terms = _DURATION_TERM_PATTERN.findall(value)
    return sum(float(amount) * _UNIT_SECONDS[unit[0].lower()] for amount, unit in terms) or value


_DURATION = Constraint(
    lambda seconds: isinstance(seconds, int | float) and 0 < seconds < math.inf,
    "a duration with its unit, such as 90s, 20m or 1h30m",
    {"metavar": "TIME"},
    _parse_duration,
)


@dataclass(frozen=True, kw_only=True)
class FitConfig(Config):
    time_budget: float | None = declare_setting(
        None, _DURATION, "time limit for the whole job, evaluation included, such as 90s, 20m or 1h30m"
    )
    shortcuts: bool = declare_setting(True, BOOLEAN, "fit early exits or measure int8")
