"""The releases of IREE that specmgr supports, and the names that the other packages need from them."""

import re
from importlib import metadata

from iree.compiler import version as _compiler

from specmgr.core.errors import InputError

# A release is a nightly that was promoted. Its package has the first version, and its code reports the second.
_TESTED_BUILDS = {"3.13.0": "3.13.0rc20261016", "3.14.0": "3.14.0rc20261115"}
_OLDEST, *_, _NEWEST = _TESTED_BUILDS

TESTED_RELEASES = f"{', '.join(list(_TESTED_BUILDS)[:-1])} and {_NEWEST}"
COMPILER_VERSION: str = _compiler.VERSION


def is_tested(version: str) -> bool:
    """Whether a compiler's or a runtime's version is that of a tested release. Other nightlies of it are not."""
    return _build(version) in _TESTED_BUILDS.values()


def same_build(compiler: str, runtime: str) -> bool:
    """Whether both are of one build. In an untested release, only the compiler's version names its nightly."""
    same_untested_release = not is_tested(runtime) and compiler.partition("rc")[0] == runtime
    return _build(compiler) == _build(runtime) or same_untested_release


def runtime_version() -> str:
    """Return the version of IREE's runtime from its metadata, since importing it takes a second."""
    return next((found.version for found in metadata.distributions(name="iree-base-runtime")), "(absent)")


def is_at_least(release: str) -> bool:
    """Whether the compiler is of this release, such as `3.14`, or of a later one. Nightlies count as their release."""
    return _numbers(COMPILER_VERSION) >= _numbers(release)


def install_command(compiler: str) -> str:
    """Return the command that installs this compiler's release if it is tested, or else the newest that is."""
    wanted = compiler.partition("rc")[0] if is_tested(compiler) else _NEWEST
    return f"pip install iree-base-compiler=={wanted} iree-base-runtime=={wanted}"


def _build(version: str) -> str:
    return _TESTED_BUILDS.get(version, version)


def _numbers(version: str) -> tuple[int, ...]:
    """Return the major and minor numbers. A build from source may have none, and then counts as the newest."""
    found = re.match(r"(\d+)\.(\d+)", version)
    return tuple(map(int, found.groups())) if found else _numbers(_NEWEST)


if not is_at_least(_OLDEST):
    raise InputError(
        f"specmgr needs IREE {_OLDEST.removesuffix('.0')} or later, but {COMPILER_VERSION} is installed; "
        f"run `{install_command(COMPILER_VERSION)}`"
    )

CODEGEN_PREFIX = "iree_codegen."
ENTRY = "__kernel_config"
ENTRY_MARK = "iree_codegen.tuning_spec_entrypoint"
DEFAULT_FORM_MARK = "iree_codegen.tuning_spec_with_default_entrypoint"
EMBEDDED_SPEC = "iree_codegen.tuning_spec_mlirbc"
MICROKERNEL = "iree_codegen.ukernel"
KERNEL_CALL = "iree_codegen.ukernel.generic"
DENORMAL_MODE = "iree_codegen.denormal_fp_math_f32"
PREPROCESSING_ENTRY = "__transform_main"
SPLIT_SIZES = "iree_linalg_ext.split_reduction"
SPECIALIZATION_RANGES = "iree_codegen.specialization_ranges"
CONFIG_ANNOTATIONS = frozenset({"compilation_info", "lowering_config", "translation_info"})
KNOWN_ANNOTATIONS = (
    *sorted(CONFIG_ANNOTATIONS),
    *("indexing_maps", "decomposition_config", MICROKERNEL, "iree_codegen_external_symbols"),
    *("transform.with_named_sequence", DENORMAL_MODE, "llvm_func_attrs", SPLIT_SIZES, SPECIALIZATION_RANGES),
)

MATCH = "transform.iree.match."
OP_GUARD = f"{MATCH}has_no_lowering_config"
DAG_MATCH = f"{MATCH}cast_compatible_dag_from_root"
ATTENTION, ONLINE_ATTENTION = "iree_linalg_ext.attention", "iree_linalg_ext.online_attention"
ASSUMPTION = "util.assume.int"
CODE_OPS = ("func.func", "util.func", "hal.executable", "hal.executable.source")
RETURN_OPS = ("func.return", "util.return")

REMARK_FLAG = "--iree-codegen-test-notify-transform-strategy-application"
SPEC_PATH_FLAG = "--iree-codegen-tuning-spec-path"
BUILT_IN_SPEC_FLAG = "iree-codegen-enable-default-tuning-specs"
GPU_HEURISTICS_FLAG = "--iree-codegen-llvmgpu-"
SPLIT_REDUCTION_FLAG = "--iree-dispatch-creation-enable-split-reduction"
STRIP_ASSERTIONS_FLAG = "--iree-opt-strip-assertions"
IM2COL_FLAG = "--iree-global-opt-use-im2col-for-convs"
NO_DIRECT_LOAD_FLAG = "--iree-llvmgpu-use-direct-load=false"
ONE_THREAD_FLAG = "--mlir-disable-threading"
GENERIC_CPU_FLAG = "--iree-llvmcpu-target-cpu=generic"
CPU_STACK_FLAG = "--iree-llvmcpu-stack-allocation-limit"
CUDA_RUNTIME_FLAGS = ("--cuda_async_allocations=false", "--device_allocator=caching")
"""The allocation with which a model runs fastest on CUDA, as the tools of IREE's runtime take it."""
PASSES_FLAG = "--iree-preprocessing-pass-pipeline"
SPLIT_SPEC_FLAG = "--iree-preprocessing-transform-spec-filename"
RANGE_SPEC_FLAG = "--iree-hal-preprocess-executables-with"
EMBED_SPEC_PASS = "iree-codegen-materialize-tuning-specs"
PREPROCESSING_SPEC_PASS = "iree-preprocessing-transform-interpreter"
