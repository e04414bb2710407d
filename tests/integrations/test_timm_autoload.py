"""The start-up hook as the builds install it, and every order of imports."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
USE = """
import timm, timm.optim
if "create_scheduler_v2" not in globals():
    from timm.scheduler import create_scheduler_v2
timm.create_model("convnet_cifar")
assert timm.is_model("resnet18_cifar") and timm.is_model("wrn28_10")
optimizer = timm.optim.create_optimizer_v2(timm.layers.Linear(2, 2), "igo_shb", method="lr")
print(type(create_scheduler_v2(optimizer, "igo")[0]).__name__)
"""
ASK = """
import timm.optim
for name in ("adamw", "igo_shb", "igo_adamw"):
    try:
        print(name, "gives", type(timm.optim.create_optimizer_v2(timm.layers.Linear(2, 2), name)).__name__)
    except Exception as error:
        print(name, "fails:", error)
"""
ORDERS = {
    "package first": "import igo_timm",
    "timm first": "import timm; import igo_timm",
    "factory bound first": "from timm.scheduler import create_scheduler_v2; import igo_timm",
    "optimizer first": "from igo_timm import SHB",
    "scheduler imports timm": "from igo_timm import IGOScheduler",
    "unpickled model imports timm": "import igo_timm.models._resnet",
    "hook alone": "HOOK; import timm.scheduler",
    "hook, then a look for timm": "HOOK; import importlib.util; importlib.util.find_spec('timm')",
    "hook, then our scheduler": "HOOK; from igo_timm import IGOScheduler",
}
FAULTS = {
    "broken plugin": "HOOK; sys.modules['igo_timm.integrations.timm._factories'] = None",
    "warnings are errors": "HOOK; sys.modules['igo_timm'] = None; "
    "import warnings; warnings.filterwarnings('error', 'igo')",
    "moved name": "import timm.scheduler; del timm.scheduler.scheduler_kwargs; import igo_timm",
}


def python(*arguments, autoload="0", **options):
    environment = os.environ | {"IGO_TIMM_AUTOLOAD": autoload, "PYTHONPATH": str(ROOT)}
    done = subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True, **options
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    """A wheel and an editable wheel, both built from the sdist, unpacked as an installer would."""
    folder = tmp_path_factory.mktemp("build")
    shutil.copytree(ROOT / "igo_timm", folder / "igo_timm", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    build = "from setuptools import build_meta; build_meta.build_{0}('{0}')"
    python("-c", build.format("sdist"), cwd=folder)
    with tarfile.open(next(folder.glob("sdist/*"))) as sdist:
        sdist.extractall(folder / "source", filter="data")
    source = next(folder.glob("source/*"))
    for kind in ("wheel", "editable"):
        python("-c", build.format(kind), cwd=source)
        with zipfile.ZipFile(next(source.glob(f"{kind}/*.whl"))) as wheel:
            wheel.extractall(folder / kind)
    return folder


@pytest.fixture(scope="module")
def outputs(sites):
    hook = "import os, site, sys; del os.environ['IGO_TIMM_AUTOLOAD']; "
    hook += f"site.addsitedir({str(sites / 'wheel')!r})"
    programs = {name: start + USE for name, start in ORDERS.items()}
    programs |= {name: start + ASK for name, start in FAULTS.items()} | {"hook off": ASK}
    programs = {name: program.replace("HOOK", hook) for name, program in programs.items()}
    return json.loads(python(Path(__file__).with_name("timm_import_orders.py"), input=json.dumps(programs)))


def after_start_up(site_folder, autoload):
    """The number of our watchers, and whether the package was imported."""
    # Python reads a virtual environment's .pth files twice.
    program = f"""
import site, sys
for _ in range(2): site.addsitedir({str(site_folder)!r})
print(sum(type(finder).__name__ == "_TimmWatcher" for finder in sys.meta_path), "igo_timm" in sys.modules)"""
    return python("-S", "-c", program, autoload=autoload)


@pytest.mark.parametrize("kind", ["wheel", "editable"])
def test_each_install_has_the_hook(sites, kind):
    assert after_start_up(sites / kind, autoload="1") == "1 False\n"


@pytest.mark.parametrize("kind", ["wheel", "editable"])
def test_the_hook_can_be_turned_off(sites, kind):
    assert after_start_up(sites / kind, autoload="0") == "0 False\n"


def test_the_hook_loads_no_other_module(sites):
    program = f"""
import site, sys
sys.path.append({str(sites / "wheel")!r})
before = set(sys.modules)
exec(open({str(sites / "wheel/igo_timm.pth")!r}).read())
print(*set(sys.modules) - before)"""
    assert python("-S", "-c", program, autoload="1") == "_igo_timm_hook\n"


@pytest.mark.parametrize("order", ORDERS)
def test_every_order_of_imports_registers_without_a_word(outputs, order):
    assert outputs[order] == "IGOScheduler\n"


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_leaves_timm_working_after_a_warning(outputs, fault):
    warning, works, _ = outputs[fault].partition("adamw gives AdamW\n")
    assert works
    assert "could not register with timm" in warning


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_leaves_our_names_failing(outputs, fault):
    _, _, results = outputs[fault].partition("adamw gives AdamW\n")
    for name, line in zip(("igo_shb", "igo_adamw"), results.splitlines(), strict=True):
        assert line.startswith(f"{name} fails")
        assert "igo_timm supports timm 1." in line


def test_without_the_hook_or_an_import_igo_shb_is_unknown(outputs):
    assert "igo_shb fails" in outputs["hook off"]
