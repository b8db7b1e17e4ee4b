"""Plausible replies for an agent that no script covers."""

import json

from tests.providers.model import Call, Output, Result, Say

_OUTPUT_TOOLS = ("final_result", "set_model_response")
_WORDS = ["This ", "is ", "the ", "answer. "]
_FORMATS = {
    "date": "2026-01-02",
    "date-time": "2026-01-02T03:04:05Z",
    "time": "03:04:05",
    "duration": "PT1S",
    "email": "someone@example.com",
    "uri": "http://127.0.0.1/",
    "uuid": "00000000-0000-4000-8000-000000000000",
}


def improvise(request, chunks=4, calls=1):
    """Answers a user's message with a call of the first tool, and the result with the final answer."""
    tools = [name for name in request.must_call or request.tools if not name.startswith(_OUTPUT_TOOLS)]
    # ADK shows one agent what another did as a user's message. Two agents would hand over for ever.
    results = sum(isinstance(entry, Result) for entry in request.turn)
    has_acted = results >= calls or "] called tool `" in request.text
    if tools and not has_acted:
        return [Call(tools[0], example(request.tools[tools[0]]))]
    if request.schema is not None:
        return [Output(example(request.schema))]
    if name := _output_tool(request):
        return [Call(name, example(request.tools[name]))]
    return [Say(_WORDS[index % len(_WORDS)]) for index in range(chunks)]


def as_asked(output, request):
    """The `Say` or `Call` that gives an `Output` in the way that the request asks for."""
    name = _output_tool(request) if request.schema is None else None
    return Call(name, output.value) if name else Say(json.dumps(output.value))


def _output_tool(request):
    """Frameworks that name the tool after its type put it last, and demand a call."""
    named = [name for name in request.tools if name.startswith(_OUTPUT_TOOLS)]
    return next(iter(named or reversed(request.must_call)), None)


def example(schema, root=None, depth=0):
    """A value that fits a JSON schema, or Gemini's form of one. Patterns are not followed."""
    root = root or schema
    if not isinstance(schema, dict):
        return "example"
    if "$ref" in schema:
        target = root
        for key in schema["$ref"].split("/")[1:]:
            target = target[key]
        return example(target, root, depth)
    if "const" in schema or "enum" in schema:
        return schema["const"] if "const" in schema else schema["enum"][0]
    # A recursive schema ends only through a null or an empty list.
    deep = depth > 4
    if options := next((schema[key] for key in ("anyOf", "any_of", "oneOf", "allOf") if key in schema), None):
        return example(min(options, key=lambda option: (_type(option) == "null") != deep), root, depth)
    match _type(schema):
        case "object":
            properties = schema.get("properties", {})
            return {key: example(properties.get(key), root, depth + 1) for key in schema.get("required", [])}
        case "array" if "prefixItems" in schema:
            return [example(item, root, depth + 1) for item in schema["prefixItems"]]
        case "array":
            count = max(int(schema.get("minItems", 0)), 0 if deep else 1)
            return [example(schema.get("items"), root, depth + 1) for _ in range(count)]
        case "integer" | "number":
            low = schema.get("minimum", schema.get("exclusiveMinimum", 0) + 1)
            return min(max(low, 1), schema.get("maximum", schema.get("exclusiveMaximum", low + 2) - 1))
        case "boolean":
            return True
        case "null":
            return None
    text = _FORMATS.get(schema.get("format"), "example").ljust(int(schema.get("minLength", 0)), "x")
    return text[: int(schema.get("maxLength", len(text)))]


def _type(schema):
    kind = schema.get("type", "object")
    return (kind[0] if isinstance(kind, list) else kind).lower()
