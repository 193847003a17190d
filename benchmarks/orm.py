"""The handlers' row, written through a SQLAlchemy session as the manual shows it."""

import asyncpg
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from followd.sqlalchemy import session

from .effects import Event


class _Base(DeclarativeBase):
    pass


class _Effect(_Base):
    __tablename__ = "effects_rows"
    position: Mapped[int] = mapped_column(primary_key=True)
    log_id: Mapped[str]
    sequence: Mapped[int]
    type: Mapped[str]


async def write(event: Event, tx: asyncpg.Connection) -> None:
    async with session(tx) as opened:
        opened.add(_Effect(log_id=event.log_id, sequence=event.sequence, type=event.type))
