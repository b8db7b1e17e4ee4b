"""The figures of docs/ledger.md: `python -m tests.ledger.measure [--postgres] memory MIB | blobs | turns`."""

import signal
import subprocess
import sys
import time
import timeit
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

import click

from runcontrol_server.testing import Server
from tests.cgroup import memory_limit
from tests.harness import Api, Postgres, eventually
from tests.ledger.test_parts import BULKY, MIB, peak, read_elsewhere


@click.group()
@click.option("--postgres", is_flag=True)
@click.pass_context
def main(context, postgres):
    context.obj = context.with_resource(closing(Postgres())).new_database() if postgres else ""


def ledger_command(server, *arguments, under=()):
    command = [*under, sys.executable, "-m", "runcontrol", "ledger", *arguments, "--db", server.db]
    subprocess.run(command, check=True)


@main.command()
@click.argument("size", type=int)
@click.pass_obj
def memory(db, size):
    """The server's peak in each case, around a run that says SIZE MiB."""

    def report(case):
        print(f"{case}: {peak(server) // MIB} MiB", flush=True)
        Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")

    # The limit is for the workers too, and an agent is given its whole history.
    with memory_limit(1024 + 2 * size) as group, group.entered(), Server(BULKY, db=db) as server:
        api = Api(server.address)
        report("idle")
        stream = api.start("s", f"say {size} hang", on_disconnect="ON_DISCONNECT_CONTINUE")
        next(
            response for response in stream.call if response.events and response.events[-1].HasField("custom")
        )
        report("the run")
        for newest_first in False, True:
            api.ListMessages(session_id="s", newest_first=newest_first)
        report("ListMessages during it")
        server.stop(signal.SIGKILL)
        server.address = "127.0.0.1:0"
        server.start()
        api = Api(server.address)
        eventually(lambda: not api.session("s").active_run_id, 600)
        report("recovery")
        assert int(api.run("s", "count").text) > size * MIB
        report("the next turn")
        api.ForkSession(session_id="s")
        report("a fork")
        for text in "blob 128", "record 128":
            api.run("b", text)
        assert read_elsewhere(api, "b", "sizes") == {"records": [128 * MIB], "said": 0, "blob": 128 * MIB}
        report("a blob and a record of 128 MiB, both ways")
        ledger_command(server, "verify", under=["/usr/bin/time", "-f", "verify: %M KiB"])
        assert not group.kills_by_the_kernel


def beside_cancels(server, case, work):
    """Reports the slowest Cancel of another session's run while `work` goes on."""
    api, seconds = Api(server.address), []
    with ThreadPoolExecutor(1) as pool:
        began, working = time.monotonic(), pool.submit(work)
        while not working.done():
            api.start("other", "say 0 hang").until("custom")
            asked = time.monotonic()
            api.Cancel(session_id="other")
            seconds.append(time.monotonic() - asked)
        working.result()
    print(f"{case}: {time.monotonic() - began:.2f} s; slowest of {len(seconds)} Cancels {max(seconds):.3f} s")


def delete(server, api, session):
    api.DeleteSession(session_id=session)
    # It finds no session that old, and waits for the erasure.
    ledger_command(server, "prune", "--older-than", "1w")


@main.command()
@click.pass_obj
def blobs(db):
    """A session with 400 MiB of artifacts."""
    with Server(BULKY, db=db) as server:
        api = Api(server.address)
        api.run("s", "artifacts 4 100")
        beside_cancels(server, "nothing", partial(time.sleep, 3))
        beside_cancels(server, "fork", partial(api.ForkSession, session_id="s", new_session_id="fork"))
        api.DeleteSession(session_id="fork")
        beside_cancels(server, "delete", partial(delete, server, api, "s"))


@main.command()
@click.pass_obj
def turns(db):
    """Sessions of 300 and 3,000 turns, each with a tool call, a record and a write."""

    def watch(session):
        last, watcher = api.session(session).last_sequence, api.watch(session)
        watcher.until(lambda event: event.sequence == last)
        watcher.call.cancel()

    def rewind(session):
        api.Rewind(session_id=session, before_run_id="1")
        api.Rewind(session_id=session, to_run_id=session)

    def fork(session):
        api.ForkSession(session_id=session)

    with Server(BULKY, db=db) as server:
        api = Api(server.address)
        for number in range(1, 3001):
            api.run("3000", "turn", run_id=str(number))
        api.ForkSession(session_id="3000", at_run_id="300", new_session_id="300")
        for work in api.messages, watch, fork, rewind:
            best = [min(timeit.repeat(partial(work, name), number=1, repeat=3)) for name in ("300", "3000")]
            print(f"{work.__name__}: {best[0]:.3f} s and {best[1]:.3f} s", flush=True)
        for work in rewind, fork, partial(delete, server, api):
            beside_cancels(server, getattr(work, "__name__", "delete"), partial(work, "3000"))


if __name__ == "__main__":
    main()
