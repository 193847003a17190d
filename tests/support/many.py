"""Fixtures for a deployment that follows the tokens in a folder."""

import pytest

from followd import App
from tests.support.database import record


class Tokens:
    def __init__(self, cloud, folder):
        self._cloud, self.folder = cloud, folder
        folder.mkdir()

    def add(self, name, token=None):
        """List a name, by default with the token of the installation of that name."""
        installation = self._cloud.installation(name)
        (draft := self.folder / ".draft").write_text(token or installation.token)
        draft.replace(self.folder / name)
        return installation

    def remove(self, name):
        (self.folder / name).unlink()


@pytest.fixture
def tokens(cloud, tmp_path, brisk_installations):
    return Tokens(cloud, tmp_path / "tokens")


@pytest.fixture
def env(env, cloud, tokens):
    return env | {"WAMP_API": cloud.url, "WAMP_TOKEN": None, "WAMP_TOKEN_DIR": tokens.folder}


@pytest.fixture
def seen():
    """The installation that each log's last Event was handled under."""
    return {}


@pytest.fixture
def app(seen):
    app = App()

    @app.handler("effects")
    async def effects(event, tx):
        if event.data.get("fails"):
            raise ValueError("as asked")
        seen[event.log_id] = event.installation
        await record(event, tx)

    return app
