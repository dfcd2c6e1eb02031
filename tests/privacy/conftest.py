import random
import secrets

import pytest


@pytest.fixture
def fix_noise(monkeypatch):
    """Each call starts the same stream again."""

    def fix():
        monkeypatch.setattr(secrets, "token_bytes", random.Random(0).randbytes)

    fix()
    return fix
