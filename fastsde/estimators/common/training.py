"""The one training loop: appendices D.2 and D.3 of the paper."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

# The mean loss of a batch. Randomness comes from the generator, which is on the CPU.
Loss = Callable[[Sequence[Tensor], torch.Generator], Tensor]
History = dict[str, list[float]]

# patience="auto" waits for the paper's 10 epochs, and for this many updates.
_PATIENT_EPOCHS, _PATIENT_UPDATES = 10, 100
_MAX_GRADIENT_NORM = 1.0
_VALIDATION_BATCH = 256


class Settings(NamedTuple):
    learning_rate: float
    last_layer_factor: float
    batch_size: int
    max_epochs: int
    patience: int | str | None
    device: str | torch.device
    verbose: bool


def train(
    network: nn.Module,
    last_layer: nn.Module,
    loss: Loss,
    training: Sequence[Tensor],
    validation: Sequence[Tensor] | None,
    settings: Settings,
    seed: int,
    prepare: Callable[[], None] = lambda: None,
) -> History:
    """Trains `network` in place, on tensors whose first axis counts examples.

    With a validation set and a patience, it ends with the weights of the lowest validation loss.
    Otherwise it runs every epoch and keeps the last weights. Returns each epoch's losses.
    `prepare` is called before the weights are validated or kept.
    """
    network.to(settings.device)
    generator = torch.Generator().manual_seed(seed)
    optimiser = _optimiser(network, last_layer, settings)
    parameters = list(network.parameters())
    count = len(training[0])
    batches = math.ceil(count / settings.batch_size)
    patience = settings.patience
    if isinstance(patience, str):
        patience = max(_PATIENT_EPOCHS, math.ceil(_PATIENT_UPDATES / batches))
    history: History = {"train_loss": [], **({"validation_loss": []} if validation else {})}
    best_loss, best_epoch, best_weights = math.inf, 0, None

    epochs = range(settings.max_epochs)
    with tqdm(epochs, "Training", unit="epoch", disable=not settings.verbose) as progress:
        for epoch in progress:
            network.train()
            total = torch.zeros((), device=settings.device)
            for rows in torch.randperm(count, generator=generator).tensor_split(batches):
                optimiser.zero_grad()
                with torch.enable_grad():
                    value = loss([part[rows].to(settings.device) for part in training], generator)
                    value.backward()
                norm = nn.utils.clip_grad_norm_(parameters, _MAX_GRADIENT_NORM, foreach=True)
                # One path that blows up must not spoil the weights.
                if norm.isfinite():
                    optimiser.step()
                total += value.detach() * len(rows)
            history["train_loss"].append(total.item() / count)
            network.eval()
            if validation or epoch == epochs[-1]:
                prepare()
            if validation:
                history["validation_loss"].append(_mean_loss(loss, validation, settings, seed))
            progress.set_postfix({name: curve[-1] for name, curve in history.items()}, False)
            if validation and patience is not None:
                if history["validation_loss"][-1] < best_loss:
                    best_loss, best_epoch = history["validation_loss"][-1], epoch
                    best_weights = {k: v.clone() for k, v in network.state_dict().items()}
                elif epoch - best_epoch >= patience:
                    break
    optimiser.zero_grad()
    if not any(map(math.isfinite, history["train_loss"])):
        warnings.warn(
            "The training loss was not finite in any epoch. Lower horizon or learning_rate.",
            RuntimeWarning,
            stacklevel=2,
        )
    if best_weights:
        network.load_state_dict(best_weights)
    return history


def _optimiser(network: nn.Module, last_layer: nn.Module, settings: Settings) -> torch.optim.Adam:
    fast = list(last_layer.parameters())
    rest = [p for p in network.parameters() if all(p is not other for other in fast)]
    rate = settings.learning_rate
    groups: list[dict[str, Any]] = [
        {"params": rest},
        {"params": fast, "lr": rate * settings.last_layer_factor},
    ]
    return torch.optim.Adam(groups, rate, fused=True)


@torch.no_grad()
def _mean_loss(loss: Loss, data: Sequence[Tensor], settings: Settings, seed: int) -> float:
    # The same noise at every epoch, so that only the weights move the loss.
    generator = torch.Generator().manual_seed(seed)
    size = max(settings.batch_size, _VALIDATION_BATCH)
    total = 0.0
    for batch in zip(*(part.split(size) for part in data), strict=True):
        mean = loss([part.to(settings.device) for part in batch], generator)
        total += mean.item() * len(batch[0])
    return total / len(data[0])
