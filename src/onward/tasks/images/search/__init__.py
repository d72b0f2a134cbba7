"""Choosing the backbone, the picture size and the length of training, by trying them."""
