"""The private parts of ADK that the adapter relies on. The tests beside it show how they behave."""

import inspect

import pytest
from google.adk.auth._auth_resume import oauth_credential_key
from google.adk.events import Event, _abort_events
from google.adk.flows.llm_flows.tools import _caller
from google.adk.tools import FunctionTool
from google.adk.utils._schema_utils import validate_schema


def parameters(function):
    return " ".join(inspect.signature(function).parameters)


def test_a_prepared_call_has_its_tool_arguments_and_context():
    assert {"tool", "function_args", "tool_context"} <= set(parameters(_caller._PreparedFunctionCall).split())


def test_adk_knows_the_adapters_closing_events_as_aborts():
    assert _abort_events.is_abort_event(Event(error_code="INVOCATION_ABORTED"))


def test_the_pkce_verifiers_state_key_has_the_prefix_that_is_let_through():
    assert oauth_credential_key("a") == "adk_oauth_credential:a"


def test_a_tool_declares_its_parameters_as_json_schema():
    def double(number: int) -> int:
        return 2 * number

    assert FunctionTool(double)._get_declaration().parameters_json_schema["required"] == ["number"]


def test_a_reply_that_does_not_fit_the_output_schema_is_a_value_error():
    assert validate_schema(list[int], "[1]") == [1]
    with pytest.raises(ValueError):
        validate_schema(list[int], "no")
