"""What an experiment leaves at the top of its output folder."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from igo_timm._errors import IGOError
from igo_timm.report._panels import Panel
from igo_timm.report._tables import Rows, markdown_table, markdown_text, write_csv


@dataclass(frozen=True)
class Summary:
    """Markdown `tables` by heading, CSV `data` and PNG `figures` by file stem, and `notes` on them."""

    tables: Mapping[str, Rows]
    data: Mapping[str, Rows]
    figures: Mapping[str, Sequence[Panel]]
    notes: Sequence[str] = ()
    sections: Sequence[str] = ()  # Markdown that ends the page.


def output_folder(output: str | Path) -> Path:
    """With ~ expanded as the trainer does, since a shell leaves `--output=~/x` alone."""
    try:
        return Path(output).expanduser()
    except RuntimeError:
        raise IGOError(f"--output {output} names nobody's home folder") from None


def check_unused(output: Path) -> None:
    """For a summary with no runs of its own, which must not take the place of a run's or a grid's."""
    if any(output.glob("metrics.jsonl")) or any(output.glob("runs/*/outcome.json")):
        raise IGOError(
            f"{output} holds a run or a grid, whose files would be replaced; give another --output"
        )


def _page_text(summary: Summary, description: str = "", caption: str = "") -> str:
    """`description`'s first line is the page's title."""
    title, _, introduction = description.strip().partition("\n")
    paragraphs = [*introduction.split("\n\n"), caption, *summary.notes]
    blocks = [f"# {markdown_text(title.rstrip('.') or 'Summary')}"]
    blocks += [markdown_text(" ".join(text.split())) for text in paragraphs if text.strip()]
    for heading, rows in summary.tables.items():
        if rows:
            blocks += [f"## {markdown_text(heading)}", markdown_table(rows)]
    blocks += [f"![{stem}]({stem}.png)" for stem in summary.figures]
    return "\n\n".join([*blocks, *summary.sections]) + "\n"


def update_summary(summary: Summary, output: Path, description: str, caption: str = "") -> None:
    """Drawing takes seconds, so a page that would not change is left as it is."""
    names = ["summary.md", *map("{}.png".format, summary.figures), *map("{}.csv".format, summary.data)]
    text = _page_text(summary, description, caption).encode()
    if not all((output / name).is_file() for name in names) or (output / "summary.md").read_bytes() != text:
        write_summary(summary, output, description=description, caption=caption)


def write_summary(summary: Summary, output: Path, *, description: str = "", caption: str = "") -> None:
    """`caption` heads every figure, and says its scale."""
    from igo_timm.report._figures import plot_panels

    try:
        output.mkdir(parents=True, exist_ok=True)
        with FileLock(output / ".summary.lock"):  # Two shards can end together.
            for stem, rows in summary.data.items():
                write_csv(rows, output / f"{stem}.csv")
            for stem, panels in summary.figures.items():
                plot_panels(
                    panels, output / f"{stem}.png", columns=2 if len(panels) == 4 else 3, title=caption
                )
            (output / "summary.md").write_text(_page_text(summary, description, caption), encoding="utf-8")
    except OSError as error:
        raise IGOError(f"cannot write the summary in {output}: {error.strerror or error}") from error
