"""What an agent's model is made of, and how it can be called."""

from collections.abc import Iterator

from pydantic_ai.models import Model
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.wrapper import WrapperModel


def models_in(model: object) -> Iterator[object]:
    """The model, and those that it wraps or falls back to."""
    yield model
    if isinstance(model, WrapperModel):
        yield from models_in(model.wrapped)
    elif isinstance(model, FallbackModel):
        for inner in model.models:
            yield from models_in(inner)


def can_stream(model: object) -> bool:
    return not any(
        getattr(type(inner), "request_stream", None) is Model.request_stream
        or (isinstance(inner, FunctionModel) and inner.stream_function is None)
        for inner in models_in(model)
    )


def can_only_stream(model: object) -> bool:
    return any(isinstance(inner, FunctionModel) and inner.function is None for inner in models_in(model))
