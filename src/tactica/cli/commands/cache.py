"""`tactica cache`."""

from typing import Annotated

import tactica
from tactica.cli import options, output
from tactica.cli.declaring import switch
from tactica.runtime import cache as store
from tactica.runtime.files import cache_folder
from tactica.text import format_bytes


def cache(
    clear: Annotated[bool, switch("--clear", about="Remove all that tactica keeps there.")] = False,
    as_json: options.Json = False,
) -> None:
    """Show or clear the cache of kernels, plans and timings.

    TACTICA_CACHE names its folder, and TACTICA_CACHE_LIMIT its size, such as 500M.
    """
    folder, freed = str(cache_folder()), sum(entry.nbytes for entry in store.entries() if clear and store.remove(entry))
    entries, limit = store.entries(), store.limit()
    if clear and (stuck := [entry for entry in entries if not store.remove(entry)]):
        raise tactica.Error(f"cannot remove {str(stuck[0].path)!r}. Check the permissions of its folder.")
    sizes = {kind: [entry.nbytes for entry in entries if entry.kind == kind] for kind in store.KINDS}
    total = sum(map(sum, sizes.values()))
    if as_json:
        kinds = {kind: {"files": len(each), "bytes": sum(each)} for kind, each in sizes.items()}
        output.print_json({"folder": folder, "bytes": total, "limit": limit, "freed": freed, **kinds})
    elif clear:
        output.say(f"Cleared {format_bytes(freed)} from {folder}")
    else:
        output.say(f"{folder} holds {format_bytes(total)}, of at most {format_bytes(limit)}", "bold")
        rows = ((kind, len(each), format_bytes(sum(each))) for kind, each in sizes.items())
        output.table(("Kind", "Files", "Size"), rows, right=(1, 2))
