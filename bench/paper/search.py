"""Appendix E's search over width, depth and learning rate, on Ray Tune.

It minimises the validation loss on whole series, then tests the winner at each missing rate.
"""

import argparse
import os
import site
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd

import bench
from bench.paper import protocol, runner, table4

WIDTHS, DEPTHS, LEARNING_RATES = (16, 32, 64, 128), (1, 2, 3, 4), (1e-4, 1e-1)
SEARCHED = ("hidden_channels", "num_layers", "learning_rate")


def objective(
    config: dict[str, Any], training: protocol.Part, validation: protocol.Part
) -> dict[str, float]:
    """One trial. `config` holds the arguments of `make_classifier`."""
    classifier = protocol.make_classifier(**config).fit(*training, validation=validation)
    losses = np.nan_to_num(classifier.history_["validation_loss"], nan=np.inf, posinf=np.inf)
    return {"validation_loss": float(losses.min())}


def start_ray(address: str | None, folder: Path, cpus: int | None = None) -> None:
    """Joins the cluster at `address`, or starts a Ray that stays on this machine."""
    if address:
        import ray

        # The cluster's machines need fastsde[tune]. This folder's code is sent to them.
        ray.init(address, runtime_env={"py_modules": [str(Path(bench.__file__).parent)]})
        return
    # Even with usage statistics off, Ray asks the clouds' metadata services where it is running,
    # unless its home folder describes a cluster.
    (home := folder / "ray-home").mkdir(parents=True, exist_ok=True)
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    environment = {
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_USAGE_STATS_ENABLED": "0",
        # Whatever its name says, on any system this keeps Ray to the loopback address.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    with mock.patch.dict(os.environ, environment):
        import ray

        ray.init("local", num_cpus=cpus, include_dashboard=False)


def search(
    args: argparse.Namespace,
    fixed: dict[str, Any],
    training: protocol.Part,
    validation: protocol.Part,
) -> pd.DataFrame:
    """A row for each trial. The same arguments resume an interrupted search."""
    folder = (args.results / "search").resolve()
    start_ray(args.address, folder, args.cpus)
    import ray
    from ray import tune
    from ray.tune.search.basic_variant import BasicVariantGenerator

    space = {
        **fixed,
        "hidden_channels": tune.grid_search(args.widths),
        "num_layers": tune.grid_search(args.depths),
        "learning_rate": tune.loguniform(*LEARNING_RATES),
    }
    settings = [str(args.data.resolve()), fixed, args.widths, args.depths, args.samples]
    name = f"{args.set}-{runner._digest({'settings': settings})}"
    storage = args.storage or str(folder)
    try:
        trial = tune.with_parameters(objective, training=training, validation=validation)
        if tune.Tuner.can_restore(saved := f"{storage}/{name}"):
            tuner = tune.Tuner.restore(saved, trial, restart_errored=True, param_space=space)
        else:
            tuner = tune.Tuner(
                trial,
                param_space=space,
                tune_config=tune.TuneConfig(
                    num_samples=args.samples,
                    search_alg=BasicVariantGenerator(random_state=args.seed),
                    reuse_actors=True,
                ),
                run_config=tune.RunConfig(name=name, storage_path=storage, verbose=0),
            )
        results = tuner.fit()
    finally:
        ray.shutdown()
    rows = [
        {**result.config, "validation_loss": result.metrics["validation_loss"]}
        for result in results
        if "validation_loss" in (result.metrics or {})
    ]
    total = len(args.widths) * len(args.depths) * args.samples
    if len(rows) < total:
        raise SystemExit(f"{len(rows)} of {total} trials finished. Run it again to resume.")
    return pd.DataFrame(rows)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = runner.parser(__doc__, data="holds NAME/NAME_TRAIN and _TEST, as .ts, .tsv or .arff")
    parser.add_argument("--set", default="BasicMotions")
    parser.add_argument("--model", choices=[*protocol.STABLE, "naive"], default="lnsde")
    parser.add_argument("--widths", nargs="+", type=int, default=WIDTHS)
    parser.add_argument("--depths", nargs="+", type=int, default=DEPTHS)
    parser.add_argument("--samples", type=int, default=1, help="learning rates for each size")
    parser.add_argument("--max-epochs", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cpus", type=int, help="trials at once on this machine (default: all)")
    parser.add_argument("--address", help="of a Ray cluster (default: run on this machine)")
    parser.add_argument("--storage", help="a folder or URI that all of the cluster can write to")
    args = parser.parse_args(arguments)
    if find_spec("ray") is None:
        parser.error("the search needs an extra: pip install '.[tune]'")
    if args.samples < 1:
        parser.error("--samples must be at least 1.")
    if not table4.has_set(args.data, args.set):
        parser.error(f"{args.data} lacks {args.set}.")
    X, y = table4.read_set(args.data, args.set)

    fixed = {"model": args.model, "seed": args.seed, "max_epochs": args.max_epochs}
    training, validation, _ = protocol.parts(X, y, 0.0, args.seed)
    trials = search(args, fixed, training, validation).sort_values("validation_loss")
    best = trials[list(SEARCHED)].to_dict("records")[0]
    print(
        runner.table(
            trials.set_index(list(SEARCHED[:2]))[[SEARCHED[2], "validation_loss"]].map(
                "{:.3g}".format
            )
        )
    )

    def work(name: str, rate: float, **config: Any) -> runner.Cell:
        classifier = protocol.make_classifier(**config)
        return protocol.evaluate(classifier, *protocol.parts(X, y, rate, args.seed))

    cells = [{"name": args.set, "rate": rate, **fixed, **best} for rate in protocol.RATES]
    results = runner.run(args.results / "search" / "winners", cells, work)
    accuracy = results.set_index("rate").accuracy.map("{:.3f}".format).rename("{:.0%}".format)
    print("\nThe first row's settings on the test series\n")
    print(runner.table(accuracy.rename_axis("Missing").to_frame("Accuracy")))


if __name__ == "__main__":
    main()
