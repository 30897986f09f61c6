"""MkDocs hooks that make a site of Markdown that is written for GitHub.

The README becomes the home page. Whatever a page links to outside `docs/` joins the site under `source/`.
"""

import json
import posixpath
import re
from pathlib import Path

from mkdocs.exceptions import PluginError
from mkdocs.structure.files import File

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"
README = ROOT / "README.md"
IMAGES = {".png", ".svg"}

# Code comes first, so that what looks like a link inside it is left alone.
CODE_OR_LINK = re.compile(r"^```.*?^```|`[^`\n]*`|\]\((?![a-z]+:)(?P<path>[^)#\s]+)", re.DOTALL | re.MULTILINE)
API_COMMENT = re.compile(r"^<!-- (::: [\w.]+) -->$", re.MULTILINE)


def site_path(path):
    if path == README:
        return "index.md"
    if path.is_relative_to(DOCS) and path.suffix in {".md", *IMAGES}:
        return path.relative_to(DOCS).as_posix()
    name = f"source/{path.relative_to(ROOT).as_posix()}"
    if path.is_dir():
        return f"{name}/files.md"
    if path.suffix == ".ipynb":
        return name.removesuffix(".ipynb") + ".md"
    # Browsers show a text file, where they would download a script. MkDocs leaves out names that start with a dot.
    return name.replace("/.", "/dot-") + ("" if path.suffix in {".md", *IMAGES} else ".txt")


def markdown_of(path):
    if path.is_dir():
        names = sorted(child.name for child in path.iterdir() if not child.name.startswith((".", "__pycache__")))
        return f"# {path.relative_to(ROOT).as_posix()}\n\n" + "".join(f"- [`{name}`]({name})\n" for name in names)
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".ipynb":
        cells = ((cell["cell_type"], "".join(cell["source"])) for cell in json.loads(text)["cells"])
        return "\n\n".join(f"```python\n{source}\n```" if kind == "code" else source for kind, source in cells)
    return API_COMMENT.sub(r"\1", text)


def relink(page, targets):
    """Return the page's Markdown with the site's links, and add the files that they lead to to `targets`."""

    def replace(match):
        if match["path"] is None:
            return match[0]
        target = ((page if page.is_dir() else page.parent) / match["path"]).resolve()
        if not (target.exists() and target.is_relative_to(ROOT)):
            raise PluginError(f"{page.relative_to(ROOT)} links to {match['path']}, which is not in the repository.")
        targets.append(target)
        return "](" + posixpath.relpath(site_path(target), posixpath.dirname(site_path(page)) or ".")

    return CODE_OR_LINK.sub(replace, markdown_of(page))


def on_files(files, config):
    pending = [README, *DOCS.glob("*.md")]
    done = set()
    while pending:
        path = pending.pop()
        if path in done:
            continue
        done.add(path)
        name = site_path(path)
        if original := files.get_file_from_path(name):
            files.remove(original)
        content = relink(path, pending) if name.endswith(".md") else path.read_bytes()
        files.append(File.generated(config, name, content=content))
    return files
