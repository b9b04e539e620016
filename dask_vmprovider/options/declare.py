"""How an option is declared, and how a class of options is filled in."""

from __future__ import annotations

import dataclasses
import difflib
import inspect
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self, TypeVar

from dask_vmprovider import clouds
from dask_vmprovider.errors import ConfigurationError
from dask_vmprovider.options import parse, sources, suggestions
from dask_vmprovider.options.parse import Parser
from dask_vmprovider.options.sources import Source

T = TypeVar("T")
_Trait = Literal[
    "chooses_machine",
    "lists_machine_types",
    "locates",
    "credentials",
    "of_this_computer",
    "overridable",
    "makes_resources",
]


@dataclass(frozen=True)
class Declaration:
    default: Any
    parse: Parser[Any]
    doc: str
    secret: bool = False
    """Keep the value out of ``repr``, errors and the cluster's record."""
    public: bool = False
    """The value locates a cluster but tells nothing of the user, so a shared report keeps it."""
    none_is_a_value: bool = False
    """An explicit None goes to the parser, where it otherwise asks for the default."""
    per_group: bool = False
    """``add_worker_group`` takes it too."""
    narrows: str | None = None
    """The general option that this one overrides, but only from the same or a higher source."""

    # The traits, which ``Declared.having`` reads. None leaves one to a base class, or to the name.
    chooses_machine: bool | None = None
    """A group that sets one such option drops the default group's others."""
    lists_machine_types: bool | None = None
    """It names machine types: every VM's, or one role's if it starts with the role's name."""
    locates: bool | None = None
    """It says where to look for a cluster."""
    credentials: bool | None = None
    """It says who calls the cloud. Each process uses its own, if it has any."""
    of_this_computer: bool | None = None
    """Each process sets it for itself, and it is not exported or sent to the VMs."""
    overridable: bool | None = None
    """A process that attaches may pass its own value, in place of the cluster's."""
    makes_resources: bool | None = None
    """When it is set, ``prepare`` makes something that must be removed with the cluster."""

    def parsed_default(self) -> Any:
        return None if self.default is None else self.parse(self.default)


def option(default: Any, parser: Parser[Any], doc: str, **traits: Any) -> Any:
    """Declare a field. The default is written as a user would write it."""
    declared = Declaration(default, parser, inspect.cleandoc(doc), **traits)
    return dataclasses.field(
        default_factory=declared.parsed_default,
        repr=not declared.secret,
        metadata={"declaration": declared},
    )


@dataclass(frozen=True)
class Alias:
    """Another spelling of an option."""

    target: str
    convert: Parser[Any] = lambda value: value
    secret: bool = False
    """What is given for it by mistake may be a secret, so errors do not quote it."""


def checked(name: str, parser: Parser[T], value: Any) -> T:
    """Parse a method's argument as an option would be."""
    try:
        return parser(value)
    except ValueError as error:
        raise ConfigurationError(f"The argument {name!r} {error}.{_quoted(value)}") from None


def _quoted(value: Any) -> str:
    try:
        text = repr(value)
    except (ValueError, RecursionError):  # thousands of digits, or of brackets
        return ""
    return f" It is {text[:200]}{'..' * (len(text) > 200)}."


def nearest(word: str, known: Iterable[str]) -> str:
    """A "Did you mean" sentence with a space after it, or nothing."""
    close = difflib.get_close_matches(word, list(known), n=1)
    return f"Did you mean {close[0]!r}? " if close else ""


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Declared:
    """A set of options that is read from arguments, then variables, then Dask's YAML."""

    section: ClassVar[str]
    """The key under ``vmprovider:``."""
    subsections: ClassVar[tuple[str, ...]] = ()
    """Keys under that one, whose entries are options too."""
    aliases: ClassVar[Mapping[str, Alias]] = {}

    def __post_init__(self) -> None:
        """Subclasses refuse combinations here."""

    # Once here, since generating these for each class's many fields slows the import.

    def __eq__(self, other: object) -> bool:
        names = (field.name for field in dataclasses.fields(self))
        return type(other) is type(self) and all(
            getattr(self, n) == getattr(other, n) for n in names
        )

    def __repr__(self) -> str:
        shown = (field.name for field in dataclasses.fields(self) if field.repr)
        return f"{type(self).__name__}({', '.join(f'{n}={getattr(self, n)!r}' for n in shown)})"

    @classmethod
    def declarations(cls) -> dict[str, Declaration]:
        fields = dataclasses.fields(cls)
        return {field.name: field.metadata["declaration"] for field in fields if field.metadata}

    @classmethod
    def having(cls, trait: _Trait) -> list[str]:
        """The names of the options with this trait."""
        said: dict[str, bool] = {}
        for base in reversed(cls.__mro__):
            if issubclass(base, Declared):
                values = {name: getattr(each, trait) for name, each in base.declarations().items()}
                said |= {name: value for name, value in values.items() if value is not None}
        pattern = clouds.TRAITS_BY_NAME.get(trait, "")
        return [name for name in cls.declarations() if said.get(name, re.fullmatch(pattern, name))]

    @classmethod
    def parsed(cls, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """The options that these arguments set, each checked by itself."""
        return cls._read(Source(arguments))

    @classmethod
    def load(cls, arguments: Mapping[str, Any]) -> Self:
        declared = cls.declarations()
        values: dict[str, Any] = {}
        configured = sources.configured(cls.section, _sections(Declared), cls.subsections)
        for source in (*configured, Source(arguments)):
            given = cls._read(source)
            values = {k: v for k, v in values.items() if declared[k].narrows not in given} | given
        return cls._of(values)

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> Self:
        """With no look at Dask's configuration."""
        return cls._of(cls.parsed(arguments))

    def is_stated(self, name: str) -> bool:
        """Whether the user gave it, even at its default. A copy takes every option for given."""
        stated = vars(self).get("_stated")
        return stated is None or name in stated

    @classmethod
    def _of(cls, values: Mapping[str, Any]) -> Self:
        options = cls(**values)
        object.__setattr__(options, "_stated", frozenset(values))
        return options

    def for_group(self, arguments: Mapping[str, Any]) -> Self:
        """A copy in which a group of workers has some options of its own."""
        declared, given = self.declarations(), self.parsed(arguments)
        allowed = [name for name, each in declared.items() if each.per_group]
        for name in given.keys() - allowed:
            raise ConfigurationError(
                f"The option {name!r} is the whole cluster's.",
                f"A group can set: {', '.join(allowed)}.",
            )
        # Naming a group's machine in one way replaces however the default group's was named.
        dropped = [n for n in allowed if declared[n].narrows in given]
        choosers = self.having("chooses_machine")
        if given.keys() & choosers:
            dropped += [name for name in choosers if name in allowed]
        fresh = {name: declared[name].parsed_default() for name in dropped}
        if given.get("spot_policy") == "on-demand":
            fresh["max_spot_price"] = None
        return dataclasses.replace(self, **fresh | given)

    def overridden(self, chosen: Mapping[str, Any]) -> Self:
        """A copy for a process that attaches with ``overridable`` options of its own."""
        return dataclasses.replace(self, **chosen)

    def for_start(self) -> Self:
        """The options that a new cluster runs with. This may look things up, warn and refuse.

        Only a start calls it, so that nothing here can stand in the way of deleting a cluster.
        """
        return self

    def _with(self, **changes: Any) -> Self:
        """A copy that still knows which options the user gave."""
        copy = dataclasses.replace(self, **changes)
        object.__setattr__(copy, "_stated", vars(self).get("_stated"))
        return copy

    def as_arguments(self) -> dict[str, Any]:
        """What differs from the defaults and is no secret, as JSON for ``from_arguments``."""
        return {
            name: parse.plain(getattr(self, name))
            for name, declared in self.declarations().items()
            if not declared.secret and getattr(self, name) != declared.parsed_default()
        }

    @classmethod
    def _read(cls, source: Source) -> dict[str, Any]:
        declared = cls.declarations()
        values: dict[str, Any] = {}
        spelled: dict[str, str] = {}
        for key, value in source.settings.items():
            word, origin = str(key).replace("-", "_"), source.origin(key)
            alias = cls.aliases.get(word, Alias(word))
            if alias.target not in declared:
                raise ConfigurationError(
                    f"There is no option {key!r}{origin}.", cls.instead_of(word)
                )
            wanted = declared[alias.target]
            blank = isinstance(value, str) and not value.strip()
            blank |= wanted.default is None and isinstance(value, Mapping | list) and not value
            lifts = wanted.none_is_a_value and word == alias.target
            if blank or (value is None and not lifts):
                continue
            if value is None and source.is_yaml:
                # An empty line in YAML, which must not lift a limit by accident.
                raise ConfigurationError(
                    f"The option {key!r}{origin} has no value.",
                    'Give it a time, write "never" to lift the limit, or remove it.',
                )
            try:
                parsed = wanted.parse(alias.convert(value))
            except ValueError as error:
                got = "" if wanted.secret or alias.secret else _quoted(value)
                raise ConfigurationError(f"The option {key!r}{origin} {error}.{got}") from None
            if values.setdefault(alias.target, parsed) != parsed:
                raise ConfigurationError(
                    f"The options {spelled[alias.target]!r} and {key!r}{origin} disagree.",
                    "They set the same thing, so give only one.",
                )
            spelled[alias.target] = key
        return values

    @classmethod
    def instead_of(cls, word: str) -> str:
        """What to tell someone who has given this keyword, which is no option."""
        meant = suggestions.meant(word, [*cls.declarations(), *cls.aliases])
        return f"Did you mean {meant!r}?" if meant else "help() on the class or method lists them."

    @classmethod
    def signature(cls) -> inspect.Signature:
        """The options as a constructor's parameters."""
        keyword = inspect.Parameter.KEYWORD_ONLY
        defaults = {name: each.default for name, each in cls.declarations().items()}
        defaults |= dict.fromkeys(cls.aliases)
        return inspect.Signature(
            [inspect.Parameter(name, keyword, default=value) for name, value in defaults.items()]
        )


def _sections(base: type[Declared]) -> set[str]:
    """The sections of Dask's configuration that the classes loaded so far read."""
    own = {base.section} if hasattr(base, "section") else set()
    return own.union(*map(_sections, base.__subclasses__()))
