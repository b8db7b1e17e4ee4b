"""Who hears of an ending. It is here to share this package's servers, which have callers."""

import pytest

from runcontrol import errors


def test_callers_hear_only_of_their_own_endings(callers):
    auditor, alice, rival = callers.auditor, callers.alice, callers.rival
    # Runs that earlier tests have left behind must not end in between.
    for client in callers.olga, rival:
        client.cancel_runs(all=True)
    cursor = auditor.endings_cursor()
    theirs, bobs = rival.run("hi", user_id="alice").run, callers.olga.run("hi", user_id="bob").run
    hers = alice.run("hi").run
    for is_deleted in False, True:
        for client, runs in (auditor, [bobs, hers]), (alice, [hers]), (rival, [theirs]):
            endings = client.watch_endings(cursor)
            heard = [next(endings) for _ in runs]
            assert [(each.run.run_id, each.session_deleted) for each in heard] == [
                (run.run_id, is_deleted) for run in runs
            ]
            assert is_deleted or [each.run for each in heard] == runs
        if not is_deleted:
            for client, run in (rival, theirs), (callers.olga, bobs), (alice, hers):
                client.delete_session(run.session_id)
    with pytest.raises(errors.PermissionDenied):
        next(alice.watch_endings(user_id="bob"))
