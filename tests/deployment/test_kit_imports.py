"""Nothing is imported from a kit. Each case has a process of its own, because imports can't be undone."""

import fractions
import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
NET = "class Net: pass\n"
PLANTED = "print('planted')\n" + NET
# It resolves each class, and then tries a library's optional import.
SITE = """
import contextlib, os, sys
from fedcm_lightning.config.classes import resolve
from fedcm_lightning.errors import ConfigError

before = list(sys.path)
for target in sys.argv[1:]:
    try:
        print(resolve("network", target, object).__name__)
    except ConfigError as error:
        print(str(error).rpartition(". ")[2])
with contextlib.suppress(ImportError):
    import optional
print([os.path.relpath(each) for each in sys.path if each not in before])
"""


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def kit(folder):
    modules = ("__init__", "planted", "optional", "flare/planted", "flare/optional")
    write(folder, {"kit.json": "{}"} | {f"{each}.py": PLANTED for each in modules})
    return folder


def printed(folder, *targets, python=(sys.executable, "-P")):
    """With `-P`, the path is that of an installed command."""
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run([*python, "-c", SITE, *targets], cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


@pytest.mark.parametrize("python", [(sys.executable, "-P"), (sys.executable,)], ids=["off the path", "on the path"])
@pytest.mark.parametrize("inside", [".", "flare"])
def test_a_site_started_in_its_kit_imports_nothing_from_it(tmp_path, inside, python):
    lines = printed(kit(tmp_path) / inside, "fractions.Fraction", "planted.Net", python=python)
    assert lines == ["Fraction", "It must be importable from outside the kit.", "[]"]


@pytest.mark.parametrize(
    "target", ["north.planted.Net", "north:Net", "north.flare.planted.Net", "kits.south.planted.Net", "link.Net"]
)
def test_a_kit_below_the_working_directory_is_no_package(tmp_path, target):
    for name in ("north", "kits/south", "optional"):
        kit(tmp_path / name)
    (tmp_path / "link.py").symlink_to(tmp_path / "north" / "planted.py")
    write(tmp_path, {"mine.py": NET})
    assert printed(tmp_path, target, "mine.Net", target) == [
        "It must be importable.",
        "Net",
        "It must be importable.",
        "['.']",
    ]


def test_a_kit_cannot_link_to_an_installed_module(tmp_path):
    (kit(tmp_path) / "alias.py").symlink_to(fractions.__file__)
    lines = printed(tmp_path, "alias.Fraction", python=(sys.executable,))
    assert lines == ["It must be importable from outside the kit.", "[]"]


def test_the_working_directory_is_added_only_for_a_class_that_is_there(tmp_path):
    write(tmp_path, {"optional.py": "print('optional')", "fractions.py": PLANTED, "helper.py": NET})
    write(tmp_path, {"mine/nets.py": "from helper import Net"})
    assert printed(tmp_path, "fractions.Fraction", "absent.Net") == ["Fraction", "It must be importable.", "[]"]
    assert printed(tmp_path, "mine.nets:Net") == ["Net", "optional", "['.']"]


def test_an_environment_made_inside_a_kit_still_works(tmp_path):
    venv.create(home := kit(tmp_path) / ".venv", symlinks=True)
    write(Path(sysconfig.get_path("purelib", "venv", {"base": home})), {"mine/__init__.py": "", "mine/nets.py": NET})
    assert printed(tmp_path, "mine.nets.Net", python=(home / "bin" / "python", "-P")) == ["Net", "[]"]
