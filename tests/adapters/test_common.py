"""The helpers that all adapters share, where they need no server."""

import os
import random
import sys
from dataclasses import dataclass
from types import ModuleType

import pytest
from pydantic import BaseModel

from runcontrol_server.adapters.common.patches import Patcher
from runcontrol_server.adapters.common.text import prompt_texts
from runcontrol_server.agent import AgentError, File, clone, encodable
from runcontrol_server.agent.provider_errors import recognise

PATCHER = Patcher("msgspec", "1.2.3")


def toy(monkeypatch, parameters):
    module = ModuleType("toy")
    exec(f"class Tool:\n    def run({parameters}): return request", vars(module))
    monkeypatch.setitem(sys.modules, "toy", module)
    return module


@pytest.mark.parametrize("parameters", ["self, request", "self, request, new=1, *, newer=2, **rest"])
def test_a_patch_that_fits_wraps_the_function(monkeypatch, parameters):
    module = toy(monkeypatch, parameters)
    PATCHER.replace("toy:Tool.run", "self, request", lambda run: lambda self, request: run(self, request) + 1)
    assert module.Tool().run(1) == 2


@pytest.mark.parametrize(
    ("target", "parameters"),
    [
        ("toy:Tool.gone", "self, request"),
        ("toy.gone:Tool.run", "self, request"),
        ("toy:Tool.run", "self, renamed"),
        ("toy:Tool.run", "self, request, needed"),
        ("toy:Tool.run", "self, first=1, request=2"),
    ],
)
def test_a_patch_that_does_not_fit_names_the_framework_and_what_to_install(monkeypatch, target, parameters):
    toy(monkeypatch, parameters)
    with pytest.raises(AgentError, match=r"host msgspec \d.*toy.*pip install 'msgspec==1.2.3'"):
        PATCHER.replace(target, "self, request", lambda run: run)


class Report(BaseModel):
    names: list[str]


@dataclass
class Folder:
    report: Report


def test_text_is_made_encodable_at_any_depth_in_a_copy():
    name = os.fsdecode(b"report-\xe9.txt")
    value = {name: (Folder(Report.model_construct(names=[name, "\ud83d" + "\ude00"])),)}
    assert encodable(value) == {"report-?.txt": (Folder(Report(names=["report-?.txt", "😀"])),)}
    assert value[name][0].report.names[0] == name
    sound = ["é"]
    sound.append(sound)
    assert encodable(sound) is sound


def test_blank_text_is_kept_out_of_a_prompt():
    assert prompt_texts(["\n\n", "", None, " a ", "\ud83d"]) == [" a ", "?"]


def test_a_clone_shares_nothing_that_can_change():
    original = {"folders": [Folder(Report(names=["a"]))]}
    clone(original)["folders"][0].report.names.append("b")
    assert original == {"folders": [Folder(Report(names=["a"]))]}


WESTERN = [
    "José",
    "Köln",
    "café",
    "£5",
    "€9",
    "naïve",
    "“a”",
    "Ærø",
    "São",
    "½",
    "°C",
    "µm",
    "ß",
    "é",
    "id",
    "12",
    "+AGE-",
    "charset=latin-1",
]
WORLD = [*WESTERN, "日本語", "Привет", "😀", "✓", "╔═╗", "≤", "\x1b[0m"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_short_and_long_text_files_are_read_exactly(encoding):
    choose, words = random.Random(1), WESTERN if encoding == "cp1252" else WORLD
    for length in [0, *[1, 2, 3, 8] * 40, 2000]:
        text = choose.choice(", \n").join(choose.choices(words, k=length))
        assert File("a", "application/json", text.encode(encoding), None).as_text() == f"a:\n{text}"


def test_any_bytes_can_be_read_as_text():
    choose = random.Random(1)
    for start in [b"", b"\xff\xfe", b"\xef\xbb\xbf"] * 20:
        assert File("a", "text/plain", start + choose.randbytes(9), None).as_text().encode()


def test_a_providers_error_is_found_through_causes_and_groups_but_not_contexts(monkeypatch):
    # Otherwise LiteLLM downloads its prices when it is imported.
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")
    import httpx
    import litellm.exceptions

    response = httpx.Response(429, request=httpx.Request("POST", "http://127.0.0.1"))
    limit = litellm.exceptions.RateLimitError("slow down", "groq", "m", response=response)
    wrapper, fault = RuntimeError(), KeyError()
    wrapper.__cause__ = fault.__context__ = limit
    assert recognise(ExceptionGroup("", [ValueError(), wrapper])).reason == "RATE_LIMITED"
    assert recognise(fault) is None


def test_only_bedrocks_errors_among_those_of_aws_are_a_providers():
    from botocore.exceptions import ClientError

    response = {"Error": {"Code": "ThrottlingException"}, "ResponseMetadata": {"HTTPStatusCode": 429}}
    assert recognise(ClientError(response, "ConverseStream")).reason == "RATE_LIMITED"
    assert recognise(ClientError(response, "GetObject")) is None
