"""The manual is true."""

import re
import shlex
from pathlib import Path

import demo
import numpy as np
import onnx
from decoding import greedy
from support import assert_close, noise, reference

from benchmarks.decoders import decoder
from tactica.passes import pipeline

ROOT = Path(__file__).parents[1]


def examples(language, page="usage.md"):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def test_the_examples_of_the_usage_page_run(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    made, photo = demo.detector(), noise(1, 3, 64, 96)
    onnx.save(made, "detector.onnx")
    np.save("photo", photo)
    lines = "".join(examples("sh")).replace("\\\n", "").splitlines()
    for _, command, *arguments in map(shlex.split, lines):
        done = cli(command, *arguments, *(["--iterations", 1, "--warmup", 0] if command == "bench" else []))
        assert done.status == 0, done.err
    assert_close(dict(np.load("out.npz")), reference(made, {"images": photo}), 1e-2)
    names = {}
    exec("".join(examples("python")), names)
    assert_close({"detections": names["detections"]}, reference(made, {"images": names["photo"]}), 1e-2)


def test_the_examples_of_the_decoders_page_run(cli, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(decoder("genai"), "decoder.onnx")
    exec("".join(examples("python", "decoders.md")), {})
    assert capsys.readouterr().out.split()[:5] == list(map(str, greedy("genai", [12, 7, 31], 5)))
    for _, command, *arguments in map(shlex.split, "".join(examples("sh", "decoders.md")).splitlines()):
        done = cli(command, *arguments, *(["--iterations", 1] if command == "bench" else []))
        assert done.status == 0, done.err


def test_the_architecture_page_names_files_that_exist():
    named = re.findall(r"`([\w/]+/\w+\.py)`", (ROOT / "docs" / "architecture.md").read_text())
    assert named
    assert [path for path in named if not any((base / path).exists() for base in (ROOT, ROOT / "src/tactica"))] == []


def test_the_architecture_page_names_every_pass():
    page = (ROOT / "docs" / "architecture.md").read_text()
    modules = {run.__module__.rpartition(".")[2] for run in (*pipeline.ALGEBRA, *pipeline.MEMORY)}
    assert sorted(name for name in modules if f"`{name}`" not in page) == []


def test_every_link_leads_to_a_file_and_a_heading():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    broken = []
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("benchmarks/*.md")):
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, path, anchor))
    assert broken == []
