import shutil
import subprocess

import pytest

from tactica.text import decode_text, shell_words


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("text", ["TRT-8602-EntropyCalibration2\r\nx: 3d010204\r\n", "[property]\nfile=été.onnx\n", ""])
def test_text_reads_the_same_in_any_usual_encoding(text, encoding):
    assert decode_text(text.encode(encoding)) == text


def test_colour_codes_do_not_change_the_encoding():
    text = "\x1b[32mtench, Tinca tinca\x1b[0m\ncafé au lait\ngreat white shark\n"
    assert decode_text(text.encode()) == text


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
def test_a_shell_gets_back_the_words_that_were_quoted():
    words = ["plain", "a b", "$(echo x)", "it's", "`echo y`;", "two\nlines'\\", "\x1b[2Jé", "*"]
    quoted = shell_words(words)
    assert quoted.isprintable()
    printed = subprocess.run(["bash", "-c", f"printf '%s\\0' {quoted}"], capture_output=True, check=True).stdout
    assert printed.decode().split("\0")[:-1] == words
