"""Changes to a framework's own code, each checked against the installed version before it is made."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from pkgutil import resolve_name
from typing import Any

from runcontrol_server.agent import AgentError


@dataclass(frozen=True)
class Patcher:
    """Use it while an agent is being loaded, where a patch that does not fit stops the server."""

    # The name of the framework's package in the registry, and a version that the patches are known to fit.
    distribution: str
    known_version: str

    def require(self, target: str, parameters: str | None = None) -> Any:
        """Gives what `target`, a "module:Class.attribute", names.

        A function must have the `parameters`, such as "self, request", in that order, and need no other.
        """
        try:
            found = resolve_name(target)
        except (ImportError, AttributeError):
            raise self.misfit(f"it has no {target}") from None
        if parameters is not None and not _takes(found, parameters.replace(",", " ").split()):
            raise self.misfit(f"{target} no longer takes ({parameters})")
        return found

    def replace(self, target: str, parameters: str, wrap: Callable[[Any], Any]) -> None:
        """Puts `wrap(original)` in the place of the function `target`."""
        original = self.require(target, parameters)
        module, _, path = target.partition(":")
        holder, _, name = path.rpartition(".")
        setattr(resolve_name(f"{module}:{holder}"), name, functools.wraps(original)(wrap(original)))

    def misfit(self, problem: str) -> AgentError:
        return AgentError(
            f"RunControl cannot host {self.distribution} {version(self.distribution)}, since {problem}. "
            f"Install a version that it can: pip install '{self.distribution}=={self.known_version}'"
        )


def _takes(function: Any, names: list[str]) -> bool:
    """Arguments may be passed by position, so a new parameter must be optional and displace none."""
    if not callable(function):
        return False
    kept: list[str] = []
    for parameter in inspect.signature(function).parameters.values():
        variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        optional = variadic or parameter.default is not parameter.empty
        displaces = parameter.kind <= parameter.POSITIONAL_OR_KEYWORD and len(kept) < len(names)
        if parameter.name in names or displaces or not optional:
            kept.append(parameter.name)
    return kept == names
