"""`graftwork heirloom ALGORITHM ...` trains with the diary, and prints the losses."""

import json

import graftwork as gw


def main(argv):
    algorithm, flags = gw.parse_flags(argv)
    if algorithm is None:
        raise gw.OptionError("Name an algorithm.")
    run = gw.train(algorithm, callbacks=["heirloom.callbacks:Diary"], **flags)
    print(json.dumps([line["loss"] for line in run.metrics]))
    return 0
