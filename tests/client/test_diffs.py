"""The diff that the commands and the console show."""

import random
import re

import pytest

from runcontrol import diffs


def patched(before, diff):
    old, new, taken = re.findall(r"[^\n]*\n|[^\n]+", before), [], 0
    for line, following in zip(diff, [*diff[1:], ""], strict=False):
        text = line[1:] + ("" if following.startswith("\\") else "\n")
        if hunk := re.match(r"@@ -(\d+),(\d+)", line):
            start = int(hunk[1]) - (hunk[2] != "0")
            new, taken = new + old[taken:start], start
        if line[0] in " -":
            assert old[taken] == text
            taken += 1
        if line[0] in " +":
            new.append(text)
    return "".join(new + old[taken:])


@pytest.mark.parametrize("seconds", [60, -1], ids=["in time", "given up"])
def test_a_diff_turns_one_version_into_the_other(monkeypatch, seconds):
    monkeypatch.setattr(diffs, "_SEARCH_SECONDS", seconds)
    chance = random.Random(1)
    for _ in range(300):
        before = chance.choices("ab\r\f\u2028é\n\n\n\n", k=chance.choice([0, 3, 80]))
        after = [
            chance.choice(["", "x\n", "\n"]) if chance.random() < 0.05 else each for each in [*before, ""]
        ]
        before, after = chance.sample(["".join(before), "".join(after)], 2)
        assert patched(before, diffs.unified(before.encode(), after.encode())) == after


def test_a_diff_shows_only_the_lines_near_a_change():
    before = "".join(f"{number}\n" for number in range(1, 10_001)).encode()
    lines = diffs.unified(before, before.replace(b"\n500\n", b"\n\xff\n"))
    assert lines == ["@@ -497,7 +497,7 @@", " 497", " 498", " 499", "-500", "+\\xff", " 501", " 502", " 503"]


@pytest.mark.parametrize(
    ("data", "why"),
    [(b"a\0", "binary"), (b"a" * (diffs.MOST_BYTES + 1), "over 512 KiB"), (b"\n" * 10_001, "10,000 lines")],
    ids=["binary", "large", "long"],
)
def test_a_binary_or_large_file_has_none(data, why):
    with pytest.raises(diffs.NoDiff, match=why):
        diffs.unified(b"", data)
