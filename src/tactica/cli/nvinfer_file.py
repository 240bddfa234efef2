"""Reads the `property` group of a config of DeepStream's nvinfer, in INI or YAML."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tactica
from tactica.errors import os_errors
from tactica.text import decode_text

from .shapes import unquoted

_MAX_BYTES = 1 << 20
_GROUP = re.compile(r"\[\s*([^\]]*?)\s*\]\s*(?:[#;].*)?")
_TRAILING_COMMENT = re.compile(r"\s+#.*")
_Groups = dict[str, dict[str, str]]


@dataclass(frozen=True)
class Config:
    file: str
    properties: dict[str, str]

    def error(self, key: str, fault: str) -> tactica.Error:
        return tactica.Error(f"{self.file!r} has {key}={self.properties.get(key, '')!r}, {fault}")

    def numbers(self, key: str) -> list[int]:
        parts = re.split(r"\s*[;,x]\s*", self.properties.get(key, "").partition("#")[0].strip().rstrip(";"))
        if parts != [""] and not all(re.fullmatch(r"[0-9]{1,9}", part) for part in parts):
            raise self.error(key, "where whole numbers from 0 are expected.")
        return [int(part) for part in parts if part]

    def number(self, key: str, default: int, least: int = 0, most: int = 10**9) -> int:
        found = self.numbers(key) or [default]
        if len(found) != 1 or not least <= found[0] <= most:
            raise self.error(key, f"where one number from {least}{f' to {most}' if most < 10**9 else ''} is expected.")
        return found[0]

    def switch(self, key: str) -> bool:
        word = self.properties.get(key, "").lower()
        return word == "true" or (word != "false" and bool(self.number(key, 0, most=1)))

    def path(self, key: str) -> str | None:
        """A relative one starts at the config's own folder."""
        if not (text := self.properties.get(key)):
            return None
        if "\0" in text:
            raise self.error(key, "which is no file's name.")
        return os.path.join(os.path.dirname(os.path.realpath(self.file)), os.path.expanduser(text))

    def triples(self, key: str) -> list[tuple[str, str, str]]:
        """The entries of NAME:TYPE:WORD;..., whose names may hold colons."""
        entries = [entry.strip().rsplit(":", 2) for entry in self.properties.get(key, "").split(";") if entry.strip()]
        if any(len(entry) != 3 for entry in entries):
            raise self.error(key, "where each entry needs three parts with colons between them.")
        return [(unquoted(name), kind.strip().lower(), word.strip().lower()) for name, kind, word in entries]


def _text(path: str) -> str:
    with os_errors(f"cannot read the config {path!r}"), Path(path).open("rb") as file:
        content = file.read(_MAX_BYTES + 1)
    if len(content) > _MAX_BYTES:
        raise tactica.Error(f"{path!r} is too large to be an nvinfer config. Give the text file that names the model.")
    return decode_text(content)


def _ini(lines: list[str], path: str) -> _Groups:
    """As GLib reads it, which configparser does not: indented lines stand alone, and a later value wins."""
    groups: _Groups = {}
    name = ""
    for number, line in enumerate(lines, 1):
        if header := _GROUP.fullmatch(line):
            name = header[1].lower()
            groups.setdefault(name, {})
        elif "=" in line and not line.startswith(("#", ";")):
            key, _, value = line.partition("=")
            groups.setdefault(name, {})[key.strip().lower()] = unquoted(_TRAILING_COMMENT.sub("", value))
        elif name == "property" and line and not line.startswith(("#", ";", "\x1a")):
            raise tactica.Error(f"line {number} of {path!r} is neither KEY=VALUE nor a comment: {line[:80]!r}.")
    return groups


def _yaml(text: str, path: str) -> _Groups:
    import yaml

    def flat(value: Any) -> str:
        """Only one level deep, since aliases can nest a small file into a vast one."""
        parts = value if isinstance(value, list) else [value]
        return ";".join(part.strip() if isinstance(part, str) else "?" for part in parts)

    # nvinfer's groups are flat, so any indent is one level, however an editor or a web page has spelled it.
    flattened = re.sub(r"(?m)^[ \t]+", "  ", text)
    try:
        try:
            document = yaml.load(text.expandtabs(), yaml.BaseLoader)  # It makes only text, lists and dicts.
        except yaml.YAMLError:
            document = yaml.load(flattened.expandtabs(), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise tactica.Error(f"{path!r} is not valid YAML: {' '.join(str(error).split())}") from None
    groups = document.items() if isinstance(document, dict) else ()
    return {
        name.lower(): {key.lower(): flat(value) for key, value in group.items()}
        for name, group in groups
        if isinstance(group, dict)
    }


def read(path: str) -> Config:
    # A config copied from a web page keeps its wide spaces, and sometimes its code fence.
    text = re.sub(r"(?m)^```.*", "", _text(path).replace("\u00a0", " "))
    lines = [line.strip() for line in re.split(r"\r\n?|\n", text)]
    is_yaml = any(re.match(r"""\{?\s*["']?(property|primary-gie)["']?\s*:""", line, re.IGNORECASE) for line in lines)
    groups = _yaml(text, path) if is_yaml else _ini(lines, path)
    if "property" in groups:
        return Config(path, groups["property"])
    inner = groups.get("primary-gie", {})
    if named := inner.get("config-file") or inner.get("config-file-path"):
        raise tactica.Error(f"{path!r} is an application's config. Give the nvinfer config that it names, {named!r}.")
    raise tactica.Error(f"{path!r} is not an nvinfer config: it has no [property] group, or `property:` in YAML.")
