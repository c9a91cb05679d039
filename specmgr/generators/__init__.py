"""Generators offer the candidates for a dispatch. To add one, write a `Generator` and add it to `GENERATORS`."""

from collections.abc import Mapping

from specmgr.core.records import Config, Dispatch
from specmgr.generators.base import Generator
from specmgr.generators.iree import IreeConfigs
from specmgr.generators.triton import TritonKernels
from specmgr.iree.target import Chip

Generators = Mapping[str, Generator]

GENERATORS: dict[str, Generator] = {
    generator.name: generator for generator in (IreeConfigs(), TritonKernels())
}


def why_untunable(dispatch: Dispatch, chip: Chip) -> str | None:
    """Say why no generator has a candidate for a dispatch, or return None if one has."""
    if dispatch.skip_reason:
        return dispatch.skip_reason
    refusals = [generator.refusal(dispatch, chip) for generator in GENERATORS.values()]
    return refusals[0] if all(refusals) else None


def version_of(name: str) -> str:
    """Return a generator's version, or a blank for one that is not here. Asking Triton for its own imports it."""
    return GENERATORS[name].version if name in GENERATORS else ""


def replaces_code(config: Config) -> bool:
    """Whether a config is a generated kernel, which is right only for the dispatches that it was tried on."""
    return config.generator in GENERATORS and GENERATORS[config.generator].replaces_code
