"""What MkDocs needs beyond mkdocs.yml.

A link out of docs/ works in the repository, but the site has no such file. So each file or folder
that a page links to gets a page of its own, under repository/. Each notebook gets a page with
its outputs, and CHANGELOG.md gets one too.
"""

import os
import re
from pathlib import Path

import notebooks
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.plugins import get_plugin_logger
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"
CHANGELOG = ROOT / "CHANGELOG.md"
RELATIVE_LINK = re.compile(r"\]\(([\w./-]+)(?=[)#])")
NOTEBOOK_LINK = re.compile(r"\]\(([\w./-]+)\.ipynb\)")
UPWARD_LINK = re.compile(r"\]\((\.\./[^)#]*)[^)]*\)")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    changes = CHANGELOG.read_text(encoding="utf-8")
    changes = RELATIVE_LINK.sub(lambda link: f"]({os.path.relpath(ROOT / link[1], DOCS)}", changes)
    files.append(File.generated(config, "changelog.md", content=changes))
    for file in files.documentation_pages():
        text = NOTEBOOK_LINK.sub(r"](\1.md)", file.content_string)
        file.content_string = _redirect(text, DOCS / file.src_uri, files, config)
    for notebook in sorted(DOCS.glob("notebooks/*.ipynb")):
        page, images = notebooks.to_markdown(notebooks.with_outputs(notebook), notebook.stem)
        page = _redirect(page, notebook, files, config)
        for name, content in {f"{notebook.stem}.md": page, **images}.items():
            files.append(File.generated(config, f"notebooks/{name}", content=content))
    return files


def on_page_content(html: str, page: Page, config: MkDocsConfig, **_: object) -> None:
    """Warn of a public name that the API reference lacks, which fails a strict build."""
    handler = config.plugins["mkdocstrings"].get_handler("python")
    for package in re.findall(r"^::: (\S+)", page.markdown, re.MULTILINE):
        module = handler.collect(package, handler.get_options({}))
        for name in module.exports or ():
            if name not in module.modules and f'id="{package}.{name}"' not in html:
                get_plugin_logger("api").warning(f"{package} lists {name}, but does not import it.")


def _redirect(markdown: str, page: Path, files: Files, config: MkDocsConfig) -> str:
    def replace(link: re.Match[str]) -> str:
        target = (page.parent / link[1]).resolve()
        if target == CHANGELOG:
            return link[0].replace(link[1], os.path.relpath(DOCS / "changelog.md", page.parent))
        if target.is_relative_to(DOCS) or not target.exists():
            return link[0]  # MkDocs follows it, or reports it.
        return f"]({os.path.relpath(DOCS / _add_page(target, files, config), page.parent)})"

    return UPWARD_LINK.sub(replace, markdown)


def _add_page(target: Path, files: Files, config: MkDocsConfig) -> str:
    """Add a page that shows a text file or lists a folder, and return its path in the site."""
    name = target.relative_to(ROOT).as_posix()
    uri = f"repository/{name}.md"
    if uri in files.src_uris:
        return uri
    if target.is_dir():
        children = [path for path in sorted(target.glob("[!.]*")) if path.is_file()]
        for child in children:
            _add_page(child, files, config)
        body = "\n".join(f"- [`{x.name}`]({target.name}/{x.name}.md)" for x in children)
    else:
        text = target.read_text(encoding="utf-8", errors="replace")
        body = f"````{target.suffix.removeprefix('.')}\n{text}\n````"
    files.append(File.generated(config, uri, content=f"# `{name}`\n\n{body}\n"))
    return uri
