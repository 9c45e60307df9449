"""A script that grades maths, a line of JSON at a time. Math-Verify's time limits need a main
thread, and some answers outlast them, so it has a process of its own."""

import json
import sys
from typing import Any


def grade(solution: str, answer: str) -> float | None:
    from math_verify import (  # type: ignore[import-untyped]
        LatexExtractionConfig,
        LatexNormalizationConfig,
        parse,
        verify,
    )

    if not (gold := parse(solution, parsing_timeout=10)):
        return None
    marked: Any = LatexExtractionConfig(
        boxed_match_priority=0,
        try_extract_without_anchor=False,
        normalization_config=LatexNormalizationConfig(units=True),
    )
    found = parse(answer, [marked], extraction_mode="first_match", parsing_timeout=10)
    return float(verify(gold, found, timeout_seconds=5))


if __name__ == "__main__":
    replies, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin:
        print(json.dumps(grade(*json.loads(line))), file=replies, flush=True)
