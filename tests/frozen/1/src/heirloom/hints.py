"""A rollout of two turns. Each episode gets a hint of its own, so even greedy ones differ."""

import asyncio

import attrs

import graftwork as gw


@attrs.frozen(kw_only=True)
class Options:
    reply: str = "?"
    """What is said between the turns."""


@gw.hookimpl
async def graftwork_rollout(task, policy, encoder, settings, options):
    async def episode(number):
        own = policy.branch(number)
        first = await own.sample(task.prompt_ids + encoder.encode(f" {number}:"))
        context = first.context_ids + first.sampled_ids + encoder.encode(options.reply)
        second = await own.sample(context, max_tokens=1)
        text = encoder.decode(first.sampled_ids + second.sampled_ids)
        return gw.Rollout([first, second], text, rewards={"hint": number / 10})

    return await asyncio.gather(*map(episode, range(settings["num_generations"])))
