"""Guess what lowering a model will find, in the time that it takes to parse it."""

import re
from dataclasses import dataclass
from typing import get_args

from specmgr.core.files import Source
from specmgr.core.ops import Kind
from specmgr.iree.compiler import Compiler
from specmgr.iree.ir.mlir import attribute, walk
from specmgr.iree.target import target_attribute
from specmgr.model.open import parse_model

# Pooling counts as a convolution, and a conversion does not.
_CONVOLUTION = re.compile(r"conv(?!er)|pool", re.IGNORECASE)


@dataclass(frozen=True)
class Preview:
    """It only serves to start work early, so a wrong guess costs time, or adds an option that does nothing."""

    kinds: frozenset[Kind]
    """The kinds of dispatch that the model may have."""
    target_attribute: str


def preview(compiler: Compiler, source: Source) -> Preview:
    module = parse_model(compiler, source)
    # An op of ONNX is a `torch.operator`, with its own name as an attribute.
    names = {str(attribute(op, "name")) if op.name == "torch.operator" else op.name for op in walk(module)}
    module.erase()
    absent = set() if any(map(_CONVOLUTION.search, names)) else {"convolution"}
    return Preview(frozenset(get_args(Kind)) - absent, target_attribute(compiler))
