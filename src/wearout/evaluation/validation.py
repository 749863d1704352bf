"""Measuring rankers on the validation rows, for `auto` and for tuning."""

from functools import cached_property

from wearout.errors import InputError
from wearout.evaluation.evaluators import Evaluator, evaluator_for
from wearout.evaluation.protocol import Protocol
from wearout.metrics.users import UserSums
from wearout.rankers.base import Ranker, Training
from wearout.training.model_selector import ValidationScore


class ValidationRows:
    """The `Validator` that a `ModelSelector` uses: it evaluates the validation rows as test rows are."""

    def __init__(self, training: Training, protocol: Protocol):
        self._training, self._protocol = training, protocol

    @property
    def cache_key(self) -> tuple[object, ...]:
        # The protocol's other fields either choose the rows, or affect only the reported metrics.
        return self._protocol.negatives, self._protocol.sampler, self._protocol.catalogue

    def headline_metric(self, ranker: Ranker) -> UserSums:
        return self._evaluator.headline_metric(ranker)

    def selection_metric(self, ranker: Ranker) -> ValidationScore:
        return self._evaluator.selection_metric(ranker)

    def metric_to_tune(self) -> str:
        """The name of the headline metric. Raises `InputError` if the validation rows cannot give it."""
        clicked = self._evaluator.clicked
        if not clicked.any() or (self._training.log.has_non_clicks and clicked.all()):
            raise InputError(
                f"There is nothing to tune on: {clicked.sum():,} of the {len(clicked):,} validation "
                "rows were clicked. Use more of the log, or give validation a larger share with --fractions."
            )
        return self._evaluator.headline

    @cached_property
    def _evaluator(self) -> Evaluator:
        training = self._training
        return evaluator_for(training.history, training.validation, self._protocol, training)
