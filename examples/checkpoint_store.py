"""A checkpoint store of your own, in one SQLite file: `python examples/checkpoint_store.py [EPOCHS]`.

Stop it with Ctrl-C, or give it more epochs, and it goes on where it was.
"""

import sqlite3
import sys
from contextlib import closing

from sklearn.datasets import load_digits

from polytrain import Trainer, losses, nn, optim
from polytrain.protocols import Snapshot


class SQLiteStore:
    def __init__(self, path):
        self.path = path
        self.execute(
            "CREATE TABLE IF NOT EXISTS checkpoints (step INTEGER UNIQUE, old_step INTEGER, content BLOB)"
        )

    def execute(self, statement, *values):
        # Checkpoints are saved on another thread, so each call has a connection and a transaction of its own.
        with closing(sqlite3.connect(self.path)) as connection, connection:
            return [row[0] for row in connection.execute(statement, values)]

    def steps(self):
        return self.execute("SELECT step FROM checkpoints WHERE step IS NOT NULL ORDER BY step")

    def save(self, snapshot):
        self.execute("REPLACE INTO checkpoints VALUES (?, NULL, ?)", snapshot.step, snapshot.to_bytes())
        return f"{self.path}, step {snapshot.step}"

    def load(self, step):
        return Snapshot.from_bytes(*self.execute("SELECT content FROM checkpoints WHERE step = ?", step))

    def delete(self, step):
        self.execute("DELETE FROM checkpoints WHERE step = ?", step)

    def set_aside(self, step):
        self.execute("UPDATE checkpoints SET old_step = step, step = NULL WHERE step = ?", step)
        return f"{self.path}, old_step {step}"


def train(path, epochs, backend=None):
    model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 10))
    options = {"loss": losses.CrossEntropy(), "optimizer": optim.Adam(1e-3), "backend": backend}
    trainer = Trainer(model, checkpoint=SQLiteStore(path), **options)
    trainer.fit(load_digits(return_X_y=True), epochs=epochs, resume=True)
    return trainer


if __name__ == "__main__":
    train("digits.db", epochs=int(sys.argv[1]) if sys.argv[1:] else 5)
