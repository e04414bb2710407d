"""The build step that installs the start-up hook. Only setuptools loads it, as `setup.cfg` says."""

import shutil
from pathlib import Path

from setuptools.command.build_py import build_py

_HOOK = "_igo_timm_hook"
_PTH_LINE = f"import os; os.environ.get('IGO_TIMM_AUTOLOAD') == '0' or __import__('{_HOOK}').register()\n"


class BuildWithHook(build_py):
    """A setuptools command that also installs the start-up hook, and the `.pth` file that loads it.

    `data_files` and `package_data` would leave both out of an editable install.

    The hook is a module of its own: importing the package at start-up, before a script's folder is on
    `sys.path`, would hide a checkout behind the installed copy.
    """

    def run(self) -> None:
        super().run()
        folder = Path(
            self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib
        )
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(Path(__file__).with_name("_autoload.py"), folder / f"{_HOOK}.py")
        (folder / "igo_timm.pth").write_text(_PTH_LINE, encoding="ascii")
