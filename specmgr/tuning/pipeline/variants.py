"""The model under each set of pipeline options: which sets to try, lowering them, and which come out the same."""

import concurrent.futures
import functools
import math
from collections import Counter, deque
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from specmgr.core.deadline import Deadline
from specmgr.core.errors import LoweringError
from specmgr.core.records import Dispatch, Flags
from specmgr.core.worker import in_background
from specmgr.iree.flags import passes_in, split_off_rewrites
from specmgr.iree.ir.split_ops import Split, SplittableOp
from specmgr.iree.pipeline_options import OPTIONS, PipelineOption, flags_of
from specmgr.iree.release import COMPILER_VERSION
from specmgr.measure.context import TuneContext
from specmgr.measure.protocols import ModelCompiler
from specmgr.results import short_name
from specmgr.specs.build import Build
from specmgr.specs.preprocessing import emit_split_spec
from specmgr.specs.spec import Stage
from specmgr.tuning.run import Run
from specmgr.tuning.task import identity

_TICK_S = 0.1


@dataclass(eq=False)
class Variant:
    """A set of options, and what is known of the model under them."""

    options: tuple[PipelineOption, ...]
    build: Build
    dispatches: tuple[Dispatch, ...] | None = None
    """None until it has been lowered."""
    extra_submissions: int = 0
    same_as: "Variant | None" = None
    """An earlier variant that has the same dispatches, in as many submissions."""
    failure: str | None = None
    model_us: float | None = None

    @property
    def name(self) -> str:
        return " + ".join(option.name for option in self.options) or "your flags alone"

    @property
    def original(self) -> "Variant":
        return self.same_as or self

    @property
    def called(self) -> list[Dispatch]:
        return [dispatch for dispatch in self.dispatches or () if dispatch.calls]

    @property
    def launches(self) -> int:
        """The most in one run of the model. Of a specialized dispatch, only the kernels that a size selects count."""
        by_size, always = Counter[str](), 0
        for dispatch in self.called:
            for use in dispatch.sizes:
                by_size[use.at] += use.calls
            always += 0 if dispatch.sizes else dispatch.calls
        return always + max(by_size.values(), default=0)


def variant_with(context: TuneContext, options: Iterable[PipelineOption]) -> Variant:
    ordered = sorted(
        options, key=lambda one: (OPTIONS.index(one) if one in OPTIONS else len(OPTIONS), one.name)
    )
    own = context.own
    build = own.with_flags(flags_of(ordered, own.flags))
    if any(option.rewrites for option in ordered):
        build = build.with_spec(context.rewrite_spec(), Stage.REWRITES)
    if splits := [option.split for option in ordered if option.split]:
        header = {"compiler": COMPILER_VERSION, "target": context.target.name}
        build = build.with_spec(emit_split_spec(splits, header), Stage.SPLIT)
    for option in (option for option in ordered if option.range_spec):
        build = build.with_spec(option.range_spec, Stage.RANGES)
    return Variant(tuple(ordered), build)


class Variants:
    """All the variants of a run, in the order in which they were first asked for."""

    def __init__(self, run: Run) -> None:
        self._run, self._context = run, run.context
        self._by_options: dict[frozenset[PipelineOption], Variant] = {}
        self._by_dispatches: dict[Hashable, Variant] = {}
        self.common: OptionSet = frozenset()
        """Options that are added to every variant except `own`."""
        self.own = self.get(())
        """The one with no options."""
        self.take(self.own, lambda: run.context.lower(self.own.build))
        self.first = self.own
        """The first that IREE could lower. It is never released."""

    @property
    def all(self) -> list[Variant]:
        return list(self._by_options.values())

    def get(self, options: Iterable[PipelineOption]) -> Variant:
        key = frozenset(options)
        if (key := key | self.common if key else key) not in self._by_options:
            self._by_options[key] = variant_with(self._context, key)
        return self._by_options[key]

    def lower(self, variants: Iterable[Variant], deadline: Deadline, one_is_enough: bool = False) -> None:
        """Lower in parallel and in order. None starts after the deadline, and a signal ends those under way."""
        context = self._context
        waiting = deque(v for v in dict.fromkeys(variants) if v.dispatches is None and not v.failure)
        running: dict[Variant, Future[ModelCompiler]] = {}
        at_once = context.lowerings_at_once()
        while running or (waiting and not deadline.passed):
            self._run.report("choosing")
            if deadline.interrupted:
                for variant in running:
                    context.release(variant.build)
                return
            busy = [future for future in running.values() if not future.done()]
            if waiting and len(busy) < at_once and not deadline.passed:
                variant = waiting.popleft()
                running[variant] = in_background(functools.partial(context.lower, variant.build))
            elif (first := next(iter(running), None)) and running[first].done():
                # They are taken in order, so that timing does not change which of two is the duplicate.
                self.take(first, running.pop(first).result)
                if one_is_enough and first.dispatches is not None:
                    waiting.clear()
            else:
                concurrent.futures.wait(busy, _TICK_S, concurrent.futures.FIRST_COMPLETED)

    def take(self, variant: Variant, lower: Callable[[], ModelCompiler]) -> None:
        """Note a variant's dispatches, or why it has none that could run."""
        try:
            lowering = lower().lowering
        except LoweringError as error:
            variant.failure = str(error).partition("\n")[0]
            return
        variant.dispatches, variant.extra_submissions = lowering.dispatches, lowering.extra_submissions
        if broken := next((dispatch for dispatch in variant.dispatches if dispatch.unconfigurable), None):
            variant.failure = f"{short_name(broken.name)}: {broken.skip_reason}"
            return
        calls = Counter[Hashable]()
        for dispatch in variant.called:
            calls[identity(dispatch)] += dispatch.calls
        first = self._by_dispatches.setdefault((frozenset(calls.items()), variant.extra_submissions), variant)
        variant.same_as = None if first is variant else first

    def rule_out(self, variant: Variant, fault: str, kernels: Collection[Hashable]) -> None:
        """Mark a variant as failed, and with it the other sets of options that give one of the failing `kernels`."""
        for other in (one for one in self.all if not one.failure):
            has_kernel = any(identity(dispatch) in kernels for dispatch in other.called)
            if other is variant or (
                other is not self.own and (has_kernel or other.original is variant.original)
            ):
                other.failure = fault

    def release_all_but(self, kept: Collection[Variant]) -> None:
        """Free the others' copies of the model. Their dispatches are still known."""
        for variant in self.all:
            if variant not in kept and variant is not self.first:
                self._context.release(variant.build)


OptionSet = frozenset[PipelineOption]

# A workgroup is taken to compute a tile of this size, or fewer results if they are each the sum of a whole row.
_TILE = 64
_ROWS_PER_WORKGROUP = 4
# Each split aims at one of these numbers of workgroups for each compute unit.
_WAVES = (2, 4, 8)
# A part that is shorter than this costs more to add up than it saves.
_SHORTEST_PART = 256
_MOST_SPLIT_OPS = 4


class Moves:
    """Knows which options are open to this model, and the partners of each."""

    def __init__(self, available: Sequence[PipelineOption]) -> None:
        self.available = list(available)

    def with_option(self, options: Collection[PipelineOption], added: PipelineOption) -> OptionSet:
        """Switch an option on with its partners, and switch off any that it rules out."""
        partners = (option for option in self.available if option.name in added.partners)
        # A row with nothing of its own only names a group.
        has_effect = added.flags or added.passes or added.split or added.rewrites
        return merged(options, [*partners, added] if has_effect else [*partners])

    def seeds(self) -> dict[PipelineOption, OptionSet]:
        return {option: self.with_option((), option) for option in self.available if option.major}

    def additions(
        self, options: Collection[PipelineOption], but: Collection[PipelineOption] = ()
    ) -> list[OptionSet]:
        """Return the sets with one more option. The major ones go first, since time may run out."""
        ordered = sorted(self.available, key=lambda option: not option.major)
        sets = (self.with_option(options, option) for option in ordered if option not in but)
        return [one for one in dict.fromkeys(sets) if one != frozenset(options)]

    def usual(self, named: Iterable[Collection[str]]) -> list[OptionSet]:
        """Return some sets of options by their names, as they are and with the risky ones that the user allows."""
        sets = [frozenset(one for one in self.available if one.name in names) for names in named]
        risky = [option for option in reversed(self.available) if option.risk]
        return list(dict.fromkeys([*sets, *(functools.reduce(self.with_option, risky, own) for own in sets)]))

    def among(self, flags: Flags) -> OptionSet:
        """Return the options that some flags have switched on, but for splits."""
        listed = (option for option in self.available if option.flags or option.passes)
        rewrite_spec, passes = split_off_rewrites(passes_in(flags))
        found = (one for one in listed if set(one.flags) <= set(flags) and one.passes in passes)
        return frozenset([*found, *(one for one in self.available if one.rewrites and rewrite_spec)])


def merged(options: Iterable[PipelineOption], added: Collection[PipelineOption]) -> OptionSet:
    ruled_out = {option.one_of for option in added} - {""}
    return frozenset([*(option for option in options if option.one_of not in ruled_out), *added])


def split_options(ops: Sequence[SplittableOp], units: int) -> list[PipelineOption]:
    """Return a few splits for each of the largest ops whose results alone leave compute units idle."""
    by_work = sorted(ops, key=lambda op: -op.count * op.rows * op.columns * math.prod(op.lengths))
    splittable = [(op, counts) for op in by_work if (counts := list(dict.fromkeys(_part_counts(op, units))))]
    return [
        PipelineOption(f"split-{op.name}-in-{parts}", one_of=op.example, split=Split(op, parts))
        for op, counts in splittable[:_MOST_SPLIT_OPS]
        for parts in counts
    ]


def _part_counts(op: SplittableOp, units: int) -> Iterator[int]:
    workgroups = math.ceil(op.rows / _TILE) * math.ceil(op.columns / _TILE)
    if op.columns == 1:
        workgroups = math.ceil(op.rows / _ROWS_PER_WORKGROUP)
    most = min(math.prod(op.lengths) // _SHORTEST_PART, op.lengths[0], 2 * _WAVES[-1] * units)
    divisors = [parts for parts in range(2, most + 1) if op.lengths[0] % parts == 0]
    for waves in _WAVES if divisors and workgroups < units else ():
        yield min(divisors, key=lambda parts: abs(math.log(parts * workgroups / (waves * units))))
