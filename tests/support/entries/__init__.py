"""The contract's entries. Each module here is a family, and lists its own as `ENTRIES`."""

import importlib
import pkgutil

FAMILIES = [module.name for module in pkgutil.iter_modules(__path__)]


def entries_of(family):
    return importlib.import_module(f"{__name__}.{family}").ENTRIES
