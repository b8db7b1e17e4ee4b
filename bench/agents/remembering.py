"""Fills long-term memory, and searches it."""

import json
import random
import statistics
import time
from functools import cache
from itertools import accumulate

from runcontrol_server.agent import MemoryWrite
from runcontrol_server.agent.memory import vectors

NAMESPACE, DIMENSIONS, TOPICS = ("memories", "ada"), 1536, 200
_WORDS = [f"word{rank}" for rank in range(20_000)]
_ZIPF = list(accumulate(1 / (rank + 1) for rank in range(len(_WORDS))))


@cache
def _direction(seed):
    chance = random.Random(seed)
    return [chance.gauss(0, 1) for _ in range(DIMENSIONS)]


def _vector(number):
    """A topic, and two of 1,000 other directions. Items of one topic have a cosine of about a third."""
    chance = random.Random(number)
    parts = [number % TOPICS, *chance.sample(range(TOPICS, TOPICS + 1000), 2)]
    return list(map(sum, zip(*map(_direction, parts), strict=True)))


def _write(number):
    words = random.Random(number).choices(_WORDS, cum_weights=_ZIPF, k=20)
    value = {"text": " ".join(words), "kind": f"kind{number}", "n": number}
    return MemoryWrite(NAMESPACE, f"key{number}", value, words=set(words), vectors=[_vector(number)])


SEARCHES = {
    "By prefix": {},
    "By a filter on a string, with one match": {"where": {"kind": "kind7"}},
    "By a filter on a range, with no match": {"where": {"n": {"$lt": 0}}},
    "By three rare words": {"words": _WORDS[5000:5003]},
    "By the 30 commonest words": {"words": _WORDS[:30]},
    "By vector": {"vector": _vector(10**6)},
}


async def remembering(run):
    job, *arguments = json.loads(run.input.text)
    if job == "fill":
        await run.memory.write(map(_write, range(*arguments)))
    elif job == "recall":
        query = vectors.unit(SEARCHES["By vector"]["vector"])
        cosines = [vectors.similarity(query, [vectors.unit(_vector(n))]) for n in range(*arguments)]
        tenth = sorted(cosines)[-10]
        found = await run.memory.search(NAMESPACE, vector=query)
        run.set_output(sum(item.score > tenth - 1e-5 for item in found))
    else:
        times = []
        for _ in range(arguments[0]):
            began = time.perf_counter()
            await (
                run.memory.search(NAMESPACE, **SEARCHES[job]) if job else run.memory.get(NAMESPACE, "key7")
            )
            times.append(1000 * (time.perf_counter() - began))
        run.set_output(statistics.median(times))
