"""Images like those of solar cells: one outline and set of busbars, and a grain of their own."""

import numpy as np
from PIL import Image, ImageDraw
from scipy.ndimage import gaussian_filter


def cell(seed, is_cracked=False, grain=5, side=300):
    draw = np.random.default_rng(seed)
    y, x = np.abs(np.indices((side, side)) / side - 0.5)
    light = 170 - 120 * (x**2 + y**2)
    light[np.minimum(x % 0.2, 0.2 - x % 0.2) < 0.01] -= 60
    light[(np.abs(y - 0.3) < 0.012) | (y < 0.012)] = 50
    light[(np.maximum(x, y) > 0.48) | (x + y > 0.88)] = 15
    texture = gaussian_filter(draw.normal(size=light.shape), 0.8)
    light += grain * texture / texture.std()
    if is_cracked:
        line = Image.new("L", (side, side))
        turns = draw.uniform(0.3, 0.5, 2) + draw.uniform(0, 0.08, (4, 2)).cumsum(0)
        ImageDraw.Draw(line).line((turns * side).ravel().tolist(), 50)
        light -= np.asarray(line)
    return Image.fromarray(light.clip(0, 255).astype(np.uint8))
