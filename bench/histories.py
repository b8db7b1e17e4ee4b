"""What it takes to create a session with earlier messages, and how long another caller waits meanwhile."""

import time
from concurrent.futures import ThreadPoolExecutor

from bench.measure import cpu_seconds, print_table
from bench.servers import default_server
from runcontrol import Client, assistant_message, tool_message, user_message
from tests.harness import ROOT


def _turn(number):
    call_id, text = f"call_{number}", "word " * 100
    calling = assistant_message("", [(call_id, "look", {"query": number})])
    return user_message(text), calling, tool_message(call_id, text), assistant_message(text)


def _measure(server, client, count):
    messages = [message for number in range(count // 4) for message in _turn(number)]
    cpu, began, waits = cpu_seconds(server.process.pid), time.perf_counter(), []
    with ThreadPoolExecutor() as pool:
        creating = pool.submit(client.create_session, messages=messages)
        while not waits or not creating.done():
            asked = time.perf_counter()
            client.create_session()
            waits.append(time.perf_counter() - asked)
            time.sleep(0.01)
    took, cpu = time.perf_counter() - began, cpu_seconds(server.process.pid) - cpu
    began = time.perf_counter()
    assert client.run("hi", session_id=creating.result().session_id).text == str(count)
    return f"{count:,}", took * 1000, cpu * 1000, max(waits) * 1000, (time.perf_counter() - began) * 1000


async def histories():
    with (
        default_server(f"{ROOT}/tests/history/agents.py:counter") as server,
        Client(server.address) as client,
    ):
        client.run("hi")
        rows = [_measure(server, client, count) for count in (200, 2000, 20_000)]
    header = "Messages", "CreateSession, ms", "Its CPU, ms", "Another's longest write, ms", "First turn, ms"
    print_table("Earlier messages", header, rows)
