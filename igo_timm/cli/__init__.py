"""The `igo-timm` command: arguments in, library calls out."""
