"""Runs each program of a JSON object in a process that has seen neither timm nor igo_timm.

The processes are forked from one that has loaded torch, which is most of the cost of importing timm.
"""

import contextlib
import gc
import io
import json
import multiprocessing
import sys
import traceback


def run(program):
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        try:
            assert not {"timm", "igo_timm"} & sys.modules.keys()
            exec(program, vars(sys.modules["__main__"]))
        except Exception:
            traceback.print_exc()
    return output.getvalue()


if __name__ == "__main__":
    gc.disable()  # A collection would copy every page into each fork.
    import huggingface_hub.hf_api  # noqa: F401
    import torchvision  # noqa: F401

    programs = json.load(sys.stdin)
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        print(json.dumps(dict(zip(programs, pool.map(run, programs.values(), chunksize=1), strict=True))))
