"""Depth from the Middlebury motorcycle pair that scikit-image ships, scored against its ground truth.

    python examples/stereo.py [PICTURE.png] [SHRINK]

A pixel's state is its disparity. Neighbours pay a truncated linear price for differing, less across an edge.
"""

import sys
import time

import numpy as np
from matplotlib.figure import Figure
from scipy.ndimage import uniform_filter
from skimage import color, data, transform

import raybp
from raybp.kinds import TruncatedLinear

SHRINK = int(sys.argv[2]) if len(sys.argv) > 2 else 2
DISPARITIES = 64 // SHRINK


def shrunk(image: np.ndarray) -> np.ndarray:
    rows, columns = (size // SHRINK * SHRINK for size in image.shape)
    return transform.downscale_local_mean(image[:rows, :columns], SHRINK)


def census(image: np.ndarray) -> np.ndarray:
    """Describe each pixel by which of its 24 neighbours are darker, which lighting hardly changes."""
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(image, 2, mode="edge"), (5, 5))
    return windows.reshape(*image.shape, 25) < image[..., None]


left_colour, right_colour, full_truth = data.stereo_motorcycle()
left, right = shrunk(color.rgb2gray(left_colour)), shrunk(color.rgb2gray(right_colour))
truth = full_truth[SHRINK // 2 :: SHRINK, SHRINK // 2 :: SHRINK][: left.shape[0], : left.shape[1]] / SHRINK

left_codes, right_codes = census(left), census(right)
costs = np.empty((*left.shape, DISPARITIES))
for disparity in range(DISPARITIES):
    mismatches = (left_codes != np.roll(right_codes, disparity, axis=1)).sum(axis=-1).astype(float)
    mismatches[:, :disparity] = 6  # The right camera does not see this far left, so it says nothing.
    costs[..., disparity] = uniform_filter(np.minimum(mismatches, 12), 3)

graph = raybp.FactorGraph()
pixels = graph.add_variables(left.shape, states=DISPARITIES)
graph.add_factors(pixels.reshape(-1, 1), log_tables=-costs.reshape(-1, DISPARITIES))
for first, second in ((pixels[:, :-1], pixels[:, 1:]), (pixels[:-1], pixels[1:])):
    pairs = np.stack([first.ravel(), second.ravel()], axis=1)
    slope = np.where(np.ptp(left.ravel()[pairs], axis=1) < 0.04, 3.0, 1.0)
    graph.add_factors(pairs, TruncatedLinear(slope, cap=4 * slope))

start = time.perf_counter()
depth = raybp.Engine(graph, schedule="sequential", tolerance=0, max_rounds=15).most_probable().states(pixels)
print(f"{left.size:,} pixels, {DISPARITIES} disparities: {time.perf_counter() - start:.1f} s")

known = np.isfinite(truth)
panels = {"Left image": left, "Ground truth": np.where(known, truth, np.nan)}
for name, estimate in (("Each pixel alone", costs.argmin(axis=-1)), ("Max-sum", depth)):
    wrong = np.mean(np.abs(estimate - truth)[known] > 1)
    panels[f"{name}: {wrong:.1%} off by over a pixel"] = estimate
    print(f"{name}: {wrong:.1%} of the pixels with ground truth are off by over a pixel")

figure = Figure(figsize=(9, 6.6), layout="constrained")
for axes, (title, image) in zip(figure.subplots(2, 2).flat, panels.items(), strict=True):
    axes.imshow(
        image, cmap="gray" if image is left else "viridis", vmin=0, vmax=1 if image is left else DISPARITIES
    )
    axes.set_title(title)
    axes.set_axis_off()
figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "stereo.png", dpi=80)
