"""Link spec files into one spec."""

from collections.abc import Sequence

from specmgr.compiler import Compiler
from specmgr.files import StrPath
from specmgr.specs.linker import LinkResult, link_sources
from specmgr.specs.read import open_specs
from specmgr.worker import Worker

__all__ = ["LinkResult", "link"]


def link(specs: Sequence[StrPath]) -> LinkResult:
    """Link text or bytecode specs. The first match wins, and a config that the user wrote beats them all."""
    sources = open_specs(specs)
    with Worker(Compiler) as worker:
        return worker.call(link_sources, sources)
