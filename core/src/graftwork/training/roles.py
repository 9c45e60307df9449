"""What a process does from start to end, as a trainer or as an explorer."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from graftwork.api.errors import OptionError, SignalledError
from graftwork.config.recipe import Recipe
from graftwork.model.adapters import is_adapted
from graftwork.model.hardware import peak_memory
from graftwork.planning.plan import gigabytes
from graftwork.processes import signals
from graftwork.processes.event_loop import event_loop, run_watched
from graftwork.processes.group import Processes
from graftwork.processes.watchdog import last_resort
from graftwork.run_folder.aside import set_model_aside
from graftwork.run_folder.checkpoints import last_checkpoint
from graftwork.run_folder.extending import has_other_length, is_extended, planned_steps
from graftwork.run_folder.folder import Folder
from graftwork.run_folder.record import changed_conditions, check_same, refuse
from graftwork.run_folder.requirements import REQUIREMENTS, requirements
from graftwork.terminal.messages import say
from graftwork.terminal.notebook import off_any_loop
from graftwork.training import setup
from graftwork.training.events import Events
from graftwork.training.preparation import PreparedRun, prepare
from graftwork.training.step_source import total_steps


def run_trainer(
    recipe: Recipe, folder: Folder, check_explorer: Callable[[], None], explorer_cleanup: ExitStack
) -> dict[str, Any]:
    """Start the run in a claimed folder, resume it, or find it finished. Gives parts of a `Run`."""
    run = prepare(recipe, folder.processes)
    events = Events(run.hooks, run.callbacks, folder, run.encoder.tokenizer)
    with events.opened(), explorer_cleanup:  # an explorer need not outlast an upload
        if _has_finished(run, folder):
            say(f"The run in {folder.path} has already finished.")
            return {}
        return _build_and_run(run, folder, events, check_explorer)


def _has_finished(run: PreparedRun, folder: Folder) -> bool:
    """Refuses a folder that holds another run."""
    if not run.processes.agree((run.record["data_fingerprint"], run.record["other_fingerprints"])):
        raise OptionError("The processes read different data. Give them all the same dataset.")
    if not folder.record:
        return False
    if run.dataset.has_stream and has_other_length(folder.record, run.settings):
        refuse(folder.path, ["its length decides which rows of a stream are read and shuffled"])
    check_same(folder.record, run.record, run.recipe, folder.path)
    is_longer = is_extended(folder, total_steps(run.settings, run.dataset), run.settings)
    then, now = folder.record["options"], run.record["options"]
    if any(then.get(name) != now[name] for name in ("model", "ref_model")):
        if run.settings.learner is not None:
            refuse(folder.path, [f"model was {then['model']!r} and is {now['model']!r}"])
        if folder.is_finished and not is_longer:
            setup.load_models(run, folder)  # to see whether it has only moved
    return folder.is_finished and not is_longer


def _build_and_run(
    run: PreparedRun, folder: Folder, events: Events, check_explorer: Callable[[], None]
) -> dict[str, Any]:
    checkpoint = last_checkpoint(folder.path, run.processes)
    reports = run.inputs.all_reports
    if run.settings.dataset is not None or any(r.dropped or r.bad.count for r in reports):
        say("\n".join(run.inputs.lines()))  # a plugin's rows may be mere placeholders
    for advice in run.advice:
        run.notify(advice)
    if run.plan is not None:
        run.processes.on_main(run.plan.check)
        say(run.plan.summary)

    with ExitStack() as stack:
        side = setup.open_buffer(run, "both" if run.settings.mode == "sync" else "train")
        buffer = stack.enter_context(side)
        learner = setup.build_learner(run, folder, checkpoint, stack)
        loop = setup.build_loop(run, learner, folder, events, buffer, check_explorer, stack)
        record = {
            **run.record,
            **learner.record,
            "packages": run.record["packages"] | learner.record.get("packages", {}),
            "data": run.inputs.as_json(),
            "models": run.models.fingerprints,
            "model_fingerprint": run.models.policy_fingerprint,
            "processes": run.processes.count,
            "steps": loop.source.total_steps,
            "reward_weights": dict(run.hooks.shared.reward_weights),
            "plan": run.plan and run.plan.as_json(),
            "notices": run.notices,
        }
        if checkpoint:
            for change in changed_conditions(folder.record, record):
                run.notify(change)
            loop.restore(checkpoint, planned_steps(checkpoint))
        if folder.is_finished:
            say(f"The finished model is moved to {set_model_aside(folder)}.")
        action = f"Resuming from {checkpoint}" if checkpoint else f"Training {record['algorithm']}"
        say(f"{action} {learner.description}")
        with signals.deferred() as received, folder.running(record):
            folder.rewind(checkpoint)
            folder.put_text(REQUIREMENTS, requirements(record["packages"].keys() - {"python"}))
            loop.run(received)
            if run.plan is not None:
                peak = max(run.processes.gather(peak_memory(run.device)))
                folder.record["peak_memory_bytes"] = peak
                say(f"Peak memory: {gigabytes(peak)}.")
            say(f"Saved in {folder.path}.")
        events.send("end", model=learner.policy(is_finished=True))

    in_memory = {"tokenizer": run.encoder.tokenizer, "metrics": folder.history}
    if (model := learner.policy(is_finished=True)) is None:
        return in_memory
    # Where its tokenizer is, and what an adapter trained on it must name as its base.
    model.name_or_path = os.path.abspath(folder.path)
    if not is_adapted(model):
        model.config.name_or_path = model.name_or_path
    return {"model": model, **in_memory}


def run_explorer(recipe: Recipe, *, is_alone: bool) -> None:
    """Explore for a trainer. `is_alone`: launched separately, so none may be running yet."""
    run = prepare(recipe, Processes(), role="explore")
    with ExitStack() as last, setup.open_buffer(run, "explore") as buffer, ExitStack() as stack:
        assert buffer is not None
        if buffer.is_finished():
            say("The run has already finished.")
            return
        worker, score = setup.build_worker(run, buffer)
        # Until the plugins are torn down and the buffer is closed, which is a write.
        last.enter_context(signals.deferred(announce=False))
        setup.start_plugins(run, score, stack, only_exploring=True)
        if is_alone and worker.sampler.version == 0:  # a server needs the trainer's weights first
            worker.order_first()
        say(f"Exploring for {run.record['algorithm']}.")
        with off_any_loop(), event_loop() as runner, last_resort(buffer.close):
            try:
                run_watched(runner, worker.run())
            except SignalledError as signalled:
                signals.exit_as_signalled(signalled.number)
        say("The run has finished." if buffer.is_finished() else "All tasks are in the buffer.")
