"""The strategies. Each file here is imported, and its class then stands in `strategy.STRATEGIES`."""

from importlib import import_module
from pkgutil import iter_modules

for _module in iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
