"""Metrics that add up fetched values, in Python."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from unpadded.fluid.errors import refuse, unsupported_names
from unpadded.fluid.layers.scores import area_under_roc, precision_recall_f1


class MetricBase(ABC):
    def __init__(self, name: str | None = None) -> None:
        self._name = name or type(self).__name__
        self.reset()

    @abstractmethod
    def reset(self) -> None: ...

    @abstractmethod
    def eval(self) -> Any: ...

    def _divided(self, total: Any, count: float) -> Any:
        if not count:
            raise ValueError(f"{self._name} has no data yet. Call update first.")
        return total / count


class Accuracy(MetricBase):
    """The weighted mean of the batches' accuracies."""

    def reset(self) -> None:
        self.value: Any = 0.0
        self.weight = 0.0

    def update(self, value: Any, weight: ArrayLike) -> None:
        self.value, self.weight = (
            self.value + value * _number(weight),
            self.weight + _number(weight),
        )

    def eval(self) -> Any:
        return self._divided(self.value, self.weight)


class WeightedAverage(Accuracy):
    add = Accuracy.update


class ChunkEvaluator(MetricBase):
    """Precision, recall and F1, from the counts of `layers.chunk_eval`."""

    def reset(self) -> None:
        self.num_infer_chunks = self.num_label_chunks = self.num_correct_chunks = 0

    def update(
        self,
        num_infer_chunks: ArrayLike,
        num_label_chunks: ArrayLike,
        num_correct_chunks: ArrayLike,
    ) -> None:
        self.num_infer_chunks += _number(num_infer_chunks)
        self.num_label_chunks += _number(num_label_chunks)
        self.num_correct_chunks += _number(num_correct_chunks)

    def eval(self) -> tuple[float, float, float]:
        return precision_recall_f1(
            self.num_infer_chunks, self.num_label_chunks, self.num_correct_chunks
        )


class EditDistance(MetricBase):
    """The mean distance, and the share of sequences that have an error."""

    def reset(self) -> None:
        self.total_distance, self.seq_num, self.instance_error = 0.0, 0, 0

    def update(self, distances: ArrayLike, seq_num: ArrayLike) -> None:
        self.total_distance += _number(distances)
        self.seq_num += _number(seq_num)
        self.instance_error += int(np.count_nonzero(distances))

    def eval(self) -> tuple[float, ...]:
        return tuple(
            self._divided(n, self.seq_num) for n in (self.total_distance, self.instance_error)
        )


class Auc(MetricBase):
    """The area under the ROC curve. Column 1 of `preds` is the chance of a positive."""

    def __init__(
        self, name: str | None = None, curve: str = "ROC", num_thresholds: int = 4095
    ) -> None:
        refuse("Auc", curve=curve != "ROC")
        self._thresholds = num_thresholds
        super().__init__(name)

    def reset(self) -> None:
        self._counts = np.zeros((2, self._thresholds + 1))

    def update(self, preds: ArrayLike, labels: ArrayLike) -> None:
        places = (np.asarray(preds, np.float64)[:, 1] * self._thresholds).astype(int)
        np.add.at(self._counts, ((np.ravel(labels) == 0).astype(int), places), 1)

    def eval(self) -> float:
        return float(area_under_roc(*torch.from_numpy(self._counts)))


def _number(given: ArrayLike) -> Any:
    return np.asarray(given).sum().item()


__getattr__ = unsupported_names(__name__)
