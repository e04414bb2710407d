import pytest
import timm
import torch
from timm.data import resolve_model_data_config
from timm.optim import param_groups_layer_decay
from torch import nn

import igo_timm  # noqa: F401

SIZES = {
    "convnet_cifar": 334_340,
    "convnet_cifar_small": 110_580,
    "resnet18_cifar": 11_220_132,
    "wrn28_10": 36_536_884,
}


@pytest.mark.parametrize("name", SIZES)
def test_a_network_has_its_stated_size(name):
    with torch.device("meta"):
        model = timm.create_model(name)
        features = model.forward_features(torch.zeros(2, 3, 32, 32))
    assert sum(parameter.numel() for parameter in model.parameters()) == SIZES[name]
    assert features.shape == (2, model.num_features, *model.pretrained_cfg["pool_size"])


@pytest.mark.parametrize("name", SIZES)
def test_a_network_has_cifars_preprocessing(name):
    with torch.device("meta"):
        model = timm.create_model(name)
    config = resolve_model_data_config(model)
    assert (config["input_size"], config["crop_pct"]) == ((3, 32, 32), 1.0)
    assert (config["mean"], config["std"]) == ((0.5071, 0.4865, 0.4409), (0.2673, 0.2564, 0.2762))


@pytest.mark.parametrize("name", SIZES)
def test_timm_finds_a_networks_layers(name):
    with torch.device("meta"):
        model = timm.create_model(name)
    assert isinstance(model.get_submodule(model.pretrained_cfg["first_conv"]), nn.Conv2d)
    assert len({group["lr_scale"] for group in param_groups_layer_decay(model)}) >= 4


@pytest.mark.parametrize("name", SIZES)
def test_timms_model_interface(name):
    model = timm.create_model(name, num_classes=7, in_chans=1).eval()
    images = torch.randn(2, 1, 16, 16)
    assert torch.equal(model(images), model.forward_head(model.forward_features(images)))
    assert model(images).shape == (2, 7)
    model.reset_classifier(3)
    assert model.get_classifier().out_features == model(images).shape[1] == 3
    model.reset_classifier(0)
    assert model(images).shape == (2, model.head_hidden_size)
    with torch.device("meta"):
        backbone = timm.create_model(name, features_only=True)
        maps = backbone(torch.zeros(2, 3, 32, 32))
    assert [(m.shape[1], 32 // m.shape[2]) for m in maps] == list(
        zip(backbone.feature_info.channels(), backbone.feature_info.reduction(), strict=True)
    )


def test_resnet_keeps_torchs_initialisation():
    norms = [m for m in timm.create_model("resnet18_cifar").modules() if isinstance(m, nn.BatchNorm2d)]
    assert len(norms) == 20
    assert all((norm.weight == 1).all() for norm in norms)


def test_convnet_equals_the_plain_order_of_relu_and_pooling():
    model = timm.create_model("convnet_cifar").double()
    images = torch.randn(6, 3, 32, 32, dtype=torch.float64)
    plain = images
    for index, stage in enumerate(model.stages):
        plain = stage[1](stage[0](plain)).relu()
        plain = nn.functional.max_pool2d(plain, 2) if index < 3 else plain
    outputs = model(images), model.fc(plain.mean((2, 3)))
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(
        *(torch.autograd.grad(out.square().sum(), model.parameters()) for out in outputs)
    )


@pytest.mark.parametrize("name", SIZES)
def test_every_weight_is_created_on_the_given_device_with_the_given_dtype(name):
    state = timm.create_model(name, device="meta", dtype=torch.float64).state_dict().values()
    assert {tensor.device.type for tensor in state} == {"meta"}
    assert {tensor.dtype for tensor in state if tensor.is_floating_point()} == {torch.float64}


def test_a_new_classifier_stays_in_evaluation_mode():
    model = timm.create_model("convnet_cifar_small").eval()
    model.reset_classifier(3)
    assert not any(module.training for module in model.modules())
