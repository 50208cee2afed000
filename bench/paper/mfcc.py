"""Mel-frequency cepstral coefficients, with the sizes of Kidger et al. (2020)."""

import numpy as np
import scipy.fft
import torch

RATE, WINDOW, HOP, BANDS, COEFFICIENTS = 16_000, 200, 100, 64, 20


def mel_filters() -> np.ndarray:
    """(bands, frequencies): triangles evenly spaced on the mel scale, up to half the rate."""
    # Mels are proportional to log(1 + hertz / 700).
    corners = 700 * np.expm1(np.linspace(0, np.log1p(RATE / 2 / 700), BANDS + 2))
    hertz = scipy.fft.rfftfreq(WINDOW, 1 / RATE)
    return np.stack([np.interp(hertz, corners[n : n + 3], [0, 1, 0]) for n in range(BANDS)])


_FILTERS = mel_filters()


def mfcc(sound: np.ndarray) -> np.ndarray:
    """(coefficients, frames) for samples in [-1, 1]. One second has 161 frames."""
    samples, window = torch.tensor(sound).double(), torch.hann_window(WINDOW, dtype=torch.double)
    power = torch.stft(samples, WINDOW, HOP, window=window, return_complex=True).abs().square()
    levels = np.log(_FILTERS @ power.numpy() + 1e-6)
    return scipy.fft.dct(levels, axis=0, norm="ortho")[:COEFFICIENTS].astype(np.float32)
