"""`graftwork train`"""

import graftwork
from graftwork.cli.flags import required, split_flags
from graftwork.cli.help import help_text
from graftwork.run.recipe import resolve

_USAGE = (
    "graftwork train ALGORITHM --model M --dataset D --output_dir O [--config FILE.yaml] "
    "[--OPTION VALUE ...]"
)


def main(argv: list[str]) -> None:
    algorithm, flags = split_flags(argv)
    if "help" in flags:
        print(help_text(_USAGE, algorithm, flags))
        return
    resolve(required(algorithm, "train"), flags)  # report a typo before importing transformers
    graftwork.train(algorithm, **flags)
