import functools
import gc
import importlib.util
import os
import signal

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"  # For the programs that tests start.
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
os.environ["USE_HUB_KERNELS"] = "NO"  # Oracles run transformers' own code, here and in the programs that tests start.
pytest.register_assert_rewrite("tests.support")
collect_ignore = ["released"]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """For `--dist loadgroup`: one worker trains the README's run, and begins with it. Short tests even out the end."""
    if getattr(config.option, "loadgroup", False):
        for item in (item for item in items if "after_the_readme" in item.fixturenames):
            item.add_marker(pytest.mark.xdist_group("readme"))
        items.sort(key=lambda item: ("after_the_readme" not in item.fixturenames, item.path.stem == "test_every_type"))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    gc.disable()  # Importing makes millions of objects and little garbage.
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="module", autouse=True)
def collections_skip_what_is_imported():
    """Closing a model collects, which takes half a second if it goes through all of torch and transformers."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def interpreted_kernels_stay_in_bounds():
    with pytest.MonkeyPatch.context() as patch:
        if not torch.cuda.is_available() and importlib.util.find_spec("triton"):
            from tests.support import bounds, fast_interpreter

            fast_interpreter.skip_idle_work(patch)
            bounds.watch(patch)
        yield


@pytest.fixture
def ctrl_c():
    """Presses it. A shell's background job starts with SIGINT ignored."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: signal.raise_signal(signal.SIGINT)
    signal.signal(signal.SIGINT, handler)


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """A tiny Llama with a byte-level tokenizer. Tests that change its files work on a copy."""
    from tests.support.tiny import LLAMA, save_tiny, save_tokenizer

    tiny = save_tiny(tmp_path_factory.mktemp("llama"), LLAMA)
    save_tokenizer(tiny.folder)
    return tiny


@pytest.fixture(scope="session")
def vision(tmp_path_factory):
    """Gives the tiny checkpoint of a vision-language family."""
    from tests.support.vision import save_vision

    return functools.cache(lambda family, seed=0: save_vision(tmp_path_factory.mktemp(family), family, seed))


@pytest.fixture(scope="session")
def stateful(tmp_path_factory):
    """Gives the checkpoint of a family that keeps more than keys and values, with changes to its config."""
    from tests.support.stateful import save_stateful

    return functools.cache(lambda family, **changes: save_stateful(tmp_path_factory.mktemp(family), family, **changes))


@pytest.fixture(scope="session")
def after_the_readme(tmp_path_factory):
    from tests.support.manual import follow_the_readme

    return follow_the_readme(tmp_path_factory.mktemp("manual"))
