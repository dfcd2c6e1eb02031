"""Where the package's log goes. Left alone, Python shows its warnings on standard error and nothing else."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

PACKAGE = "fedcm_lightning"


class _Forwarder(logging.Handler):
    def __init__(self, receive: Callable[[str], object]) -> None:
        super().__init__()
        self.receive = receive

    def emit(self, record: logging.LogRecord) -> None:
        self.receive(self.format(record))


@contextmanager
def routed(receive: Callable[[str], object], name: str = PACKAGE) -> Iterator[None]:
    """For the block, in every thread, what is logged under `name` goes to `receive` and nowhere else.

    A site's log can quote a cell, so it must not reach the handlers that Hydra or a tracker puts on the root logger.
    """
    logger = logging.getLogger(name)
    handlers, propagate, level = logger.handlers, logger.propagate, logger.level
    logger.handlers, logger.propagate = [_Forwarder(receive)], False
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.handlers, logger.propagate = handlers, propagate
        logger.setLevel(level)


@contextmanager
def captured(name: str = PACKAGE) -> Iterator[list[str]]:
    """The messages that are logged under `name` in the block. They aren't shown.

    >>> with captured() as messages:
    ...     logging.getLogger("fedcm_lightning.study").info("Round %d.", 1)
    >>> messages
    ['Round 1.']
    """
    messages: list[str] = []
    with routed(messages.append, name):
        yield messages
