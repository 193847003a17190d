"""A secret stays masked, however it is spelt and however many others come after it."""

import gc
import json
import tracemalloc
import uuid
from urllib.parse import quote, quote_plus

import pytest

from followd import Client, Settings
from followd.masking import keep_secret
from followd.text import printable

MORE_THAN_ARE_KEPT = 11_000


def fresh():
    return uuid.uuid4().hex


def rotate(times=MORE_THAN_ARE_KEPT, **options):
    for _ in range(times):
        keep_secret(fresh(), **options)


def test_tokens_that_rotate_push_out_no_other_secret(monkeypatch):
    secrets = [fresh() for _ in range(8)]
    monkeypatch.setenv("PGPASSWORD", secrets[0])
    monkeypatch.setenv("HTTPS_PROXY", f"http://u:{secrets[1]}@proxy.test")
    Settings(
        database_url=f"postgresql://u:{secrets[2]}@db/app?sslpassword={secrets[3]}",
        wamp_token=secrets[4],
        webhook_url=f"https://u:{secrets[5]}@hook.test",
        webhook_secret=f"whsec_{secrets[6]}",
    )
    Client(f"postgresql://db/app?password={secrets[7]}")
    gc.collect()
    rotate()
    assert [printable(f"<{secret}>") for secret in secrets] == ["<***>"] * 8


def test_a_secret_in_use_outlasts_any_number_of_others():
    password, token = fresh(), fresh()
    holders = [Settings(database_url=f"postgresql://u:{password}@db/app"), keep_secret(token)]
    rotate()
    rotate(configured=True)
    assert printable(f"{password} {token}") == "*** ***"
    holders.clear()
    gc.collect()
    assert printable(f"{password} {token}") == f"{password} {token}"


def test_thousands_of_tokens_are_masked_at_once():
    tokens = [f"same-prefix-{fresh()}{'x' * (number % 7)}" for number in range(5000)]
    for token in tokens:
        keep_secret(token)
    assert {printable(f"Bearer {token}.") for token in tokens} == {"Bearer ***."}


@pytest.mark.long
def test_endless_rotation_takes_bounded_memory():
    tracemalloc.start()
    try:
        rotate()
        full, _ = tracemalloc.get_traced_memory()
        rotate()
        later, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert later < 1.5 * full


@pytest.mark.parametrize(
    "spell",
    [str, quote, quote_plus, repr, json.dumps, lambda text: str(text.encode())],
)
@pytest.mark.parametrize("url", ["postgresql://u:{}@db/app", "postgresql://db/app?password={}"])
def test_a_password_is_masked_however_it_is_escaped(url, spell):
    core = fresh()
    password = f"a/@ é\\'{core}"
    Settings(database_url=url.format(quote(password, safe="")))
    assert printable(spell(password)).strip("b'\"") == "***"


def test_secrets_that_overlap_or_cross_the_limit_show_no_part():
    first, second, third = fresh(), fresh(), fresh()
    for secret in (first, first + second, second + third, third * 100):
        keep_secret(secret)
    assert printable(f"a {first}{second}{third} b") == "a *** b"
    assert printable(f"a {third * 100} b", 10) == "a *** b"


def test_a_short_password_is_masked_in_a_url():
    shown = printable("postgresql://u:pw@db/app and postgresql://db/app?password=pw&user=u")
    assert shown == "postgresql://u:***@db/app and postgresql://db/app?password=***&user=u"
