"""Telling an outage of Postgres from an error in a query."""

from collections.abc import Iterator
from contextlib import contextmanager

import asyncpg

from followd.errors import FollowdError
from followd.postgres.release import FUNCTION_SET
from followd.text import describe, printable

# Errors that say nothing about the query: the same one can succeed later.
TRANSIENT = (
    OSError,
    asyncpg.IdleInTransactionSessionTimeoutError,
    asyncpg.IdleSessionTimeoutError,
    asyncpg.InterfaceError,
    asyncpg.InternalClientError,
    asyncpg.InsufficientResourcesError,
    asyncpg.LockNotAvailableError,
    asyncpg.OperatorInterventionError,
    asyncpg.PostgresConnectionError,
    asyncpg.PostgresSystemError,
    asyncpg.ReadOnlySQLTransactionError,
    asyncpg.TransactionRollbackError,
)


class DatabaseUnavailable(FollowdError):
    """Postgres could not do this now. Whether a write in flight committed is unknown."""

    def __init__(self, cause: BaseException, hosts: str | None = None) -> None:
        self.cause = cause
        where = f" at {printable(hosts)}" if hosts else ""
        remedy = "check that it is up and writable, and that FOLLOWD_DATABASE_URL is right"
        if isinstance(cause, TimeoutError) and not hosts:  # Only a failed connect names the hosts.
            remedy = "check that it is up, and look for a lock or an overload in pg_stat_activity"
        super().__init__(f"Postgres{where} is unavailable ({describe(cause)}); {remedy}")


@contextmanager
def outages() -> Iterator[None]:
    """Turn the many ways in which Postgres can be away into `DatabaseUnavailable`."""
    try:
        yield
    except TRANSIENT as error:
        if isinstance(error, ValueError):  # asyncpg's class for a bad argument
            raise
        raise DatabaseUnavailable(error) from None
    except asyncpg.InternalServerError as error:
        # A restore made followd's types anew, and this connection remembers the old ones.
        if "cache lookup failed" not in str(error):
            raise
        raise DatabaseUnavailable(error) from None
    except asyncpg.FeatureNotSupportedError as error:
        # A standby refuses BEGIN READ WRITE like this, and a pooler may lead to one at any time.
        if error.as_dict().get("server_source_function") != "call_bool_check_hook":
            raise
        raise DatabaseUnavailable(error) from None
    except (asyncpg.UndefinedFunctionError, asyncpg.UndefinedObjectError) as error:
        if FUNCTION_SET not in str(error):
            raise
        raise FollowdError(
            "the schema no longer has this release's functions; if later releases have migrated "
            "it, upgrade followd, and if it was restored, run `followd migrate`"
        ) from None
