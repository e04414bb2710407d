"""Tiny models, their data, and the plain large-batch loop that IGOTrainer must equal."""

import copy

import pytest
import tokenizers
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

from igo_timm.integrations.transformers._trainer import IGOTrainer
from igo_timm.theory import IGOConfig

VOCABULARY = 17
VERSION_4 = transformers.__version__.startswith("4.")
LOGGED_DIGITS = 1e-4 if VERSION_4 else 0  # It rounds the losses that it logs.
BY_METRIC = [kind.value for kind in transformers.SchedulerType if kind in ("reduce_lr_on_plateau", "greedy")]


class Classifier(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 3)).double()

    def forward(self, x, labels):
        logits = self.net(x)
        return {"loss": F.cross_entropy(logits, labels), "logits": logits}


class KwargsClassifier(Classifier):
    """Is handed `num_items_in_batch`, and ignores it."""

    def forward(self, x, labels, **kwargs):
        return super().forward(x, labels)


def points(count):
    generator = torch.Generator().manual_seed(1)
    xs = torch.randn(count, 4, generator=generator, dtype=torch.float64)
    return [{"x": x, "labels": x[:3].argmax()} for x in xs]


def classifier_loss(model, samples):
    logits = model.net(torch.stack([sample["x"] for sample in samples]))
    return F.cross_entropy(logits, torch.stack([sample["labels"] for sample in samples]))


def language_model(dropout=0.0):
    torch.manual_seed(0)
    drops = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    size = {"vocab_size": VOCABULARY, "n_positions": 16, "n_embd": 8, "n_layer": 1, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(**size, **drops, bos_token_id=1, eos_token_id=1))


def llama():
    torch.manual_seed(0)
    size = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=VOCABULARY, **size))


def bert():
    """Trainer hands it `num_items_in_batch`, which it ignores."""
    torch.manual_seed(0)
    size = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    drops = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    return transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=VOCABULARY, **size, **drops))


def tokenizer():
    """Its words are the numbers of its tokens."""
    words = tokenizers.models.WordLevel({str(index): index for index in range(VOCABULARY)}, unk_token="2")
    splitting = tokenizers.Tokenizer(words)
    splitting.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=splitting, pad_token="0", eos_token="1")


def sentences(count):
    generator = torch.Generator().manual_seed(2)
    lengths = torch.randint(2, 13, (count,), generator=generator).tolist()
    return [{"input_ids": torch.randint(2, VOCABULARY, (n,), generator=generator).tolist()} for n in lengths]


def pad(samples):
    rows = [torch.tensor(sample["input_ids"]) for sample in samples]
    ids = nn.utils.rnn.pad_sequence(rows, batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


def token_loss(model, samples):
    batch = pad(samples)
    logits = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten())


def trainers_tokens(rows):
    """Version 4 also counts each row's first label, which nothing predicts."""
    return sum(len(row["input_ids"]) - (not VERSION_4) for row in rows)


def by_trainers_steps(epochs, batch):
    """As `by_steps`, with the count of tokens that Trainer divides by."""
    return by_steps(
        epochs,
        batch,
        lambda model, rows: token_loss(model, rows) * (len(rows[0]["input_ids"]) - 1) / trainers_tokens(rows),
        trainers_tokens,
    )


def by_steps(
    epochs, batch, loss=token_loss, tokens=lambda part: sum(len(row["input_ids"]) - 1 for row in part)
):
    """A loss for one run through `epochs`, in which each token weighs what it does in its baseline step."""
    steps = [epoch[start : start + batch] for epoch in epochs for start in range(0, len(epoch), batch)]
    densities = iter([tokens(step) / len(step) for step in steps for _ in step])

    def mean(model, samples):
        pairs = zip(samples, densities, strict=False)
        weighted = (loss(model, [row]) * tokens([row]) / density for row, density in pairs if tokens([row]))
        return sum(weighted) / len(samples)

    return mean


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


def shuffled(samples, epochs, seed=42, keep=None):
    """The epochs that stock Trainer would go through."""
    orders = (
        torch.randperm(len(samples), generator=torch.Generator().manual_seed(seed + epoch))
        for epoch in range(epochs)
    )
    return [[samples[index] for index in order[:keep]] for order in orders]


def plain_loop(model, epochs, plan, loss=classifier_loss, *, warmup=0, clip=None, adamw=False):
    """Train a copy of `model` with one forward pass per update. Returns it, and each update's row."""
    model = copy.deepcopy(model).train()
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, weight_decay=0) if adamw else torch.optim.SGD(parameters)
    done, rows = 0, []
    for samples in epochs:
        samples = samples[: plan.total_samples - done]
        while samples:
            stage = plan[done * len(plan) // plan.total_samples]
            size = stage.batch_size if len(samples) >= 1.5 * stage.batch_size else len(samples)
            lr = stage.lr * (min(1, done / warmup) if warmup else 1)
            optimizer.param_groups[0].update(lr=lr, momentum=max(stage.momentum, 1e-300))
            optimizer.zero_grad()
            value = loss(model, samples[:size])
            value.backward()
            if clip:
                nn.utils.clip_grad_norm_(parameters, clip)
            optimizer.step()
            samples, done = samples[size:], done + size
            rows.append({"loss": value.item(), "learning_rate": lr, "igo/samples": done})
    assert done == plan.total_samples
    return model, rows


def distance(model, other):
    pairs = zip(model.parameters(), other.parameters(), strict=True)
    return torch.stack([(a - b).abs().max() for a, b in pairs]).max().item()


def arguments(folder, cls=TrainingArguments, **changes):
    if changes.get("train_sampling_strategy") and not hasattr(cls, "train_sampling_strategy"):
        if changes.pop("train_sampling_strategy") != "group_by_length":
            pytest.skip("this Transformers has no such order")
        changes["group_by_length"] = True
    if VERSION_4 and 0 < changes.get("warmup_steps", 0) < 1:
        changes["warmup_ratio"] = changes.pop("warmup_steps")
    defaults = {
        "use_cpu": True,
        "report_to": [],
        "disable_tqdm": True,
        "save_strategy": "no",
        "logging_steps": 1,
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 2,
        "learning_rate": 0.05,
        "max_grad_norm": 0,
        "dataloader_pin_memory": False,
    }
    return cls(str(folder), **defaults | changes)


def make_trainer(folder, model=None, data=None, *, igo=None, cls=IGOTrainer, given=None, **changes):
    """`given` holds Trainer's arguments, and `changes` those of TrainingArguments."""
    given = given or {}
    return cls(
        model=model or (None if "model_init" in given else Classifier()),
        args=arguments(folder, **changes),
        train_dataset=points(103) if data is None else data,
        igo=igo or IGOConfig(optimizer="shb"),
        **given,
    )


def make_stock(folder, model=None, data=None, *, cls=Trainer, given=None, **changes):
    data = points(103) if data is None else data
    return cls(model or Classifier(), arguments(folder, **changes), train_dataset=data, **given or {})


def make_traded(folder, model=None, data=None, *, trade=None, **changes):
    """`trade` holds the settings of IGOConfig."""
    return make_trainer(folder, model, data, igo=IGOConfig(method="trade", **trade or {}), **changes)


def micro_batch_sizes(model):
    """A list that grows as `model`, a `Classifier`, runs."""
    sizes = []
    model.net.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    return sizes


def traded_loop(model, epochs, factor, loss=classifier_loss, *, batch=8, multiple=4, scale=1, clip=None):
    """The trade of SGD at 0.05 times `factor(stock step)`, which must not rise. Epochs hold whole batches."""
    model, done, sizes = copy.deepcopy(model).train(), 0, []
    optimizer = torch.optim.SGD(model.parameters())
    for samples in epochs:
        while samples:
            stock = factor(done // batch)
            size = min(int(batch / stock + 1e-6) // multiple * multiple, 4 * batch, len(samples))
            optimizer.param_groups[0]["lr"] = 0.05 * stock * size / batch
            optimizer.zero_grad()
            (scale * loss(model, samples[:size])).backward()
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), clip * (batch / size) ** 0.5)
            optimizer.step()
            samples, done, sizes = samples[size:], done + size, [*sizes, size]
    return model, sizes


def loop_of_sizes(model, samples, sizes, factor, loss=classifier_loss):
    """Plain SGD at 0.05 times `factor(samples done)`, on batches of these sizes."""
    optimizer, done = torch.optim.SGD(model.parameters()), 0
    for size in sizes:
        optimizer.param_groups[0]["lr"] = 0.05 * factor(done)
        optimizer.zero_grad()
        loss(model, samples[done : done + size]).backward()
        optimizer.step()
        done += size
    assert done == len(samples)
    return model


def dealt_by_shards():
    """Settings under which the order of a stream's samples depends on the number of processes."""
    import datasets

    stream = datasets.Dataset.from_list(sentences(64)).to_iterable_dataset(num_shards=4)
    text = {"model": llama(), "data": stream, "given": {"data_collator": pad}}
    return text | {"accelerator_config": {"dispatch_batches": False}, "max_steps": 3}


def rest_of_unseeded_epoch(folder, processes, checkpoint=None):
    """Train one epoch whose order Accelerate does not seed, and return the weights."""
    run = {"accelerator_config": {"use_seedable_sampler": False}, "num_train_epochs": 1, "optim": "sgd"}
    run |= {"gradient_accumulation_steps": 4 // processes, "lr_scheduler_type": "constant"}
    run |= {"save_strategy": "no" if checkpoint else "steps", "save_steps": 2}
    trainer = make_trainer(folder, data=points(96), igo=IGOConfig(batch_schedule="0:1x"), **run)
    trainer.train(checkpoint and str(checkpoint))
    return torch.nn.utils.parameters_to_vector(trainer.model.parameters()).tolist()


def logged(trainer, key):
    return [row[key] for row in trainer.state.log_history if key in row]


def without_times(trainer):
    """Its log without our own keys, and without what depends on the clock."""
    return [
        {
            key: value
            for key, value in row.items()
            if not key.startswith("igo/") and not key.endswith(("runtime", "second"))
        }
        for row in trainer.state.log_history
    ]


class Events(TrainerCallback):
    """Lists the names of the events that fire."""

    def __init__(self):
        self.seen = []
        for name in vars(TrainerCallback):
            if name.startswith("on_"):
                setattr(self, name, lambda *_, name=name, **__: self.seen.append(name))
