"""Further kinds of op and uses, with one module for each feature. Importing a module registers what it holds."""

import importlib
import pkgutil

for module in pkgutil.iter_modules(__path__):
    importlib.import_module(f".{module.name}", __name__)
