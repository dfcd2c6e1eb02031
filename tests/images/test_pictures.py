"""Image columns as files: what is read, and what is refused."""

import numpy as np
import pandas as pd
import pydicom
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image

from fedcm_lightning.errors import DataError
from fedcm_lightning.tables import TableSettings, agree, check, prepare_sites, read_sites, summarise
from fedcm_lightning.tables.pictures import as_array, as_picture, read_picture

TYPES = {"scan": "image"}
GREY = np.random.default_rng(0).integers(256, size=(8, 8), dtype=np.uint8)


def site_with(folder, cell, name="north"):
    (folder / "scans").mkdir(exist_ok=True)
    Image.fromarray(GREY).save(folder / "scans" / "Good one.png")
    (folder / f"{name}.csv").write_text(f"y,scan\n0,scans/Good one.png\n1,{cell}\n")
    return TableSettings(path=str(folder), types=TYPES, missing=["lost"])


@pytest.mark.parametrize("cell", ["scans/Good one.png", "scans\\Good one.png", " ./scans/Good one.png ", "{folder}"])
def test_paths_start_from_the_table(tmp_path, cell):
    table = read_sites(site_with(tmp_path, cell.format(folder=tmp_path / "scans" / "Good one.png")))["north"]
    assert np.array_equal(as_array(read_picture(table["scan"][1], 8, 1)), GREY)


@pytest.mark.parametrize("cell", ["", "NA", "?", "Lost"])
def test_an_empty_cell_is_missing(tmp_path, cell):
    assert read_sites(site_with(tmp_path, cell))["north"]["scan"].isna().tolist() == [False, True]


def truncated(path):
    Image.fromarray(np.tile(GREY, (9, 9))).save(path)
    path.write_bytes(path.read_bytes()[:-150])


@pytest.mark.parametrize(
    ("name", "write", "reason"),
    [
        ("good one.png", lambda path: None, 'exist \\(closest: "Good one.png"'),
        ("text.png", lambda path: path.write_text("no picture"), "no PNG, JPEG or DICOM"),
        ("other.gif", Image.fromarray(GREY).save, "no PNG, JPEG or DICOM"),
        ("cut.png", truncated, "can't be read"),
        ("cut.jpg", truncated, "can't be read"),
        ("large.png", lambda path: Image.new("1", (7000, 6000)).save(path), "more than 40,000,000 pixels"),
        ("vast.png", lambda path: Image.new("1", (14000, 14000)).save(path), "more than 40,000,000 pixels"),
    ],
)
def test_a_bad_picture_is_named_with_its_row(tmp_path, name, write, reason):
    settings = site_with(tmp_path, f"scans/{name}")
    write(tmp_path / "scans" / name)
    with pytest.raises(DataError, match=f'north.csv, column "scan", row 3: .*scans/{name}.*{reason}'):
        read_sites(settings)


def test_paths_that_are_not_declared_get_a_hint(tmp_path):
    site_with(tmp_path, "scans/Good one.png")
    with pytest.raises(DataError, match="names a picture"):
        read_sites(TableSettings(path=str(tmp_path)))


def turned(path):
    exif = Image.Exif()
    exif[0x0112] = 6  # shown after a quarter turn clockwise
    Image.fromarray(np.rot90(GREY)).save(path, exif=exif)


@pytest.mark.parametrize(
    "write",
    [
        Image.fromarray(GREY.astype(np.uint16) * 257).save,
        Image.fromarray(GREY).convert("RGB").save,
        Image.fromarray(GREY).convert("P").save,
        Image.fromarray(np.dstack([0 * GREY, 255 - GREY])).save,  # black ink on nothing
        turned,
    ],
)
@pytest.mark.parametrize("channels", [1, 3])
def test_every_way_to_save_a_picture_reads_alike(tmp_path, write, channels):
    write(tmp_path / "scan.png")
    assert np.allclose(read_picture(str(tmp_path / "scan.png"), 8, channels), GREY / 127.5 - 1, atol=1e-4)


@settings(derandomize=True, deadline=None, max_examples=25)
@given(arrays(np.uint8, st.sampled_from([(8, 8), (9, 9, 3)])))
def test_arrays_round_trip(array):
    for form in (array, array / 255):
        assert np.array_equal(as_array(read_picture(as_picture(form, None, ""), len(array), 2 * array.ndim - 3)), array)


@pytest.mark.parametrize("array", [GREY * 1.0, np.zeros((3, 8, 8)), np.zeros(8), np.full((8, 8), np.nan)])
def test_an_array_that_is_no_picture_is_refused(array):
    with pytest.raises(DataError, match="row 1: an array must be"):
        prepare_sites({"north": pd.DataFrame({"scan": [GREY, array]})}, TableSettings(types=TYPES))


def test_the_sites_agree_on_colour_and_the_check_flags_a_grey_site():
    frames = {"north": pd.DataFrame({"scan": [GREY]}), "south": pd.DataFrame({"scan": [np.zeros((20, 12, 3))]})}
    summaries = {
        site: summarise(each, TYPES) for site, each in prepare_sites(frames, TableSettings(types=TYPES)).items()
    }
    schema = agree(summaries, ["scan"], TYPES, kinds=4)
    assert (schema["scan"].channels, schema["scan"].side) == (3, 20)
    assert 'is grey at "north"' in check(summaries, schema).flags[0]


def test_a_dicom_file_is_read_as_a_viewer_shows_it(tmp_path):
    def saved(stored, interpretation="MONOCHROME2", **tags):
        file = pydicom.Dataset()
        file.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
        file.set_pixel_data(stored.astype(np.uint16), interpretation, 12)
        file.update(tags)
        file.save_as(tmp_path / "scan", enforce_file_format=True)
        return read_picture(as_picture("scan", tmp_path, "Row 1"), 8, 1)[0]

    ramp = np.linspace(0, 4095, 64).reshape(8, 8).round()
    assert saved(ramp) == pytest.approx(ramp / 4095 * 2 - 1, abs=1e-3)
    assert saved(ramp, "MONOCHROME1") == pytest.approx(1 - ramp / 4095 * 2, abs=1e-3)
    windowed = saved(ramp, RescaleSlope=1, RescaleIntercept=-1024, WindowCenter=40, WindowWidth=400)
    assert windowed == pytest.approx(((ramp - 1024 - 40) / 200).clip(-1, 1), abs=0.01)
    with pytest.raises(DataError, match="2 frames"):
        saved(np.stack([ramp, ramp]))
