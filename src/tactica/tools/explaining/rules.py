"""Matches a message against the rules of rules.yaml, and against the phrases that say what failed."""

from __future__ import annotations

import enum
import itertools
import re
import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any, TypeVar

import yaml


class Strength(enum.IntEnum):
    HINT = 1
    SIGN = 2
    PROOF = 3


@dataclass(frozen=True, eq=False)
class Rule:
    """rules.yaml describes the fields."""

    cause: str
    strength: Strength
    meaning: str
    phrases: str = ""
    words: Sequence[str] = ()
    fixes: Sequence[str] = ()
    about_tactic: bool = False
    background: bool = False
    follows: bool = False
    explains: str | None = None


def _rule(fields: dict[str, Any]) -> Rule:
    return Rule(strength=Strength[fields.pop("strength").upper()], **fields)


RULES = list(map(_rule, yaml.safe_load(resources.files(__package__).joinpath("rules.yaml").read_text("utf-8"))))

NO_IMPLEMENTATION = "TensorRT found no tactic that works for"
_NOT_PARSED, _NOT_BUILT = "TensorRT could not parse the model", "TensorRT could not build the engine"
NO_ENGINE = (NO_IMPLEMENTATION, _NOT_PARSED, _NOT_BUILT)
FAILURES = {
    NO_IMPLEMENTATION: "Could not find any implementation for node",
    _NOT_PARSED: """Failed to parse onnx | Parsing model failed | While parsing node | In node * (import |
        Invalid Node | Failed to parse the ONNX | Failure while parsing ONNX | Could not parse * ONNX |
        failed to load ONNX file | parsing model errors | Parse onnx failed""",
    "TensorRT could not load the engine": """deserialization failed | Deserialize engine failed |
        deserializeCudaEngine | Code 1: Serialization | unable to create TensorRT engine |
        Deserialize the cuda engine failed""",
    "The engine refused the input's shape": "setBindingDimensions | setInputShape | failed to match config params",
    "The engine failed while it ran": "enqueueV | executeV | enqueueInternal | Error occurred during inference",
    _NOT_BUILT: """Building engine failed | buildSerializedNetwork | build engine file failed |
        Engine could not be created | Failed to create TensorRT engine | EP failed to create engine |
        Network validation failed | export failure | EP could not build | Invalid Engine. Please |
        Building TensorRT engine failed | Building serialized network failed | engine build failed |
        Failed to build * engine | NoneType object has no attribute serialize""",
    "The run failed": """FAILED TensorRT | Engine set up failed | Failed to create NvDsInferContext |
        Segmentation fault | core dumped | terminate called""",
    "The program raised an exception": "Traceback (most recent call last) | Exception during initialization",
}
"""What failed, the most telling first, with its phrases as rules.yaml writes them."""
SUCCESS = "PASSED TensorRT | Engine built in * sec | serialize cuda engine to file * successfully | Load new model"
NEW_ATTEMPT = "RUNNING TensorRT | Trying to create engine from model files"

_KEPT = (string.ascii_lowercase + string.digits).encode()
_DROPPED = bytes(code for code in range(256) if code not in _KEPT)
_GAP = 160
_LONGEST_PROSE = 1500
_NOT_PROSE = re.compile(
    r"\{ ?ForeignNode.*?\]\}|\(Unnamed Layer[^)]*\) ?\[\w+\]"  # TensorRT's names for layers
    r"|\w+\([^()]*(?:[*&],|::)[^()]*\)"  # The signature that a failed assert prints
    r'|\w+: "[^"]*"|\btype: [A-Z]+\b'  # The parser's dump of a node
    r"|[^\s(]*(?:/|\\|::|_\d|->|\w[.(]\w)\S*"  # Paths, names of nodes, and C++
)
_Key = TypeVar("_Key")


def squashed(text: str) -> str:
    return text.encode("ascii", "ignore").lower().translate(None, _DROPPED).decode()


class Phrases(list[tuple[_Key, str, Sequence[str]]]):
    """Finds the first entry that has one of its phrases in a squashed text."""

    def __init__(self, entries: Mapping[_Key, str]) -> None:
        phrases = ((key, phrase) for key, listed in entries.items() for phrase in listed.split("|"))
        parted = ((key, list(map(squashed, phrase.split("*")))) for key, phrase in phrases)
        super().__init__((key, parts[0], parts[1:]) for key, parts in parted)

    def find(self, text: str) -> _Key | None:
        for key, first, rest in self:
            if first in text:
                end = text.index(first) + len(first)
                for part in rest:
                    if (start := text.find(part, end, end + _GAP + len(part))) < 0:
                        break
                    end = start + len(part)
                else:
                    return key
        return None


_PHRASES = Phrases({rule: rule.phrases for rule in RULES if rule.phrases})


def rule_for(text: str) -> tuple[Rule | None, Rule | None]:
    """The first rule with one of its phrases in a message, and the first rule of any kind that fits it."""
    phrased = _PHRASES.find(squashed(text))
    prose = _NOT_PROSE.sub(" ", text[:_LONGEST_PROSE]).lower()
    fits = (rule is phrased or (rule.words and all(re.search(word, prose) for word in rule.words)) for rule in RULES)
    return phrased, next(itertools.compress(RULES, fits), None)
