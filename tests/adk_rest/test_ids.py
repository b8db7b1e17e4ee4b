import random

from runcontrol_server.contract import adk_ids


def test_a_session_is_named_by_its_app_user_and_id():
    assert adk_ids.session_id("shop", "a/b", "50%") == "shop/a%2Fb/50%25"


def test_an_id_of_another_form_is_its_own_adk_id():
    for plain in "s1", "x/y", "shop/bob/s1", "shop/ada/50%", "shop/ada/":
        assert adk_ids.adk_id("shop", "ada", plain) == plain


def test_no_two_sessions_share_a_name_and_each_gets_its_id_back():
    chance, named = random.Random(1), {}
    for _ in range(5000):
        parts = tuple(
            "".join(chance.choices(["%", "/", "2F", "25", "é"], k=chance.randint(1, 3))) for _ in range(3)
        )
        name = adk_ids.session_id(*parts)
        assert named.setdefault(name, parts) == parts
        assert adk_ids.adk_id(*parts[:2], name) == parts[2]
