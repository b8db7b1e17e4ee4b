"""An agent that lets its input into everything that could log or trace it. The first word picks how."""

import asyncio
import gc
import json
import logging
import os
import signal
import threading
import time
import warnings

from opentelemetry import trace

log = logging.getLogger("shop")
tracer = trace.get_tracer("shop")


def look_up(text):
    raise LookupError(f"No product matches {text!r} in the catalogue")


async def forgotten(text):
    look_up(text)


async def agent(run):
    how, _, text = run.input.text.partition(" ")
    if how == "raise":
        with tracer.start_as_current_span("look up"):
            try:
                int(text)
            except ValueError:
                look_up(text)
    elif how == "log":
        log.warning("Asked for %s", text, extra={"items": 3, "level": "forged"})
        await asyncio.get_running_loop().run_in_executor(None, log.warning, "In a thread")
    elif how == "library":
        # A real library's message, which quotes its argument.
        from opentelemetry.trace.span import TraceState

        TraceState().add(text.upper(), text)
    elif how == "scatter":
        warnings.warn(f"The field {text} is unknown", stacklevel=1)
        thread = threading.Thread(target=look_up, args=(text,))
        thread.start()
        thread.join()
        await asyncio.wait([asyncio.create_task(forgotten(text))])
        gc.collect()
        log.warning("Mismatched %d", text)
    elif how == "block":
        run.say("blocking")
        await asyncio.sleep(0)
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        time.sleep(600)
    elif how == "fork":
        if not (child := os.fork()):
            os._exit(0)
        run.say(json.dumps([os.getpid(), os.waitpid(child, 0)[1]]))
    elif how == "hang":
        run.say("hanging")
        await asyncio.Event().wait()
    else:
        with tracer.start_as_current_span("answer"):
            await asyncio.sleep(0)
            run.add_usage(3, 5)
            run.say(json.dumps(f"{trace.get_current_span().get_span_context().trace_id:032x}"))
