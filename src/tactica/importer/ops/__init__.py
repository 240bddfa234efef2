"""One module for each family of operators. Importing this imports them all, which registers their lowerings."""

import importlib
import pkgutil

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
