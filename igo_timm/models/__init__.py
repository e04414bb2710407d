"""Networks for 32×32 images, registered with timm."""
