"""Training images a second: our trainer against timm's script, the usual loop and the model's own limit."""

import tempfile
from functools import partial
from pathlib import Path

import contenders
from harness import alone, in_turn, parser, print_hardware, print_ratio

_PEERS = ("growing", "model", "usual", "timm", "compiled", "graphs")


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("--model", default="convnet_cifar")
    flags.add_argument("--samples", type=int, default=50_000, help="Training images in an epoch.")
    flags.add_argument("--peers", nargs="+", choices=_PEERS, default=_PEERS[:3])
    flags.add_argument("--timm-script", type=Path, help="train.py from timm's repository; adds that peer.")
    args = flags.parse_args()
    if "timm" in args.peers and not args.timm_script:
        flags.error("the peer timm needs --timm-script")
    task = contenders.Task(args.model, args.dataset, args.samples)
    peers = list(dict.fromkeys([*args.peers, "timm"] if args.timm_script else args.peers))
    print_hardware()
    with tempfile.TemporaryDirectory() as folders:
        if "timm" in peers:
            contenders.write_class_folders(task, Path(folders))
        seconds = {
            "ours": alone(contenders.ours, task, method="constant"),
            "growing": alone(contenders.ours, task, method="lr_batch"),
            "compiled": alone(contenders.ours, task, method="constant", compile=True),
            "graphs": alone(contenders.ours, task, method="constant", compile=True, cuda_graphs=True),
            "model": alone(contenders.model_alone, task),
            "usual": alone(contenders.usual_loop, task),
            "timm": partial(contenders.timm_script, task, args.timm_script, Path(folders)),
        }

        def rate(name: str) -> float:
            return task.samples / seconds[name]()

        results = in_turn({name: partial(rate, name) for name in ("ours", *peers)}, args.repeats, "images/s")
    for peer in ("timm", "usual", "model"):
        print_ratio(results, "ours", peer)
    for variant in ("growing", "compiled", "graphs"):
        print_ratio(results, variant, "ours")
    print_ratio(results, "model", "timm")


if __name__ == "__main__":
    main()
