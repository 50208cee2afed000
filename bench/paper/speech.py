"""Table 3: accuracy on ten words of Speech Commands, from MFCC features."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy.io import wavfile
from tqdm import tqdm

from bench.paper import protocol, runner
from bench.paper.mfcc import RATE, mfcc
from fastsde.estimators.common.panel import Panel

WORDS = ("yes", "no", "up", "down", "left", "right", "on", "off", "stop", "go")
FRAMES = 161


def read_clips(files: Sequence[Path]) -> tuple[np.ndarray, np.ndarray]:
    """Features (clips, 20, 161) and words. As in the paper, only clips of one second count."""
    features, words = [], []
    for file in tqdm(files, "MFCC", unit="clip", disable=None):
        try:
            rate, samples = wavfile.read(file)
        except ValueError as error:
            raise ValueError(f"{file} is not a readable .wav file: {error}") from error
        if (rate, samples.ndim, samples.dtype) != (RATE, 1, np.int16):
            raise ValueError(f"{file} must be mono, 16-bit and {RATE} Hz, like the data set's.")
        if len(samples) == RATE:
            features.append(mfcc(samples / 2**15))
            words.append(file.parent.name)
    return np.stack(features), np.array(words)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = runner.parser(__doc__, data="holds a folder of .wav files for each word")
    parser.add_argument(
        "--models", nargs="+", choices=protocol.NAMES, default=["gru", *protocol.STABLE]
    )
    parser.add_argument("--seeds", type=int, default=3)
    # Appendix E's settings, with the size that did best in Table 15.
    paper = {
        "hidden_channels": 128,
        "num_layers": 3,
        "learning_rate": 0.001,
        "batch_size": 1024,
        "max_epochs": 200,
    }
    for name, value in paper.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=type(value), default=value)
    args = parser.parse_args(arguments)
    clips = {word: sorted((args.data / word).glob("[!.]*.wav")) for word in WORDS}
    if absent := [word for word in WORDS if not clips[word]]:
        parser.error(f"{args.data} has no folder of .wav files for: {', '.join(absent)}.")
    files = [file for word in WORDS for file in clips[word]]

    @functools.cache
    def load() -> tuple[Panel, np.ndarray]:
        X, y = read_clips(files)
        return Panel.read(X), y

    def work(data: Any, model: str, seed: int, **settings: Any) -> runner.Cell:
        panel, y = load()
        parts = protocol.parts_of(panel, y, seed)
        classifier = protocol.make_classifier(model, seed, max_steps=FRAMES, **settings)
        return {**protocol.evaluate(classifier, *parts), "clips": len(y)}

    settings = {name: getattr(args, name) for name in paper}
    settings["data"] = [str(args.data.resolve()), len(files)]
    cells = [
        {"model": model, "seed": seed, **settings}
        for seed in range(args.seeds)
        for model in args.models
    ]
    results = runner.run(args.results / "speech", cells, work)
    accuracy = results.groupby("model", sort=False).accuracy.agg(runner.spread)
    print(f"Test accuracy, with {results.clips[0]:,} clips in all\n")
    print(runner.table(accuracy.rename(protocol.NAMES).rename_axis("Model").to_frame("Accuracy")))


if __name__ == "__main__":
    main()
