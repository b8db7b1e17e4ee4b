"""Asks the person at the terminal to answer an interrupt."""

import getpass
import re
import sys
import termios

from runcontrol.cli import describe, terminal
from runcontrol.cli.options import parse_json, parse_object
from runcontrol.inputs import answer, approve, decline, deny
from runcontrol.v1 import ledger_pb2 as ledger


def ask(interrupt: ledger.Interrupt) -> ledger.ResumeEntry:
    if sys.stdin.isatty():  # What was typed before the question is not an answer to it.
        termios.tcflush(sys.stdin, termios.TCIFLUSH)
    terminal.note(describe.interrupt(interrupt), "yellow")
    if interrupt.reason != "tool_call" and interrupt.response_schema_json:
        terminal.note(f"Schema: {interrupt.response_schema_json}")
    while True:
        try:
            return _approval(interrupt) if interrupt.reason == "tool_call" else _question(interrupt)
        except ValueError as error:
            terminal.note(f"That is {error}.", "red")


def _approval(interrupt: ledger.Interrupt) -> ledger.ResumeEntry:
    typed = input("Run it? [y]es, [n]o [REASON], [e]dit the arguments, [d]ecline: ").strip()
    if denial := re.fullmatch(r"no?(?:[\s,:]+(.*))?", typed, re.IGNORECASE):
        return deny(interrupt, denial[1] or "")
    match typed.lower():
        case "y" | "yes":
            return approve(interrupt)
        case "e" | "edit":
            return approve(interrupt, parse_object(input("Arguments as JSON: ")))
        case "d" | "decline":
            return decline(interrupt)
    raise ValueError("not y, n, e or d")


def _question(interrupt: ledger.Interrupt) -> ledger.ResumeEntry:
    text = (getpass.getpass if interrupt.secret else input)("Answer (empty declines): ")
    if not text:
        return decline(interrupt)
    schema = parse_json(interrupt.response_schema_json or "{}")
    kind = schema.get("type") if isinstance(schema, dict) else None
    if kind == "string":
        return answer(interrupt, text)
    if kind == "boolean" and text.lower() in ("y", "yes", "n", "no"):
        return answer(interrupt, text.lower().startswith("y"))
    try:
        return answer(interrupt, parse_json(text))
    except ValueError:
        if kind:
            raise
        return answer(interrupt, text)
