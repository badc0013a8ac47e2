"""The routes of a mixture of experts.

Between two scores that are nearly equal, rounding chooses the expert, and no bound on a gradient could allow for that.
So the reference follows the routes that the engine took, and checks here that each could have been the best.
"""

from __future__ import annotations

import torch

from harness.bounds.prediction import Prediction
from harness.reference.gradients import Gradients
from harness.results import Comparison
from harness.state.names import ROUTES


def check_routes(gradients: Gradients) -> Comparison:
    """A difference's index is the DP rank, the micro-batch and the token."""
    comparison = Comparison()
    for layer, routes in gradients.routes.items():
        scores, counts = gradients.exact.scores[layer], routes.sum(-1)
        due = torch.full_like(counts, gradients.models.top_k[layer])
        comparison.add(Prediction(due).compare((layer, "experts_per_token"), counts))
        best_left, worst_taken = scores.masked_fill(routes, -torch.inf), scores.masked_fill(~routes, torch.inf)
        shortfall = (best_left.amax(-1) - worst_taken.amin(-1)).clamp(min=0)
        own = Prediction(torch.zeros_like(shortfall), 2 * gradients.score_bound(layer)).compare(
            (layer, ROUTES), shortfall
        )
        for found in own.differences:
            found.diagnosis = "a token went to an expert whose score is this far below that of one which it passed over"
        comparison.add(own)
    return comparison


def idle_experts(gradients: Gradients) -> set[tuple[str, int]]:
    return {
        (layer, expert)
        for layer, routes in gradients.routes.items()
        for expert, is_used in enumerate(routes.flatten(0, -2).any(0).tolist())
        if not is_used
    }
