"""MkDocs hooks: run each tutorial for its page, offer it as a notebook, and turn formulas into MathML."""

import contextlib
import html
import io
import os
import re
import tempfile
import warnings
from pathlib import Path
from typing import Any

import jupytext
import matplotlib.pyplot as plt
from latex2mathml.converter import convert
from mkdocs.structure.files import File, Files
from needs import missing

TUTORIALS = Path(__file__).parent.parent / "tutorials"
FORMULA = re.compile(r'<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>', re.DOTALL)
PAGE_LINK = re.compile(r"\[([^\]]+)\]\((\.\./)?([\w-]+)\.md(?:#[\w.-]+)?\)")
KERNEL = {"name": "python3", "display_name": "Python 3", "language": "python"}


def on_files(files: Files, config: Any) -> Files:
    """Add a page, its figures and a notebook for every percent-format script in `tutorials/`; and add the changelog."""
    changelog = (TUTORIALS.parent / "CHANGELOG.md").read_text(encoding="utf-8")
    files.append(File.generated(config, "changelog.md", content=changelog))
    plt.switch_backend("agg")
    for script in sorted(TUTORIALS.glob("*.py")):
        if script.read_text(encoding="utf-8").startswith("# %%"):
            for name, content in render(script).items():
                files.append(File.generated(config, f"tutorials/{name}", content=content))
    return files


def on_page_content(content: str, **_: Any) -> str:
    """Browsers draw MathML themselves, so the site needs no script and works offline."""

    def mathml(found: re.Match[str]) -> str:
        formula = convert(html.unescape(found[2]), display="block" if found[1] == "div" else "inline")
        return f'<div style="overflow-x:auto;padding:0.3em 0">{formula}</div>' if found[1] == "div" else formula

    return FORMULA.sub(mathml, content)


def notebook(script: Path) -> str:
    """The tutorial as the text of an `.ipynb` file. Away from the site, a link to a page becomes its source's name."""

    def source(link: re.Match[str]) -> str:
        return f"{link[1]} (`docs/{link[3]}.md`)" if link[2] else f"{link[1]} (`tutorials/{link[3]}.py`)"

    document = jupytext.read(script)
    document.metadata = {"kernelspec": KERNEL}
    for cell in document.cells:
        if cell.cell_type == "markdown":
            cell.source = PAGE_LINK.sub(source, cell.source)
    return jupytext.writes(document, fmt="ipynb")


def is_run(script: Path) -> bool:
    """Whether a tutorial's page has its output. The variable `TUTORIAL` may name the only one that does."""
    return not missing(script) and os.environ.get("TUTORIAL", script.stem) == script.stem


def render(script: Path) -> dict[str, str | bytes]:
    """The files that make up one tutorial's page, by name. It runs in an empty folder, as its notebook will."""
    made: dict[str, str | bytes] = {}
    parts, namespace = [], {"__name__": "__main__"}
    runnable = is_run(script)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "FigureCanvasAgg is non-interactive")
        for cell in jupytext.read(script).cells:
            if cell.cell_type == "markdown":
                parts.append(cell.source)
                continue
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                if runnable:
                    exec(compile(cell.source, script, "exec"), namespace)
            parts.append(f"```python\n{cell.source}\n```")
            if printed.getvalue():
                parts.append(f'```text title="Output"\n{printed.getvalue()}```')
            for number in plt.get_fignums():
                name, image = f"{script.stem}-{len(made) + 1}.png", io.BytesIO()
                plt.figure(number).savefig(image, dpi=110)
                made[name] = image.getvalue()
                parts.append(f"![The figure that this code draws]({name})")
            plt.close("all")
    title, _, opening = parts[0].partition("\n")
    download = f"[Download this notebook]({script.stem}.ipynb){{ download={script.stem}.ipynb }}"
    parts[:1] = title, f"{download}, or run `tutorials/{script.name}`. [What to install](../index.md).", opening
    return made | {f"{script.stem}.md": "\n\n".join(parts), f"{script.stem}.ipynb": notebook(script)}
