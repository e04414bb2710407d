"""Training images a second: our trainer against timm's script, the usual loop and the model's own limit."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import contenders
from harness import alone, in_turn, parser, print_hardware, print_ratio

_PEERS = ("growing", "model", "usual", "usual+malloc", "timm", "timm+malloc", "compiled", "graphs")


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("--model", default="convnet_cifar")
    flags.add_argument(
        "--samples", type=int, default=contenders.FULL_EPOCH, help="Training images in an epoch."
    )
    flags.add_argument("--peers", nargs="+", choices=_PEERS, default=_PEERS[:3])
    flags.add_argument(
        "--timm-script", type=Path, help="train.py from timm's repository, for the timm peers."
    )
    args = flags.parse_args()
    runs_timm = any(peer.startswith("timm") for peer in args.peers)
    if runs_timm and not args.timm_script:
        flags.error("the timm peers need --timm-script")
    task = contenders.Task(args.model, args.dataset, args.samples)
    print_hardware()
    with tempfile.TemporaryDirectory() as folders:
        if runs_timm:
            contenders.write_class_folders(task, Path(folders))
        seconds: dict[str, Callable[[], float]] = {
            "ours": alone(contenders.ours, task, method="constant"),
            "growing": alone(contenders.ours, task, method="lr_batch"),
            "compiled": alone(contenders.ours, task, method="constant", compile=True),
            "graphs": alone(contenders.ours, task, method="constant", compile=True, cuda_graphs=True),
            "model": alone(contenders.model_alone, task),
            "usual": alone(contenders.usual_loop, task),
            "timm": partial(contenders.timm_script, task, args.timm_script, Path(folders)),
            # The same two with our allocator setting, to show how much of a ratio it accounts for.
            "usual+malloc": alone(contenders.usual_loop, task, True),
            "timm+malloc": partial(contenders.timm_script, task, args.timm_script, Path(folders), True),
        }

        def rate(name: str) -> float:
            return task.samples / seconds[name]()

        results = in_turn(
            {name: partial(rate, name) for name in ("ours", *args.peers)}, args.repeats, "images/s"
        )
    for peer in ("timm", "timm+malloc", "usual", "usual+malloc", "model"):
        print_ratio(results, "ours", peer)
    for variant in ("growing", "compiled", "graphs"):
        print_ratio(results, variant, "ours")


if __name__ == "__main__":
    main()
