"""A kernel of each mode under compute-sanitizer. `qgemm stress sanitize` takes every family."""

import shutil

import pytest

from qgemm.cli import main

pytestmark = [pytest.mark.gpu, pytest.mark.runtime, pytest.mark.own_backend]


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
def test_memcheck_is_clean(capsys):
    names = ["mode/", "epilogue/reductions", "fp8-blocks-gather", "nvfp4-ragged-k"]
    status = main(["stress", "sanitize", "--tool", "memcheck", *names])
    text = capsys.readouterr().out
    assert status == 0 and "memcheck mode/scatter" in text, text
