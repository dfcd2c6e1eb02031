"""A DICOM file's picture, as a viewer shows it. Nothing else of the file is read."""

import numpy as np
from PIL import Image

from fedcm_lightning.tables.limits import MAX_PIXELS


def holds(path: str) -> bool:
    from pydicom.misc import is_dicom  # slow to import

    return is_dicom(path)


def read(path: str) -> Image.Image:
    """Grey values pass the file's rescaling and its window. Without a window, all that its bits allow is shown."""
    from pydicom import dcmread, pixels

    try:
        file = dcmread(path)
        if int(file.get("NumberOfFrames") or 1) > 1:
            raise ValueError(f"it has {file.NumberOfFrames} frames, and a cell holds one picture")
        if file.Rows * file.Columns > MAX_PIXELS:
            raise Image.DecompressionBombError
        stored, levels = file.pixel_array, 2**file.BitsStored
        if file.PhotometricInterpretation == "PALETTE COLOR":
            stored = pixels.apply_color_lut(stored, file)
            levels = np.iinfo(stored.dtype).max + 1
        if stored.ndim == 3:
            return Image.fromarray(np.rint(stored / (levels - 1) * 255).astype(np.uint8))
        ends = np.array([0, levels - 1]) - levels // 2 * file.PixelRepresentation
        shown, ends = (pixels.apply_voi_lut(pixels.apply_modality_lut(each, file), file) for each in (stored, ends))
    except (AttributeError, EOFError, RuntimeError, NotImplementedError) as error:
        raise ValueError(str(error).splitlines()[0]) from error
    grey = ((shown - ends.min()) / max(1e-9, np.ptp(ends))).clip(0, 1)
    grey = 1 - grey if file.PhotometricInterpretation == "MONOCHROME1" else grey
    return Image.fromarray(np.rint(grey * (2**16 - 1)).astype(np.uint16))
