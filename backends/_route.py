"""The caller's choice between the core and the portable forms."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from types import ModuleType
from typing import Any, NamedTuple

ROUTES = ("auto", "always", "never")

_DEFAULT = os.environ.get("DIFFQR_CORE") or "auto"
if _DEFAULT not in ROUTES:
    raise ValueError(f"DIFFQR_CORE must be 'auto', 'always' or 'never', got {_DEFAULT!r}.")


class Mirror(NamedTuple):
    """A framework's context that keys its compiled code. It belongs to a thread, not to a task."""

    context: Callable[[str | None], AbstractContextManager[Any]]  # None is the default route
    is_tracing: Callable[[], bool]


class _Block:
    def __init__(self, route: str) -> None:
        self.route = route


class _Thread(threading.local):
    def __init__(self) -> None:
        self.blocks: list[_Block] = []  # the open ones, by age; tasks close them in any order
        self.mirrored = ExitStack()
        self.compiled: str | None = None  # the route of a block that torch.compile is tracing


_mirrors: list[Mirror] = []
_thread = _Thread()
# The blocks that this task has entered, or was started within. Some may have closed since.
_entered: ContextVar[frozenset[_Block]] = ContextVar("diffqr_blocks", default=frozenset())


class _Caller(ModuleType):
    """torch.compile cannot trace a context variable, but guards on any attribute of a module."""

    @property
    def route(self) -> str:
        blocks = _thread.blocks
        if not blocks:
            return _DEFAULT
        entered = _entered.get()
        # A program that is being traced must have the route that it will be kept under.
        if blocks[-1] in entered or any(mirror.is_tracing() for mirror in _mirrors):
            return blocks[-1].route
        return next((block.route for block in reversed(blocks) if block in entered), _DEFAULT)


_caller = _Caller("diffqr_caller")


def current_route() -> str:
    """The route of calls made now by this thread and task."""
    return _thread.compiled or _caller.route


@contextmanager
def take_route(route: str) -> Iterator[None]:
    """Set the route of this thread and task for a block."""
    torch = sys.modules.get("torch")
    if torch is not None and torch.compiler.is_dynamo_compiling():
        previous, _thread.compiled = _thread.compiled, route
        try:
            yield
        finally:
            _thread.compiled = previous
        return
    block, blocks = _Block(route), _thread.blocks
    try:
        try:
            _entered.set(_entered.get().intersection(blocks) | {block})
            blocks.append(block)
            _update_mirrors()
            yield
        finally:
            _close(block, blocks)
    except KeyboardInterrupt:  # which may have cut the closing short
        _close(block, blocks)
        raise


def _close(block: _Block, blocks: list[_Block]) -> None:
    if block in blocks:
        blocks.remove(block)
    _update_mirrors()


def _update_mirrors() -> None:
    """Give them this thread's newest route, whatever they held."""
    route = _thread.blocks[-1].route if _thread.blocks else _DEFAULT
    _thread.mirrored.close()
    for mirror in _mirrors:
        _thread.mirrored.enter_context(mirror.context(None if route == _DEFAULT else route))


def mirror_route(mirror: Mirror) -> None:
    """Keep `mirror` in step with the route."""
    _mirrors.append(mirror)
    _update_mirrors()
