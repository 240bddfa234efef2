"""`tactica tune`."""

import tactica
from tactica.cli import options, output
from tactica.cli.results import check_target


def tune(
    path: options.EnginePath,
    target: options.Updated = None,
    timing_cache: options.TimingCache = None,
    plugins: options.Plugin = None,
    device: options.Device = "auto",
    quiet: options.Quiet = False,
) -> None:
    """Tune an engine for this machine's device. Its plans for other architectures are kept."""
    target = path if target is None else target
    check_target(target, [timing_cache])
    with output.progress(quiet) as progress:
        engine = tactica.load(path, device, tune=True, timing_cache=timing_cache, progress=progress)
    engine.save(target)
    if not quiet:
        output.say(f"Wrote {target}, tuned for {engine.targets[0]}, with plans for {', '.join(engine.targets)}", "bold")
