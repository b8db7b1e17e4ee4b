"""Notices what a worker had to import and build for itself, so that the template can do it for later ones."""

import os
import sys
from collections.abc import Collection, Iterator
from typing import Any

from runcontrol_server.telemetry.libraries import is_library
from runcontrol_server.worker import wire


def files_of_modules(besides: Collection[str]) -> dict[str, str]:
    """The file of each imported module, by name. A module comes before those that it imported."""
    # Going through `vars` does not wake a module that loads itself when an attribute is asked for.
    modules = [(name, sys.modules.get(name)) for name in reversed(list(sys.modules)) if name not in besides]
    attributes = ((name, getattr(module, "__dict__", {})) for name, module in modules)
    return {
        name: str(own["__file__"])
        for name, own in attributes
        if own.get("__file__") and own.get("__name__") == name
    }


def pydantic_models(base: Any = None) -> Iterator[Any]:
    base = base or getattr(sys.modules.get("pydantic.main"), "BaseModel", None)
    for model in base.__subclasses__() if base else ():
        yield model
        yield from pydantic_models(model)


def _models_built_on_first_use() -> set[tuple[str, str]]:
    """Providers' clients have thousands of Pydantic models, and build the validators that they need."""
    return {
        (model.__module__, model.__qualname__)
        for model in pydantic_models()
        if vars(model).get("__pydantic_complete__") and vars(model).get("model_config", {}).get("defer_build")
    }


class Lessons:
    """Made in the template, so it knows what that has."""

    def __init__(self) -> None:
        # Whether to look for models even if no module is new.
        self.scouting = False
        self._modules = set(sys.modules)
        self._count = len(sys.modules)
        self._conditions = dict(os.environb), list(sys.path)
        self._models = _models_built_on_first_use()

    def take(self, run_has_ended: bool) -> wire.Lesson | None:
        """What is new since the last call. It costs next to nothing if nothing is."""
        if len(sys.modules) == self._count and not (self.scouting and run_has_ended):
            return None
        self.scouting = not run_has_ended
        # A run may set a variable for a library to read at import, which the template would not.
        same_conditions = self._conditions == (dict(os.environb), sys.path)
        files = files_of_modules(besides=self._modules) if same_conditions else {}
        self._modules, self._count = set(sys.modules), len(sys.modules)
        models = _models_built_on_first_use() - self._models
        self._models |= models
        # A run may have written any other module itself, and importing that would run it for everyone.
        return wire.Lesson([name for name, file in files.items() if is_library(file)], sorted(models))
