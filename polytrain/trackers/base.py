"""What a tracker is."""

from collections.abc import Mapping

import numpy as np

from polytrain.metrics.figures import Matrix
from polytrain.state import RunState


class Tracker:
    """The base class of trackers. Override any of its methods, which do nothing by default.

    Trackers run on the chief alone. One that raises is dropped with a warning, and the run goes on.

    Examples:
        >>> class Steps(trackers.Tracker):
        ...     def log_scalars(self, line):
        ...         print("logged step", line["step"])
        >>> trainer = Trainer(
        ...     nn.Linear(1, 1), loss=losses.MSE(), optimizer=optim.SGD(0.1), hooks=[Steps()], progress=False
        ... )
        >>> result = trainer.fit((np.ones((4, 1)), np.ones((4, 1))), steps=4, batch_size=1, log_every=2)
        logged step 2
        logged step 4
    """

    def start(self, state: RunState) -> None:
        """Is called when `fit` starts.

        Args:
            state: The run's state. Its `history` holds the lines of the log up to this step. After a resume,
                any later lines that the tracker was once given no longer count.
        """

    def log_scalars(self, line: Mapping[str, float]) -> None:
        """Is called with each line of the log.

        Args:
            line: Numbers by their keys, among them `step` and `epoch`.
        """

    def log_image(self, step: int, name: str, image: np.ndarray) -> None:
        """Is called with each picture.

        Args:
            step: The step that the picture belongs to.
            name: Its key, such as `val/predictions`.
            image: RGB values in uint8, of the shape (height, width, 3).
        """

    def log_matrix(self, step: int, name: str, matrix: Matrix) -> None:
        """Is called with each confusion matrix that a metric computes.

        Args:
            step: The step that was evaluated.
            name: The matrix's key, such as `val/confusion`.
            matrix: The counts and the names of the classes.
        """

    def log_checkpoint(self, step: int, location: str) -> None:
        """Is called after each checkpoint is written. It runs in the thread that saves, while training goes on.

        Args:
            step: The step that was saved.
            location: The checkpoint's path or address.
        """

    def close(self) -> None:
        """Is called when `fit` ends, after a failure too."""

    def after_close(self) -> None:
        """Is called once all trackers are closed. Those that wait here for their last uploads end side by side."""

    def proxy(self) -> "Tracker":
        """Returns the tracker that one `fit` calls in this one's place, such as a queue. By default it is this one."""
        return self
