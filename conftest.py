"""Fixtures for every package's tests. Nothing here or there needs a network."""

import gc
import itertools
import os
import sys
import tempfile

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # or the client caches what a stand-in answers
# Not in a fixture, since some tests copy the environment when they are imported.
os.environ["GRAFTWORK_CACHE"] = (_cache := tempfile.TemporaryDirectory(prefix="graftwork-")).name
os.environ.pop("GRAFTWORK_CACHE_GB", None)

import hypothesis
import looking
import overheads
import pytest
import removed
import tiny
import torch
import workspace

import graftwork as gw
from graftwork.registry import discovery

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=25,
    database=None,
    suppress_health_check=[hypothesis.HealthCheck.function_scoped_fixture],
)
hypothesis.settings.load_profile("seeded")
torch.set_num_threads(1)  # tiny models lose more to synchronisation than they gain
overheads.cut()

REFUSALS = pytest.StashKey[list[str]]()
_present = workspace.present()
collect_ignore = [  # the packages that depend on a deleted one
    str(_present[name].folder) for name in _present.keys() - workspace.packages().keys()
]


def skip_if_it_names_a_deleted_plugin(report, path, *texts):
    if reason := next(filter(None, map(removed.excuse, texts)), None):
        report.outcome, report.longrepr = "skipped", (str(path), 1, reason)


@pytest.fixture(autouse=True)
def _path():
    """Loading a plugin's file adds its folder, which every later import would search."""
    before = [*sys.path]
    yield
    sys.path[:] = before


@pytest.fixture(autouse=True)
def _refusals(request):
    """Keeps the core's words for each plugin that it misses, which a test may swallow."""
    said, word = request.node.stash.setdefault(REFUSALS, []), discovery._not_installed
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(discovery, "_not_installed", lambda *a: said.append(word(*a)) or said[-1])
        yield


def pytest_configure(config):
    # xdist would start with the files that have most tests, and leave the slowest to the end.
    config.option.loadscopereorder = False


def pytest_collection_finish():
    gc.freeze()  # or each collection walks through all that torch and transformers have made


def pytest_runtest_setup(item):
    if reason := removed.lacking(name for m in item.iter_markers("needs") for name in m.args):
        pytest.skip(reason)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.failed and call.excinfo:
        text = removed.messages(call.excinfo.value) + report.capstderr  # a child's error is there
        skip_if_it_names_a_deleted_plugin(
            report, item.path, text, *item.stash.get(REFUSALS, [])[-1:]
        )
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    if report.failed:
        skip_if_it_names_a_deleted_plugin(report, collector.path, report.longreprtext)
    return report


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny.model().save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def train(tmp_path):
    """`graftwork.train` on a tiny model, in fp32 and in row order, into a new folder."""
    numbers = itertools.count()

    def train(algorithm, dataset, **options):
        if "model" not in options:
            options["model"] = tiny.model()
        if isinstance(options["model"], torch.nn.Module):
            options.setdefault("tokenizer", tiny.tokenizer())
        if "num_train_epochs" not in options:
            options.setdefault("max_steps", 1)
        folder = tmp_path / f"run-{next(numbers)}"
        defaults = {"precision": "fp32", "shuffle": False, "output_dir": folder}
        return gw.train(algorithm, dataset=dataset, **{**defaults, **options})

    return train


@pytest.fixture
def gradient(train):
    """The last step's metrics, and the change of the weights under plain SGD at rate 1."""

    def gradient(algorithm, dataset, model=None, **options):
        model = tiny.model() if model is None else model
        before = tiny.weights(model)
        sgd = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0}
        options = {**sgd, "lr_scheduler_type": "constant", **options}
        run = train(algorithm, dataset, model=model, **options)
        return run.metrics[-1], before - tiny.weights(run.model)

    return gradient


@pytest.fixture
def look(model_folder):
    """Inspects rows, and gives each sequence as marked text, with the report in `.report`."""

    class Texts(list):
        pass

    def look(*rows, template=tiny.CHATML, algorithm="sft", tokenizer=None, **options):
        tokenizer = tokenizer or tiny.tokenizer(template)
        found = gw.inspect(
            algorithm, model=model_folder, tokenizer=tokenizer, dataset=rows, **options
        )
        kept = [row for _, row in found]
        sequences = [sequence for row in kept for sequence in row.sequences]
        texts = Texts(looking.marked(tokenizer, sequence) for sequence in sequences)
        texts.rows, texts.sequences, texts.report = kept, sequences, found.report[0]
        texts.notes = " ".join(texts.report["notes"])
        return texts

    return look
