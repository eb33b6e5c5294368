"""Checks and times logicc on an NVIDIA card, in ten minutes. What matters most runs first.

Each part has a share of the time, and what it leaves goes to the next. Its output is kept if it is cut short.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import torch

_PYTEST = ("-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider")
_CARD_TESTS = "tests/compiler/test_card.py"


class Part(NamedTuple):
    title: str
    share: float
    arguments: tuple[str, ...]


def parts(device: str) -> list[Part]:
    on = ("--device", device)
    timing = ("-m", "benchmarks", *on)
    return [
        Part("Tests of the card", 0.25, (*_PYTEST, _CARD_TESTS)),
        Part("Time against hand-written torch and the peers", 0.15, (*timing, "--only", "accelerator")),
        Part("Launches, waits, memory and first steps", 0.1, ("-m", "benchmarks.launches", *on)),
        Part("Time against torch.compile", 0.2, (*timing, "--only", "accelerator", "--quick", "--compile-by-hand")),
        Part("The whole benchmark", 0.2, (*timing, "--quick")),
        Part("The other tests, with the card as their default device", 0.1, (*_PYTEST, *on, "--maxfail=20")),
    ]


def outcome(part: Part, seconds: float, log: Path) -> str:
    with log.open("a", encoding="utf-8") as file:
        print(f"\n## {part.title}\n\n`python {' '.join(part.arguments)}`\n\n```", file=file, flush=True)
        try:
            command = [sys.executable, "-u", *part.arguments]
            done = subprocess.run(command, stdout=file, stderr=file, timeout=seconds, cwd=Path(__file__).parents[1])
            found = "FAILED" if done.returncode else "passed"
        except subprocess.TimeoutExpired:
            found = "ran out of time"
        print(f"```\n\nThis part {found}.", file=file)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.card", description=__doc__)
    parser.add_argument("--minutes", type=float, default=9.5)
    parser.add_argument("--output", type=Path, default=Path("card.md"), help="the report")
    parser.add_argument("--device", default="cuda", help='"cpu" tries this command where there is no card')
    arguments = parser.parse_args()
    end, log, has_card = time.monotonic() + 60 * arguments.minutes, arguments.output, arguments.device != "cpu"
    if has_card and not torch.cuda.is_available():
        raise SystemExit(f"This needs a GPU, and torch {torch.__version__} finds none.")
    name = torch.cuda.get_device_name(arguments.device) if has_card else "No card"
    log.write_text(f"# {name}, torch {torch.__version__}\n", encoding="utf-8")
    waiting, outcomes = parts(arguments.device), []
    while waiting:
        start, part = time.monotonic(), waiting[0]
        outcomes.append(outcome(part, (end - start) * part.share / sum(own.share for own in waiting), log))
        print(f"{waiting.pop(0).title}: {outcomes[-1]} after {time.monotonic() - start:.0f} s", flush=True)
    print(f"The report is {log}.")
    sys.exit("FAILED" in outcomes)


if __name__ == "__main__":
    main()
