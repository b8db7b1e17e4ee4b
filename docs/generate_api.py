"""Prints docs/api.md from the protos' descriptor set, which it reads from standard input: `make docs`."""

import re
import sys
from collections import defaultdict

from google.protobuf.descriptor_pb2 import FieldDescriptorProto as Field
from google.protobuf.descriptor_pb2 import FileDescriptorSet

from runcontrol_server.contract.errors import CODES

REFUSALS = re.compile(r"\b([A-Z_]+): ([A-Z_]+(?:,\s+[A-Z_]+)*)")


def comments_of(file):
    """By the path of field numbers that leads to each element of the file's descriptor."""
    found = {tuple(location.path): location.leading_comments for location in file.source_code_info.location}
    return lambda *path: re.sub(r"^ ", "", found.get(path, ""), flags=re.M).strip().replace("*", r"\*")


def link(type_name):
    name = type_name.rpartition(".")[2]
    return f"[{name}](#{name.lower()})" if type_name.startswith(".runcontrol.") else name


def type_of(field, message):
    entry = next(
        (nested for nested in message.nested_type if field.type_name.endswith(f".{nested.name}")), None
    )
    if entry:
        return f"map of {type_of(entry.field[0], entry)} to {type_of(entry.field[1], entry)}"
    name = link(field.type_name) or Field.Type.Name(field.type).removeprefix("TYPE_").lower()
    if field.HasField("oneof_index"):
        group = message.oneof_decl[field.oneof_index].name
        return f"optional {name}" if field.proto3_optional else f"{name}, one of `{group}`"
    return f"repeated {name}" if field.label == Field.LABEL_REPEATED else name


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(
        "| " + " | ".join(" ".join(cell.split()).replace("<", "&lt;") for cell in line) + " |"
        for line in lines
    )


def calls(file, comment):
    (service,) = file.service
    yield comment(6, 0)
    yield "## Calls"
    raised_by = defaultdict(list)
    for index, method in enumerate(service.method):
        gives = "a stream of " if method.server_streaming else ""
        takes = "a stream of " if method.client_streaming else ""
        yield f"### {method.name}"
        yield f"Takes {takes}{link(method.input_type)} and gives {gives}{link(method.output_type)}."
        yield comment(6, 0, 2, index)
        for code, reasons in REFUSALS.findall(comment(6, 0, 2, index)):
            for reason in re.split(r",\s+", reasons):
                assert CODES[reason] == code, f"{method.name} and the server disagree on {reason}"
                raised_by[reason].append(method.name)
    yield "## Errors"
    yield (
        'The domain of each `ErrorInfo` is "runcontrol". INVALID_FIELD has the field in its `field`\n'
        "metadata and in a `BadRequest`. RESOURCE_EXHAUSTED comes with a `RetryInfo`. After\n"
        "UNAVAILABLE or INTERNAL a change may or may not have been stored: repeat the request with the\n"
        "same ids."
    )
    general = {"INVALID_FIELD": []}
    rows = [
        [reason, code, ", ".join(general.get(reason, raised_by[reason])) or "Any call"]
        for reason, code in CODES.items()
    ]
    yield table(["Reason", "Status", "From"], rows)


def types(file, comment):
    for index, message in enumerate(file.message_type):
        rows = [
            [f"`{field.name}`", type_of(field, message), comment(4, index, 2, n)]
            for n, field in enumerate(message.field)
        ]
        yield from (f"### {message.name}", comment(4, index))
        yield table(["Field", "Type", "Meaning"], rows) if rows else "It has no fields."
    for index, enum in enumerate(file.enum_type):
        rows = [[f"`{value.name}`", comment(5, index, 2, n)] for n, value in enumerate(enum.value)]
        yield from (f"### {enum.name}", comment(5, index), table(["Value", "Meaning"], rows))


files = {file.name: file for file in FileDescriptorSet.FromString(sys.stdin.buffer.read()).file}
control, live, ledger = (files[f"runcontrol/v1/{name}.proto"] for name in ("run_control", "live", "ledger"))
parts = [
    "# API reference",
    "`make docs` generates this page from [protos/](../protos/runcontrol/v1)."
    " The service is `runcontrol.v1.RunControl`.",
    *calls(control, comments_of(control)),
    "## Requests and responses",
    *types(control, comments_of(control)),
    *types(live, comments_of(live)),
    "## The ledger's types",
    *types(ledger, comments_of(ledger)),
]
print("\n\n".join(filter(None, parts)))
