"""Registering with timm, and with Trainer if an IGO_TIMM_* variable asks for it, as soon as each is loaded.

A copy of this file is the start-up hook (see `_build.py`), so at its top it imports nothing of ours and
nothing slow.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_SUPPORTED = "igo_timm supports timm 1.0.29 and later 1.0.x"


def register() -> None:
    """Register igo_timm with timm and Trainer if they are loaded, or else as soon as they are imported."""
    for kind in (_TimmWatcher, _TrainerWatcher):
        if sys.modules.get(kind.module) is not None:
            kind().on_import()
        elif not any(isinstance(finder, kind) for finder in sys.meta_path):
            sys.meta_path.insert(0, kind())


def _register_with_timm() -> None:
    """Install our names in timm's factories, once. A failure is a warning, and then those names raise."""
    timm = vars(sys.modules["timm"])
    if timm.get("_igo_timm_seen"):  # The hook and the package both come here.
        return
    timm["_igo_timm_seen"] = True
    try:
        from igo_timm.integrations.timm._factories import install

        install()
    except Exception as error:  # Whatever our fault is, it must not break `import timm`.
        import contextlib
        import warnings

        fault = f"igo_timm could not register with timm {timm.get('__version__')} ({error!r}); {_SUPPORTED}"
        with contextlib.suppress(Exception):
            _refuse_our_names(fault)
        try:
            warnings.warn(fault, stacklevel=2)
        except UserWarning:  # Warnings are errors in this process.
            print(fault, file=sys.stderr)


def _refuse_our_names(fault: str) -> None:
    """Make timm's optimizer factory raise for every `igo_` name, with `fault` as the reason.

    timm reads only a name's last word, so left alone it would take `igo_adamw` for `adamw`.
    """
    import timm.optim

    def refusing(create: "Callable[..., Any]") -> "Callable[..., Any]":
        def create_optimizer(
            model_or_params: "Any", opt: str = "sgd", *args: "Any", **kwargs: "Any"
        ) -> "Any":
            if "igo" in opt.lower().split("_"):
                raise RuntimeError(f"the optimizer {opt} is not available: {fault}")
            return create(model_or_params, opt, *args, **kwargs)

        return create_optimizer

    timm.optim.create_optimizer_v2 = refusing(timm.optim.create_optimizer_v2)
    # For a script that has already bound the function above. This private name may be the very fault.
    registry: Any = timm.optim._optim_factory.default_registry
    registry.create_optimizer = refusing(registry.create_optimizer)


class _Watcher:
    """An import hook that calls `on_import` as soon as the module named `module` has been imported.

    It finds no module itself, and leaves that to the finders after it in `sys.meta_path`.
    """

    module: str

    def is_wanted(self) -> bool:
        return True

    def on_import(self) -> None:
        raise NotImplementedError

    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if name != self.module or not self.is_wanted():
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in later if hasattr(finder, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec is not None and spec.loader is not None:
            run = spec.loader.exec_module

            def exec_module(module: "ModuleType") -> None:
                run(module)
                if module.__name__ == self.module:  # A zip file's loader serves other modules too.
                    self.on_import()

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


class _TimmWatcher(_Watcher):
    """The import hook that registers our optimizers, schedulers and models with timm."""

    module = "timm"

    def on_import(self) -> None:
        _register_with_timm()


class _TrainerWatcher(_Watcher):
    """The import hook that attaches igo_timm to every Trainer, if an IGO_TIMM_* variable is set."""

    module = "transformers.trainer"

    def is_wanted(self) -> bool:
        return any(name.startswith("IGO_TIMM_") for name in os.environ)

    def on_import(self) -> None:
        """Patch the Trainer class, so that every trainer follows the IGO_TIMM_* variables.

        A fault is not caught here: the run must not go on without what the variables ask for.
        """
        trainer_class = getattr(sys.modules[self.module], "Trainer", None)  # It may still be loading.
        if trainer_class is not None and self.is_wanted():
            from igo_timm.integrations.transformers._variables import attach_to_every_trainer

            attach_to_every_trainer(trainer_class)
