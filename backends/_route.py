"""The caller's choice between the core and the portable forms."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

ROUTES = ("auto", "always", "never")

_DEFAULT = os.environ.get("DIFFQR_CORE") or "auto"
if _DEFAULT not in ROUTES:
    raise ValueError(f"DIFFQR_CORE must be 'auto', 'always' or 'never', got {_DEFAULT!r}.")

Mirror = Callable[[str], AbstractContextManager[Any]]
_mirrors: list[Mirror] = []


class _State(threading.local):
    """Thread-local rather than a context variable, because torch.compile can guard on it."""

    def __init__(self) -> None:
        self.route = _DEFAULT
        self.blocks: list[tuple[str, ExitStack]] = []


_state = _State()


def current_route() -> str:
    """The route of calls made now by this thread."""
    return _state.route


@contextmanager
def take_route(route: str) -> Iterator[None]:
    """Set this thread's route for a block."""
    previous = _state.route
    with ExitStack() as stack:
        for mirror in _mirrors:
            stack.enter_context(mirror(route))
        _state.route = route
        _state.blocks.append((route, stack))
        try:
            yield
        finally:
            _state.blocks.pop()
            _state.route = previous


def mirror_route(mirror: Mirror) -> None:
    """Keep a framework's own context in step with the route, so that it keys compiled code."""
    _mirrors.append(mirror)
    for route, stack in _state.blocks:
        stack.enter_context(mirror(route))
