import random

import numpy as np
import pytest
import torch
from timm.data import create_transform, resolve_data_config
from timm.data.random_erasing import RandomErasing
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision.transforms import functional as tv

from igo_timm._order import Purpose, epoch_order, sample_draws
from igo_timm.trainer.data._batches import BatchAugmenter

VIT = {"input_size": (3, 24, 24), "mean": (0.5, 0.4, 0.3), "std": (0.2, 0.3, 0.4), "crop_pct": 0.9}


@pytest.mark.parametrize("augment", ["paper", "crop_flip"])
@pytest.mark.parametrize(("mode", "size"), [("RGB", (32, 32)), ("L", (28, 28)), ("RGB", (9, 20))])
def test_augmentation_equals_torchvision(table, load, whole, mode, size, augment):
    source = table([0, 1] * 60, mode=mode, size=size)
    data = load({"train": source, "test": source}, seed=7, augment=augment)
    augmenter = BatchAugmenter(size[1], size[0], augment == "paper", lambda tensor: tensor)
    choices = augmenter.choices(sample_draws(120, 7, 2, Purpose.AUGMENTATION))
    expected = []
    for image, top, left, flip, angle in zip(source["image"], *choices, strict=True):
        image = tv.crop(tv.pad(image, 4), top, left, size[1], size[0])
        image = tv.rotate(tv.hflip(image) if flip else image, float(augmenter.angles[angle]))
        expected.append(tv.normalize(tv.to_tensor(image), data.info.mean, data.info.std))
    torch.testing.assert_close(whole(data.train, epoch=2, size=50)[0], torch.stack(expected))


def test_augmentation_draws_cover_their_ranges_evenly():
    augmenter = BatchAugmenter(8, 8, True, lambda tensor: tensor)
    choices = augmenter.choices(sample_draws(200_000, 0, 0, Purpose.AUGMENTATION))
    assert (augmenter.angles[0], augmenter.angles[-1]) == (-15, 15)
    for values, count in zip(choices, (9, 9, 2, 121), strict=True):
        np.testing.assert_allclose(np.bincount(values), np.full(count, 200_000 / count), rtol=0.1)


def test_augmentation_draws_are_independent():
    augmenter = BatchAugmenter(8, 8, True, lambda tensor: tensor)
    choices = augmenter.choices(sample_draws(200_000, 0, 0, Purpose.AUGMENTATION))
    np.testing.assert_allclose(np.corrcoef(choices), np.eye(4), atol=0.01)


@pytest.mark.parametrize("data_path", ["memory", "disk"])
@pytest.mark.parametrize(
    ("style", "options"),
    [
        ({}, {}),
        ({"mode": "L", "size": (8, 8)}, {}),
        ({"size": (9, 20)}, {}),
        ({"size": (9, 20)}, {"img_size": 16}),
        ({"size": (130, 100)}, {"model_cfg": {**VIT, "interpolation": "bilinear"}}),
        ({"size": (130, 100)}, {"model_cfg": {**VIT, "crop_mode": "border"}}),
        ({"mode": "L"}, {"model_cfg": VIT, "pretrained": True}),
        ({"size": (24, 24)}, {"model_cfg": VIT, "pretrained": True}),
        (
            {"size": (9, 20)},
            {"model_cfg": {**VIT, "crop_mode": "squash"}, "pretrained": True, "img_size": 16},
        ),
    ],
)
def test_timm_reproduces_evaluation_from_the_stored_values(pets, load, whole, style, options, data_path):
    source = pets(**style)
    data = load(source, data_path=data_path, **options)
    info = data.info
    stored = {**vars(info), "input_size": (info.in_chans, *info.input_size)}
    transform = create_transform(**resolve_data_config(pretrained_cfg=stored))
    for split, name in ((data.train, "train"), (data.eval, "test")):
        images = [image.convert("L" if info.in_chans == 1 else "RGB") for image in source[name]["image"]]
        expected = (
            torch.stack([transform(image) for image in images]),
            torch.tensor(list(source[name]["label"])),
        )
        torch.testing.assert_close(whole(split), expected)


@pytest.mark.parametrize("augment", ["paper", "imagenet"])
def test_augmentation_depends_on_seed_epoch_and_sample_alone(pets, load, whole, augment):
    source = pets()
    split = load(source, augment=augment).train
    images, labels = whole(split, epoch=1)
    order = epoch_order(24, 0, 1)[7:]
    again = whole(load(source, augment=augment, workers=2).train, epoch=1, order=order, size=3)
    torch.testing.assert_close(again, (images[order], labels[order]), rtol=0, atol=0)
    for other in (whole(split, epoch=2), whole(split), whole(load(source, seed=1, augment=augment).train, 1)):
        assert (other[0] != images).flatten(1).any(1).all()


@pytest.mark.parametrize(("ours", "timms"), [({}, {}), ({"crop_scale": 0.6}, {"scale": (0.6, 1)})])
def test_imagenet_augmentation_is_that_of_timm(pets, load, whole, ours, timms):
    source = pets(size=(130, 100))
    data = load(source, model_cfg=VIT, pretrained=True, augment="imagenet", **ours)
    transform = create_transform(**resolve_data_config(pretrained_cfg=VIT), is_training=True, **timms)
    draws = sample_draws(24, 0, 3, Purpose.AUGMENTATION).tolist()
    for actual, image, draw in zip(whole(data.train, 3)[0], source["train"]["image"], draws, strict=True):
        random.seed(draw)
        torch.manual_seed(draw % 2**32)
        torch.testing.assert_close(actual, transform(image))


def test_a_crop_scale_that_nothing_uses_is_pointed_out(pets, load):
    with pytest.warns(UserWarning, match="--crop-scale has no effect with --augment paper"):
        load(pets(), crop_scale=0.6)


@pytest.mark.parametrize("augment", ["paper", "crop_flip", "none"])
def test_both_paths_give_the_same_batches(pets, load, whole, augment):
    source = pets()
    memory, disk = (load(source, augment=augment, data_path=path) for path in ("memory", "disk"))
    torch.testing.assert_close(whole(memory.train, 4), whole(disk.train, 4), rtol=0, atol=0)


@pytest.mark.parametrize("mode", ["L", "RGB"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
def test_batches_have_the_type_and_layout_asked_for(pets, load, whole, mode, dtype, layout):
    split = load(pets(mode=mode)).train
    wanted = [np.arange(1), np.arange(1, 17), np.arange(17, 24)]
    batches = list(split.batches(wanted, epoch=0, dtype=dtype, channels_last=layout == torch.channels_last))
    assert all(x.is_contiguous(memory_format=layout) and y.dtype == torch.int64 for x, y in batches)
    torch.testing.assert_close(
        torch.cat([x for x, _ in batches]), whole(split, 0)[0].to(dtype), rtol=0, atol=0
    )


def test_no_indices_give_no_batches(pets, load):
    assert list(load(pets()).train.batches([], epoch=0)) == []


@pytest.mark.parametrize(("augment", "workers"), [("paper", 0), ("imagenet", 0), ("imagenet", 1)])
def test_global_generators_are_left_alone(pets, load, whole, augment, workers):
    def states():
        return random.getstate(), np.random.get_state()[1].tobytes(), torch.get_rng_state().tolist()

    source = pets()["train"]
    before = states()
    whole(load(source, augment=augment, workers=workers, train_num_samples=9).train, epoch=0)
    assert states() == before


def test_no_value_is_read_back_from_the_device(pets, load, whole):
    images, labels = whole(load(pets(), device="meta").train, epoch=0, channels_last=True)
    assert (images.shape, images.device.type, labels.device.type) == ((24, 3, 12, 12), "meta", "meta")


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("data_path", ["memory", "disk"])
def test_a_gpu_gives_the_cpus_batches_without_a_wait(pets, load, whole, data_path):
    source = pets()
    split = load(source, device="cuda", data_path=data_path, workers=2).train
    torch.cuda.set_sync_debug_mode("error")
    try:
        on_gpu = whole(split, epoch=1, channels_last=True)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(on_gpu, whole(load(source).train, epoch=1), check_device=False)


@pytest.mark.parametrize("remode", ["pixel", "rand", "const"])
def test_erasing_is_timms_on_each_image(pets, load, whole, remode):
    expected = whole(load(pets()).train, 2)[0]
    for image, draw in zip(expected, sample_draws(24, 0, 2, Purpose.ERASING).tolist(), strict=True):
        if draw < 0.3 * 2**64:
            random.seed(draw)
            torch.manual_seed(draw % 2**32)
            RandomErasing(1.0, mode=remode, max_count=2, device="cpu")(image)
    erased = whole(load(pets(), reprob=0.3, remode=remode, recount=2).train, 2, size=2)[0]
    assert torch.equal(erased, expected)


def test_erasing_sends_a_batchs_patches_to_the_device_together(pets, load, whole):
    class Copies(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            tensors = [each for each in (*args, result) if isinstance(each, torch.Tensor)]
            self.count += len({tensor.device for tensor in tensors}) > 1
            return result

    def copies(reprob):
        split = load(pets(), device="meta", augment="none", reprob=reprob).train
        with Copies() as seen:
            whole(split, 0, size=24)
        return seen.count

    assert copies(1.0) == copies(0.0) + 2
