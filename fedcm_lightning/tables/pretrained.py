"""Frozen models of the Hugging Face hub, or of a folder, that turn texts and pictures into vectors."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from typing import Any

import numpy as np
import pandas as pd

from fedcm_lightning.errors import ConfigError
from fedcm_lightning.tables.pictures import Picture, read_picture

BATCH, WORKERS = 32, 4
MOST_TOKENS, SIDE = 256, 224


@lru_cache(maxsize=2)
def _loaded(name: str, reads: str) -> tuple[Any, Any]:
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


def of_texts(name: str, texts: Sequence[str]) -> np.ndarray:
    """The mean over a text's tokens. A long one is read in pieces, so that none of it is lost."""
    import torch

    (model, tokenizer), (codes, distinct) = _loaded(name, "input_ids"), pd.factorize(np.array(texts, object))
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


def of_pictures(name: str, pictures: Sequence[Picture]) -> np.ndarray:
    """The model's pooled output. A picture is squeezed to a square and not cropped, since its edges may matter."""
    import torch

    (model, stated), (codes, distinct) = _loaded(name, "pixel_values"), pd.factorize(np.array(pictures, object))
    size = stated.get("crop_size") or stated.get("size") or SIDE
    read = partial(read_picture, size=min(size.values()) if isinstance(size, dict) else size, channels=3)
    mean, std = (torch.tensor(stated.get(key, 0.5)).view(-1, 1, 1) for key in ("image_mean", "image_std"))
    found = []
    with torch.no_grad(), ThreadPoolExecutor(WORKERS) as workers:
        for start in range(0, len(distinct), BATCH):
            pixels = torch.from_numpy(np.stack([*workers.map(read, distinct[start : start + BATCH])]))
            output = model(pixel_values=((pixels + 1) / 2 - mean) / std)
            states = output.last_hidden_state
            # A transformer's first token is its summary. Its pooler may be untrained.
            found.append(states[:, 0] if states.dim() == 3 else states.mean((2, 3)))
    return torch.cat(found).numpy()[codes]
