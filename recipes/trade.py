"""What the trade costs and saves, on three tuned workloads.

vision is a small network from scratch in our trainer, under SHB. language is a small Llama from scratch in
Trainer, under AdamW, on bytes that it sees once. finetune is a pretrained network in timm's train.py, under
AdamW. All run in fp32. Each has three arms on the same samples: the stock run, its trade with every default,
and the control, which is the stock schedule at the fixed batch that takes as many updates as the trade. At
cpu scale, vision's momentum and warm-up are versus_cosine.py's, which were tuned apart for the stock run and
the control.

Tuning goes by the loss on held-out training data, with seed 100. A rate is doubled or halved from a first
guess until both of its neighbours are worse. The stock run's batch is the largest power of two whose tuned
loss is within 0.3% of the best, under the cosine, and both of its neighbours are tried. The control's rate is
tuned in the same way, and the trade is not tuned.

The diagnosis changes one of the trade's rules at a time, with seeds 100 and 101 on the held-out data. A rule
may become the default only if it lowers the loss on all three workloads and takes none past 60% of the
updates. The diagnosis also trades a tuned run at four times the batch. The noise scale warns if, at the stock
run's last weights, it is under the trade's largest batch.

The final runs take seeds 10 to 14, paired across the arms. The measure is the last weights' top-1 on test
images, or their loss on test bytes. A difference is the mean over seeds, with its 95% interval by Student's
t. The trade meets the goal if that mean is within 0.3 points, or 0.3% of the loss, of the stock run, in at
most 60% of its updates, and ahead of the control.
"""

from trade_study.command import main
from trade_study.workloads import Finetune, Language, Vision, Workload

TUNED = {"momentum": 0.9, "warmup_epochs": 3}  # versus_cosine.py's, as are the control's.
CONTROL = {"momentum": 0.7, "warmup_epochs": 5}
CUSTOMARY = {"momentum": 0.9, "warmup_epochs": 5}

# Each starts with its first guesses of the batch and the rate.
SCALES: dict[str, list[Workload]] = {
    "paper": [
        Vision(256, 0.1, "resnet18_cifar", epochs=200, stock=CUSTOMARY, control=CUSTOMARY),
        Language(64, 2e-3, width=512, layers=8, length=512, sequences=2**20),
        Finetune(256, 1e-3, "resnet50.a1_in1k", img_size=224, epochs=20, images=40_000),
    ],
    "cpu": [
        Vision(256, 1.6, "convnet_cifar_small", epochs=12, stock=TUNED, control=CONTROL, control_lr=8.0),
        Language(16, 4e-3, width=64, layers=2, length=64, sequences=2**15),
        Finetune(64, 2e-3, "mobilenetv3_small_050.lamb_in1k", img_size=64, epochs=10, images=3_200),
    ],
    "smoke": [
        Vision(16, 0.1, "convnet_cifar_small", epochs=5, stock=TUNED, control=CONTROL, images=128, scored=64),
        Language(16, 8e-3, width=16, layers=1, length=16, sequences=256, scored=64),
        Finetune(32, 1e-3, "convnet_cifar_small", img_size=16, epochs=3, images=200, scored=100),
    ],
}

if __name__ == "__main__":
    raise SystemExit(main(__doc__, SCALES))
