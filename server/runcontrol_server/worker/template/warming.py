"""Does once, in the template, what earlier workers had to do for themselves."""

import asyncio
import importlib
import importlib.util
import os
import signal
import sys
from contextlib import suppress
from operator import attrgetter

from runcontrol_server.system import garbage
from runcontrol_server.worker import lessons, wire
from runcontrol_server.worker.template import hazards

_MOST_TRIALS = 20
_LONGEST_IMPORT_SECONDS = 60


def learn(lesson: wire.Lesson, loop: asyncio.AbstractEventLoop) -> None:
    import_what_is_safe(lesson.modules, loop)
    for module, name in lesson.models:
        with suppress(Exception):
            attrgetter(name)(sys.modules[module]).model_rebuild()
    if any(module.startswith("openai.types.responses.") for module, _ in lesson.models):
        with suppress(Exception):
            _build_validator_of_openai_events()


def _build_validator_of_openai_events() -> None:
    """It is no model's own, and takes longer to build than all the rest of a first run."""
    events = sys.modules["openai.types.responses"].ResponseStreamEvent
    sys.modules["openai._models"].construct_type(
        type_=events, value={"type": "response.created", "response": {}}
    )


def settle() -> None:
    """Call it whenever the template has changed."""
    # Pydantic inspects each private attribute's factory once. For one such as `list`, that touches every
    # module, and so makes a worker copy several MiB.
    for model in lessons.pydantic_models():
        for attribute in vars(model).get("__private_attributes__", {}).values():
            getattr(attribute, "default_factory_takes_validated_data", None)
    garbage.settle()


def import_what_is_safe(modules: list[str], loop: asyncio.AbstractEventLoop) -> None:
    """An import cannot be taken back, so each is tried in a fork first."""
    for _ in range(_MOST_TRIALS):
        modules = [name for name in modules if name not in sys.modules]
        safe = _count_safe(modules, loop) if modules else 0
        for name in modules[:safe]:
            importlib.import_module(name)
        if safe == len(modules):
            return
        unsafe = _package_of(modules[safe])
        modules = [name for name in modules[safe:] if not f"{name}.".startswith(f"{unsafe}.")]


def _count_safe(modules: list[str], loop: asyncio.AbstractEventLoop) -> int:
    """How many of the modules can be imported, in this order, before one fails or is a hazard."""
    reader, writer = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            os.setpgid(0, 0)
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            before = hazards.find(loop)
            for name in modules:
                if name not in sys.modules:
                    signal.alarm(_LONGEST_IMPORT_SECONDS)
                    importlib.import_module(name)
                    if hazards.find(loop) - before:
                        break
                os.write(writer, b".")
        finally:
            os.killpg(0, signal.SIGKILL)
    os.close(writer)
    os.waitpid(pid, 0)
    with open(reader, "rb", buffering=0) as progress:
        os.set_blocking(reader, False)
        return len(progress.read(len(modules)) or b"")


def _package_of(module: str) -> str:
    """The outermost package with code of its own. One such as `google` is only a name that many share."""
    parts = module.split(".")
    with suppress(ImportError, ValueError):
        for length in range(1, len(parts)):
            spec = importlib.util.find_spec(name := ".".join(parts[:length]))
            if spec is None or spec.origin:
                return name
    return module
