"""Whatever people type is plain words."""

import random
import re

import pytest

from runcontrol_server.ledger.search.words import excerpt, terms_of, terms_to_find

FOUND = [
    ("Please REFUND it", "refund"),
    ("two refunds", "refund"),
    ("the café in Łódź", "CAFE lodz"),
    ("the cafe", "cafe\u0301"),
    ("Straße", "STRASSE"),
    ("İstanbul", "istanbul"),
    ("ΟΔΌΣ", "οδος"),
    ("write to Ann.Lee+shop@example.com.", "ann.lee+shop@example.com"),
    ("write to ann@example.com", "example.com"),
    ("order ORD-4711-B", "ord-4711"),
    ("order ORD-4711-B", "#4711"),
    ("order ORD 4711", "ORD-4711"),
    ("order ORD4711", "ORD-4711"),
    ("order ORD4711", "4711"),
    ("order ORD-4711", "ord4711"),
    ("it cost $9,000", "9000"),
    ("I don\u2019t know", "don't"),
    ("an e-mail", "email"),
    ("well known", "well-known"),
    ("cats and dogs", '"cats" AND (dogs'),
    ("cats, not dogs", "cats NOT -dogs*"),
    ("great👍🏽thanks", "👍"),
    ("I \u2764\ufe0f it", "\u2764"),
    ("我想申请退款谢谢", "退款"),
    ("我想申请退款谢谢", "款"),
    ("订单4711已发货", "4711"),
    ("東京タワーに行きたい", "タワー"),
    ("ﾀﾜｰとＡＢＣ", "タワー abc"),
    ("환불을 원합니다", "환불"),
    ("मुझे रिफंड चाहिए", "रिफंड"),
    ("x" * 500, "x" * 500),
]
NOT_FOUND = [
    ("cats", "cats OR dogs"),
    ("two refunds", "refund "),
    ("prefund", "refund"),
    ("ann@other.org and bob@example.com", "ann@example.com"),
    ("ORD-4712 and INV-4711", "ORD-4711"),
    ("ORD-47110", "ORD-4711"),
    ("退货的款项", "退款"),
    ("かき", "がき"),
    ("🇩🇪", "🇩🇰"),
]


def finds(text, query):
    words = f" {' '.join(terms_of(text))} "
    return all(term.needle in words for term in terms_to_find(query))


@pytest.mark.parametrize(("text", "query"), FOUND)
def test_it_is_found_and_quoted(text, query):
    assert terms_to_find(query) and finds(text, query)
    assert all(excerpt(text, term) for term in terms_to_find(query))


@pytest.mark.parametrize(("text", "query"), NOT_FOUND)
def test_it_is_not_found(text, query):
    assert not finds(text, query)


def test_any_text_finds_itself_by_terms_that_no_database_takes_for_syntax():
    chance = random.Random(1)
    alphabet = "ab1 2'\"\\:*&|!()-@._§\0\n\u0301éßİ退款タ👍\u200d\u00a0\u3000ﬁ½\u0e01\u093f"
    for _ in range(3000):
        text = "".join(chance.choices(alphabet, k=chance.randint(1, 12)))
        assert finds(text, text), text
        assert not any(re.search(r"[^a-z0-9\x80-\U0010ffff]|[\s§]", term) for term in terms_of(text)), text


def test_an_excerpt_is_taken_from_around_the_word():
    text = "Straße ﬁne " * 100 + "the NEEDLE is here " + "after " * 100
    (term,) = terms_to_find("needle")
    assert re.fullmatch("….{30,50} NEEDLE is here .{90,}…", excerpt(text, term))
