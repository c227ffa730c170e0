import jax
import pytest

jax.config.update("jax_enable_x64", True)


def pytest_configure(config):
    # Compiling is most of the quick tests' time. The slow tests and the notebooks run optimised.
    jax.config.update("jax_disable_most_optimizations", config.option.markexpr == "not slow")


@pytest.fixture(scope="session", autouse=True)
def _private_kernel_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAXUQ_CACHE_DIR", str(tmp_path_factory.mktemp("kernels")))
        yield


@pytest.fixture
def key():
    return jax.random.key(0)


@pytest.fixture
def float32():
    """JAX's default precision, for one test."""
    jax.config.update("jax_enable_x64", False)
    yield
    jax.config.update("jax_enable_x64", True)
