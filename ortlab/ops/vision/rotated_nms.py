"""Non-maximum suppression of rotated boxes."""

import math

import numpy as np

import ortlab
from ortlab import Float, Int64
from ortlab.ops.vision.rotated_boxes import compute_iou, do_circles_overlap, get_circle


def suppress_boxes(boxes, scores, iou_threshold, score_threshold):
    order, circles = np.argsort(-scores, kind="stable"), np.array(get_circle(boxes.T))
    remaining = order[scores[order] > score_threshold]
    while len(remaining):
        best, remaining = remaining[0], remaining[1:]
        yield best
        near = np.flatnonzero(do_circles_overlap(circles[:, best], circles[:, remaining]))
        if len(near):
            overlaps = compute_iou(boxes[best], boxes[remaining[near]].T)
            remaining = np.delete(remaining, near[overlaps > iou_threshold])


@ortlab.op(domain="ortlab.ops")
def RotatedNms(
    boxes: Float["batch", "n", 5],
    scores: Float["batch", "classes", "n"],
    *,
    iou_threshold: float = 0.3,
    score_threshold: float = -math.inf,
) -> Int64["?kept", 3]:
    """The image, class and index of each box that is kept, by descending score within a class."""
    kept = [
        (image, label, index)
        for image, label in np.ndindex(scores.shape[:2])
        for index in suppress_boxes(
            boxes[image], scores[image, label], iou_threshold, score_threshold
        )
    ]
    return np.array(kept, np.int64).reshape(-1, 3)


@RotatedNms.kernel
def greedy(boxes, scores, *, batch, classes, n, iou_threshold, score_threshold):
    kept, circles = np.empty((scores.size, 3), np.int64), np.empty((n, 3), boxes.dtype)
    count = 0
    for task in range(batch * classes):
        image, label = divmod(task, classes)
        start = count
        for i in np.argsort(-scores[image, label], kind="stable"):
            if not scores[image, label, i] > score_threshold:
                break
            circle = get_circle(boxes[image, i])
            for k in range(count - start):
                if do_circles_overlap((circles[k, 0], circles[k, 1], circles[k, 2]), circle) and (
                    compute_iou(boxes[image, kept[start + k, 2]], boxes[image, i]) > iou_threshold
                ):
                    break
            else:
                k = count - start
                circles[k, 0], circles[k, 1], circles[k, 2] = circle
                kept[count, 0], kept[count, 1], kept[count, 2] = image, label, i
                count += 1
    return kept[:count]
