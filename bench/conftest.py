import importlib.util
import time
import weakref

import pytest

from bench import tables

_NEEDS = {"jax": "jax", "diffrax": "diffrax"}
_COMPILING = ("compiled", "jax", "diffrax")

# A piece of work -> the seconds that its first and second calls took.
_warm_ups = weakref.WeakKeyDictionary()
# The row being timed -> its contenders' work, which is built and compiled once.
_prepared = {}


def pytest_addoption(parser):
    parser.addoption(
        "--full",
        action="store_true",
        help="also run torch.compile, the grid of shapes, scaling and memory",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "full: slow, and run only with --full")


def pytest_collection_modifyitems(config, items):
    def is_wanted(item):
        contender = item.callspec.params.get("contender") if hasattr(item, "callspec") else None
        if contender in _NEEDS and not importlib.util.find_spec(_NEEDS[contender]):
            return False
        return config.getoption("--full") or not (
            item.get_closest_marker("full") or contender == "compiled"
        )

    items[:] = filter(is_wanted, items)


@pytest.fixture
def measure(benchmark):
    """Times `work` for about `seconds`, and files the result under a table, row and column."""

    def run(work, table, row, column, seconds=2.0, rounds=3, **facts):
        def once():
            start = time.perf_counter()
            work()
            return time.perf_counter() - start

        if work not in _warm_ups:
            first = once()
            # A first call that is slow, with nothing to compile, says how long the rest will take.
            is_typical = first > max(seconds, 0.5) and column not in _COMPILING
            _warm_ups[work] = first, first if is_typical else once()
        first_call, typical = _warm_ups[work]
        benchmark.group = f"{table}: {row}"
        benchmark.extra_info.update(
            table=table, row=row, column=column, first_call=first_call, **facts
        )
        benchmark.pedantic(work, rounds=max(rounds, int(seconds / typical)))

    return run


@pytest.fixture
def take_turn(measure):
    def run(build, table, row, column, seconds=0.3, **facts):
        if (table, row) not in _prepared:
            _prepared.clear()
        works = _prepared.setdefault((table, row), {})
        if column in ("jax", "diffrax") and column not in works:
            from bench import jax_peers

            # The page reports how long the training workloads take to compile.
            jax_peers.keep_compiled(table != "training")
        if column not in works:
            works[column] = build()
        measure(works[column], table, row, column, seconds, rounds=1, **facts)

    return run


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    done = [bench for bench in config._benchmarksession.benchmarks if bench.stats.data]
    results = tables.Results([{"median": bench.stats.median, **bench.extra_info} for bench in done])
    for title, table in results.all_tables().items():
        terminalreporter.section(title)
        terminalreporter.write_line(table)
