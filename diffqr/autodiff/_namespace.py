"""A library's Array API namespace, with some functions replaced."""

from typing import Any

from diffqr.frontend.einsum._einsum import einsum
from diffqr.frontend.qr._qr import qr


class Namespace:
    """The members of `module`, if given, and then `replaced`."""

    def __init__(self, module: Any = None, /, **replaced: Any) -> None:
        vars(self).update({} if module is None else vars(module), **replaced)

    # Like the module that it stands for, it is one object that copies share.

    def __copy__(self) -> "Namespace":
        return self

    def __deepcopy__(self, memo: Any) -> "Namespace":
        return self


def with_own_functions(module: Any, /, **replaced: Any) -> Any:
    """A framework's namespace, with diffqr's ``einsum`` and ``linalg.qr``."""
    return Namespace(module, linalg=Namespace(module.linalg, qr=qr), einsum=einsum, **replaced)
