import gc

import jax
import pytest

jax.config.update("jax_enable_x64", True)
# Tracing makes many objects that live long, and collecting often only walks them again.
gc.set_threshold(100_000, 20, 20)


def pytest_configure(config):
    # Compiling is most of the quick tests' time. The slow tests and the notebooks run optimised.
    jax.config.update("jax_disable_most_optimizations", config.option.markexpr == "not slow")


@pytest.fixture(scope="session", autouse=True)
def _private_kernel_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAXUQ_CACHE_DIR", str(tmp_path_factory.mktemp("kernels")))
        yield


@pytest.fixture
def compilations():
    """The name of each program that XLA compiles, or loads, during the test."""
    names = []

    def record(event, duration, fun_name="", **_):
        if event == "/jax/core/compile/backend_compile_duration":
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(record)
    yield names
    jax.monitoring.unregister_event_duration_listener(record)


@pytest.fixture
def key():
    return jax.random.key(0)


@pytest.fixture
def float32():
    """JAX's default precision, for one test."""
    jax.config.update("jax_enable_x64", False)
    yield
    jax.config.update("jax_enable_x64", True)
