"""What every command shares: the cloud's flags, and errors as words and an exit status."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import click

from dask_vmprovider import clouds, errors
from dask_vmprovider.cli import flags, output
from dask_vmprovider.manage import Manager
from dask_vmprovider.options.cluster import Options

TIMED_OUT = 124
NOT_THE_SCRIPT = 125
INTERRUPTED = 130
_STATUSES: tuple[tuple[tuple[type[Exception], ...], int], ...] = (
    ((errors.LeakError,), 5),
    ((errors.CredentialsError, errors.PermissionDeniedError), 4),
    ((errors.ClusterNotFoundError, errors.ClusterEndedError), 3),
    ((errors.ConfigurationError,), 2),
)

json_flag = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")
yes_flag = click.option("-y", "--yes", is_flag=True, help="Do not ask for confirmation.")


class Invocation:
    """The cloud and the options that a command was given, and the ``Manager`` for them."""

    def __init__(self, cloud: str, given: Mapping[str, Any]) -> None:
        self.cloud = clouds.named(cloud)
        self.given = given
        self.options: Options = self.cloud.options_class.load(given)
        # A manager shows no progress unless it is told to.
        settings: dict[str, Any] = {"progress": self.options.progress, **given}
        self.manager = Manager(cloud, False, **settings)

    def require_detached(self, flag: str) -> None:
        if "detached" in self.given and not self.options.detached:
            raise errors.ConfigurationError(
                f"{flag} needs a detached cluster.", "Drop --no-detached."
            )


class Command(click.Command):
    """Its function gets an ``Invocation`` in place of the cloud's flags."""

    def __init__(
        self,
        *args: Any,
        creates: bool = False,
        shows_progress: bool = False,
        runs_script: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self._creates = creates
        self._runs_script = runs_script
        self._flagged: tuple[str, ...] = flags.WHERE + flags.WHAT if creates else flags.WHERE
        self._flagged += ("progress",) if shows_progress else ()
        own = {str(param.name) for param in self.params}
        self._flagged = tuple(name for name in self._flagged if name not in own)
        self.params += [flags.cloud_flag(), *flags.generated(self._flagged, own)]

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("always", errors.VMProviderWarning)
                warnings.showwarning = _show_warning
                ctx.params["call"] = self._invocation(ctx)
                return super().invoke(ctx)
        except errors.VMProviderError as error:
            output.error(error)
            ctx.exit(self._status_of(error))
        except BrokenPipeError:
            raise  # click ends quietly, as `| head` expects
        except OSError as error:
            output.error(errors.VMProviderError(str(error)))
            ctx.exit(self._status_of(error))
        except KeyboardInterrupt:
            output.say("Interrupted.")
            ctx.exit(INTERRUPTED)

    def _invocation(self, ctx: click.Context) -> Invocation:
        params = ctx.params
        flagged = {name: params.pop(name) for name in self._flagged}
        options = flags.options_from(flagged, params.pop("pairs"), self._creates)
        own, before = params.pop("cloud"), ctx.meta.get("dask-vm.cloud")
        typed = ctx.get_parameter_source("cloud") is click.core.ParameterSource.COMMANDLINE
        if typed and before and own != before:
            raise errors.ConfigurationError("--cloud is given twice.", "Give it once.")
        names = [params["cluster"]] if params.get("cluster") else params.get("clusters", ())
        return Invocation(flags.choose_cloud(before or own, names), options)

    def _status_of(self, error: Exception) -> int:
        if self._runs_script:
            return NOT_THE_SCRIPT
        return next((status for kinds, status in _STATUSES if isinstance(error, kinds)), 1)


def command(**traits: Any) -> Callable[[Callable[..., None]], click.Command]:
    return click.command(cls=Command, **traits)


def agrees(question: str, yes: bool) -> bool:
    try:
        return yes or click.confirm(question, err=True)
    except click.Abort:
        return False


def confirm(question: str, yes: bool) -> None:
    if not agrees(question, yes):
        raise errors.VMProviderError("Nothing was deleted.", "--yes answers for a script.")


@contextlib.contextmanager
def naming_flag(argument: str, flag: str) -> Iterator[None]:
    """Where an error names a ``Manager``'s argument, name the flag that stands for it."""
    try:
        yield
    except errors.VMProviderError as error:
        error.cause = error.cause.replace(argument, flag, 1)
        error.remedy = error.remedy.replace(argument, flag, 1)
        raise


class Bounds(click.ParamType):  # type: ignore[type-arg,unused-ignore]
    name = "MIN:MAX"

    def convert(self, value: Any, param: Any, ctx: Any) -> tuple[int, int]:
        least, _, most = str(value).partition(":")
        if not (least.isdecimal() and most.isdecimal() and int(least) <= int(most)):
            self.fail(f"{value!r} is not MIN:MAX, such as 0:20.", param, ctx)
        return int(least), int(most)


adapt_flag = click.option(
    "--adapt", type=Bounds(), help="Follow the demand, between these numbers of worker VMs."
)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    output.say(f"Warning: {message}")
