"""`tactica bench`."""

import math
from typing import Annotated, Any

import numpy as np

import tactica
from tactica.cli import options, output
from tactica.cli.declaring import argument, option, switch, with_flags
from tactica.cli.shapes import parse_shape_sets
from tactica.cli.summary import device_line
from tactica.errors import UsageError
from tactica.inputs.arrays import Arrays
from tactica.text import format_bytes, format_dims
from tactica.tools import bench_decoders
from tactica.tools.bench import Latency, Measurement, measure
from tactica.tools.bench_steps import Rates, StepRow, copies_at, measured_copies, measured_flops, step_rows
from tactica.tools.samples import complete_inputs

_TERA, _GIGA = 1e12, 1e9


def _ms(value: float) -> str:
    return f"{value:.3f}" if value < 100 else f"{value:.1f}"


def _percentiles(latency: Latency) -> str:
    others = ", ".join(f"{name} {_ms(getattr(latency, name))}" for name in ("min", "mean", "p90", "p95", "p99", "max"))
    return f"median {_ms(latency.median)} ms ({others})"


def _listed(inputs: Arrays) -> str:
    return ",".join(f"{name}:{format_dims(array.shape)}" for name, array in inputs.items()) or "none"


def _show(engine: tactica.Engine, inputs: Arrays, measured: Measurement) -> None:
    memory = (
        f"{format_bytes(measured.weight_bytes)} of weights, {format_bytes(measured.context_bytes)} for a context, "
        f"{format_bytes(measured.io_bytes)} of inputs and outputs"
    )
    rows = [
        ("Device", device_line(engine, engine.device)),
        ("Inputs", _listed(inputs)),
        ("Latency", _percentiles(measured.latency_ms)),
        ("Throughput", f"{measured.runs_per_second:.1f} runs/s, over {measured.runs} runs"),
    ]
    if measured.with_copies_ms and measured.enqueue_ms:
        rows.append(("With copies", _percentiles(measured.with_copies_ms)))
        rows.append(("Host time", f"{_ms(measured.enqueue_ms)} ms to enqueue a run"))
    output.table(None, [*rows, ("First run", f"{_ms(measured.first_run_ms)} ms"), ("Memory", memory)])


def _show_several(engine: tactica.Engine, calls: list[Arrays], measured: list[Measurement]) -> None:
    def cells(inputs: Arrays, one: Measurement) -> list[str]:
        times = one.latency_ms.median, one.latency_ms.min, one.latency_ms.p99
        on_gpu = (one.with_copies_ms.median, one.enqueue_ms) if one.with_copies_ms and one.enqueue_ms else ()
        return [
            _listed(inputs),
            *map(_ms, times),
            f"{one.runs_per_second:.1f}",
            format_bytes(one.context_bytes),
            *map(_ms, on_gpu),
        ]

    rows = list(map(cells, calls, measured))
    headers = ["Inputs", "Median ms", "Min ms", "p99 ms", "Runs/s", "Context", "With copies ms", "Host ms"]
    output.say(f"{device_line(engine, engine.device)}, {format_bytes(engine.memory)} of weights")
    output.table(headers[: len(rows[0])], rows, right=range(1, len(headers)))


def _show_pace(engine: tactica.Engine, pace: bench_decoders.Pace) -> None:
    memory = f"{format_bytes(pace.weight_bytes)} of weights, {format_bytes(pace.context_bytes)} for a context"
    rows = [
        ("Device", device_line(engine, engine.device)),
        ("Work", f"{pace.tokens} tokens after a prompt of {pace.prompt}, at a batch of {pace.batch}"),
        ("First token", f"{_ms(pace.first_token_ms)} ms"),
        ("Later tokens", _percentiles(pace.token_ms)),
        ("Throughput", f"{pace.tokens_per_second:.1f} tokens/s, over {pace.sequences} sequences"),
        ("Memory", memory),
    ]
    output.table(None, rows)


def _show_steps(rows: list[StepRow], rates: Rates, given: tuple[bool, bool]) -> None:
    total = sum(row.ms for row in rows)

    def figures(*some: StepRow) -> list[str]:
        ms, least = sum(row.ms for row in some), sum(row.floor_ms for row in some)
        return [
            f"{ms:.4f}",
            f"{ms / total:.1%}" if total else "-",
            f"{least:.4f}",
            f"{ms / least:.1f}" if least else "-",
        ]

    def label(row: StepRow) -> str:
        fused = f" +{len(row.nodes) - 1}" if len(row.nodes) > 1 else ""
        calls = f" ({row.calls} calls)" if row.calls > 1 else ""
        return (row.name if row.nodes else "(layout or type)") + fused + calls

    lines = [[label(row), row.kind, row.tactic, *figures(row), row.bound] for row in rows]
    for kind in dict.fromkeys(row.kind for row in rows):
        like = [row for row in rows if row.kind == kind]
        if 1 < len(like) < len(rows):
            lines.append([f"All {len(like)}", kind, "", *figures(*like), ""])
    output.table(
        ["Node +fused", "Kind", "Tactic", "ms", "Share", "Floor", "x floor", "Bound"],
        [*lines, ["Total", "", "", *figures(*rows), ""]],
        right=range(3, 7),
    )
    compute, memory = ("given" if flag else "measured" for flag in given)
    output.say(
        "Each step was timed alone, with warm caches. Its floor is the longer of its arithmetic at "
        f"{rates.flops_per_second / _TERA:.3g} TFLOP/s ({compute})\n"
        f"and a plain copy of its bytes ({memory}; {rates.bytes_per_second / _GIGA:.0f} GB/s for a large one)."
    )


def _check_numbers(positive: dict[str, float | None], warmup: float) -> None:
    for flag, value in positive.items():
        if value is not None and not 0 < value < math.inf:
            raise UsageError(f"{flag} must be a number above 0, not {value:g}.")
    if not 0 <= warmup < math.inf:
        raise UsageError(f"--warmup must be a number of seconds, 0 or more, not {warmup:g}.")


@with_flags
def bench(
    flags: options.BuildFlags,
    path: Annotated[str, argument("FILE", "An engine, or an ONNX model to build first.")],
    shapes: Annotated[
        options.Texts, option("SHAPES", "Name an input again for another row.  [default: opt]", "--shape")
    ] = None,
    files: options.Input = None,
    seed: options.Seed = 0,
    duration: Annotated[float, option("SECONDS", "About how long to measure.")] = 3.0,
    iterations: Annotated[int | None, option("N", "Time this many runs instead.")] = None,
    warmup: Annotated[float, option("SECONDS", "How long to run before measuring.")] = 0.2,
    prompt: Annotated[int | None, option("N", "For a decoder: the prompt's tokens.  [default: 512]", min=1)] = None,
    tokens: Annotated[int | None, option("N", "For a decoder: the tokens to generate.  [default: 128]", min=2)] = None,
    batch: Annotated[int | None, option("N", "For a decoder: the batch.  [default: 1]", min=1)] = None,
    profile: Annotated[bool, switch("--profile", about="Also time each step, beside its floor.")] = False,
    peak_tflops: Annotated[float | None, option("RATE", "The TFLOP/s for floors.  [default: measured]")] = None,
    peak_bandwidth: Annotated[float | None, option("RATE", "The GB/s for floors.  [default: measured]")] = None,
    device: options.Device = "auto",
    plugins: options.Plugin = None,
    as_json: options.Json = False,
) -> None:
    """Measure latency, throughput and memory; for a decoder, the time to its first token and its tokens a second.

    The options from --min on are for building a model, and for reading images.
    """
    peaks = {"--peak-tflops": peak_tflops, "--peak-bandwidth": peak_bandwidth}
    _check_numbers({"--duration": duration, "--iterations": iterations, **peaks}, warmup)
    if not profile and (peak_tflops or peak_bandwidth):
        raise UsageError("--peak-tflops and --peak-bandwidth set the floors of --profile. Add --profile.")
    engine, given = options.open_engine(path, device, flags, shape_sets := parse_shape_sets(shapes), files)
    document: dict[str, Any] = {
        "device": engine.device,
        "precision": engine.precision,
        "build_seconds": engine.report and engine.report.seconds,
    }
    context = None
    if bench_decoders.is_decoder(engine):
        context, (prompt, tokens) = engine.context(), bench_decoders.lengths(engine, prompt, tokens)
        ids = np.random.default_rng(seed).integers(2, size=(batch or 1, prompt))
        step = bench_decoders.call_after(engine, prompt, ids[:, :1])
        if shape_sets[1:] or step.keys() & {*shape_sets[0], *given}:
            raise UsageError("a decoder with state makes its own inputs. Give --prompt, --tokens and --batch instead.")
        others = bench_decoders.other_inputs(engine, len(ids), shape_sets[0], given, seed)
        pace = bench_decoders.measure_pace(context, engine, ids, tokens, others, duration, iterations)
        calls, results = [step | others], [output.fields_of(pace)]
        list(context.generate(ids, 1, inputs=others))  # The steps to profile are those that follow the prompt.
        if not as_json:
            _show_pace(engine, pace)
    elif prompt or tokens or batch:
        raise UsageError("--prompt, --tokens and --batch are for a decoder with state. Give this model --shape.")
    else:
        calls = [complete_inputs(engine.inputs, engine.profiles, one, given, seed) for one in shape_sets]
        measured = [measure(engine, inputs, duration, warmup, iterations) for inputs in calls]
        results = [
            {"shapes": {name: array.shape for name, array in inputs.items()}, **output.fields_of(one)}
            for inputs, one in zip(calls, measured, strict=True)
        ]
        if not as_json and len(calls) > 1:
            _show_several(engine, calls, measured)
        elif not as_json:
            _show(engine, calls[0], measured[0])
    if profile:
        rates = Rates(
            peak_tflops * _TERA if peak_tflops else measured_flops(engine.device, engine.precision),
            copies_at(peak_bandwidth * _GIGA) if peak_bandwidth else measured_copies(engine.device),
        )
        document["rates"] = rates
        for inputs, result in zip(calls, results, strict=True):
            result["steps"] = rows = step_rows(context or engine.context(), inputs, rates)
            if not as_json:
                output.say(f"\nAt {_listed(inputs)}" if len(calls) > 1 else "", "bold")
                _show_steps(rows, rates, (bool(peak_tflops), bool(peak_bandwidth)))
    if as_json:
        output.print_json(document | (results[0] if len(results) == 1 else {"results": results}))
