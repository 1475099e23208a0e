"""An equivalent of each op of `ortlab.ops` in eager PyTorch, and inputs of a given size."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional

Arrays = tuple[np.ndarray, ...]


class Case(NamedTuple):
    op: str
    inputs: Arrays
    baseline: Callable[..., Any]  # Takes the inputs as tensors.
    attributes: dict[str, Any] = {}  # noqa: RUF012


def draw_normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def create_matrix_cases(batch: int, n: int) -> list[Case]:
    linalg, general, b = torch.linalg, draw_normal(batch, n, n), draw_normal(batch, n, min(n, 4))
    tall, target = draw_normal(batch, 2 * n, n), draw_normal(batch, 2 * n, 1)
    definite = general @ general.mT / n + np.eye(n, dtype=np.float32)
    square = definite + general / (4 * n)

    def solve_triangular(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return linalg.solve_triangular(a, b, upper=False)

    return [
        Case("Inverse", (square,), linalg.inv),
        Case("Solve", (square, b), linalg.solve),
        Case("TriangularSolve", (square, b), solve_triangular, {"upper": False}),
        Case("Cholesky", (definite,), linalg.cholesky),
        Case("Qr", (general,), linalg.qr),
        Case("Eigh", (definite,), linalg.eigh),
        Case("Svd", (general,), linalg.svd),
        Case("Pinv", (tall,), linalg.pinv),
        Case("Lstsq", (tall, target), lambda a, b: linalg.lstsq(a, b).solution),
        Case("Slogdet", (square,), linalg.slogdet),
    ]


def create_row_cases(rows: int, n: int) -> list[Case]:
    x, k = draw_normal(rows, n), (n + 3) // 4
    return [
        Case("CumMax", (x,), lambda x: x.cummax(-1)),
        Case("CumMin", (x,), lambda x: x.cummin(0), {"dim": 0}),
        Case("CumProd", (1 + x / 100,), lambda x: x.cumprod(-1)),
        Case("Median", (x,), lambda x: x.median(-1)),
        Case("KthValue", (x, np.array(k)), lambda x, _: x.kthvalue(k)),
        Case("SearchSorted", (np.sort(x), draw_normal(rows, n + 1)), torch.searchsorted),
        Case("Lgamma", (np.exp(2 * x),), torch.lgamma),
        Case("Erfinv", (np.tanh(x),), torch.erfinv),
    ]


def create_distance_case(n: int, d: int, p: float) -> Case:
    inputs = draw_normal(n, d), draw_normal(n + 1, d)
    return Case("Cdist", inputs, lambda x, y: torch.cdist(x, y, p), {"p": p})


def create_scan_case(length: int, channels: int) -> Case:
    def run_scan(x, dt, A, B, C, D):
        h, outputs = torch.zeros_like(A), []
        for t in range(length):
            step = dt[:, t, :, None]
            h = torch.exp(step * A) * h + step * x[:, t, :, None] * B[:, t, None]
            outputs.append((h @ C[:, t, :, None])[..., 0])
        return torch.stack(outputs, 1) + D * x

    x, dt = draw_normal(2, 1, length, channels)
    B, C = draw_normal(2, 1, length, 16)
    inputs = x, abs(dt) / 20, -4 * abs(draw_normal(channels, 16)), B, C, draw_normal(channels)
    return Case("SelectiveScan", inputs, run_scan)


def create_sampling_case(batch: int, n: int, k: int) -> Case:
    def sample_points(points):
        nearest, rows = torch.full((batch, n), math.inf), torch.arange(batch)
        indices = [torch.zeros(batch, dtype=torch.int64)]
        for _ in range(k - 1):
            distances = ((points - points[rows, indices[-1], None]) ** 2).sum(-1)
            nearest = torch.minimum(nearest, distances)
            indices.append(nearest.argmax(-1))
        return torch.stack(indices, 1)

    return Case("FarthestPoints", (draw_normal(batch, n, 3),), sample_points, {"k": k})


def create_attention_case(queries: int, side: int, heads: int = 8, d: int = 32) -> Case:
    shapes = np.array([(side >> level, (side >> level) + 1) for level in range(3)])
    sizes = shapes.prod(1)

    def attend(value, _, __, locations, weights):
        total = 0
        for level, part in enumerate(value[0].split(sizes.tolist())):
            image = part.permute(1, 2, 0).reshape(heads, d, *shapes[level])
            grid = 2 * locations[0, :, :, level].transpose(0, 1) - 1
            samples = functional.grid_sample(image, grid, align_corners=False)
            total += (samples * weights[0, :, :, level].transpose(0, 1)[:, None]).sum(-1)
        return total.permute(2, 0, 1).reshape(1, queries, heads * d)

    value, weights = draw_normal(1, sizes.sum(), heads, d), draw_normal(1, queries, heads, 3, 4)
    locations = 0.5 + draw_normal(*weights.shape, 2) / 3
    inputs = value, shapes, sizes.cumsum() - sizes, locations, weights
    return Case("DeformableAttention", inputs, attend)


def create_convolution_cases(channels: int, side: int) -> list[Case]:
    def convolve(x, offset, mask, weight):
        taps, pixels = torch.arange(9)[:, None, None], torch.arange(side)
        rows = offset[0, 0::2] + taps // 3 + pixels[:, None] - 1
        columns = offset[0, 1::2] + taps % 3 + pixels - 1
        grid = (2 * torch.stack([columns, rows], -1) + 1) / side - 1
        samples = functional.grid_sample(x, grid.reshape(1, 9, -1, 2), align_corners=False)
        samples = samples if mask is None else samples * mask.reshape(9, -1)
        return (weight.flatten(1) @ samples.reshape(9 * channels, -1)).reshape(x.shape)

    x, offset = draw_normal(1, channels, side, side), 2 * draw_normal(1, 18, side, side)
    mask, weight = abs(draw_normal(1, 9, side, side)), draw_normal(channels, channels, 3, 3) / 16
    attributes = {"padding": [1, 1]}
    return [
        Case(
            "DeformConv2d", (x, offset, weight), lambda x, o, w: convolve(x, o, None, w), attributes
        ),
        Case("ModulatedDeformConv2d", (x, offset, mask, weight), convolve, attributes),
    ]


def draw_boxes(count: int) -> np.ndarray:
    """Return ten detections of each object, in an image of 1,024 pixels a side."""
    random = np.random.default_rng(0)
    objects = random.uniform([50, 50, 20, 20, 0.5], [974, 974, 90, 50, 3], (count // 10, 5))
    return random.normal(objects.repeat(10, 0), [4, 4, 3, 3, 0.1]).astype(np.float32)


def compute_rotated_iou(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """For pairs whose circles overlap, sum the boundary integrals of each box inside the other."""

    def integrate_edges(box, other, origin):
        signs = torch.tensor([[1.0, 1], [-1, 1], [-1, -1], [1, -1]])
        local = torch.view_as_complex(signs * box[:, None, 2:4] / 2)
        centers = [torch.view_as_complex(b[:, :2] - origin)[:, None] for b in (box, other)]
        starts = centers[0] + local * torch.exp(1j * box[:, 4:])
        edges, rotation = starts.roll(-1, 1) - starts, torch.exp(-1j * other[:, 4:])
        points, steps = (torch.view_as_real(z * rotation) for z in (starts - centers[1], edges))
        ends = [(sign * other[:, None, 2:4] / 2 - points) / steps for sign in (-1, 1)]
        entry = torch.minimum(*ends).amax(-1).clamp(min=0)
        fraction = (torch.maximum(*ends).amin(-1).clamp(max=1) - entry).clamp(min=0)
        return (fraction * (starts.conj() * edges).imag).sum(1) / 2

    radii = first[:, None, 2:4].norm(dim=-1) + second[:, 2:4].norm(dim=-1)
    rows, columns = (torch.cdist(first[:, :2], second[:, :2]) < radii / 2).nonzero().T
    a, b = first[rows], second[columns]
    area = integrate_edges(a, b, a[:, :2]) + integrate_edges(b, a, a[:, :2])
    ratios = area / (a[:, 2] * a[:, 3] + b[:, 2] * b[:, 3] - area)
    return torch.zeros_like(radii).index_put_((rows, columns), ratios)


def create_box_cases(count: int) -> list[Case]:
    def suppress(boxes, scores):
        order = scores[0, 0].argsort(descending=True)
        overlaps = (compute_rotated_iou(boxes[0, order], boxes[0, order]) > 0.3).triu(1)
        is_kept = torch.ones(count, dtype=torch.bool)
        for index in range(count):
            if is_kept[index]:
                is_kept &= ~overlaps[index]
        return functional.pad(order[is_kept, None], (2, 0))

    boxes = draw_boxes(count)
    return [
        Case("RotatedIou", (boxes[::2].copy(), boxes[1::2].copy()), compute_rotated_iou),
        Case("RotatedNms", (boxes[None], draw_normal(1, 1, count)), suppress),
    ]


def assert_results_match(case: Case, actual: Any) -> None:
    """Compare an op's outputs with the baseline. Factorizations are compared as products."""
    expected = case.baseline(*map(torch.from_numpy, case.inputs))
    expected = [item.numpy() for item in (expected if isinstance(expected, tuple) else [expected])]
    actual = list(actual) if isinstance(actual, tuple | list) else [actual]
    if case.op == "Eigh":
        actual[1], expected[1] = actual[1] * actual[0][..., None, :] @ actual[1].mT, case.inputs[0]
    if case.op == "Svd":
        u, s, vh = actual
        actual, expected = [s, u * s[..., None, :] @ vh], [expected[1], case.inputs[0]]
    for result, reference in zip(actual, expected, strict=True):
        tolerance = 0 if reference.dtype.kind == "i" else 2e-3
        np.testing.assert_allclose(result, reference, tolerance, tolerance, strict=True)
