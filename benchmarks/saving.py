"""The share of the 12-epoch CIFAR-100 run that goes on checkpoints, models, metrics and curves."""

import itertools
import tempfile

from contenders import EpochClock
from harness import parser, print_hardware, spread

import igo_timm
from igo_timm.cli._allocator import keep_freed_memory


def main() -> None:
    args = parser(__doc__).parse_args()
    print_hardware()
    keep_freed_memory()
    clock = EpochClock()
    with tempfile.TemporaryDirectory() as output:
        rows = igo_timm.train(
            "convnet_cifar", args.dataset, output=output, epochs=12, weight_decay=5e-4
        ).metrics
    # A row's seconds end where its save begins.
    between = [end - start for start, end in itertools.pairwise(clock.times)]
    saves = [whole - row["seconds"] for whole, row in zip(between, rows[1:], strict=True)]
    print(f"top-1 {rows[-1]['eval_top1']:.2f}% after {sum(row['updates'] for row in rows)} updates")
    print(f"one save: {spread(saves)} s; saving / run: {sum(saves) / sum(between):.2%}")


if __name__ == "__main__":
    main()
