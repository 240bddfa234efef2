"""One module for each family of operators. Importing this imports them all, which registers their lowerings."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
