"""An add-on: an entropy bonus and, if asked, a penalty on the size of the logits."""

import attrs

import graftwork as gw


@attrs.frozen(kw_only=True)
class Options:
    entropy: float = 0.1
    """The weight of the bonus."""
    size: float = 0.0
    """The weight of the penalty."""


def size(logits):
    return logits.logsumexp(-1) ** 2


@gw.hookimpl(when=lambda options: options.entropy or options.size)
def graftwork_loss(scores, options):
    entropy = scores["policy"].entropy
    terms = {"bonus": gw.per_token(-options.entropy * entropy)}
    if options.size:
        terms["size"] = gw.per_token(options.size * scores.map_logits(size, "policy"))
    return gw.Loss(terms, metrics={"anchor/entropy": entropy})
