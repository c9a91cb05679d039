"""The functions that a kernel may define for itself, beyond Triton's own."""

import re

from specmgr.core.graph import GpuTarget
from specmgr.generators.triton.source import Source

# Triton has these only from each vendor's library, which its interpreter cannot call.
_DEFINITIONS = {
    "tanh": """def tanh(x):
    near_zero = x + x * x * x * (-1 / 3 + x * x * (2 / 15 - x * x * (17 / 315)))
    return tl.where(tl.abs(x) < 0.2, near_zero, 1 - 2 / (tl.exp(2 * x) + 1))""",
    "log1p": """def log1p(x):
    near_zero = x + x * x * (-1 / 2 + x * (1 / 3 + x * (-1 / 4 + x * (1 / 5 - x * (1 / 6)))))
    return tl.where(tl.abs(x) < 0.1, near_zero, tl.log(1 + x))""",
    "roundeven": """def roundeven(x):
    below = tl.floor(x)
    is_odd = tl.floor(below * 0.5) * 2 != below
    return tl.where((x - below > 0.5) | ((x - below == 0.5) & is_odd), below + 1, below)""",
    "powf": """def powf(x, y):
    size = tl.where((y == 0) | (tl.abs(x) == 1), 1.0, tl.exp2(y * tl.log2(tl.abs(x))))
    of_fraction = tl.where(x == float("-inf"), 1.0, float("nan"))
    sign = tl.where(tl.floor(y) != y, of_fraction, tl.where(tl.floor(y * 0.5) * 2 != y, -1.0, 1.0))
    return tl.where(x < 0, sign * size, size)""",
    # These are right to within 5e-5 of their values, which is a tenth of what rounding to f16 changes.
    # In `quick_erf`, the polynomial is a minimax fit to `log2(erfc(size)) / size`.
    "quick_erf": """def quick_erf(x):
    size = tl.abs(x)
    tail = size * (-0.14893695 + size * (0.029797265 - size * 0.0029960997))
    rest = quick_exp2(size * (-1.6279082 + size * (-0.91837649 + tail)))
    return tl.where(size < 0.005, x * 1.1283792, tl.where(x < 0, rest - 1, 1 - rest))""",
    "quick_tanh": """def quick_tanh(x):
    return tl.where(tl.abs(x) < 0.005, x, 1 - 2 * quick_inverse(quick_exp2(x * 2.8853901) + 1))""",
    # These two may flush a result to zero if it is below 1e-38.
    "quick_exp2": "def quick_exp2(x):\n    return tl.exp2(x)",
    "quick_inverse": "def quick_inverse(x):\n    return 1 / x",
}
# On NVIDIA's chips, keeping such results takes three more instructions.
_FLUSHING = {"quick_exp2": "ex2", "quick_inverse": "rcp"}
_IN_PTX = """def {name}(x):
    return tl.inline_asm_elementwise("{instruction}.approx.ftz.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)"""


def define(source: Source, name: str, target: GpuTarget) -> str:
    """Add a function to a kernel's source, with those that it calls, and return its name."""
    text = _DEFINITIONS[name]
    if name in _FLUSHING and not target.is_amd:
        text = _IN_PTX.format(name=name, instruction=_FLUSHING[name])
    for called in re.findall(r"(?<!def )\b(quick_\w+)\(", text):
        define(source, called, target)
    source.helpers[name] = text
    return name
