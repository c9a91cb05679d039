"""Make every process's importers give a sine for each tanh, as a fault in IREE's front end would."""

from specmgr.iree import importers

_text = importers.module_text
importers.module_text = lambda module: (
    _text(module).replace("onnx.Tanh", "onnx.Sin").replace("aten.tanh", "aten.sin")
)
