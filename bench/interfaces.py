"""Every interface that users call, on small and on large inputs."""

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from uuid import uuid4

import httpx

import runcontrol
from bench.measure import median_ms, print_table
from bench.servers import PLAIN, default_server
from tests.harness import Api, new_id

MIB = 1 << 20


def _median_ms(action, times=50, prepare=lambda: None):
    """`action` is given what `prepare` made, which is not timed."""
    samples = []
    for _ in range(times):
        prepared, began = prepare(), time.perf_counter()
        action(prepared)
        samples.append((time.perf_counter() - began) * 1000)
    return statistics.median(samples)


def _session_of(api, turns):
    session = new_id()
    for _ in range(turns):
        run_id = api.run(session, "37").run_id
    return session, run_id


async def rpcs():
    with default_server(PLAIN) as server:
        api, columns = Api(server.address), []
        for turns in 7, 700:
            session, last = _session_of(api, turns)
            of = {"session_id": session}
            calls = {
                "StartRun, 37 tokens": lambda _, of=of: api.run(of["session_id"], "37"),
                "ExecuteRun": lambda _, of=of: api.ExecuteRun(start={**of, "input": {"text": "37"}}),
                "Watch, one run": lambda _, of=of, last=last: api.watch(of["session_id"], last).finish(),
                "Cancel, nothing active": lambda _, of=of: api.Cancel(**of, request_id=new_id()),
                "ReleaseQueue": lambda _, of=of: api.ReleaseQueue(**of),
                "GetRun": lambda _, of=of, last=last: api.GetRun(**of, run_id=last),
                "CreateSession": lambda _: api.CreateSession(state_json='{"plan": "free"}'),
                "ListAgents": lambda _: api.ListAgents(),
            }
            first = api.messages(session)[0].run_id

            def undo_all(_, of=of, first=first):
                api.Rewind(**of, to_run_id=api.Rewind(**of, before_run_id=first).rewound.previous_head_run_id)

            def fork(_=None, of=of):
                return api.ForkSession(**of).session.session_id

            columns.append(
                {
                    "Rewind all, and restore": _median_ms(undo_all, 9),
                    "ForkSession": _median_ms(fork, 9),
                    "DeleteSession": _median_ms(lambda id: api.DeleteSession(session_id=id), 9, fork),
                    **{name: _median_ms(call) for name, call in calls.items()},
                }
            )
    print_table(
        "Other RPCs",
        ["Median ms", "7 turns", "700 turns"],
        [[name, *(column[name] for column in columns)] for name in columns[0]],
    )


def _replay(api, stream):
    """It counts the events without making an object of each, which would be the client's cost."""
    responses = api.Watch(session_id=stream.session_id, run_id=stream.run_id)
    assert sum(len(response.events) for response in responses) == len(stream.events)


async def large():
    with default_server(PLAIN) as server:
        api, columns = Api(server.address), []
        for size in 3, 30:
            files = [{"name": "file", "data": os.urandom(size * MIB)}]
            sent = api.run(new_id(), "1", files=files)
            blob = sent.session_id, sent.of("run_accepted")[0].files[0].blob_id
            streamed = api.run(new_id(), str(size * 10_000 // 3))
            calls = {
                "A run with a file": lambda _, files=files: api.run(new_id(), "1", files=files),
                "ReadBlob": lambda _, blob=blob: api.blob(*blob),
                "A run with a tool result": lambda _, size=size: api.run(new_id(), f"tool {size * MIB}"),
                "Streaming a run": lambda _, size=size: api.run(new_id(), str(size * 10_000 // 3)),
                "Replaying it": lambda _, streamed=streamed: _replay(api, streamed),
            }
            columns.append({name: _median_ms(call, 5) for name, call in calls.items()})
    header = ["Median ms", "3 MiB, or 10,000 events", "30 MiB, or 100,000 events"]
    print_table(
        "Large inputs", header, [[name, *(column[name] for column in columns)] for name in columns[0]]
    )


async def front_ends():
    with default_server(PLAIN, "--http", "127.0.0.1:0") as server, httpx.Client(base_url=server.http) as http:
        api, client, aio = (
            Api(server.address),
            runcontrol.Client(server.address),
            runcontrol.AsyncClient(server.address),
        )
        program, variables = (
            Path(sys.executable).with_name("runcontrol"),
            {**os.environ, "RUNCONTROL_ADDRESS": server.address},
        )

        def command(*words):
            return subprocess.run(
                [program, *words], env=variables, check=True, capture_output=True, text=True
            ).stdout

        def connect(text):
            return http.post(
                "/runcontrol.v1.RunControl/ExecuteRun", json={"start": {"input": {"text": text}}}
            ).json()["messages"][0]["text"]

        def ag_ui(text):
            messages = [{"id": uuid4().hex, "role": "user", "content": text}]
            body = {
                "threadId": new_id(),
                "runId": new_id(),
                "messages": messages,
                "tools": [],
                "context": [],
                "state": {},
                "forwardedProps": {},
            }
            events = [
                json.loads(line[5:])
                for line in http.post("/agui/streamer", json=body).iter_lines()
                if line.startswith("data:")
            ]
            return "".join(event["delta"] for event in events if event["type"] == "TEXT_MESSAGE_CONTENT")

        def checked(turn, tokens):
            assert turn(str(tokens)).split() == ["tok"] * tokens

        turns = {
            "Generated stub": lambda text: api.run(new_id(), text).text,
            "Client": lambda text: client.run(text, streaming="tokens").text,
            "Connect, JSON": connect,
            "AG-UI": ag_ui,
            "runcontrol run": lambda text: command("run", text),
        }
        sizes = 37, 7000
        rows = [
            [name, *(_median_ms(lambda _, turn=turn, size=size: checked(turn, size), 15) for size in sizes)]
            for name, turn in turns.items()
        ]
        rows.insert(
            2,
            [
                "AsyncClient",
                *[
                    await median_ms(lambda size=size: aio.run(str(size), streaming="tokens"), 15)
                    for size in sizes
                ],
            ],
        )
        print_table("One turn through each interface", ["Median ms", "37 tokens", "7,000 tokens"], rows)
        session, _ = _session_of(api, 70)
        commands = [
            ["agents"],
            ["sessions"],
            ["runs", session],
            ["messages", session],
            ["cancel", session],
            ["rewind", session, "--last", "1"],
        ]
        rows = [[words[0], _median_ms(lambda _, words=words: command(*words), 9)] for words in commands]
        print_table("Commands, on a session of 70 turns (target: 300)", ["Command", "Median ms"], rows)


CASES = [rpcs, large, front_ends]
