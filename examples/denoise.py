"""Denoise a black-and-white image with a grid whose neighbours like to agree.

python examples/denoise.py [PICTURE.png]
"""

import sys

import numpy as np
from matplotlib.figure import Figure

import raybp

SIZE, FLIP, COUPLING = 200, 0.2, 1.5

y, x = np.mgrid[-1 : 1 : SIZE * 1j, -1 : 1 : SIZE * 1j]
radius, angle = np.hypot(x, y), np.arctan2(y, x)
clean = ((radius < 0.65 + 0.25 * np.cos(5 * angle)) & (radius > 0.2)).astype(int)
noisy = clean ^ (np.random.default_rng(0).random(clean.shape) < FLIP)

graph = raybp.FactorGraph()
pixels = graph.add_variables(clean.shape, states=2)
graph.add_factors(pixels.reshape(-1, 1), tables=np.where(noisy.reshape(-1, 1) == [0, 1], 1 - FLIP, FLIP))
for first, second in ((pixels[:, :-1], pixels[:, 1:]), (pixels[:-1], pixels[1:])):
    graph.add_factors(np.stack([first.ravel(), second.ravel()], axis=1), log_tables=COUPLING * np.eye(2))

post = raybp.Engine(graph, method="bp").marginals()
belief = post.probabilities(pixels)[..., 1]
wrong_before, wrong_after = np.mean(noisy != clean), np.mean((belief > 0.5) != clean)
print(
    f"wrong pixels: {wrong_before:.1%} before, {wrong_after:.1%} after ({post.quality}, {post.stats.rounds} rounds)"
)

figure = Figure(figsize=(9, 3.3), layout="constrained")
panels = {
    "Original": clean,
    f"Noisy: {wrong_before:.0%} wrong": noisy,
    f"P(white): {wrong_after:.1%} wrong": belief,
}
for axes, (title, image) in zip(figure.subplots(1, 3), panels.items(), strict=True):
    axes.imshow(image, cmap="gray", vmin=0, vmax=1)
    axes.set_title(title)
    axes.set_axis_off()
figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "denoise.png", dpi=90)
