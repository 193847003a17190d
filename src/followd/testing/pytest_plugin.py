"""Fixtures that pytest finds wherever followd is installed. They need no async plugin."""

import asyncio
import os
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from urllib.parse import urlsplit

import asyncpg
import pytest

from followd.settings import postgres_url
from followd.testing.postgres import temporary


@pytest.fixture(scope="session")
def followd_postgres() -> Iterator[str]:
    """The URL of a server for the whole test run.

    It is FOLLOWD_TEST_DATABASE_URL if that is set, else a container if testcontainers is installed
    and Docker answers, else an embedded server.
    """
    if url := os.environ.get("FOLLOWD_TEST_DATABASE_URL"):
        yield postgres_url(url)
    elif container := _container():
        with container as running:
            yield running.get_connection_url()
    else:
        with temporary({"fsync": "off"}) as server:
            yield server.url


@pytest.fixture
def followd_dsn(followd_postgres: str) -> Iterator[str]:
    """The URL of an empty database that only this test uses."""
    with fresh_database(followd_postgres) as url:
        yield url


@contextmanager
def fresh_database(server_url: str, template: str = "template1") -> Iterator[str]:
    name = f"test_{uuid.uuid4().hex}"
    _execute(server_url, f'CREATE DATABASE {name} TEMPLATE "{template}"')
    try:
        yield urlsplit(server_url)._replace(path=f"/{name}").geturl()
    finally:
        _execute(server_url, f"DROP DATABASE {name} WITH (FORCE)")


def _execute(url: str, sql: str) -> None:
    async def execute() -> None:
        connection = await asyncpg.connect(url)
        try:
            await connection.execute(sql)
        finally:
            await connection.close()

    # In a thread, since this one may have an event loop that belongs to the test.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(asyncio.run, execute()).result()


def _container() -> AbstractContextManager[Any] | None:
    try:
        from testcontainers.community.postgres import PostgresContainer
        from testcontainers.core.docker_client import DockerClient

        DockerClient().client.ping()
    except Exception:  # Not installed, or any of the ways in which Docker does not answer.
        return None
    container: AbstractContextManager[Any] = PostgresContainer("postgres:17", driver=None)
    return container
