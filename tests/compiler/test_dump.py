import re

import onnx
import pytest
from small import SMALL, build
from support import model

import tactica


def test_a_dump_holds_the_graph_after_each_pass_the_kernels_and_the_plan(cli, tmp_path):
    onnx.save(SMALL, tmp_path / "m.onnx")
    assert cli("build", tmp_path / "m.onnx", "--device", "cpu", "--dump", tmp_path / "a" / "dump").status == 0
    (folder,) = (tmp_path / "a" / "dump").iterdir()
    graphs = {path.stem[4:]: path.read_text() for path in sorted(folder.glob("0*.txt"))}
    assert list(graphs)[:2] == ["import", "simplify"]
    assert "max(add(result" in graphs["fuse_epilogues"] and "max(add(result" not in graphs["inline_loops"]
    plan = (folder / "plan.txt").read_text()
    assert re.search(r"= matmul\(.*'dense'", plan)
    kernels = {path.stem: path.read_text() for path in (folder / "kernels").iterdir()}
    assert set(kernels) == set(re.findall(r"Kernel\(name='(\w+)'", plan)) != set()
    assert all(name in source for name, source in kernels.items())


def test_blocks_are_dumped_and_an_earlier_dump_is_kept(tmp_path):
    made = model("""(float[3] x, bool c, int64 n) => (float[3] y) {
        z = If(c) <then_branch = a () => (u) { u = Exp(x) }, else_branch = b () => (v) { v = Neg(x) }>
        y = Loop(n, c, z) <body = d (i, go, s) => (go, t) { t = Tanh(s) }> }""")
    build(dump=tmp_path)
    tactica.build(made, device="cpu", dump=tmp_path)
    first, second = sorted(tmp_path.iterdir())
    assert "'dense'" in (first / "plan.txt").read_text()
    assert "tanh(" in next(second.glob("*block3-simplify.txt")).read_text()
    assert all(word in (second / "plan.txt").read_text() for word in ("= if ", "= repeat("))


def test_a_dump_that_cannot_be_written_says_why(tmp_path):
    (tmp_path / "taken").write_text("mine")
    with pytest.raises(tactica.Error, match=r"cannot dump into .*taken"):
        build(dump=tmp_path / "taken")
