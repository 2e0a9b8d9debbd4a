"""A strategy of your own, for sharpness-aware minimisation (Foret et al., 2021): `python examples/strategy.py`."""

import torch
from sklearn.datasets import load_digits

from polytrain import PolytrainError, Trainer
from polytrain.protocols import Shard, StepValues


class SharpnessAware:
    def setup(self, program):
        if program.clip_norm or program.precision.half_type:
            raise PolytrainError("SharpnessAware has neither clipping nor half precision. Leave them out.")
        self.program, self.model, self.optimizer = program, program.model.root, program.optimizer.optimizer

    def train_step(self, batch, rates, phase):
        shards = [Shard(torch.tensor(shard.inputs), torch.tensor(shard.targets)) for (shard,) in batch.shards]
        (terms, norm), start = self.backward(shards), self.weights()
        for parameter in self.model.parameters():
            parameter.data += 0.05 * parameter.grad / norm
        self.backward(shards)  # the update takes the gradient from a short way uphill
        self.set_weights(start)
        self.optimizer.step()
        return StepValues(terms, norm)

    def backward(self, shards):
        self.model.train().zero_grad()
        totals = self.program.total_weights(shards)
        shares = [self.program.loss_terms(self.model(shard.inputs), shard, totals) for shard in shards]
        terms = {term: sum(share[term] for share in shares) for term in shares[0]}
        sum(terms.values()).backward()
        return terms, torch.nn.utils.get_total_norm([parameter.grad for parameter in self.model.parameters()])

    @torch.no_grad()
    def eval_step(self, shards, phase):
        return [self.program.score(self.model.eval()(torch.tensor(x)), torch.tensor(y)) for x, y, _ in shards]

    def weights(self, names=None):
        return {name: self.model.state_dict()[name].numpy().copy() for name in names or self.model.state_dict()}

    def set_weights(self, arrays):
        self.model.load_state_dict({name: torch.tensor(array) for name, array in arrays.items()}, strict=False)

    def optimizer_state(self):
        states = {name: self.optimizer.state[parameter] for name, parameter in self.model.named_parameters()}
        return {
            f"{name}/{slot}": value.numpy().copy() for name in states for slot, value in states[name].items()
        }

    def set_optimizer_state(self, arrays):
        for name, slot in (key.split("/") for key in arrays):
            self.optimizer.state[self.model.get_parameter(name)][slot] = torch.tensor(arrays[f"{name}/{slot}"])

    def gather(self, value):
        return [value]


if __name__ == "__main__":
    model = torch.nn.Linear(64, 10)
    options = {"loss": torch.nn.CrossEntropyLoss(), "optimizer": torch.optim.Adam(model.parameters(), 0.01)}
    Trainer(model, strategy=SharpnessAware(), **options).fit(load_digits(return_X_y=True), epochs=5)
