"""Fixtures, markers and options of the whole suite."""

from collections.abc import Iterator

import pytest
import torch

from tests.simulator.build import has_compiler
from tests.support.ranks import TIMEOUT_SECONDS, WORLDS, Ranks
from tests.support.worker import BACKENDS, DEVICE_BACKENDS, GPU_BACKENDS

torch.set_num_threads(1)
KNOWN = (*BACKENDS, *DEVICE_BACKENDS)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--backends",
        default="gloo",
        help=f"comma-separated backends for the tests marked every_backend, out of {', '.join(KNOWN)}",
    )
    parser.addoption("--default-backend", default="gloo", choices=KNOWN, help="for all other tests")
    parser.addoption(
        "--plain-twice",
        action="store_true",
        help="hold each loop against a second plain run, to tell a fault of the loop from one of the library",
    )
    parser.addoption(
        "--worlds",
        default=WORLDS,
        type=lambda text: tuple(map(int, text.split(","))),
        help="comma-separated world sizes for the loops that are held against the plain model, and name none",
    )
    parser.addoption("--hang-after", type=float, default=TIMEOUT_SECONDS, help="seconds until ranks count as hung")


def pytest_configure(config: pytest.Config) -> None:
    asked = {*config.getoption("backends").split(","), config.getoption("default_backend")}
    if unknown := asked - set(KNOWN):
        raise pytest.UsageError(f"--backends takes {', '.join(KNOWN)}, not {', '.join(sorted(unknown))}")
    if (on_gpu := asked & set(GPU_BACKENDS)) and not torch.cuda.is_available():
        raise pytest.UsageError(
            f"The backend {' and '.join(sorted(on_gpu))} needs CUDA, which torch does not find here"
        )


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    backends = metafunc.config.getoption("backends").split(",")
    marker = metafunc.definition.get_closest_marker
    if "backend" in metafunc.fixturenames and (marker("every_backend") or marker("last_backend")):
        metafunc.parametrize("backend", backends[-1:] if marker("last_backend") else backends)


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    if not has_compiler():
        terminalreporter.write_line("Tests on the simulated device are skipped. Install g++ to run them.", yellow=True)


@pytest.fixture(autouse=True)
def no_process_group_is_left() -> Iterator[None]:
    """Wrapping a model in pytest's own process makes a world of one, which must not reach the next test."""
    yield
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


@pytest.fixture(scope="session")
def pools() -> Iterator[dict]:
    """The live ranks of this pytest process, by world size and backend. Each xdist worker has its own."""
    live: dict = {}
    yield live
    for pool in live.values():
        pool.close()


@pytest.fixture
def backend(request: pytest.FixtureRequest, pytestconfig: pytest.Config) -> str:
    """The backend of `ranks`. Parametrize it, or mark the test `every_backend` or `gpu`, to use another."""
    if request.node.get_closest_marker("gpu"):
        return "nccl" if torch.cuda.is_available() else "sim"
    return pytestconfig.getoption("default_backend")


@pytest.fixture
def ranks(pools: dict, backend: str, pytestconfig: pytest.Config) -> Ranks:
    for key in [key for key, pool in pools.items() if pool.is_spent]:
        pools.pop(key).close()
    return Ranks(pools, backend, *map(pytestconfig.getoption, ("hang_after", "plain_twice", "worlds")))
