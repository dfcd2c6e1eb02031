"""The key that the sites hold in common, and sums under it.

Numbers are encrypted with BFV (Fan and Vercauteren, 2012) from Microsoft SEAL, through TenSEAL. Unlike CKKS it is
exact, so a decrypted sum says nothing about the key (Li and Micciancio, 2021), and a zero stays a zero. Text is
encrypted and authenticated with Fernet.
"""

import base64
import hashlib
import json
import os
import secrets
from collections.abc import Mapping, Sequence
from functools import cache, reduce
from importlib.util import find_spec
from operator import iadd
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedcm_lightning.errors import ConfigError, PolicyError

SLOTS = 8192  # whole numbers in one ciphertext
_PLAIN_MODULUS = 2**60 - 2**14 + 1  # the largest prime under 2**60 that allows as many
_COEFFICIENT_BITS = [40, 40, 30]  # SEAL refuses parameters that give less than 128 bits of security

# The worth of each whole number that stands for a real one. A sum of those must stay under half the modulus, so each
# is under 2**58 times the site's share of an average, or under 2**46 as one of the `MOST_TERMS` of a sum.
_UNITS = {"float32": (2.0**-42,), "float64": (2.0**72, 2.0**26, 2.0**-20, 2.0**-66)}
_LARGEST = {"float32": 2.0**16, "float64": 2.0**118}
MOST_TERMS = 2**12
_FILLERS = 8  # random numbers that follow a site's own, so that its checksum says nothing about them

Layout = list[tuple[str, list[int], str]]  # each tensor's name, shape and type


def require_tenseal() -> None:
    if find_spec("tenseal") is None:
        raise ConfigError(
            "privacy.secure_aggregation needs TenSEAL. Install the extra: run `pip install '.[flare]'` in the "
            "project's folder."
        )


def write_key(path: Path) -> str:
    """Make a new key, in a file that only this user can read, and give its fingerprint."""
    require_tenseal()
    from cryptography.fernet import Fernet

    context = _new_context().serialize(save_public_key=False, save_secret_key=True, save_relin_keys=False)
    parts = {"bfv": base64.b64encode(context).decode(), "fernet": Fernet.generate_key().decode()}
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
        json.dump(parts | {"checksum": secrets.token_hex(32)}, file)
    return Key(path).fingerprint


class Key:
    def __init__(self, path: Path) -> None:
        require_tenseal()
        import tenseal
        from cryptography.fernet import Fernet

        try:
            parts = json.loads(path.read_bytes())
            self._context = tenseal.context_from(base64.b64decode(parts["bfv"]), n_threads=1)
            self._fernet, self._checksum_key = Fernet(parts["fernet"]), bytes.fromhex(parts["checksum"])
        except (OSError, KeyError, TypeError, ValueError, RuntimeError) as error:
            raise ConfigError(f"{path} is no key that fedcm-key made ({error}). Copy the sites' key again.") from error
        self.fingerprint = hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]
        self.seed = int(self.digest("seed"), 16)  # of what the sites must draw alike

    def digest(self, text: str) -> str:
        """The same at every site, and nothing that the coordinator can work out."""
        return hashlib.blake2b(text.encode(), key=self._checksum_key, digest_size=16).hexdigest()

    def seal(self, content: bytes) -> str:
        return self._fernet.encrypt(content).decode()

    def unseal(self, token: str) -> bytes:
        from cryptography.fernet import InvalidToken

        try:
            return self._fernet.decrypt(token)
        except InvalidToken:
            raise PolicyError("it was sent something that no holder of its `key` made") from None

    def encrypt(
        self, tensors: Mapping[str, Tensor], subject: str, shares: Mapping[str, Tensor] | None = None
    ) -> tuple[list[Tensor], str]:
        """The ciphertexts, and a checksum that adds up over the sites as they do.

        A float32 tensor is a term of an average, and is multiplied by its `shares`, which add up to 1 over the sites.
        Others are terms of a sum of up to `MOST_TERMS`. No sum overflows, since a term past its limit is refused.
        """
        import tenseal

        fillers = np.array([secrets.randbits(45) for _ in range(_FILLERS)])
        numbers = np.concatenate(
            [*(_whole_numbers(each, (shares or {}).get(name)) for name, each in tensors.items()), fillers]
        )
        chunks = (numbers[start : start + SLOTS].tolist() for start in range(0, len(numbers), SLOTS))
        encrypted = [_as_tensor(tenseal.bfv_vector(self._context, each).serialize()) for each in chunks]
        return encrypted, self._checksum(numbers, subject).tobytes().hex()

    def decrypt(
        self, total: Sequence[Tensor], layout: Layout, subject: str, checksums: Sequence[str]
    ) -> dict[str, Tensor] | None:
        """None unless `total` is the sum of exactly the ciphertexts that these checksums came with."""
        sizes = [int(np.prod(shape)) * len(_UNITS[kind]) for _, shape, kind in layout]
        numbers = np.concatenate([np.array(_load(self._context, each).decrypt(), np.int64) for each in total])
        expected = np.frombuffer(bytes.fromhex("".join(checksums)), np.uint64).reshape(-1, 2).sum(0)
        if len(numbers) != sum(sizes) + _FILLERS or (self._checksum(numbers, subject) != expected).any():
            return None
        return {
            name: _real_numbers(each, kind).view(shape)
            for (name, shape, kind), each in zip(layout, np.split(numbers, np.cumsum(sizes)), strict=False)
        }

    def _checksum(self, numbers: np.ndarray, subject: str) -> np.ndarray:
        """Two weighted sums, whose weights only the sites know."""
        weights = hashlib.shake_256(self._checksum_key + subject.encode()).digest(16 * len(numbers))
        return np.frombuffer(weights, "<u8").reshape(2, -1) @ numbers.astype(np.uint64)


def layout_of(tensors: Mapping[str, Tensor]) -> Layout:
    return [(name, [*each.shape], _kind(each)) for name, each in tensors.items()]


def load_ciphertexts(sent: Sequence[Tensor]) -> list[Any]:
    """For `add`. Raises ValueError if one is malformed."""
    return [_load(_adding_context(), each) for each in sent]


def add(sites: Sequence[Sequence[Any]]) -> list[Tensor]:
    """The encrypted sum of each site's loaded ciphertexts. It takes no key."""
    return [_as_tensor(reduce(iadd, each).serialize()) for each in zip(*sites, strict=True)]


def _kind(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _whole_numbers(tensor: Tensor, shares: Tensor | None) -> np.ndarray:
    """The last digit is rounded away from zero, so that no tiny second moment of an optimiser becomes zero."""
    values, kind, digits = tensor.detach().cpu().double(), _kind(tensor), []
    if not (values.abs() < _LARGEST[kind] / (MOST_TERMS if shares is None and kind == "float32" else 1)).all():
        raise ValueError("a number to encrypt is NaN or enormous. If training diverged, lower federation.lr")
    rest = (values if shares is None else values * shares.cpu().view(-1, *[1] * (values.dim() - 1))).numpy().ravel()
    for unit in _UNITS[kind][:-1]:
        digits.append(np.rint(rest / unit))
        rest = rest - digits[-1] * unit
    return np.concatenate([*digits, np.sign(rest) * np.ceil(np.abs(rest) / _UNITS[kind][-1])]).astype(np.int64)


def _real_numbers(numbers: np.ndarray, kind: str) -> Tensor:
    units = np.array(_UNITS[kind])
    return torch.from_numpy((units @ numbers.reshape(len(units), len(numbers) // len(units))).astype(kind))


def _new_context() -> Any:
    import tenseal

    symmetric = tenseal.ENCRYPTION_TYPE.SYMMETRIC
    return tenseal.context(tenseal.SCHEME_TYPE.BFV, SLOTS, _PLAIN_MODULUS, _COEFFICIENT_BITS, symmetric, n_threads=1)


@cache
def _adding_context() -> Any:
    """Adding needs only the parameters. The key that comes with them is unrelated to the sites'."""
    return _new_context()


def _load(context: Any, sent: Tensor) -> Any:
    import tenseal

    try:
        return tenseal.bfv_vector_from(context, sent.numpy().tobytes())
    except RuntimeError as error:
        raise ValueError("it holds no ciphertext") from error


def _as_tensor(content: bytes) -> Tensor:
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)
