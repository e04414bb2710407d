"""Training images a second: our trainer against the usual loop and the model's own limit."""

from functools import partial

import contenders
from harness import alone, in_turn, parser, print_hardware, print_ratio

_PEERS = ("growing", "model", "usual", "usual+malloc", "compiled", "graphs")


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("--model", default="convnet_cifar")
    flags.add_argument(
        "--samples", type=int, default=contenders.FULL_EPOCH, help="Training images in an epoch."
    )
    flags.add_argument("--peers", nargs="+", choices=_PEERS, default=_PEERS[:3])
    args = flags.parse_args()
    task = contenders.Task(args.model, args.dataset, args.samples)
    print_hardware()
    seconds = {
        "ours": alone(contenders.ours, task, method="constant"),
        "growing": alone(contenders.ours, task, method="lr_batch"),
        "compiled": alone(contenders.ours, task, method="constant", compile=True),
        "graphs": alone(contenders.ours, task, method="constant", compile=True, cuda_graphs=True),
        "model": alone(contenders.model_alone, task),
        "usual": alone(contenders.usual_loop, task),
        # With our allocator setting, to show how much of the ratio it accounts for.
        "usual+malloc": alone(contenders.usual_loop, task, True),
    }

    def rate(name: str) -> float:
        return task.samples / seconds[name]()

    results = in_turn({name: partial(rate, name) for name in ("ours", *args.peers)}, args.repeats, "images/s")
    for peer in ("usual", "usual+malloc", "model"):
        print_ratio(results, "ours", peer)
    for variant in ("growing", "compiled", "graphs"):
        print_ratio(results, variant, "ours")


if __name__ == "__main__":
    main()
