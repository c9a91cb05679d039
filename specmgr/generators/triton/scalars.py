"""Write the ops of `arith` and `math` in Triton, with the same rounding, NaNs and signs."""

import math
from collections.abc import Sequence
from dataclasses import replace

from specmgr.core import elements
from specmgr.core.graph import Apply, Graph, InexpressibleError
from specmgr.core.index import Index
from specmgr.generators.triton import functions
from specmgr.generators.triton.source import Source, Value, type_of

# These are computed in f32, and then rounded to the op's type.
_FLOAT = {
    **{"addf": "{} + {}", "subf": "{} - {}", "mulf": "{} * {}", "divf": "{} / {}", "remf": "{} % {}"},
    **{"negf": "{} * -1.0", "absf": "tl.abs({})", "fma": "tl.fma({}, {}, {})"},
    **{name: f"tl.{name}({{}})" for name in ("exp", "exp2", "log", "log2", "sin", "cos", "erf")},
    **{name: f"tl.{name}({{}})" for name in ("sqrt", "rsqrt", "floor", "ceil")},
    **{"maxnumf": "tl.maximum({}, {})", "minnumf": "tl.minimum({}, {})"},
    "maximumf": "tl.maximum({}, {}, tl.PropagateNan.ALL)",
    "minimumf": "tl.minimum({}, {}, tl.PropagateNan.ALL)",
}
_DEFINED = ("tanh", "log1p", "roundeven", "powf")
_QUICK = ("erf", "tanh")
_SIGNED = {
    **{"addi": "{} + {}", "subi": "{} - {}", "muli": "{} * {}", "divsi": "{} // {}", "remsi": "{} % {}"},
    **{"andi": "{} & {}", "ori": "{} | {}", "xori": "{} ^ {}", "shli": "{} << {}", "shrsi": "{} >> {}"},
    **{"maxsi": "tl.maximum({}, {})", "minsi": "tl.minimum({}, {})", "absi": "tl.abs({})"},
}
_UNSIGNED = {"divui": "divsi", "remui": "remsi", "shrui": "shrsi", "maxui": "maxsi", "minui": "minsi"}
_SIGNED_CASTS = ("extf", "truncf", "extsi", "trunci", "index_cast", "sitofp", "fptosi")
_UNSIGNED_CASTS = ("extui", "index_castui", "uitofp")

# These two are in the order of MLIR's predicates. The last four of the integers' are unsigned.
_INTEGER_TESTS = ("==", "!=", "<", "<=", ">", ">=", "<", "<=", ">", ">=")
_FLOAT_TESTS = (
    *("{0} < {0}", "{0} == {1}", "{0} > {1}", "{0} >= {1}", "{0} < {1}", "{0} <= {1}"),
    *("({0} < {1}) | ({0} > {1})", "({0} == {0}) & ({1} == {1})", "~(({0} < {1}) | ({0} > {1}))"),
    *("~({0} <= {1})", "~({0} < {1})", "~({0} >= {1})", "~({0} > {1})", "{0} != {1}"),
    *("({0} != {0}) | ({1} != {1})", "~({0} < {0})"),
)
_FIRST_UNSIGNED_TEST = 6

_MOST_MULTIPLIED_POWER = 8
# Indices may be computed in 32 bits, so a sum with a factor or with a larger constant is computed in 64.
_MOST_OFFSET = 1 << 29


def apply(source: Source, op: Apply, inputs: Sequence[Value], whole: Graph) -> Value:
    """Write one op of a graph. Unless that rounds to integers, a quotient of floats may be off in its last two bits."""
    name, element = op.name, op.element
    if name in _SIGNED_CASTS:
        return cast(inputs[0], element)
    if name in _UNSIGNED_CASTS:
        return cast(_unsigned(inputs[0]), element)
    type_of(inputs[0].element)
    if name == "fptoui":
        return cast(cast(inputs[0], "i64"), element)
    if name == "bitcast":
        return source.let(f"{inputs[0].text}.to({type_of(element)}, bitcast=True)", element, *inputs)
    if name == "select":
        return _select(source, *inputs)
    if name == "cmpi":
        return _compare_integers(source, op.predicate, *inputs)
    if name == "cmpf":
        return source.let(_FLOAT_TESTS[op.predicate].format(*_as_f32(inputs)), "i1", *inputs)
    if name in _SIGNED or name in _UNSIGNED:
        return _integer(source, name, *inputs)
    if name in ("powf", "fpowi") and inputs[1].constant in range(2, _MOST_MULTIPLIED_POWER + 1):
        form = " * ".join(["{0}"] * int(inputs[1].constant or 0))
    elif name == "divf" and whole.rounds_to_integers:
        form = "tl.div_rn({}, {})"
    elif name in _QUICK and keeps_16_bits(whole):
        form = functions.define(source, f"quick_{name}", whole.target) + "({})"
    elif (name := "powf" if name == "fpowi" else name) in _DEFINED:
        form = f"{functions.define(source, name, whole.target)}({', '.join('{}' for _ in inputs)})"
    elif name in _FLOAT:
        form = _FLOAT[name]
    else:
        raise InexpressibleError(f"it has the op {name}")
    if element == "f32" or (element == "f16" and name in ("addf", "subf", "mulf")):
        texts = _as_f32(inputs) if element == "f32" else [value.text for value in inputs]
        return source.let(form.format(*texts), element, *inputs)
    rounded = cast(Value(f"({form.format(*_as_f32(inputs))})", "f32"), element)
    return source.let(rounded.text, element, *inputs)


def cast(value: Value, element: str) -> Value:
    """Convert a value, taking an integer as signed."""
    if value.element == element:
        return value
    if element.startswith("f8"):
        raise InexpressibleError(f"it rounds to {element}, which Triton does with saturation")
    if element == "i1":
        whole = cast(value, "i32") if elements.is_float(value.element) else value
        return Value(f"(({whole.text} & 1) != 0)", element, value.varies)
    text, own = value.text, value.element
    if own == "i1":
        text = f"(0 - {text}.to(tl.int8))"
    if element != "f32" and ("bf16" in (own, element) or own.startswith("f8")):
        text += ".to(tl.float32)"
    is_same_kind = elements.is_float(own) == elements.is_float(element) and not own.startswith("u")
    is_exact = is_same_kind and elements.bits(own) < elements.bits(element) and own not in ("i1", "i4")
    narrow = (value.narrow or value) if is_exact else None
    limit = value.limit if is_exact and elements.is_float(own) else None
    text = f"{text}.to({type_of(element)})"
    return Value(text, element, value.varies, limit=limit, zero_unless=value.zero_unless, narrow=narrow)


def keeps_16_bits(whole: Graph) -> bool:
    """Whether all results are rounded so much that the last bits of an f32 do not matter."""
    return not whole.rounds_to_integers and all(
        store.value.element in ("f16", "bf16") for store in whole.stores
    )


def _as_f32(values: Sequence[Value]) -> list[str]:
    return [cast(value, "f32").text for value in values]


def _unsigned(value: Value) -> Value:
    """Return the same bits with no sign. An `i4` is held in eight bits, with its sign extended."""
    bits = value.element[1:]
    text = {"1": value.text, "4": f"({value.text} & 15)"}.get(bits, f"{value.text}.to(tl.uint{bits})")
    return Value(text, f"u{bits}", value.varies, zero_unless=value.zero_unless)


def _select(source: Source, test: Value, chosen: Value, other: Value) -> Value:
    result = source.let(
        f"tl.where({test.text}, {chosen.text}, {other.text})", chosen.element, test, chosen, other
    )
    return replace(result, limit=test.limit if other.constant == -math.inf else None)


def _compare_integers(source: Source, predicate: int, left: Value, right: Value) -> Value:
    test, limit = _INTEGER_TESTS[predicate], None
    if predicate >= _FIRST_UNSIGNED_TEST:
        left, right = _unsigned(left), _unsigned(right)
    elif left.element == "i1":
        left, right = cast(left, "i8"), cast(right, "i8")
    elif (a := _affine(left)) and (b := _affine(right)):
        limit = {"<": b - a - 1, "<=": b - a, ">": a - b - 1, ">=": a - b}.get(test)
    return replace(source.let(f"{left.text} {test} {right.text}", "i1", left, right), limit=limit)


def _integer(source: Source, name: str, *inputs: Value) -> Value:
    element, form = inputs[0].element, _SIGNED[_UNSIGNED.get(name, name)]
    if element == "i1" and name not in ("andi", "ori", "xori"):
        raise InexpressibleError(f"it has the op {name} on booleans")
    if name in ("addi", "subi") and (a := _affine(inputs[0])) and (b := _affine(inputs[1])):
        total = a + b if name == "addi" else a - b
        if all(abs(scale) <= (1 if factors else _MOST_OFFSET) for factors, scale in total.terms):
            return source.of_index(total)
    texts = [(_unsigned(value) if name in _UNSIGNED else value).text for value in inputs]
    if name.startswith(("div", "rem")) and not inputs[1].constant:
        # Lanes beyond the end of a tensor hold zeros, and LLVM may assume that no divisor is zero.
        texts[1] = f"({texts[1]} | ({texts[1]} == 0))"
    text = f"({form.format(*texts)}).to({type_of(element)})" if name in _UNSIGNED else form.format(*texts)
    limit = inputs[0].limit or inputs[1].limit if name == "andi" else None
    return replace(source.let(text, element, *inputs), limit=limit)


def _affine(value: Value) -> Index | None:
    if value.element == "i64" and value.constant is not None and abs(value.constant) < _MOST_OFFSET:
        return Index.of(int(value.constant))
    return value.index
