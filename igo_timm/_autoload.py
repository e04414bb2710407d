"""Registering with timm at once if it is loaded, and otherwise when it is imported."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType


def register_with_timm() -> None:
    if "timm" in sys.modules:
        _register()
    else:
        sys.meta_path.insert(0, _TimmWatcher())


def _register() -> None:
    try:
        from igo_timm.hosts._timm_factories import install

        install()
    except Exception as error:  # Whatever our fault is, it must not break `import timm`.
        import warnings

        warnings.warn(f"igo_timm could not register with timm: {error!r}", stacklevel=2)


class _TimmWatcher:
    """Finds nothing itself: it lets the other finders find timm, and registers once timm has run."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "timm":
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None and spec.loader is not None:
            run_timm = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                run_timm(module)
                if self in sys.meta_path:
                    sys.meta_path.remove(self)
                    _register()

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec
