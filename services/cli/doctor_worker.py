"""The hidden command that `doctor` and `register` run in each engine's environment."""

from ..doctor.worker import work
from .arguments import current_engine


def doctor_worker() -> None:
    work(current_engine())
