"""Parses the `igo-timm` command and runs its subcommand, which only then imports what it needs."""

from collections.abc import Sequence

import igo_timm
from igo_timm.cli import _demo, _evaluate, _measure, _plan, _predict, _report, _train
from igo_timm.cli._support import Parser, run_command

_COMMANDS = {
    "demo": (_demo, "Train on small digits, offline: a cosine schedule, then the same in fewer steps."),
    "plan": (_plan, "Show a run's stages before it costs anything."),
    "train": (_train, "Train an image classifier."),
    "evaluate": (_evaluate, "Score a run's stored model again."),
    "predict": (_predict, "Name the classes of new images with a run's model."),
    "measure": (_measure, "Measure a model's gradient variance and gradient norm."),
    "report": (_report, "Draw the curves and the table of any runs."),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the subcommand that the arguments name, and return its exit code."""
    parser = Parser(prog="igo-timm", description="Implicit graduated optimization for image models.")
    parser.add_argument("--version", action="version", version=igo_timm.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (module, summary) in _COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=summary, description=summary))
    args = parser.parse_args(argv)
    module, _ = _COMMANDS[vars(args).pop("command")]
    return run_command(lambda: module.run(args))
