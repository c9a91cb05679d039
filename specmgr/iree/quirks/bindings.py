"""The parts of IREE's Python bindings that specmgr uses and that a release may drop without notice."""

import pkgutil

from iree.compiler.api import Session

_NAMES = {
    "iree.compiler.api.ctypes_dl": (
        "_initializeGlobalCL",
        "_dylib.ireeCompilerInvocationSetCompileFromPhase",
        "_dylib.ireeCompilerInvocationSetCompileToPhase",
        "_dylib.ireeCompilerInvocationSetVerifyIR",
    ),
    "iree.compiler.dialects.iree_codegen": (
        *("CompilationInfoAttr", "TranslationInfoAttr"),
        *("get_attention_op_detail", "get_igemm_generic_conv_details"),
    ),
    "iree.compiler.dialects.iree_gpu": (
        *("LoweringConfigAttr", "PipelineAttr", "PipelineOptionsAttr", "ReorderWorkgroupsStrategyAttr"),
        *("MMAAttr", "VirtualMMAAttr", "VirtualMMAIntrinsic", "TargetInfo.get_gpu_target_info"),
    ),
    "iree.compiler.dialects.linalg": (
        *("get_indexing_maps", "isa_contraction_op"),
        *("isa_convolution_op", "infer_convolution_dimensions"),
    ),
}


def missing_bindings() -> list[str]:
    """Name those that the installed compiler lacks. This starts the compiler, so it belongs in a `Worker`."""
    missing = []
    for name in (f"{module}:{path}" for module, paths in _NAMES.items() for path in paths):
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            missing.append(name)
    with Session().invocation() as invocation:
        if not hasattr(invocation, "_inv_p"):
            missing.append("iree.compiler.api:Invocation._inv_p")
    return missing
