"""A folder with a `langgraph.json`."""

import pytest

from runcontrol_server.adapters.langgraph import load
from runcontrol_server.agent import AgentError


@pytest.mark.parametrize("graph", ["compiled", "builder", "factory", "managed", "with_runtime"])
def test_a_project_gives_its_graphs_and_factories_its_env(talk_to, graph):
    talk, settings = talk_to(graph), '{"name": "with", "kind": "runtime"}'
    texts = [talk.run("hi", user_id="factory", settings_json=settings).text for _ in range(2)]
    assert texts == [f"hello {graph} 1", f"hello {graph} 3"]


@pytest.mark.parametrize(
    ("config", "problem"),
    [
        ("{", "is not JSON"),
        ("[]", 'has no "graphs"'),
        ('{"graphs": {"a": "a.py"}}', "file.py:attribute"),
        ('{"graphs": {"a": "math:pi"}}', "neither a graph nor"),
        ('{"graphs": {"a": "math:pow"}}', "neither a graph nor"),
        ('{"graphs": {"a": "a.py:graph"}, "auth": {"path": "auth.py:auth"}}', '"auth".*--auth-file'),
    ],
)
def test_a_faulty_project_is_refused_with_the_cause(tmp_path, config, problem):
    (tmp_path / "langgraph.json").write_text(config)
    with pytest.raises(AgentError, match=problem):
        load(tmp_path, {})


def test_every_broken_graph_is_reported(tmp_path):
    (tmp_path / "langgraph.json").write_text('{"graphs": {"a": "a.py", "b": "math:pi"}}')
    with pytest.raises(ExceptionGroup) as raised:
        load(tmp_path, {})
    assert [str(error)[:13] for error in raised.value.exceptions] == ["the graph 'a'", "the graph 'b'"]
