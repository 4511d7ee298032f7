"""Shows what another process logs in the driver's own log, where secrets are concealed and repeats are dropped."""

import asyncio
import logging
from collections.abc import Iterable
from typing import Any

Logged = dict[str, Any]  # the attributes of a log record


class LogSender(logging.Handler):
    """This handler keeps the records of rlx's loggers until the driver asks for them."""

    def __init__(self, attributes: Iterable[str] = ()) -> None:
        """`attributes` are further ones to send along, where a record has them."""
        super().__init__()
        self._attributes = ["name", "levelno", "levelname", *attributes]
        self._records: list[Logged] = []
        self._loop = asyncio.get_running_loop()
        self._logged = asyncio.Event()
        logger = logging.getLogger("rlx")
        logger.handlers, logger.propagate = [self], False
        logger.setLevel(logging.INFO)

    def emit(self, record: logging.LogRecord) -> None:
        attributes = {name: getattr(record, name) for name in self._attributes if hasattr(record, name)}
        self._records.append(attributes | {"msg": record.getMessage()})
        self._loop.call_soon_threadsafe(self._logged.set)

    async def next(self) -> list[Logged]:
        """Wait for a record, for as long as it takes, and return all that are there."""
        await self._logged.wait()
        self._logged.clear()
        return self.take()

    def take(self) -> list[Logged]:
        records, self._records = self._records, []
        return records


class LogReceiver:
    """This logs the records of other processes. Of those that share a value of `once_by`, it takes only the first."""

    def __init__(self, once_by: str) -> None:
        self._once_by = once_by
        self._seen: set[object] = set()

    def show(self, records: Iterable[Logged]) -> None:
        for attributes in records:
            kind = attributes.get(self._once_by, (attributes["name"], attributes["msg"]))
            if kind not in self._seen:
                self._seen.add(kind)
                logging.getLogger(attributes["name"]).handle(logging.makeLogRecord(attributes))
