"""Free text, and pictures that a pretrained model reads. Both become vectors as the table is read."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from fedcm_lightning.errors import ConfigError
from fedcm_lightning.tables import pretrained
from fedcm_lightning.tables.columns import Declared, Reading
from fedcm_lightning.tables.pictures import as_picture
from fedcm_lightning.tables.types.vector import Vector, packed

DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


class Text(Vector):
    declared_as = {"text": ("encoder",)}  # noqa: RUF012

    @classmethod
    def declare(cls, kind: str, options: Mapping[str, Any], where: str) -> Declared:
        """Also of an image that isn't drawn."""
        if not isinstance(encoder := options.get("encoder", DEFAULT_ENCODER), str) or not encoder:
            raise ConfigError(f"{where}: encoder must be a model of the Hugging Face hub, or a folder.")
        return Declared("text", options={"encoder": encoder, "shown": kind}, wide=True)

    @classmethod
    def clean(cls, cells: pd.Series, declared: Declared, reading: Reading) -> pd.Series:
        encoder = declared.options["encoder"]
        if declared.options["shown"] == "text":
            return packed(cells, reading, lambda own: pretrained.of_texts(encoder, [*map(str, own)]))

        def pictures(own: pd.Series) -> list:
            return [as_picture(cell, reading.folder, f"{reading.where}, row {row}") for row, cell in own.items()]

        return packed(cells, reading, lambda own: pretrained.of_pictures(encoder, pictures(own)))


def encoded_pictures(pictures: pd.Series, encoder: str) -> pd.Series:
    """The clean cells of an image column, as those of a vector."""
    present = pictures.dropna()
    vectors: Any = pretrained.of_pictures(encoder, [*present]) if len(present) else []
    return pd.Series([each.tobytes() for each in vectors], present.index, object, pictures.name).reindex(pictures.index)
