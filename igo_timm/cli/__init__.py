"""This package is the `igo-timm` command, which turns arguments into calls of the library."""
