"""Settings and apps as people really write them."""

import re
from datetime import datetime, timedelta

import pytest

from followd import App, FollowdError, Settings
from tests.support import processes
from tests.support.database import record

CLEAN = "WAMP_API=https://cloud.test\nWAMP_TOKEN=tok\nDATABASE_URL=postgresql://u:p@db/app"


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN + "\n\n",
        "\ufeff" + CLEAN.replace("\n", "\r\n") + "\r\n",
        CLEAN.replace(".test", ".test/"),
        CLEAN.replace("postgresql:", "postgres:"),
        CLEAN.replace("postgresql:", "postgresql+asyncpg:"),
        CLEAN.replace("=tok", '="tok\\n"').replace("WAMP_API", "export WAMP_API"),
        CLEAN.replace("DATABASE_URL", "DATABASE_URL=postgres://other/x\nFOLLOWD_DATABASE_URL"),
        CLEAN + "\nFOLLOWD_PORT=tcp://10.0.0.1:9464\nFOLLOWD_RETENTION=\nOTHER=1",
    ],
)
def test_an_env_file_as_people_save_it(tmp_path, saved):
    (tmp_path / ".env").write_text(CLEAN)
    clean = Settings.load()
    (tmp_path / ".env").write_bytes(saved.encode())
    assert Settings.load() == clean
    assert (clean.wamp_api, clean.wamp_token.get_secret_value()) == ("https://cloud.test", "tok")


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90d", 90 * 86400), ("2 weeks", 14 * 86400), ("1.5h", 5400), ("5m", 300), ("P1D", 86400)],
)
def test_durations(monkeypatch, text, seconds):
    monkeypatch.setenv("FOLLOWD_RETENTION", text)
    assert Settings.load().retention == timedelta(seconds=seconds)


SECRET = "hunter2-very-secret"


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"WAMP_API": f"cloud.test/{SECRET}"}, "WAMP_API must be a URL"),
        ({"WAMP_API": f"https://user:{SECRET}@cloud.test"}, "WAMP_API must have no user"),
        ({"WAMP_API": None}, "WAMP_API is not set"),
        ({"WAMP_API": None, "WAMP_TOKEN": None}, "no source is set"),
        ({"WAMP_TOKEN": None}, "WAMP_API needs WAMP_TOKEN"),
        ({"WAMP_TOKEN": f"{SECRET} x"}, "WAMP_TOKEN must give the token alone"),
        ({"WAMP_TOKEN_FILE": "token"}, "both set"),
        ({"WAMP_TOKEN": None, "WAMP_TOKEN_FILE": SECRET}, "WAMP_TOKEN_FILE cannot be read"),
        ({"FOLLOWD_DATABASE_URL": None}, "FOLLOWD_DATABASE_URL is not set"),
        ({"FOLLOWD_DATABASE_URL": f"mysql://u:{SECRET}@db"}, "FOLLOWD_DATABASE_URL must look"),
        ({"FOLLOWD_DATABASE_URL": f"postgres://u:p@{SECRET}/@db/x"}, "FOLLOWD_DATABASE_URL cannot"),
        ({"FOLLOWD_MAX_STREAMS": "64"}, "FOLLOWD_MAX_STREAMS should be less than or equal to 63"),
        ({"FOLLOWD_RETENTION": "30"}, "FOLLOWD_RETENTION must be a number with a unit"),
        ({"FOLLOWD_LISTEN": "9464"}, "FOLLOWD_LISTEN must be host:port"),
        ({"FOLLOWD_SCHEMA": 'x"; DROP'}, "FOLLOWD_SCHEMA must be a name"),
        ({"FOLLOWD_WEBHOOK_URL": f"https://hook.test/{SECRET}"}, "needs FOLLOWD_WEBHOOK_SECRET"),
        ({"FOLLOWD_WEBHOOK_SECRET": f"{SECRET}!"}, "FOLLOWD_WEBHOOK_SECRET must be whsec_"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_wrong_setting_is_one_line(tmp_path, settings, named):
    good = {
        "WAMP_API": "http://127.0.0.1:1",
        "WAMP_TOKEN": SECRET,
        "FOLLOWD_DATABASE_URL": "postgresql://127.0.0.1:1/x",
        "FOLLOWD_LISTEN": "127.0.0.1:0",
    }
    result = await processes.command(["run"], good | settings, tmp_path, processes.fork)
    (line,) = result.err.splitlines()
    assert (result.status, named in line, SECRET in line) == (1, True, False), line


async def test_a_wrong_password_or_a_taken_port_is_one_line(cloud, cli, dsn):
    user = dsn.split("@")[0].rsplit(":", 1)[0]
    refused = await cli("run", FOLLOWD_DATABASE_URL=f"{user}:{SECRET}@{dsn.split('@')[1]}")
    taken = await cli("run", FOLLOWD_LISTEN=cloud.url.removeprefix("http://"))
    for result, named in ((refused, "refused the password"), (taken, "FOLLOWD_LISTEN")):
        (line,) = result.err.splitlines()
        assert (result.status, named in line, SECRET in line) == (1, True, False), line


@pytest.mark.parametrize(
    ("path", "source", "said"),
    [
        ("handler:app", "", "no module 'handler' in .*did you mean 'handlers'"),
        ("handlers:ap", "app = followd.App()", "did you mean handlers:app"),
        ("handlers:app", "app = 3", "'app' is not a followd.App"),
        (":app", "", "write module:app"),
        ("handlers:app", "import nowhere", r"No module named 'nowhere' \(at handlers.py:2"),
        ("handlers:app", "def (", "SyntaxError.*handlers.py, line 2"),
        ("handlers:app", f"raise OSError('postgres://u:{SECRET}@db')", r"u:\*\*\*@db"),
        ("handlers", "app = followd.App(lifespan=lambda: 1)", "asynccontextmanager"),
    ],
)
async def test_a_wrong_app_is_one_line(cloud, cli, tmp_path, path, source, said):
    (tmp_path / "handlers.py").write_text(f"import followd\n{source}\n")
    result = await cli("run", path)
    (line,) = result.err.splitlines()
    assert result.status == 1
    assert re.search(said, line), line


@pytest.mark.parametrize(
    ("declare", "said"),
    [
        (lambda app: app.handler(record), "needs a name"),
        (lambda app: app.handler("")(record), "needs a name"),
        (lambda app: app.handler("followd.runs")(record), "followd's own"),
        (lambda app: [app.handler("a")(record), app.handler("a")(record)], "two handlers"),
        (lambda app: app.handler("a")(lambda event, tx: None), "async def"),
        (lambda app: app.listener("a")(record), r"take \(event\)"),
        (lambda app: app.handler("a", type="x"), "did you mean 'types'"),
        (lambda app: app.handler("a", types=[])(record), "`types`"),
        (lambda app: app.handler("a", types=5)(record), "`types`"),
        (lambda app: app.handler("a", source="WAMP")(record), "`source`"),
        (lambda app: app.handler("a", start=datetime(2026, 1, 1))(record), "time zone"),  # noqa: DTZ001
        (lambda app: app.handler("a", concurrency=0)(record), "`concurrency`"),
        (lambda app: app.handler("a", version="2")(record), "`version`"),
        (lambda app: app.on_reset("a")(record), r"take \(tx\)"),
    ],
)
def test_a_wrong_declaration_names_the_rule(declare, said):
    with pytest.raises(FollowdError, match=said):
        declare(App())


def test_decorators_return_the_function_unchanged():
    assert App().handler("a")(record) is record


@pytest.mark.parametrize(
    ("afters", "said"),
    [({"bill": "bil"}, "no handler has that name"), ({"a": "b", "b": "a"}, "wait for each other")],
)
async def test_an_impossible_after_is_refused(cloud, follow, afters, said):
    app = App()
    for name, after in afters.items():
        app.handler(name, after=after)(record)
    with pytest.raises(FollowdError, match=said):
        await follow(app)
