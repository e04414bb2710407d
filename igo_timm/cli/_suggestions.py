"""What to tell someone who typed a flag that the command lacks."""

import difflib
from collections.abc import Collection

_CLOSE = 0.8  # Of the names without their leading hyphens, which would make any two short flags alike.

# The flags of timm's train.py whose job one of ours does.
_OURS_FOR_TIMMS = {
    "--augment": "--no-aug",
    "--batch-size": "-b",
    "--checkpoint-updates": "--recovery-interval",
    "--compile": "--torchcompile",
    "--crop-scale": "--scale",
    "--dataset": "--data-dir",
    "--img-size": "--input-size",
    "--init-from": "--initial-checkpoint",
    "--log-with": "--log-wandb",
    "--micro-batch-size": "--grad-accum-steps --validation-batch-size -vb",
    "--model-kwargs": "--bn-eps --bn-momentum --drop-block --gp --head-init-bias --head-init-scale",
    "--opt-kwargs": "--opt-betas --opt-eps",
    "--output": "--experiment",
    "--precision": "--amp --amp-dtype",
    "--sched-kwargs": """
        --cooldown-epochs --decay-epochs --decay-milestones --decay-rate --dr --lr-cycle-decay
        --lr-cycle-limit --lr-cycle-mul --lr-k-decay --lr-noise --lr-noise-pct --lr-noise-std --min-lr
        --sched-on-updates --warmup-lr --warmup-prefix""",
    "--workers": "-j",
}
_OTHERS_OF_TIMMS = """
    --aa --aug-repeats --aug-splits --batch-size --bce-loss --bce-pos-weight --bce-sum --bce-target-thresh
    --channels-last --checkpoint-hist --class-map --clip-grad --clip-mode --color-jitter --color-jitter-prob
    --config --crop-pct --cutmix --cutmix-minmax --dataset --dataset-download --dataset-trust-remote-code
    --device --device-modules --dist-bn --distill-loss-weight --drop --drop-connect --drop-path
    --epoch-repeats --epochs --eval-metric --fast-norm --fuser --gaussian-blur-prob --grad-checkpointing
    --grayscale-prob --hflip --img-size --in-chans --input-img-mode --input-key
    --interpolation --jsd-loss --kd-distill-type --kd-loss-type --kd-model-name --kd-student-feature-dim
    --kd-teacher-feature-dim --kd-temperature --kd-token-distill-type --layer-decay --layer-decay-min-scale
    --layer-decay-no-opt-scale --local_rank --log-interval --lr --lr-base --lr-base-scale --lr-base-size
    --mean --mixup --mixup-mode --mixup-off-epoch --mixup-prob --mixup-switch-prob --model --model-dtype
    --model-ema --model-ema-decay --model-ema-force-cpu --model-ema-warmup --model-kwargs --momentum
    --naflex-loader --naflex-loss-scale --naflex-max-seq-len --naflex-patch-size-probs --naflex-patch-sizes
    --naflex-patchify-channels-first --naflex-train-seq-lens --no-ddp-bb --no-prefetcher --no-resume-opt
    --num-classes --opt --opt-kwargs --output --patience-epochs --pin-mem --pretrained --pretrained-path
    --ratio --recount --remode --reprob --resplit --resume --save-images --scale --sched --seed --smoothing
    --split-bn --start-epoch --std --sync-bn --synchronize-step --target-key --task-loss-weight
    --torchcompile-mode --torchscript --train-batch-sizes --train-batches-per-epoch --train-crop-mode
    --train-img-sizes --train-interpolation --train-num-samples --train-size-probs --train-size-random-mix
    --train-size-schedule --train-size-schedule-spread --train-split --train-steps-per-epoch --tta
    --use-multi-epochs-loader --val-interval --val-num-samples --val-split --variable-batch-loss-scale
    --vflip --wandb-project --wandb-resume-id --wandb-tags --warmup-epochs --weight-decay --worker-seeding
    --workers -c"""
_TIMMS: dict[str, str | None] = dict.fromkeys(_OTHERS_OF_TIMMS.split()) | {
    flag: ours for ours, flags in _OURS_FOR_TIMMS.items() for flag in flags.split()
}


def advice_on(typed: str, flags: Collection[str]) -> str:
    """`flags` are those that the command has.

    >>> advice_on("--weight_decay=0.1", ["--weight-decay"]), advice_on("--top", ["--opt"])
    ('did you mean --weight-decay?', 'see --help')
    """
    typed = typed.partition("=")[0]
    if not typed.startswith("-"):
        return "see --help"
    if typed in _TIMMS:
        advice = _TIMMS[typed] if _TIMMS[typed] in flags else "--help"
        return f"it is a flag of timm's train.py that this command lacks; see {advice}"
    by_name = {flag.lstrip("-"): flag for flag in flags}
    name = typed.lstrip("-").replace("_", "-").lower()
    longer = [other for other in by_name if len(name) > 2 and other.startswith(name)]
    close = difflib.get_close_matches(name, by_name, n=1, cutoff=_CLOSE) or longer[:3]
    return f"did you mean {' or '.join(by_name[other] for other in close)}?" if close else "see --help"
