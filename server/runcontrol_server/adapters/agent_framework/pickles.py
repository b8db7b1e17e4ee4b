"""Stores a workflow's values as JSON and pickles, and unpickles only the workflow's own types.

A pickle can name any function to be called, so whoever could write to a ledger could otherwise run code.
"""

import base64
import importlib.util
import pickle
import site
import sys
import sysconfig
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, get_args, get_origin, get_type_hints
from zoneinfo import ZoneInfo

from agent_framework._workflows import _checkpoint_encoding as encoding

from runcontrol_server.agent import AgentError

# The framework allows its own types and the built-in values. These are values of the same kind.
_VALUES = {
    "fractions:Fraction",
    "ipaddress:IPv4Address",
    "ipaddress:IPv6Address",
    "pathlib:PosixPath",
    "pathlib:PurePosixPath",
    "pathlib._local:PosixPath",
    "pathlib._local:PurePosixPath",
    "pydantic_core._pydantic_core:TzInfo",
    "types:SimpleNamespace",
    "zoneinfo:ZoneInfo",
}
# A request holds the type of its response, such as `list[str] | None`, which is pickled with these.
_TYPING = {
    "_functools:reduce",
    "_operator:getitem",
    "_operator:or_",
    "collections.abc:Mapping",
    "collections.abc:Sequence",
    "types:GenericAlias",
    *(f"typing:{name}" for name in ("Any", "Dict", "List", "Literal", "Optional", "Sequence", "Union")),
}
_LIBRARIES = [
    Path(folder).resolve()
    for folder in (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
]
# These may be installed from a checkout, and are no more the workflow's for that.
_SERVER = {"runcontrol", "runcontrol_server"}


class Pickles:
    def __init__(self, code: Iterable[Any], declared: Iterable[Any]) -> None:
        """`code` has the workflow's classes and functions, and `declared` the types in their signatures."""
        packages = {_package(part.__module__) for part in code}
        self._packages = {name for name in packages if not name.startswith("agent_framework")}
        self._packages -= sys.stdlib_module_names
        self._declared = {f"{kind.__module__}:{kind.__qualname__}" for kind in _named_by(declared)}

    def encode(self, value: Any, known: set[str]) -> Any:
        """Refuses what `decode` would, so that a session is never left with a record that it cannot load."""
        encoded = _encoded(value)
        self._decode(encoded, known, skips_known=True)
        return encoded

    def try_encode(self, value: Any) -> Any:
        """None for what cannot be stored. Pickling runs a value's own code, which can raise anything."""
        try:
            return self.encode(value, set())
        except Exception:
            return None

    def decode(self, encoded: Any, known: set[str]) -> Any:
        """`known` collects the pickles that have loaded."""
        return self._decode(encoded, known, skips_known=False)

    def _decode(self, value: Any, known: set[str], skips_known: bool) -> Any:
        if isinstance(value, list):
            return [self._decode(item, known, skips_known) for item in value]
        if not isinstance(value, dict):
            return value
        if "__pickled__" not in value:
            return {key: self._decode(item, known, skips_known) for key, item in value.items()}
        text = value["__pickled__"]
        if skips_known and text in known:
            return None
        loaded = _Unpickler(base64.b64decode(text), self).load()
        known.add(text)
        return loaded

    def allowed(self) -> set[str]:
        return _VALUES | self._declared | encoding._REGISTERED_CHECKPOINT_TYPE_KEYS

    def is_own(self, module: str) -> bool:
        """Whether the module is in a package of the workflow's, or in no installed library."""
        package = _package(module)
        if package in self._packages or package in _SERVER:
            return package not in _SERVER
        loaded = sys.modules.get(package)
        spec = getattr(loaded, "__spec__", None) if loaded else importlib.util.find_spec(package)
        places = spec and (spec.submodule_search_locations or (spec.has_location and [spec.origin]))
        return bool(places) and not any(
            Path(place).resolve().is_relative_to(library) for place in places or () for library in _LIBRARIES
        )


def _encoded(value: Any) -> Any:
    """The framework would store a key that is a number as text, and a `StrEnum` as its value."""
    if value is None or type(value) in (str, int, float, bool):
        return value
    if type(value) is list:
        return list(map(_encoded, value))
    if type(value) is dict and all(
        type(key) is str and key not in encoding._RESERVED_DICT_KEYS for key in value
    ):
        return {key: _encoded(item) for key, item in value.items()}
    return encoding._encode_pickle(value)


class _Unpickler(encoding._RestrictedUnpickler):
    def __init__(self, data: bytes, pickles: Pickles) -> None:
        super().__init__(data, frozenset(pickles.allowed()))
        self._pickles = pickles

    def find_class(self, module: str, name: str) -> Any:
        key = f"{module}:{name}"
        if key in _TYPING:
            return resolve_name(key)
        if self._pickles.is_own(module):
            self._allowed_types |= {key}
        try:
            found = super().find_class(module, name)
        except (ImportError, AttributeError):
            raise AgentError(f"The workflow's checkpoint has a {key}, which no longer exists") from None
        except pickle.UnpicklingError:
            found = None
        # A module also has the names that it imported, and those are not its own.
        if found is None or (isinstance(found, type) and f"{found.__module__}:{found.__qualname__}" != key):
            raise AgentError(
                f"The workflow's checkpoint has a {key}, which is not one of the workflow's own types. "
                "If it is a class that is safe to unpickle, pass it to register_checkpoint_type"
            )
        return found

    def _restricted_getattr(self, obj: Any, name: str) -> Any:
        # A time zone is pickled as a call of this method, which only looks the zone up.
        if obj is ZoneInfo and name == "_unpickle":
            return getattr(obj, name)
        return super()._restricted_getattr(obj, name)


def _package(module: str) -> str:
    return module.partition(".")[0]


def _named_by(annotations: Iterable[Any]) -> set[type]:
    """The classes in the annotations, and in those of their fields, but for the standard library's."""
    kinds: set[type] = set()
    found = list(annotations)
    for annotation in found:
        found += get_args(annotation)
        kind = get_origin(annotation) or annotation
        if (
            not isinstance(kind, type)
            or kind in kinds
            or _package(kind.__module__) in sys.stdlib_module_names
        ):
            continue
        kinds.add(kind)
        with suppress(NameError, TypeError):
            found += get_type_hints(kind).values()
    return kinds
