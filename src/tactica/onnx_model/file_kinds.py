"""Tells what a file is, when it is not the ONNX model that it was taken for."""

from __future__ import annotations

import re

SAMPLE_BYTES = 4096
_EXPORT = "Load it in PyTorch with the model's code, and export it with `torch.onnx.export`."
_WEIGHTS_ONLY = "which holds weights and no graph. Export the model to ONNX, as `optimum-cli export onnx` does."
_TEXT = rb"(?:\xef\xbb\xbf)?\s*"

_STAND_INS = (
    (_TEXT + rb"version https://(?:git-lfs|hawser)", "a Git LFS pointer. Fetch the file itself with `git lfs pull`."),
    (rb"[./]*(?:git/)?annex/objects/", "a git-annex pointer. Fetch the file itself with `git annex get`."),
    (
        _TEXT + rb"(?i:<!doctype html|<html|<head|<body|<script|<meta|<!--)",
        "an HTML page, saved in place of the download. Download the raw file: on Hugging Face write /resolve/ for "
        "/blob/ in the address, and on GitHub /raw/. A private or gated file needs a login.",
    ),
)
_OTHERS = (
    (rb"TACTICA\x00", "a tactica engine, which is built already. Open it with `tactica.load` or `tactica run`."),
    (
        rb"[fp]trt|..\x00\x00\{\s*\"",  # Ultralytics puts a length and some JSON before the plan.
        "a TensorRT plan, which only TensorRT can read. Build from the ONNX model that it was made from.",
    ),
    (rb"PK\x03\x04.*?(?:/data\.pkl|/code/|/archive_format)", f"a PyTorch checkpoint. {_EXPORT}"),
    (rb"\x80[\x02-\x05]", f"a Python pickle, such as an older PyTorch checkpoint. {_EXPORT}"),
    (rb"PK\x03\x04.{26}[^/\x00]*\.npy", "a NumPy .npz file, which holds arrays and no graph. Give the .onnx file."),
    (rb"\x93NUMPY", "a NumPy .npy file, which holds an array and no graph. Give the .onnx file."),
    (rb"PK\x03\x04", "a zip archive. Unpack it, and give the .onnx file inside."),
    (
        rb"\x1f\x8b|BZh|\xfd7zXZ|7z\xbc\xaf|Rar!|\x28\xb5\x2f\xfd|.{257}ustar",
        "an archive or a compressed file. Unpack it, and give the .onnx file inside.",
    ),
    (rb".{4}\x00{4}\{\s*\"", f"a safetensors file, {_WEIGHTS_ONLY}"),
    (rb"GGUF", f"a GGUF file, {_WEIGHTS_ONLY}"),
    (rb".{4}TFL3", "a TensorFlow Lite model. Convert it with tf2onnx."),
    (rb"\x89HDF", "an HDF5 file, such as a Keras model. Convert it with tf2onnx."),
    (rb"\x08\x01\x12.*tensorflow|\n.{1,160}\x12\x0bPlaceholder", "a TensorFlow model. Convert it with tf2onnx."),
    (rb".{4}ORTM", "in onnxruntime's own format. Give the .onnx file that it was made from."),
    (
        _TEXT + rb"(?:<\s*|\{\s*\")?ir_version",
        "ONNX in a text form. Read it with `onnx.load`, and save it with `onnx.save` under a name that ends in .onnx.",
    ),
    (
        rb"(?:\xff\xfe|\xfe\xff\x00)[^\x00]\x00",
        "UTF-16 text, which is what PowerShell's `>` makes of a download. Download it again with `curl -L -o FILE`.",
    ),
    (rb"\x00+\Z", "all zeros at its start, as an unfinished download is. Download it again."),
)


def _match(kinds: tuple[tuple[bytes, str], ...], start: bytes) -> str | None:
    return next((kind for pattern, kind in kinds if re.match(pattern, start, re.DOTALL)), None)


def stand_in(start: bytes) -> str | None:
    """What a file is and the remedy, if it is what a failed download or checkout leaves in place of any file."""
    return _match(_STAND_INS, start)


def identify(start: bytes) -> str | None:
    """What a file that begins so is and the remedy, as a text that follows "is"."""
    if not start:
        return "empty. Export or download it again."
    kind = _match(_STAND_INS + _OTHERS, start)
    text = start.decode("utf-8-sig", "replace")
    if kind is None and re.fullmatch(r"[^\x00-\x08\x0e-\x1f\ufffd]+", text[:500]):
        shown = " ".join(text.split())[:120]
        return f"text, which begins {shown!r}. If that is a server's answer, check the address and download it again."
    return kind
