"""The process that checks one engine for `benchmarks.accuracy`. Workers build side by side, and time in turn."""

import copy
from pathlib import Path

from benchmarks import measure, models
from benchmarks.export import export
from benchmarks.runners import EngineCall, build_engine
from benchmarks.turns import Worker
from benchmarks.workloads import MODELS


def main() -> None:
    from tactica.autotune.tuner import turn_on
    from tactica.runtime.discovery import open_device

    worker = Worker()
    job, record = worker.job, worker.record
    model, device = MODELS[job["model"]], job["device"]
    low, opt, high = model.profile
    shapes = {"opt": opt, "min": low, "odd": model.odd, "max": high}
    if job["static"]:
        shapes = {job["static"]: shapes[job["static"]]}

    worker.enter("creating the model")
    cpu_net = models.create(model.name)
    path = export(model, cpu_net, Path(job["models"]))
    worker.enter("computing the references")
    with turn_on(open_device(device)):
        measure.open_device(device)
        net = copy.deepcopy(cpu_net).to(device)
        inputs = {label: [x.to(device) for x in models.make_inputs(model, s).values()] for label, s in shapes.items()}
        references = {label: models.as_tuple(net(*inputs[label])) for label in shapes}
        measure.synchronize(device)
    worker.enter("building with tactica")
    profile = [shapes[job["static"]]] * 3 if job["static"] else model.profile
    engine, _ = build_engine(model, path, profile, job["precision"], job)
    record["passed_over"], context = engine.report.passed_over, engine.context()
    worker.wait_for_turn()

    for label, shape in shapes.items():
        result = record.setdefault("shapes", {})[label] = {"shape": shape}
        with worker.attempt(f"running at {label}", result), turn_on(open_device(device)):
            runner = EngineCall(context, model, inputs[label], references[label])
            result["first_call_ms"] = measure.host_milliseconds(runner.call)
            measure.synchronize(device)
            first = measure.relative_error(runner.outputs, references[label])
            # Later calls replay a cached plan, which is another path than the first one's.
            for output in runner.outputs:
                output.fill_(float("nan"))
            result |= measure.time_together({label: runner.call}, device)[label]
            measure.synchronize(device)
            result["error"] = max(first, measure.relative_error(runner.outputs, references[label]))
    worker.enter("done")


if __name__ == "__main__":
    main()
