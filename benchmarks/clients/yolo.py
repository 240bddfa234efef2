"""Export a seeded YOLOv8n to an engine with Ultralytics, or hold its predictions against PyTorch's.

`benchmarks.clients` runs this, with Ultralytics' telemetry, update checks and downloads turned off.
"""

import argparse
import os

import numpy as np
import torch

import tactica.trt
from benchmarks import models

os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0")  # They are read on import.

from ultralytics import YOLO, settings

SIDE = 320
COMPARED_BOXES = 50


def save_seeded(path: str) -> None:
    torch.manual_seed(0)
    yolo = YOLO("yolov8n.yaml")
    head = yolo.model.model[-1]
    with torch.no_grad():
        bins = head.dfl.conv.weight.clone()
        models.redraw(yolo.model)
        head.dfl.conv.weight.copy_(bins)
        for branch in head.cv3:
            branch[-1].bias.sub_(3)  # Or else the best scores all round to 1.
        models.calibrate(yolo.model, (2, 3, SIDE, SIDE))
    yolo.save(path)


def predict(path: str, image: np.ndarray, device: str) -> tuple[YOLO, np.ndarray, np.ndarray]:
    """The boxes with their scores, and the network's own output. No box suppresses another, as near ties would."""
    yolo = YOLO(path, task="detect")
    for _ in range(3):  # Later calls replay what the first set up.
        (result,) = yolo.predict(image, imgsz=image.shape[:2], conf=0.001, iou=1.0, device=device, verbose=False)
    with torch.inference_mode():
        raw = yolo.predictor.model(yolo.predictor.preprocess([image]))
    raw = raw[0] if isinstance(raw, list | tuple) else raw
    return yolo, result.boxes.data[:, :5].float().cpu().numpy(), raw[0].float().cpu().numpy()


def compare(api: int, dynamic: bool, tolerance: float) -> None:
    picture = models.pictures((1, 3, 256, 384) if dynamic else (1, 3, SIDE, SIDE))[0].permute(1, 2, 0).numpy()
    image = np.ascontiguousarray(255 * (picture - picture.min()) / np.ptp(picture), np.uint8)
    yolo, boxes, raw = predict("seeded.engine", image, "0")
    _, wanted_boxes, wanted = predict("seeded.pt", image, "cpu")
    backend = yolo.predictor.model.backend
    assert backend.is_trt10 == (api == 10), "it took the other API"
    assert (backend.graph is not None) == (api == 10 and not dynamic), "its CUDA graph was not captured"
    errors = [np.linalg.norm(raw[rows] - wanted[rows]) / np.linalg.norm(wanted[rows]) for rows in np.s_[:4, 4:]]
    assert len(wanted_boxes) >= COMPARED_BOXES, "PyTorch found too few boxes to compare"
    apart = np.abs(wanted_boxes[:COMPARED_BOXES, None] - boxes) / [SIDE, SIDE, SIDE, SIDE, 1]
    worst = apart.max(2).min(1).max()
    print(f"api {api}: boxes off by {errors[0]:.1e}, scores by {errors[1]:.1e}, best detections by {worst:.1e}")
    assert all(error <= tolerance for error in (*errors, worst))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=("export", "predict"))
    parser.add_argument("--api", type=int, default=8)
    parser.add_argument("--dynamic", action="store_true")
    parser.add_argument("--fp16", action="store_true")
    args = parser.parse_args()
    settings.update(sync=False)
    tactica.trt.install(args.api)
    if args.step == "predict":
        compare(args.api, args.dynamic, 2e-2 if args.fp16 else 1e-2)
        return
    save_seeded("seeded.pt")
    options = {"dynamic": args.dynamic, "batch": 1 + args.dynamic, **({"quantize": 16} if args.fp16 else {})}
    YOLO("seeded.pt").export(format="engine", imgsz=SIDE, simplify=False, device=0, **options)


if __name__ == "__main__":
    main()
