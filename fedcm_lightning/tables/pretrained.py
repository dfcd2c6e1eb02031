"""Frozen models that turn texts and pictures into vectors: from the Hugging Face hub or a folder, or built in."""

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache, partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import platformdirs

from fedcm_lightning.errors import ConfigError
from fedcm_lightning.tables.pictures import Picture, as_picture, read_picture

if TYPE_CHECKING:
    from torch import Tensor

BATCH, WORKERS = 32, 4
MOST_TOKENS, SIDE = 256, 224
BUILT_IN = "built-in"


@lru_cache(maxsize=2)
def loaded(name: str, reads: str) -> tuple[Any, Any]:
    """The model, with its tokenizer or the settings of its pictures."""
    try:
        import transformers
    except ImportError as error:
        raise ConfigError("A pretrained encoder needs the extra `encoders`: pip install '.[encoders]'.") from error
    transformers.logging.disable_progress_bar()
    try:
        model = (
            transformers.AutoModel.from_pretrained(name, trust_remote_code=False, use_safetensors=True).float().eval()
        )
        if model.main_input_name != reads:
            raise ConfigError(f'The encoder "{name}" reads no {"text" if reads == "input_ids" else "pictures"}.')
        if reads == "input_ids":
            return model, transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        return model, transformers.ImageProcessingMixin.get_image_processor_dict(name)[0]
    except (OSError, ValueError) as error:
        raise ConfigError(
            f'The encoder "{name}" can\'t be loaded. Name a model of the Hugging Face hub that has safetensors weights '
            f"and no code of its own, or its folder. {str(error).splitlines()[0]}"
        ) from error


def width(name: str) -> int:
    """Of a picture's vector."""
    return _of_pictures(name, [as_picture(np.zeros((8, 8), np.uint8), Path(), "")]).shape[1]


def of_texts(name: str, texts: Sequence[str]) -> np.ndarray:
    return _kept(name, "input_ids", (each.encode() for each in texts), partial(_of_texts, name, texts))


def of_pictures(name: str, pictures: Sequence[Picture]) -> np.ndarray:
    work = partial(_of_pictures, name, pictures)
    contents = (each if isinstance(each, bytes) else Path(each).read_bytes() for each in pictures)
    return work() if name == BUILT_IN else _kept(name, "pixel_values", contents, work)


def _kept(name: str, reads: str, contents: Iterable[bytes], work: Callable[[], np.ndarray]) -> np.ndarray:
    """A column's vectors wait in the user's cache, under a hash of its cells and of the model's weights."""
    model, stated = loaded(name, reads)
    key = hashlib.sha256(repr(stated if isinstance(stated, dict) else len(stated)).encode())
    for each in chain((weight.numpy().tobytes() for weight in model.state_dict().values()), contents):
        key.update(hashlib.sha256(each).digest())
    path = platformdirs.user_cache_path("fedcm-lightning") / "encoded" / f"{key.hexdigest()}.npy"
    with suppress(OSError, ValueError, EOFError):  # absent, or cut short
        return np.load(path)
    vectors = work()
    with suppress(OSError):  # a home that can't be written to
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        np.save(path, vectors)
    return vectors


def _of_texts(name: str, texts: Sequence[str]) -> np.ndarray:
    """The mean over a text's tokens. A long one is read in pieces, so that none of it is lost."""
    import torch

    (model, tokenizer), (codes, distinct) = loaded(name, "input_ids"), pd.factorize(np.array(texts, object))
    length = min(MOST_TOKENS, tokenizer.model_max_length, getattr(model.config, "max_position_embeddings", MOST_TOKENS))
    pieces = tokenizer([*distinct], truncation=True, max_length=length, return_overflowing_tokens=True)
    owners, tokens = torch.tensor(pieces["overflow_to_sample_mapping"]), pieces["input_ids"]
    sums, counts = torch.zeros(len(distinct), model.config.hidden_size), torch.zeros(len(distinct), 1)
    with torch.no_grad():
        for batch in torch.tensor([*map(len, tokens)]).argsort(stable=True).split(BATCH):
            own = [torch.tensor(tokens[at]) for at in batch]
            ids = torch.nn.utils.rnn.pad_sequence(own, True, tokenizer.pad_token_id or 0)
            mask = torch.nn.utils.rnn.pad_sequence([*map(torch.ones_like, own)], True)
            states = model(input_ids=ids, attention_mask=mask).last_hidden_state
            sums.index_add_(0, owners[batch], (states * mask[..., None]).sum(1))
            counts.index_add_(0, owners[batch], mask.sum(1, keepdim=True).float())
    return (sums / counts.clamp(min=1)).numpy()[codes]


def _of_pictures(name: str, pictures: Sequence[Picture]) -> np.ndarray:
    """A picture is squeezed to a square and not cropped, since its edges may matter."""
    import torch

    from fedcm_lightning.tables import random_features

    codes, distinct = pd.factorize(np.array(pictures, object))
    encode, size = (
        (random_features.encode, random_features.SIDE)
        if name == BUILT_IN
        else (partial(pooled, *(pair := loaded(name, "pixel_values"))), side(pair[1]))
    )
    read, found = partial(read_picture, size=size, channels=3), []
    with torch.no_grad(), ThreadPoolExecutor(WORKERS) as workers:
        for start in range(0, len(distinct), BATCH):
            found.append(encode(torch.from_numpy(np.stack([*workers.map(read, distinct[start : start + BATCH])]))))
    return torch.cat(found).numpy()[codes]


def side(stated: Mapping[str, Any]) -> int:
    size = stated.get("crop_size") or stated.get("size") or SIDE
    return min(size.values()) if isinstance(size, dict) else size


def pooled(model: Any, stated: Mapping[str, Any], pixels: "Tensor") -> "Tensor":
    """Of colour pictures from -1 to 1. A transformer's first token is its summary; its pooler may be untrained."""
    mean, std = (pixels.new_tensor(stated.get(key, 0.5)).view(-1, 1, 1) for key in ("image_mean", "image_std"))
    states = model(pixel_values=((pixels + 1) / 2 - mean) / std).last_hidden_state
    return states[:, 0] if states.dim() == 3 else states.mean((2, 3))
