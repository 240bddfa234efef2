"""The package as it is installed, away from its checkout."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    """A folder with the contents of the wheel."""
    builders = pytest.importorskip("hatchling.builders.wheel")
    folder = tmp_path_factory.mktemp("wheel")
    (wheel,) = builders.WheelBuilder(str(ROOT)).build(directory=str(folder), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder / "site")
    return folder / "site"


def files_in(folder):
    return {path.relative_to(folder) for path in folder.rglob("*.*") if "__pycache__" not in path.parts}


def test_the_wheel_has_every_source_file_the_licence_and_the_command(unpacked):
    assert files_in(unpacked / "tactica") == files_in(ROOT / "src" / "tactica")
    (about,) = unpacked.glob("*.dist-info")
    assert "Apache License" in (about / "licenses" / "LICENSE").read_text()
    assert "tactica = tactica.cli.main:main" in (about / "entry_points.txt").read_text()


def test_the_demo_runs_from_the_wheel(unpacked, device, tmp_path):
    def python(*arguments):
        environment = {**os.environ, "PYTHONPATH": str(unpacked)}
        done = subprocess.run(
            [sys.executable, *arguments], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    assert python("-c", "import tactica; print(tactica.__file__)").startswith(str(unpacked))
    shown = python(ROOT / "examples" / "demo.py", "demo", device)
    assert "Built detector.engine" in shown
    assert "/neck/Conv_38" in shown
