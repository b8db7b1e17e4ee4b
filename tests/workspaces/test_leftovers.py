"""What runs leave in a folder besides its files: caches, and processes that have those files open."""

import sys

from tests.workspaces.support import HERE

START_DAEMON = f"mkfifo pipe; {sys.executable} {HERE}/daemon.py >> log 2>&1 &"
PYTHON = f"env -u PYTHONDONTWRITEBYTECODE -u PYTHONPYCACHEPREFIX {sys.executable} -S"


def tell(word):
    return f"timeout 20 sh -c 'echo {word} > pipe; cat pipe'"


def test_a_process_that_outlasts_a_rewind_goes_on_with_the_rewound_files(desk):
    desk.run(START_DAEMON, tell("one"))
    assert desk.rewind(before_run_id=desk.run(tell("two"))) == "~db ~log"
    assert desk.api.run(desk.session, tell("three")).text == "one three"
    assert desk.read(path="log") == b"one\nthree\n"


def test_a_busy_log_loses_the_lines_of_a_rewound_run(desk):
    first = desk.run(
        "touch log; while sleep 0.005; do echo tick; done >> log 2>&1 &",
        "until [ -s log ]; do sleep 0.01; done",
    )
    assert desk.rewind(before_run_id=desk.run("echo rewound >> log")) == "~log"
    assert b"rewound" not in (desk.folder / "log").read_bytes()
    assert desk.rewind(before_run_id=first) == "-log"


def test_a_persons_change_to_a_file_that_a_process_has_open_is_kept(desk):
    run_id = desk.run(START_DAEMON, tell("one"))
    desk.person(f"{tell('mine')}; echo a longer note of my own > log")
    assert desk.rewind(before_run_id=run_id) == "!db !log"
    assert b"mine" in (desk.folder / "db").read_bytes()


def test_a_rewound_folder_takes_its_caches_with_it(desk):
    run_id = desk.run(f"mkdir -p app/inner; touch app/{{,inner/}}__init__.py; {PYTHON} -c 'import app.inner'")
    assert (desk.folder / "app/inner/__pycache__").is_dir()
    listed = desk.rewind(before_run_id=run_id, dry_run=True)
    assert desk.rewind(before_run_id=run_id) == listed
    assert set(desk.picture()) == {b"README"}


def test_python_does_not_run_rewound_code_from_its_cache(desk):
    desk.run("echo 'print(1)' > code1.py")
    # Python goes by a file's size and by its time in whole seconds, so this is done within a second.
    start_of_second = f"{PYTHON} -c 'import time; time.sleep(1 - time.time() % 1)'"
    edit = desk.run(f"{start_of_second}; echo 'print(2)' > code1.py; {PYTHON} -c 'import code1'")
    desk.rewind(before_run_id=edit)
    assert desk.api.run(desk.session, f"{PYTHON} -c 'import code1'").text == "1\n"
