"""The column types. Each file here is imported, and its class then stands in `columns.COLUMN_TYPES`."""

from importlib import import_module
from pkgutil import iter_modules

for _module in iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
