"""One check for each promise. A check yields a sentence for each violation that it finds in a history.

The model of a session here is built from its events alone, and shares no code with the server.
"""

import json
from collections import Counter, defaultdict
from itertools import groupby, pairwise

from runcontrol.v1 import ledger_pb2 as pb
from tests.harness import kind

_LIVE = pb.RUN_STATUS_QUEUED, pb.RUN_STATUS_RUNNING, pb.RUN_STATUS_STOPPING
_REFUSALS = {"NOT_FOUND", "ABORTED", "FAILED_PRECONDITION", "RESOURCE_EXHAUSTED"}
# A fault is felt until the lease that it broke has passed on.
_AFTERMATH = 10
# Seconds by which the wall clock may stray from the monotonic one in a trial.
_CLOCK_ERROR = 0.005


class Model:
    def __init__(self, final):
        self.events = defaultdict(list)
        for run_id, event in final.ledger:
            self.events[run_id].append(event)
        self.previous = {run_id: started.previous_run_id for run_id, started in final.of("run_started")}
        self.ended = dict(final.of("run_ended"))

    def path(self, run_id):
        """The conversation that ends with this run."""
        return [*self.path(self.previous.get(run_id, "")), run_id] if run_id else []

    def of(self, runs, wanted):
        return [
            getattr(event, wanted)
            for run_id in runs
            for event in self.events[run_id]
            if kind(event) == wanted
        ]

    def prompt_after(self, runs, own=()):
        """`own` has the events of a run's earlier attempts, whose state and artifacts it keeps."""
        events = [*(event for run_id in runs for event in self.events[run_id]), *own]
        state = {}
        for change in (event.state_changed for event in events if kind(event) == "state_changed"):
            state |= json.loads(change.set_json)
            for key in change.removed_keys:
                state.pop(key, None)
        saved = [event.artifact_saved for event in events if kind(event) == "artifact_saved"]
        restarted = {ended.message_id for ended in self.of(runs, "message_ended") if ended.restarted}
        deltas = [delta for delta in self.of(runs, "text_delta") if delta.message_id not in restarted]
        return {
            "asked": [accepted.text for accepted in self.of(runs, "run_accepted") if not accepted.resume],
            "said": "".join(delta.text for delta in deltas),
            "calls": list(dict.fromkeys(call.tool_call_id for call in self.of(runs, "tool_call"))),
            "state": state,
            "artifacts": {artifact.name: artifact.blob_id for artifact in saved},
        }


def _prompts(final):
    """Each with its run, and the sequence of its event."""
    return [
        (run_id, json.loads(event.custom.value_json), event.sequence)
        for run_id, event in final.ledger
        if kind(event) == "custom"
    ]


def _marks_by_run(history):
    marks = defaultdict(list)
    for mark in history.marks:
        marks[mark.session_id, mark.run_id].append(mark)
    return marks


def _stopped_run(call):
    return call.response.run if call.method == "Cancel" else call.response.stopped_run


def seen_means_stored(history):
    for session_id, final in history.finals.items():
        if [entry.event.sequence for entry in final.ledger] != list(range(1, len(final.ledger) + 1)):
            yield f"{session_id}: the ledger has a gap or a repeat"
    for call in history.calls:
        request = call.request
        ledger = history.finals[request.session_id].ledger if request.session_id in history.finals else []
        if call.method in ("StartRun", "Watch"):
            due = [
                entry for entry in ledger[request.after_sequence :] if request.run_id in ("", entry.run_id)
            ]
            if call.seen != due[: len(call.seen)]:
                yield f"{request.session_id}: a {call.method} of {request.run_id!r} differs from the ledger"
            elif call.code == "OK" and len(call.seen) < len(due):
                yield f"{request.session_id}: a {call.method} of {request.run_id!r} ended before its run"
        elif call.response and call.response.session.last_sequence > len(ledger):
            yield f"{request.session_id}: a {call.method} was answered from events that were lost"


def one_ending(history):
    for session_id, final in history.finals.items():
        model, listed = Model(final), {run.run_id: run.status for run in final.runs}
        for run_id in (model.events.keys() | listed.keys()) - {""}:
            kinds = [kind(event) for event in model.events[run_id]]
            if kinds.count("run_ended") != 1:
                yield f"{session_id}: {run_id} has {kinds.count('run_ended')} endings"
            elif kinds[-1] != "run_ended":
                yield f"{session_id}: {run_id} has events after its ending"
            elif listed.get(run_id) != model.ended[run_id].status or listed[run_id] in _LIVE:
                yield f"{session_id}: {run_id} is not listed as it ended"


def cancel_means_stopped(history):
    marks = _marks_by_run(history)
    for call in history.answered("Cancel", "Rewind"):
        run = _stopped_run(call)
        late = [mark for mark in marks[run.session_id, run.run_id] if mark.time > call.end]
        if run.status in _LIVE:
            yield f"{run.session_id}: a {call.method} was answered before {run.run_id} had ended"
        elif late:
            yield f"{run.session_id}: {run.run_id} ran {late[-1].time - call.end:.3f} s after its stop"
    for session_id, final in history.finals.items():
        for run in final.runs:
            last = max((mark.time for mark in marks[session_id, run.run_id]), default=0)
            if (late := last - history.monotonic(run.end_time)) > _CLOCK_ERROR:
                yield f"{session_id}: {run.run_id} acted {late:.3f} s after its end"


def control_plane_always_answers(history):
    for pid, start, end in history.servers:
        if any(mark.pid == pid and start < mark.time < end for mark in history.marks):
            yield f"agent code ran in the server's process, {pid}"
    if "A background task failed" in history.logs:
        yield "a task of a server failed: see its log"
    outages = [fault for fault in history.faults if fault.name != "kill_worker"]
    for call in history.calls:
        excused = call.code == "UNAVAILABLE" and any(
            outage.start <= call.end and call.start <= outage.end + _AFTERMATH for outage in outages
        )
        if not (call.code in ("OK", "LEFT") or (call.code in _REFUSALS and call.reason) or excused):
            yield f"{call.request.session_id}: a {call.method} failed as {call.code} {call.reason}"


def rewind_is_exact(history):
    marks = _marks_by_run(history)
    for session_id, final in history.finals.items():
        model, head = Model(final), ""
        for run_id, event in final.ledger:
            if kind(event) == "run_started":
                if event.run_started.previous_run_id != head:
                    yield f"{session_id}: {run_id} does not continue from the head, {head}"
                head = run_id
            elif kind(event) == "rewound":
                before, after = model.path(head), model.path(head := event.rewound.head_run_id)
                undone = [node for node in before if node not in after]
                if list(event.rewound.rewound_run_ids) != undone:
                    yield f"{session_id}: the rewind at {event.sequence} misreports what it undid"
                ran = {
                    (run_id, mark.what)
                    for run_id in undone
                    for mark in marks[session_id, run_id]
                    if "tool" in mark.what
                }
                reported = {
                    (effect.run_id, f"tool {effect.call.tool_call_id}") for effect in event.rewound.effects
                }
                if ran - reported:
                    yield f"{session_id}: the rewind at {event.sequence} does not report {ran - reported}"
        for run_id, prompt, sequence in _prompts(final):
            own = [event for event in model.events[run_id] if event.sequence < sequence]
            expected = model.prompt_after(model.path(run_id)[:-1], own)
            if wrong := [part for part in expected if prompt[part] != expected[part]]:
                yield f"{session_id}: the prompt of {run_id} has the wrong {', '.join(wrong)}"
        if {run.run_id for run in final.runs if run.rewound} != model.previous.keys() - model.path(head):
            yield f"{session_id}: the runs listed as rewound are not those that were"
        if json.loads(final.session.state_json) != model.prompt_after(model.path(head))["state"]:
            yield f"{session_id}: the state is not that of the conversation"
    for call in history.answered("Rewind"):
        request, head = call.request, call.response.session.head_run_id
        model = Model(history.finals[request.session_id])
        moved = call.response.rewound.rewound_run_ids
        if request.to_run_id not in ("", head) or (
            request.before_run_id
            and (request.before_run_id in model.path(head) or (moved and moved[0] != request.before_run_id))
        ):
            yield f"{request.session_id}: the rewind {request.request_id} went to the wrong run, {head}"


def history_is_always_valid(history):
    for session_id, final in history.finals.items():
        for run_id, prompt, _ in _prompts(final):
            still_open = set(prompt["answering"]) - set(prompt["results"])
            if sorted(prompt["calls"]) != sorted([*prompt["results"], *still_open]):
                yield f"{session_id}: the prompt of {run_id} does not pair each call with one result"
        calls = [call.tool_call_id for message in final.messages for call in message.tool_calls]
        results = [
            message.tool_result.tool_call_id for message in final.messages if message.role == pb.ROLE_TOOL
        ]
        if sorted(calls) != sorted(results):
            yield f"{session_id}: the conversation does not pair each call with one result"
        for run in final.runs:
            if run.failure.code == "AGENT_ERROR" and run.failure.message != "scripted":
                yield f"{session_id}: {run.run_id} failed: {run.failure.message}"
        if final.probe.status != pb.RUN_STATUS_COMPLETED:
            yield f"{session_id}: the run after all the faults did not complete"


def retries_are_safe(history):
    done = Counter((mark.session_id, mark.run_id, mark.what) for mark in history.marks if mark.what != "step")
    answers = defaultdict(list)
    for call in history.answered("Cancel", "Rewind"):
        answers[call.request.session_id, call.request.request_id].append(call.response)
    for session_id, final in history.finals.items():
        for run_id, accepted in final.of("run_accepted"):
            done[session_id, run_id, "accepted"] += 1
            done.update((session_id, answer.interrupt_id, "answered") for answer in accepted.resume)
        done.subtract((session_id, run_id, "began") for run_id, _ in final.of("run_continued"))
        # A request's reason is its id.
        done.update(
            (session_id, rewound.reason, "rewound") for _, rewound in final.of("rewound") if rewound.reason
        )
        stops = [run.stop for _, run in final.of("run_ended") if run.start_time.seconds]
        done.update((session_id, stop.reason, "stopped") for stop in stops if stop.reason)
    for (session_id, id, what), times in done.items():
        if times > 1:
            yield f"{session_id}: {id} {what} {times} times"
    for (session_id, id), responses in answers.items():
        if any(response != responses[0] for response in responses):
            yield f"{session_id}: the request {id} got different answers"


def one_active_run(history):
    marks = defaultdict(list)
    for mark in sorted(history.marks, key=lambda mark: mark.time):
        marks[mark.session_id].append(mark.run_id)
    for session_id, final in history.finals.items():
        active = ""
        for run_id, event in final.ledger:
            if kind(event) == "run_started":
                if active:
                    yield f"{session_id}: {run_id} started while {active} was active"
                active = run_id
            elif kind(event) == "run_ended" and run_id == active:
                active = ""
        ran = [run_id for run_id, _ in groupby(marks[session_id])]
        if ran != [run_id for run_id, _ in final.of("run_started") if run_id in ran]:
            yield f"{session_id}: the code of its runs overlapped, or ran without a RunStarted"


def a_run_acts_in_one_place(history):
    marks = _marks_by_run(history)
    for session_id, final in history.finals.items():
        moves = defaultdict(list)
        for run_id, event in final.ledger:
            if kind(event) == "run_continued":
                moves[run_id].append(history.monotonic(event.time))
        for run in final.runs:
            times = defaultdict(list)
            for mark in marks[session_id, run.run_id]:
                times[mark.attempt].append(mark.time)
            spans = sorted((min(each), max(each)) for each in times.values())
            if any(later[0] < earlier[1] for earlier, later in pairwise(spans)):
                yield f"{session_id}: two attempts at {run.run_id} overlapped"
            for first, last in spans:
                if any(first + _CLOCK_ERROR < move < last - _CLOCK_ERROR for move in moves[run.run_id]):
                    yield f"{session_id}: an attempt at {run.run_id} acted after the run had gone on"


CHECKS = [
    seen_means_stored,
    one_ending,
    cancel_means_stopped,
    control_plane_always_answers,
    rewind_is_exact,
    history_is_always_valid,
    retries_are_safe,
    one_active_run,
    a_run_acts_in_one_place,
]


def violations(history):
    """The first few of each check that finds any, by its name."""
    return {check.__name__: found[:5] for check in CHECKS if (found := list(check(history)))}
