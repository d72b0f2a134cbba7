"""Choosing the backbone, the image size and the length of training, by trying them."""
