"""Writes the page, the CSV files and the figures that sum up an experiment or a report."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from igo_timm._errors import IGOError
from igo_timm.report._panels import Panel
from igo_timm.report._tables import Rows, markdown_table, markdown_text, write_csv


@dataclass(frozen=True)
class Summary:
    """The content of a summary: a Markdown page with tables and notes, CSV files, and figures.

    `tables` are keyed by their headings, and `data` and `figures` by the stems of their files.
    """

    tables: Mapping[str, Rows]
    data: Mapping[str, Rows] = field(default_factory=dict)
    figures: Mapping[str, Sequence[Panel]] = field(default_factory=dict)
    notes: Sequence[str] = ()
    sections: Sequence[str] = ()  # Markdown that ends the page.
    description: str = ""  # Its first line is the page's title.
    caption: str = ""  # It says what was run. A figure has no title, so that it can go into a paper.

    @property
    def files(self) -> list[str]:
        """The names of the files that `write` makes."""
        figures = [f"{stem}{suffix}" for stem in self.figures for suffix in (".png", ".pdf")]
        return ["summary.md", *(f"{stem}.csv" for stem in self.data), *figures]

    @property
    def page(self) -> bytes:
        """The content of summary.md."""
        title, _, introduction = self.description.strip().partition("\n")
        paragraphs = [*introduction.split("\n\n"), self.caption, *self.notes]
        blocks = [f"# {markdown_text(title.rstrip('.') or 'Summary')}"]
        blocks += [markdown_text(" ".join(text.split())) for text in paragraphs if text.strip()]
        for heading, rows in self.tables.items():
            if rows:
                blocks += [f"## {markdown_text(heading)}", markdown_table(rows)]
        for stem in self.figures:
            blocks.append(f"![{stem}]({stem}.png)")
            if self.caption:
                blocks.append(f"*{markdown_text(self.caption)}*")
        return ("\n\n".join([*blocks, *self.sections]) + "\n").encode()

    def write(self, output: Path) -> None:
        from igo_timm.report._figures import plot_panels

        output.mkdir(parents=True, exist_ok=True)
        for stem, rows in self.data.items():
            write_csv(rows, output / f"{stem}.csv")
        for stem, panels in self.figures.items():
            columns = 2 if len(panels) == 4 else 3
            plot_panels(panels, output / f"{stem}.png", columns=columns, with_pdf=True)
        (output / "summary.md").write_bytes(self.page)

    def update(self, output: Path) -> None:
        """Write the summary, unless its page is unchanged and all its files exist. Drawing is slow."""
        is_whole = all((output / name).is_file() for name in self.files)
        if not is_whole or (output / "summary.md").read_bytes() != self.page:
            self.write(output)


def output_folder(output: str | Path) -> Path:
    """Return `--output` as a path with any ~ expanded, which a shell leaves undone in `--output=~/x`."""
    try:
        return Path(output).expanduser()
    except RuntimeError:
        raise IGOError(f"--output {output} names nobody's home folder") from None


def check_unused(output: Path) -> None:
    """Refuse an output folder that holds a run or a grid, whose files another summary would replace."""
    if any(any(output.glob(mark)) for mark in ("metrics.jsonl", "args.yaml", "runs/*/outcome.json")):
        raise IGOError(f"{output} holds a run or a grid, whose files would be replaced; change --output")
