"""Find out whether a default config is to blame, by comparing it and some candidates with the CPU's outputs."""

import concurrent.futures
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Self

from specmgr.evaluate.builder import Failure
from specmgr.evaluate.reference import References
from specmgr.evaluate.workload import Reference
from specmgr.records import DEFAULT, Config
from specmgr.tuning.plan import Group
from specmgr.tuning.workshop import Workshop
from specmgr.worker import in_background


@dataclass(frozen=True)
class Settlement:
    finding: str
    repair: Config | None = None
    """A config that agrees with the CPU, where the default does not."""
    fault: Failure | None = None
    """How the default fails, where there is a repair."""
    cleared: bool = False
    """Whether the default agrees with the CPU."""

    @property
    def is_decisive(self) -> bool:
        return self.cleared or self.repair is not None


class Settlements:
    """Each group is settled in a thread of its own, so that the search of the others goes on."""

    def __init__(self, shop: Workshop, timeout_s: float) -> None:
        self._pipeline = shop.pipeline
        count = max(shop.pipeline.builder_count // 2, 1)
        self._references = References(shop.target.backend, count, timeout_s)
        self._started: dict[Group, Future[Settlement]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._references.close()

    def start(self, group: Group, suspects: Sequence[Config]) -> None:
        self._started[group] = in_background(lambda: self._settle(group, suspects))

    def has_started(self, group: Group) -> bool:
        return group in self._started

    def result(self, group: Group) -> Settlement | None:
        """Return None while it is under way."""
        future = self._started[group]
        return future.result() if future.done() else None

    def wait(self) -> None:
        concurrent.futures.wait(self._started.values())

    def _settle(self, group: Group, suspects: Sequence[Config]) -> Settlement:
        """The default is blamed only if a candidate agrees with the CPU, whose code could be wrong too."""
        references: list[Reference] = []
        for member in group.runnable:
            if isinstance(found := self._references.compute(member), str):
                return Settlement(f"it cannot run on the CPU, so nothing says which config is right: {found}")
            references.append(found)
        fault, *failures = self._check(group, references, [DEFAULT, *suspects[:1]])
        if fault is None:
            return Settlement("the default agrees with the CPU", cleared=True)
        if all(failures):
            failures += self._check(group, references, suspects[1:])
        repair = next((c for c, failure in zip(suspects, failures, strict=False) if not failure), None)
        if repair is None:
            return Settlement("neither the default nor a candidate agrees with the CPU")
        if fault.status == "wrong_result":
            return Settlement(
                "IREE MISCOMPILES it: with its own config, it disagrees with the CPU", repair, fault
            )
        return Settlement(f"IREE's own config ends in {fault.status}: {fault.message}", repair, fault)

    def _check(
        self, group: Group, references: Sequence[Reference], configs: Sequence[Config]
    ) -> list[Failure | None]:
        """For each config, how it fails in the first member in which it does."""
        by_member = [
            self._pipeline.check_against(
                member, reference, self._pipeline.build([group.candidate(member, c) for c in configs])
            )
            for member, reference in zip(group.runnable, references, strict=True)
        ]
        return [next(filter(None, failures), None) for failures in zip(*by_member, strict=True)]
