"""Read a duration, as the command line and the project file spell it."""

import re

from specmgr.core.errors import InputError

_UNITS_S = {"h": 3600, "m": 60, "s": 1, "ms": 0.001}
_NUMBER = r"\d+\.?\d*|\.\d+"


def seconds(option: str, text: str) -> float:
    """Read a duration such as 90, 90s, 5m or 1h30m."""
    compact = "".join(text.lower().split())
    if re.fullmatch(_NUMBER, compact):
        return float(compact)
    part = rf"({_NUMBER})(h|ms|m|s)"
    if not re.fullmatch(f"(?:{part})+", compact):
        raise InputError(f"{option} '{text}' is not a duration; write it like 90, 90s, 5m or 1h30m")
    return sum(float(number) * _UNITS_S[unit] for number, unit in re.findall(part, compact))
