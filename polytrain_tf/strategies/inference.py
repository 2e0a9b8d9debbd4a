"""The passes of a strategy that train nothing: evaluation, prediction and trials."""

from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from polytrain.data.loading.batch import Shard
from polytrain.errors import PolytrainError
from polytrain.nn import statistics, twins
from polytrain.nn.graph import Capturer
from polytrain.step.strategies.capabilities import FullStrategy
from polytrain.step.values import Moments, Scored
from polytrain.utils import tree
from polytrain.utils.tree import Tree
from polytrain_keras import NO_PRECISE_NORM, is_a, mask_of
from polytrain_tf.step import whole_batch
from polytrain_tf.step.forward import Forward
from polytrain_tf.step.local_replicas import LocalReplicas
from polytrain_tf.translation.model import TranslatedModel


class Inference(FullStrategy):
    _replicas: LocalReplicas
    _translated: TranslatedModel | None = None
    _capturer: Capturer | None = None
    """Of a loss or metrics that are written for torch, which evaluation runs in torch."""

    def _use(self, forward: Forward) -> None:
        self._forward = forward
        self._evaluate, self._observe = map(self._replicas.traced, (self._trace_evaluate, self._trace_observe))

    def _flush(self) -> None:
        """Run the steps that are queued, before anything is read or changed."""
        raise NotImplementedError

    def _enter_mode(self, training: bool, phase: str | None) -> None:
        """Before a translated model runs."""
        raise NotImplementedError

    def _updated_host(self) -> FullStrategy | None:
        """For a translated model, the strategy of its own backend, with the latest weights."""
        self._flush()
        if self._translated is None:
            return None
        self._translated.follow(always=False)
        self._translated.update_source()
        return self._translated.host

    def eval_step(self, shards: Sequence[Shard], phase: str | None) -> list[Scored]:
        if self._capturer is None:
            return self._evaluated([shard[:2] for shard in shards], phase, scoring=True)
        outputs = self.predict_step([shard.inputs for shard in shards], phase)
        return list(map(self.score, outputs, [shard.targets for shard in shards]))

    def predict_step(self, inputs: Sequence[Tree], phase: str | None) -> list[Tree]:
        return self._evaluated([(batch, None) for batch in inputs], phase, scoring=False)

    def score(self, outputs: Tree, targets: Tree) -> Scored:
        if self._capturer is not None:
            return self._capturer.call(self.program.score, (outputs, targets))
        # Eagerly, as each input may have a shape of its own.
        with self._replicas.on_only_device():
            return to_host(self.program.score(*tree.map_leaves(tf.constant, (outputs, targets))))

    def _evaluated(self, pairs: list[Tree], phase: str | None, scoring: bool) -> list[Tree]:
        self._flush()
        if self._translated is not None:
            self._translated.follow(always=False)
            self._enter_mode(False, phase)
        # Checkpoints list the traced shapes under this key.
        parts = self.program.whole_batch.evaluation_parts
        return to_host(self._evaluate((phase, scoring, parts) if parts > 1 else (phase, scoring), pairs))

    def _trace_evaluate(self, static: Tree, pairs: Sequence[Tree]) -> list[Tree]:
        phase, scoring, *parts = static
        self.built.set_mode(False, phase)
        passes: list[Callable[[], None]] = []

        def forward(inputs: Tree) -> Tree:
            with self._forward.evaluating():
                outputs = self._forward.run(inputs)
            if len(pairs) > 1:
                passes.append(whole_batch.noted_pass(self.program, self.built))
            return outputs, list(map(mask_of, tree.leaves(outputs)))

        with self._forward.intercepting(bool(parts)):
            outputs = [_with_masks(*given) for given in self._replicas.map(forward, [x for x, _ in pairs])]

        def score(replica: int) -> Scored:
            if len(passes) == len(pairs):
                passes[replica]()
            return self.program.score(outputs[replica], pairs[replica][1])

        return list(map(score, range(len(pairs)))) if scoring else outputs

    def probe(self, inputs: Tree, phase: str | None) -> Tree:
        if host := self._updated_host():
            return host.probe(inputs, phase)
        self.built.set_mode(False, phase)
        with (
            twins.blaming_layers(self.built, inputs),
            tf.device(self._replicas.devices[0]),
            self.program.preserving_buffers(self.built.root),
            self._forward.intercepting(self.program.whole_batch.evaluation_parts > 1),
            self._forward.evaluating(),
        ):
            return to_host(self._forward.run(tree.map_leaves(tf.constant, inputs)))

    def rehearse(self, shard: Shard, phase: str | None) -> Tree:
        if host := self._updated_host():
            return host.rehearse(shard, phase)
        return self._forward.rehearse([shard], None, phase)

    def batch_moments(self, inputs: Tree, phase: str | None) -> list[tuple[str, Moments]]:
        if host := self._updated_host():
            return host.batch_moments(inputs, phase)
        if is_a(self.built.root, "Layer"):
            raise PolytrainError(NO_PRECISE_NORM)
        return to_host(self._observe(phase, inputs))

    def _trace_observe(self, phase: str | None, inputs: Tree) -> list[tuple[str, Moments]]:
        names = {id(layer): name for name, layer in self.built.batch_norms().items()}
        seen: list[tuple[str, Moments]] = []

        def observe(layer: tf.Module, x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            mean, variance = statistics.moments(x)
            seen.append((names[id(layer)], Moments(statistics.values_per_channel(x), mean, variance)))
            return mean, variance

        self.built.set_mode(False, phase)
        self._forward.current_pass.observe = observe
        try:
            with tf.device(self._replicas.devices[0]):
                self._forward.run(inputs)
        finally:
            self._forward.current_pass.observe = None
        return seen


def _with_masks(outputs: Tree, masks: Sequence[tf.Tensor | None]) -> Tree:
    """A tensor that leaves a TPU's computation is a new one, without its mask."""
    for leaf, mask in zip(tree.leaves(outputs), masks, strict=True):
        if mask is not None:
            leaf._keras_mask = mask
    return outputs


def to_host(results: Tree) -> Tree:
    return tree.map_leaves(lambda leaf: np.asarray(leaf.numpy()) if tf.is_tensor(leaf) else leaf, results)
