"""Time every feature against its peer, with peak memory and the share of this machine's matrix-product rate.

    python benchmarks/speed --data BEIR_DIR
    python benchmarks/speed --only 'Encoding.*MiniLM'

Prints a Markdown table as it goes. The exit status is 1 if a row failed to run. Run nothing else meanwhile.
"""

import argparse
import json
import os
import re
import shutil
import sys
import tempfile
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import report
import rows
import torch
from huggingface_hub.utils import disable_progress_bars
from job import Job
from ours import without_onednn
from race import Runner, measured_rate, race
from workload import Workload

from cocondenser.modeling_cocondenser.loading import quiet_transformers


def measure(row: rows.Row, workload: Workload, arguments: argparse.Namespace) -> dict[str, Any]:
    folder, device = workload.scratch / "row", arguments.device
    shutil.rmtree(folder, ignore_errors=True)
    workload.write(folder, *row.sizes)
    with quiet_transformers():
        job = Job(workload.model(row.model) if row.model else "", str(folder), device, row.options)
    is_counted = row.interface == "Python" and "compiled" not in row.work  # counting would undo the compilation
    ours = partial(without_onednn, row.ours) if arguments.without_onednn else row.ours
    result = race(Runner(ours, job, is_counted), row.settings, job, arguments.turns)
    if "peer" in result:
        result["peer"]["name"] = row.peer
    names = ("name", "work", "model", "input", "interface", "target", "headline")
    rate = rate_of(device, row.precision or ("fp32" if device == "cpu" else "bf16"))
    return {name: getattr(row, name) for name in names} | row.options | result | {"rate": rate}


rate_of = cache(measured_rate)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", metavar="BEIR_DIR", help="the texts (default: Python's docstrings)")
    parser.add_argument("--only", metavar="PATTERN", default="", help="rows whose name holds this regular expression")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.device_count() else "cpu")
    parser.add_argument("--random-weights", action="store_true", help="build the models, and download nothing")
    parser.add_argument("--turns", type=int, default=3, help="the fewest for each side (default: 3)")
    parser.add_argument("--without-onednn", action="store_true", help="ours uses torch's default library, as peers do")
    parser.add_argument("--output", metavar="FILE.json", type=Path, help="every turn of every setting")
    parser.add_argument("--chart", metavar="FILE.svg", help="the headline rows")
    arguments = parser.parse_args()
    if arguments.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""

    results, failed = [], False
    with tempfile.TemporaryDirectory() as scratch:
        disable_progress_bars()
        os.environ["HF_ASSETS_CACHE"] = scratch  # tokenised corpora
        workload = Workload(arguments.data, Path(scratch), arguments.random_weights)
        print(report.table_head())
        for row in rows.ON_CPU if arguments.device == "cpu" else rows.ON_GPU:
            if not re.search(arguments.only, row.name):
                continue
            if missing := [module for module in row.needs if not find_spec(module)]:
                print(f"{row.name} is left out: it needs {', '.join(missing)}.", file=sys.stderr)
                continue
            try:
                results.append(measure(row, workload, arguments))
            except (RuntimeError, EOFError) as error:
                print(f"{row.name} failed: {error or 'a process was killed'}", file=sys.stderr)
                failed = True
                continue
            print(report.table_line(results[-1]), flush=True)
            if arguments.output:
                arguments.output.write_text(json.dumps(results, indent=1))
    rates = " and ".join(f"{rate / 1e9:,.0f}" for rate in sorted({result["rate"] for result in results}))
    print(f"\nMatrix products peak at {rates} billion operations per second.")
    for result in results if arguments.device != "cpu" else ():
        if "tokens" in result:
            print(report.throughput(result))
    if arguments.chart:
        report.draw_chart(results, arguments.chart)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
