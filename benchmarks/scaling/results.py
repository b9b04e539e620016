"""The tables, and the targets that they are held to."""

from benchmarks import tables
from benchmarks.scaling.libraries import LIBRARIES

MOST_START_CALLS = {100: 40, 1000: 80}
MOST_EC2_TEARDOWN_REQUESTS = 10


def show(results, by_operation):
    results = sorted(results, key=lambda r: (r.case.cloud, r.case.workers, r.case.library))
    for title, row in (("Start", _start), ("Teardown", _teardown), ("The client", _client)):
        tables.table(title, [_label(result.case) | row(result) for result in results])
    for title, rows in (("Errors", _errors), ("Requests", _requests))[: 1 + by_operation]:
        if found := [_label(result.case) | row for result in results for row in rows(result)]:
            tables.table(title, found)
    tables.verdicts(_targets([result for result in results if result.case.library == "ours"]))


def _label(case):
    name = LIBRARIES[case.library].name
    return {"cloud": case.cloud.upper(), "workers": f"{case.workers:,}", "library": name}


def _calls(phase):
    inside = f" ({phase.batched:,} calls in batches)" if phase.batched else ""
    return {"requests": f"{phase.requests.total():,}{inside}", "throttled": f"{phase.refused:,}"}


def _seconds(seconds):
    return "did not finish" if seconds is None else f"{seconds:.1f} s"


def _returned(phase):
    return f"raised at {_seconds(phase.returned)}" if phase.error else _seconds(phase.returned)


def _start(result):
    start = result.start
    return _calls(start) | {
        "VMs made": f"{start.vms:,}",
        "all booted": _seconds(start.seconds),
        "of the floor": f"{start.seconds / result.case.floor:.2f}x" if start.seconds else "",
        "constructor": _returned(start),
    }


def _teardown(result):
    teardown = result.teardown
    return _calls(teardown) | {
        "all deleted": _seconds(teardown.seconds),
        "close()": _returned(teardown),
        "VMs left": f"{teardown.vms:,}",
    }


def _client(result):
    return {
        "peak memory": f"{result.megabytes:,.0f} MB",
        "processor": _seconds(result.processor_seconds),
        "longest stall": f"{result.stall * 1000:,.0f} ms",
        "longest busy stall": f"{result.busy_stall * 1000:,.0f} ms",
        "in the constructor": f"{result.constructor_stall * 1000:,.0f} ms",
        "after it, without garbage collection": f"{result.own_stall * 1000:,.0f} ms",
    }


def _phases(result):
    return {"start": result.start, "teardown": result.teardown}.items()


def _errors(result):
    return [
        {"in": name, "error": " ".join(phase.error.split())[:400]}
        for name, phase in _phases(result)
        if phase.error
    ]


def _requests(result):
    return [
        {"in": name, "requests": ", ".join(f"{n} {call}" for call, n in phase.requests.items())}
        for name, phase in _phases(result)
    ]


def _targets(ours):
    def at_most(target, limit, figures, spelling):
        if figures:
            yield target, spelling.format(max(figures)), max(figures) <= limit

    def of_size(workers):
        return [result for result in ours if result.case.workers == workers]

    phases = [phase for result in ours for _, phase in _phases(result)]
    broken = [sum(bool(p.error) or None in (p.seconds, p.returned) for p in phases)]
    yield from at_most("every start and teardown finishes", 0, ours and broken, "{} did not")
    for workers, most in MOST_START_CALLS.items():
        # Azure takes four lists, each in pages, to describe its VMs.
        counted = [r for r in of_size(workers) if r.case.cloud != "azure"]
        calls = [r.start.requests.total() + r.start.batched for r in counted]
        yield from at_most(
            f"at most {most} calls to start {workers:,} on EC2 or GCE", most, calls, "{}"
        )
    # Azure's throttles alone would hold 1,000 VMs up for longer than a boot.
    timed = [r for r in ours if r.case.cloud != "azure" or r.case.workers <= 100]
    ratios = [(r.start.seconds or float("inf")) / r.case.floor for r in timed]
    yield from at_most("all booted within 1.15x of the floor", 1.15, ratios, "{:.2f}x")
    for result in of_size(1000):
        requests = result.teardown.requests
        if result.case.cloud == "ec2":
            most = MOST_EC2_TEARDOWN_REQUESTS
            target = f"EC2 deletes 1,000 in at most {most} requests"
            yield target, requests.total(), requests.total() <= most
        elif result.case.cloud == "gce":
            single = requests["instances.delete"]
            is_met = not single and requests["batch.instances.delete"]
            yield "GCE deletes 1,000 in batches", f"{single} sent singly", is_met
    yield from at_most("client memory under 300 MB", 300, [r.megabytes for r in ours], "{:.0f} MB")
    yield from at_most("no stall over 100 ms", 100, [r.stall * 1000 for r in ours], "{:.0f} ms")
