"""What a generator is. It offers a space for a dispatch, turns a point into a rule, and knows that rule's effect."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from specmgr.core.records import Config, Dispatch
from specmgr.iree.target import Chip
from specmgr.search.space import Space
from specmgr.specs.matcher import Matcher
from specmgr.specs.spec import RuleNote


@dataclass(frozen=True)
class TunedRule:
    """A config for the dispatches that a matcher takes."""

    dispatch: Dispatch
    """One of those dispatches. It names the rule."""
    matcher: Matcher
    config: Config
    """With `DEFAULT`, the rule sets nothing, and only keeps later rules off what it matches."""
    note: RuleNote = field(default_factory=RuleNote)
    suffix: str = ""
    """Tells it from an earlier rule whose dispatch's name makes the same symbol."""
    members: Sequence[Dispatch] = ()
    """All of those dispatches that it is for. A generator that `replaces_code` prints a rule for each."""

    @property
    def symbol(self) -> str:
        """The dispatch's name, made safe as a symbol."""
        return re.sub(r"\W+", "_", self.dispatch.name, flags=re.ASCII) + self.suffix

    @property
    def name(self) -> str:
        return f"match_{self.symbol}"


@dataclass(frozen=True)
class Action:
    """What a rule does once it has matched."""

    name: str
    text: str
    """The named sequence, with any symbols that it uses. Rules whose actions have one name share that text."""
    values: Sequence[tuple[int | None, str]] = ()
    """The sequence takes an op and a parameter for each: the op with this index in the dispatch, or for None the one
    that matched, and this attribute. With no values, it takes only the op that matched."""
    requires: Mapping[str, str] = field(default_factory=dict)
    """By name, more sequences that have to succeed on the op for the rule to match. Rules share these too."""


class Generator(Protocol):
    """A source of candidates. It is pickled to the workers, where the last three methods run."""

    name: str
    replaces_code: bool
    """Whether a rule of its is right only for the very dispatch that it was printed for."""

    @property
    def version(self) -> str:
        """Stored trials of another version are not reused."""

    def refusal(self, dispatch: Dispatch, chip: Chip) -> str | None:
        """Say why it has no candidates for a dispatch, or return None if it has some."""

    def space(self, dispatch: Dispatch, chip: Chip, flush_denormals: bool) -> Space:
        """Return its candidates. Their configs carry its name."""

    def action(self, rule: TunedRule) -> Action: ...

    def took_effect(self, function: Any, config: Config) -> bool:
        """Whether a dispatch's function, once a spec has run on it, has this config."""

    def read(self, function: Any, note: RuleNote) -> Config:
        """Return the config that one of its rules has given a function, or `DEFAULT` if that is none."""
