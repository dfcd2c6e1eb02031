"""The manual's walk-throughs print what they show, and the tests that it cites exist."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
NUMBER = re.compile(r"-?\d+\.\d+")


@pytest.mark.parametrize("page", ["tutorial.md", "survival.md", "tutorial-paper.md"])
def test_a_page_prints_what_it_shows(page, tmp_path):
    shutil.copytree(ROOT / "docs", tmp_path / "docs")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    commands, printed, compared = {"sh": ["sh", "-ec"], "python": [sys.executable, "-c"]}, "", 0
    for language, block in re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL):
        if language in commands:
            done = subprocess.run(
                [*commands[language], block], cwd=tmp_path, env=environment, capture_output=True, text=True
            )
            assert done.returncode == 0, done.stderr
            assert "Warning" not in done.stderr
            printed = done.stdout
        elif language == "text":
            found = re.search(
                r"\s+".join(NUMBER.pattern.join(map(re.escape, NUMBER.split(word))) for word in block.split()), printed
            )
            assert found, printed
            shown, seen = ([*map(float, NUMBER.findall(each))] for each in (block, found[0]))
            assert seen == pytest.approx(shown, rel=0.05, abs=0.01)
            compared += 1
    assert compared == 2 and len([*tmp_path.glob("*.html")]) == 1


def test_the_threat_model_cites_tests_that_exist():
    cited, file = re.findall(r"`([\w/.]*)::(\w+)`", (ROOT / "docs" / "threat-model.md").read_text()), None
    assert cited
    for name, test in cited:
        file = ROOT / "tests" / (name if "/" in name else f"deployment/{name}") if name else file
        assert f"def {test}(" in file.read_text()
