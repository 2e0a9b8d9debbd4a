"""What the property tests of both frameworks share."""

import os
import random
import warnings

from polytrain import PolytrainError
from tests.support.models import assert_close


def assert_equal_or_refused(draw_plan, by_trainer, by_reference, reasons, examples, tolerance):
    """Each plan ends as its reference does, or is refused for one of `reasons`, as under a tenth of them are.

    POLYTRAIN_EXAMPLES asks for a longer search.
    """
    examples, refused = int(os.environ.get("POLYTRAIN_EXAMPLES", examples)), 0
    for seed in range(examples):
        plan = draw_plan(random.Random(seed))
        try:
            with warnings.catch_warnings(action="ignore"):
                assert_close(by_trainer(plan), by_reference(plan), tolerance)
        except Exception as error:
            error.add_note(f"Seed {seed}: {plan}")
            if not isinstance(error, PolytrainError) or not any(reason in str(error) for reason in reasons):
                raise
            refused += 1
    assert refused < examples / 10
