"""One module for each protocol, with its schemas, its routes and its events. Each only translates.

A module that is put here, and has a `router`, is served.
"""

import importlib
import pkgutil

import fastapi


def routers() -> list[fastapi.APIRouter]:
    return [importlib.import_module(f"{__name__}.{each.name}").router for each in pkgutil.iter_modules(__path__)]
