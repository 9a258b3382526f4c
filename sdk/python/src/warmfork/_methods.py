"""Decorators that make one coroutine a blocking method or an async one, as its object needs."""

from __future__ import annotations

import functools
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator
from typing import Any, Generic, TypeVar, overload

from typing_extensions import Concatenate, ParamSpec

from ._session import Session
from ._transport import Asyncio, Blocking, finish

P = ParamSpec("P")
T = TypeVar("T")
Mode = TypeVar("Mode", Blocking, Asyncio)


class Remote(Generic[Mode]):
    """Something at `path` on a daemon."""

    def __init__(self, session: Session, path: str) -> None:
        self._session = session
        self._path = path


def _bind(
    function: Callable[..., Any], owner: Remote[Any] | None, block: Callable[[Any], Any]
) -> Any:
    if owner is None:
        return function
    bound = function.__get__(owner)
    if isinstance(owner._session.transport, Asyncio):
        return bound
    return functools.wraps(bound)(lambda *args, **kwargs: block(bound(*args, **kwargs)))


def _drain(items: AsyncGenerator[T, None]) -> Generator[T, None, None]:
    try:
        while True:
            yield finish(items.__anext__())
    except StopAsyncIteration:
        pass
    finally:
        finish(items.aclose())


class method(Generic[P, T]):
    def __init__(self, function: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]) -> None:
        self._function = function

    @overload
    def __get__(self, owner: Remote[Blocking], _: object) -> Callable[P, T]: ...
    @overload
    def __get__(self, owner: Remote[Asyncio], _: object) -> Callable[P, Coroutine[Any, Any, T]]: ...
    def __get__(self, owner: Remote[Any] | None, _: object) -> Any:
        return _bind(self._function, owner, finish)


class generator(Generic[P, T]):
    def __init__(self, function: Callable[Concatenate[Any, P], AsyncGenerator[T, None]]) -> None:
        self._function = function

    @overload
    def __get__(
        self, owner: Remote[Blocking], _: object
    ) -> Callable[P, Generator[T, None, None]]: ...
    @overload
    def __get__(
        self, owner: Remote[Asyncio], _: object
    ) -> Callable[P, AsyncGenerator[T, None]]: ...
    def __get__(self, owner: Remote[Any] | None, _: object) -> Any:
        return _bind(self._function, owner, _drain)
