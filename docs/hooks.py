"""What MkDocs takes from outside `docs/`: the home page and the list of pages from the README, and `conf/`."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
CONF = ROOT / "conf"
SETTINGS = "<!-- conf -->"


def readme() -> str:
    return (ROOT / "README.md").read_text(encoding="utf-8").replace("](docs/", "](")


def on_config(config: MkDocsConfig) -> None:
    pages = re.findall(r"^\| \[(.+?)\]\(([\w-]+\.md)\) \|", readme(), re.MULTILINE)
    config.nav = [{"Home": "index.md"}, *({title: page} for title, page in pages)]


def on_files(files: Files, config: MkDocsConfig) -> None:
    files.append(File.generated(config, "index.md", content=readme()))


def on_page_markdown(markdown: str, **_: Any) -> str:
    """A link to a file of `conf/` leads to its place in the reference."""
    linked = re.sub(
        r"\]\(\.\./conf/([\w/]*)(?:\.yaml)?\)", lambda found: f"](reference-settings.md#{_anchor(found[1])})", markdown
    )
    return linked.replace(SETTINGS, "\n".join(_settings())) if SETTINGS in linked else linked


def _settings() -> Iterator[str]:
    yield "## Commands\n"
    for path in sorted(CONF.glob("*.yaml"), key=lambda each: (each.stem != "train", each.stem)):
        if (ROOT / "fedcm_lightning" / "cli" / f"{path.stem}.py").exists():
            yield _file(f"fedcm-{path.stem}", path)
    for group in sorted({path.parent for path in CONF.glob("*/*.yaml")}):
        yield f"## `{group.name}`\n"
        yield from (_file(f"{group.name}={path.stem}", path) for path in sorted(group.glob("*.yaml")))


def _file(title: str, path: Path) -> str:
    anchor = _anchor(path.relative_to(CONF).with_suffix("").as_posix())
    return f"### `{title}` {{#{anchor}}}\n\n```yaml\n{path.read_text(encoding='utf-8')}```\n"


def _anchor(name: str) -> str:
    return name.replace("/", "-") or "commands"
