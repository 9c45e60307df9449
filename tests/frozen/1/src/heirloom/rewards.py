"""A reward with options."""

import attrs


@attrs.frozen(kw_only=True)
class Residue:
    modulus: int = 7
    """The sum of the sampled ids and the row's `offset` is taken modulo this."""

    def __call__(self, completion_ids, offset, **_):
        return [
            (sum(ids) + own) % self.modulus / self.modulus
            for ids, own in zip(completion_ids, offset)
        ]
