"""Calling a blocking function directly or in a thread, and telling type checkers which."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    Literal,
    ParamSpec,
    Protocol,
    cast,
    overload,
)

from dask_vmprovider._support.threads import in_thread
from dask_vmprovider.manage.account import Account

if TYPE_CHECKING:
    # The standard library's TypeVar takes a default only from Python 3.13.
    from typing_extensions import TypeVar

    IsAsync = TypeVar("IsAsync", bound=bool, default=Literal[False], covariant=True)
else:
    from typing import TypeVar

    IsAsync = TypeVar("IsAsync", bound=bool, covariant=True)

_P = ParamSpec("_P")
_R = TypeVar("_R", covariant=True)


class _Method(Protocol[_P, _R]):
    """A method as a type checker sees it: its result, or a coroutine of that if asynchronous."""

    @overload
    def __get__(self, manager: Base[Literal[False]], owner: Any, /) -> Callable[_P, _R]: ...
    @overload
    def __get__(
        self, manager: Base[Literal[True]], owner: Any, /
    ) -> Callable[_P, Coroutine[Any, Any, _R]]: ...
    @overload
    def __get__(self, manager: Base[bool], owner: Any, /) -> Callable[_P, Any]: ...
    @overload
    def __get__(self, manager: None, owner: Any, /) -> Callable[Concatenate[Any, _P], Any]: ...


def sync_or_async(method: Callable[Concatenate[Any, _P], _R]) -> _Method[_P, _R]:
    """Changes only the method's type. It spares each method two overloads."""
    return cast("_Method[_P, _R]", method)


class Base(Generic[IsAsync]):
    asynchronous: bool
    _account: Account

    def _call(
        self,
        function: Callable[Concatenate[Account, _P], _R],
        *args: _P.args,
        **kwargs: _P.kwargs,
    ) -> _R:
        """If asynchronous, this returns a coroutine. ``sync_or_async`` tells callers so."""

        def call() -> _R:
            return function(self._account, *args, **kwargs)

        async def in_background() -> _R:
            return await asyncio.wrap_future(in_thread(call))

        return cast("_R", in_background()) if self.asynchronous else call()
