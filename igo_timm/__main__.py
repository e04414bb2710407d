"""`python -m igo_timm`, which is also how `accelerate launch -m igo_timm` starts."""

from igo_timm.cli._main import main

if __name__ == "__main__":
    raise SystemExit(main())
