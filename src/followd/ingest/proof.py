"""Proving that a token belongs to the installation whose logs are stored, before it is used."""

import asyncio
import hmac
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from followd.ingest.recognition import Recognition
from followd.postgres.database import Database
from followd.sources.credentials import FixedToken
from followd.sources.source import Refused, Source, SourceError, Unavailable
from followd.store.fence import Fence
from followd.store.installations import InstallationRecord, Standing, Witness
from followd.store.logs import AnothersLog

_REFUSAL_HOLDS = 30.0
_OUTAGE_HOLDS = 1.0
_LONGEST_CHECK = 10.0
_SETTLING = 10.0
"""No fresh token is asked for so soon after a proof: on an empty store each restarts ingest."""


class Unproven(Unavailable):
    """The source answers, and knows none of the logs that are stored, or shows another name's."""


class TokenReplaced(Exception):
    """The notice stream was opened with an earlier token, of another installation."""


class _FailedProof(NamedTuple):
    token: str
    standing: Standing
    error: Unavailable
    until: float


def fingerprint(origin: str, token: str) -> str:
    """Tells whether a token has been seen at this origin before, and cannot be used as one."""
    return hmac.new(token.encode(), origin.encode(), "sha256").hexdigest()[:32]


class Proof:
    """Owns the proven token. A request through `self.source` waits until its token is proven."""

    def __init__(
        self,
        source: Source,
        database: Database,
        *,
        pay: Callable[[], None] = lambda: None,
        on_refusal: Callable[[Unproven], None] = lambda _: None,
        on_new_fence: Callable[[], None] = lambda: None,
        read_only: bool = False,
    ) -> None:
        self.name = source.credential.name
        self.source = source.using(self)
        self._unguarded = source
        self._store = InstallationRecord(database, source.name, source.installation)
        self._pay = pay
        self._on_refusal = on_refusal
        self._on_new_fence = on_new_fence
        self._read_only = read_only
        self._fence: Fence | None = None
        self._settled_at = 0.0
        self._proving = asyncio.Lock()
        self._proven: str | None = None
        self._witness: tuple[Fence, Witness] | None = None
        """The log that proved the last token. It is tried first, which saves a query."""
        self._last_failure: _FailedProof | None = None

    async def establish(self) -> Fence:
        """Prove the token against the store. Writes that rely on that must pass the fence."""
        token = await self._unguarded.credential.token(fresh=False)
        async with self._proving:
            self._fence = await self._prove(token)
        self._settled_at = time.monotonic() + _SETTLING
        return self._fence

    async def token(self, *, fresh: bool) -> str:
        fresh = fresh and time.monotonic() >= self._settled_at
        token = await self._unguarded.credential.token(fresh=fresh)
        if token != self._proven:
            async with self._proving:
                if token != self._proven and await self._prove(token) != self._fence:
                    self._on_new_fence()
        return token

    def forget(self) -> None:
        self._unguarded.credential.forget()

    async def require_shown(self, address: str) -> None:
        """Raise `TokenReplaced` if the token has changed to one that is refused this log.

        A name's first log decides for good which installation it stands for. A notice stream
        outlives its token by minutes, so it may announce that log after a wrong token is replaced.
        """
        with suppress(SourceError, TimeoutError):  # Neither says whose the token is.
            async with asyncio.timeout(_LONGEST_CHECK):
                token = await self._unguarded.credential.token(fresh=False)
                if token != self._proven:
                    self._pay()
                    try:
                        await self._as_seen_by(token).page(address, 0, 1)
                    except Refused as refusal:
                        if refusal.gone:
                            raise TokenReplaced from None

    async def disprove(self, overlap: AnothersLog) -> None:
        """The token has announced another name's log, and is refused while it shows that log."""
        refusal, token, self._proven = self._of_another(overlap.owner), self._proven, None
        await self._store.note_anothers_log(overlap.address)
        until = time.monotonic() + _REFUSAL_HOLDS
        self._last_failure = _FailedProof(token or "", await self._store.standing(), refusal, until)
        self._on_refusal(refusal)

    async def _prove(self, token: str) -> Fence:
        self._proven = None
        standing = await self._store.standing(create=not self._read_only)
        try:
            fence = await self._judge(token, standing)
        except Unproven as refusal:
            self._on_refusal(refusal)
            raise
        self._proven = token
        return fence

    async def _judge(self, token: str, standing: Standing) -> Fence:
        mark = fingerprint(self._unguarded.origin, token)
        if mark in standing.fingerprints and not standing.owner:
            return standing.fence
        last = self._last_failure
        if last and last[:2] == (token, standing) and time.monotonic() < last.until:
            raise last.error.with_traceback(None)
        try:
            confirmed = await self._is_confirmed(token, standing)
        except Unavailable as error:
            holds = _REFUSAL_HOLDS if isinstance(error, Unproven) else _OUTAGE_HOLDS
            until = time.monotonic() + max(holds, error.retry_after or 0)
            self._last_failure = _FailedProof(token, standing, error, until)
            raise
        if not confirmed and (holder := await self._store.other_holder(mark)):
            raise self._of_another(holder)
        if self._read_only:
            return standing.fence
        if standing.owner:
            await self._store.note_anothers_log(None)
        if confirmed:
            await self._store.remember(standing.fence, mark)
            return standing.fence
        await self._store.adopt(standing, mark, unread=self._unguarded.unique_addresses)
        return await self._judge(token, await self._store.standing(create=True))

    async def _is_confirmed(self, token: str, standing: Standing) -> bool:
        """Raises `Unproven` for a wrong token. False means that there is no evidence yet."""
        source = self._as_seen_by(token)
        unread = source.unique_addresses
        recognition = Recognition(source, self._store, standing, self._pay)
        if standing.owner and await recognition.answers(standing.anothers_log or ""):
            raise self._of_another(standing.owner)
        if self._witness and self._witness[0] == standing.fence:
            (_, witness), self._witness = self._witness, None
            if await self._ask(source, standing, [witness]):
                return True
        if witnesses := await self._store.witnesses(standing.accepted_at, unread=unread):
            if await self._ask(source, standing, witnesses):
                return True
            if holder := await self._store.other_holder(fingerprint(source.origin, token)):
                raise self._of_another(holder)
            raise self._refusal(f"it shows none of the {len(witnesses)} logs last stored")
        former = standing.accepted_at and await self._store.witnesses(None, unread=unread)
        if former:
            recognition = Recognition(
                source, self._store, standing._replace(accepted_at=None), self._pay
            )
            if await recognition.first_confirmed(former):
                raise self._refusal("it shows the logs of the one that was replaced")
        return False

    async def _ask(self, source: Source, standing: Standing, witnesses: list[Witness]) -> bool:
        recognition = Recognition(source, self._store, standing, self._pay)
        witness = await recognition.first_confirmed(witnesses)
        self._witness = (standing.fence, witness) if witness else None
        return witness is not None

    def _as_seen_by(self, token: str) -> Source:
        return self._unguarded.using(FixedToken(self._unguarded.credential, token))

    def _refusal(self, why: str) -> Unproven:
        return Unproven(
            f"{self.name} at {self._unguarded.origin} seems to be another "
            f"installation's: {why}; put the right token and URL back or, if the change is "
            f"meant, run `followd accept-installation {self._unguarded.installation}`"
        )

    def _of_another(self, owner: str) -> Unproven:
        return Unproven(
            f"{self.name} is a token of the installation {owner}; take it off the list or put the "
            f"right token there. If {owner} is to have this name instead, run "
            f"`followd rename-installation {owner} {self._unguarded.installation}`"
        )
