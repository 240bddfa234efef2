"""Operators on strings and on encoded images. They run on the host."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tactica.importer.builder import Builder
from tactica.importer.objects import is_text, on_host, unknown
from tactica.importer.registry import lowering
from tactica.ir import scalars
from tactica.ir.dtypes import BOOL, F32, I64, OBJECT, U8
from tactica.ir.tensors import Tensor
from tactica.text import compile_pattern

from .attributes import check_among, check_rank


def _check_text(*inputs: Tensor) -> None:
    if not all(map(is_text, inputs)):
        raise ValueError("it takes only strings")


@lowering("StringConcat", takes="strings", host="always")
def string_concat(g: Builder, a: Tensor, b: Tensor) -> list[Tensor]:
    _check_text(a, b)
    return on_host(g, "strings.concat", [a, b], Tensor(OBJECT, g.broadcast(a.shape, b.shape)[0]))


@lowering("RegexFullMatch", takes="strings", host="always")
def regex_full_match(g: Builder, x: Tensor, *, pattern: str) -> list[Tensor]:
    _check_text(x)
    compile_pattern(pattern)
    return on_host(g, "strings.full_match", [x], Tensor(BOOL, x.shape), pattern=pattern)


@lowering("StringSplit", takes="strings", host="always")
def string_split(g: Builder, x: Tensor, *, delimiter: str = "", maxsplit: int = -1) -> list[Tensor]:
    _check_text(x)
    outputs = unknown(g, OBJECT, (*x.shape, None)), Tensor(I64, x.shape)
    return on_host(g, "strings.split", [x], *outputs, delimiter=delimiter, most=maxsplit)


@lowering("StringNormalizer", takes="strings", host="always")
def string_normalizer(
    g: Builder,
    x: Tensor,
    *,
    case_change_action: str = "NONE",
    is_case_sensitive: int = 0,
    locale: str = "",
    stopwords: Sequence[str] = (),
) -> list[Tensor]:
    _check_text(x)
    check_rank(x, "input", 1, 2)
    check_among(case_change_action, "case_change_action", ("LOWER", "UPPER", "NONE"))
    rows = [g.same(extent, 1, "its number of rows and 1") for extent in x.shape[:-1]]
    settings: dict[str, Any] = {"case": case_change_action, "case_sensitive": bool(is_case_sensitive), "locale": locale}
    return on_host(g, "strings.normalize", [x], unknown(g, OBJECT, (*rows, None)), stopwords=stopwords, **settings)


@lowering("TfIdfVectorizer", takes="strings", host="always")
def tf_idf(
    g: Builder,
    x: Tensor,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: str,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int] = (),
    pool_strings: Sequence[str] = (),
    weights: Sequence[float] = (),
) -> Tensor:
    check_rank(x, "input", 1, 2)
    check_among(mode, "mode", ("TF", "IDF", "TFIDF"))
    pool = pool_strings if is_text(x) else pool_int64s
    spans = enumerate(zip(ngram_counts, [*ngram_counts[1:], len(pool)], strict=True), 1)
    ngrams = [pool[at : at + length] for length, (start, end) in spans for at in range(start, end, length)]
    if len(ngrams) != len(ngram_indexes) or min(ngram_indexes) < 0:
        raise ValueError(f"it needs an index of at least 0 for each of its {len(ngrams)} n-grams")
    width = max(ngram_indexes) + 1
    (counts,) = on_host(
        g,
        "strings.count_ngrams",
        [x],
        Tensor(F32, (*x.shape[:-1], width)),
        ngrams=ngrams,
        columns=ngram_indexes,
        lengths=list(range(max(min_gram_length, 1), min(max_gram_length, len(ngram_counts)) + 1)),
        most_skipped=max_skip_count,
    )
    found = g.map(lambda count: scalars.minimum(count, 1), counts) if mode == "IDF" else counts
    if not weights or mode == "TF":
        return found
    by_column = dict(zip(ngram_indexes, weights, strict=True))
    return g.map(lambda a, b: a * b, found, g.constant([by_column.get(column, 0) for column in range(width)], F32))


@lowering("ImageDecoder", host="always, with the `images` extra")
def image_decoder(g: Builder, stream: Tensor, *, pixel_format: str = "RGB") -> list[Tensor]:
    check_among(pixel_format, "pixel_format", ("RGB", "BGR", "Grayscale"))
    image = unknown(g, U8, (None, None, 1 if pixel_format == "Grayscale" else 3))
    return on_host(g, "images.decode", [stream], image, pixel_format=pixel_format)
