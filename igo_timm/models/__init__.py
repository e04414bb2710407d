"""This package holds networks for 32×32 images, and registers them with timm."""

import timm  # noqa: F401  Loading timm imports these modules, so it must not happen halfway through one.
