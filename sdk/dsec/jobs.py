"""A job: all the sandboxes that were created with one `job` name."""

from dsec.blocking import Face
from dsec.connection import Connection


class AsyncJob:
    def __init__(self, connection: Connection, name: str) -> None:
        self.name = name
        self._connection = connection


class Job(Face[AsyncJob]):
    pass
