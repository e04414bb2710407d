"""The public names, signatures, fields and flags, as plain values."""

import contextlib
import dataclasses
import inspect
import io
import re
import typing

import igo_timm
from igo_timm import theory
from tests.released.cases import command, printed

COMMANDS = ("demo", "plan", "train", "evaluate", "measure", "report")


def public_objects():
    objects = {name: getattr(igo_timm, name) for name in igo_timm.__all__}
    objects |= {f"theory.{name}": getattr(theory, name) for name in theory.__all__}
    for name in ("train", "measure_noise"):
        objects[f"{name}()"] = typing.get_type_hints(objects[name])["return"]
    return objects


def parameters(function):
    """For each parameter: its place if it may be given by place, and its default."""
    return {
        ("*" if each.kind is each.VAR_POSITIONAL else "**" if each.kind is each.VAR_KEYWORD else name): [
            place if each.kind <= each.POSITIONAL_OR_KEYWORD else None,
            "required" if each.default is each.empty else repr(each.default),
        ]
        for place, (name, each) in enumerate(inspect.signature(function).parameters.items())
    }


def field_names(item):
    if dataclasses.is_dataclass(item):
        return [field.name for field in dataclasses.fields(item)]
    return list(getattr(item, "_fields", ()))


def own_attributes(item):
    """Those that we define. What overrides Trainer follows Transformers' releases, not ours."""
    bases = getattr(item, "__mro__", ())
    defined = {
        package: {name for base in bases if base.__module__.startswith(package) for name in vars(base)}
        for package in ("igo_timm", "transformers")
    }
    names = defined["igo_timm"] - defined["transformers"] - set(field_names(item))
    return sorted(name for name in names if not name.startswith("_"))


def describe(item):
    is_error = inspect.isclass(item) and issubclass(item, Exception)
    return {
        "parameters": {} if is_error else parameters(item),
        "fields": field_names(item),
        "attributes": {
            name: parameters(getattr(item, name)) if inspect.isfunction(getattr(item, name)) else None
            for name in own_attributes(item)
        },
        "bases": [
            base.__name__
            for base in getattr(item, "__mro__", ())
            if base.__name__ in ("Optimizer", "Scheduler", "Trainer", "Sequence", "ValueError", "Exception")
        ],
    }


def flags():
    helps = {name: command(f"{name} --help") for name in COMMANDS} | {
        "igo-timm": command("--help"),
        "run_recipe": printed(lambda: igo_timm.run_recipe("", {"small": {}}, argv=["--help"])),
        "run_experiment": printed(lambda: igo_timm.run_experiment("smoothing", argv=["--help"])),
    }
    usages = {name: text.partition("\n\n")[0] for name, text in helps.items()}
    listed = {name: set(re.findall(r"--[a-z][\w-]*", usage)) for name, usage in usages.items()}
    listed["run_experiment"] |= set(filter(is_flag_of_a_grid, listed["train"]))  # Its help points to those.
    return {name: sorted(names) for name, names in listed.items()}


def is_flag_of_a_grid(flag):
    with contextlib.redirect_stderr(io.StringIO()) as errors, contextlib.suppress(SystemExit):
        igo_timm.run_experiment("smoothing", argv=[flag, "--scale", "unknown"])
    return "unrecognized arguments" not in errors.getvalue()
