"""Networks for 32×32 images, registered with timm."""

import timm  # noqa: F401  Loading timm imports these modules, so it must not happen halfway through one.
