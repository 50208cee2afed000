"""A MkDocs hook: the pages that live at the top of the repository join the site."""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

PAGES = {
    "README.md": "index.md",
    "CONTRIBUTING.md": "contributing.md",
    "CHANGELOG.md": "changelog.md",
}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for source, page in PAGES.items():
        text = Path(config.config_file_path).with_name(source).read_text(encoding="utf-8")
        text = re.sub(r"(?<=\]\()[^)#]+", lambda link: _on_site(link[0]), text)
        files.append(File.generated(config, page, content=text))
    return files


def _on_site(target: str) -> str:
    return PAGES.get(target, target.removeprefix("docs/"))
