"""`python -m ...supervisor MODULE ARGUMENTS` runs a module, and ends it and all it started when standard input closes.

The parent holds the other end of that pipe, so even a parent that is killed outright leaves nothing running.
"""

import os
import runpy
import sys
import threading
from contextlib import suppress

import psutil

from fedcm_lightning.config.classes import shun_kits


def _end_with_parent() -> None:
    while os.read(0, 1):
        pass
    for process in (*psutil.Process().children(recursive=True), psutil.Process()):
        with suppress(psutil.NoSuchProcess):
            process.kill()


if __name__ == "__main__":
    threading.Thread(target=_end_with_parent, daemon=True).start()
    shun_kits()  # FLARE adds a workspace's `custom` folders to the path
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
