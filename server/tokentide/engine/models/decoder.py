"""The fused decoder: an embedding, a stack of layers and a head."""

from dataclasses import dataclass

from torch import Tensor

from tokentide.engine.kernels import Kernels, Linear, Norm, Operand, Step
from tokentide.engine.models.blocks import (
    Embedding,
    FeedForward,
    LayerEmbeddings,
    LayerInput,
    Mixer,
)
from tokentide.engine.scheduling.layout import CacheLayout


@dataclass(frozen=True)
class Layer:
    before_mixer: Norm
    mixer: Mixer
    before_feed_forward: Norm
    feed_forward: FeedForward
    branch_gain: float = 1.0
    """A factor on what each of the two adds."""


@dataclass(frozen=True, kw_only=True)
class SandwichLayer(Layer):
    """Gemma's, which also norms what each of the two adds."""

    after_mixer: Norm
    after_feed_forward: Norm
    layer_input: LayerInput | None = None
    gain: Tensor | None = None
    """A factor on the layer's whole result."""


@dataclass(kw_only=True)
class Decoder:
    kernels: Kernels
    embedding: Embedding
    layer_embeddings: LayerEmbeddings | None
    layers: list[Layer]
    final_norm: Norm
    head: Linear
    logit_gain: float
    logit_cap: float
    path: str
    layout: CacheLayout
    vocab_size: int
    max_seq_len: int
    short_len: int
    capturable: bool = True

    def forward(self, step: Step, token_ids: Tensor, output_rows: Tensor | None) -> Tensor:
        hidden = self.embedding.look_up(token_ids)
        vectors = (
            self.layer_embeddings.look_up(token_ids, hidden) if self.layer_embeddings else None
        )
        for index, layer in enumerate(self.layers):
            narrows = output_rows is not None and layer is self.layers[-1]
            if narrows:
                step.narrow_to_outputs()
            mixed = layer.mixer.mix(Operand(hidden, layer.before_mixer), step)
            if narrows:
                # The other rows were needed only for the cache, which is now written.
                hidden, mixed = hidden[output_rows], mixed[output_rows]
                vectors = None if vectors is None else vectors[output_rows]
                if not len(hidden):
                    break
            if isinstance(layer, SandwichLayer):
                own_vectors = None if vectors is None else vectors[:, index]
                self._finish_sandwich(layer, hidden, Operand(mixed), own_vectors)
            else:
                layer.mixer.output.add_to(hidden, Operand(mixed), layer.branch_gain)
                normed = Operand(hidden, layer.before_feed_forward)
                layer.feed_forward.add_to(hidden, normed, layer.branch_gain)
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.head.multiply(Operand(hidden, self.final_norm))
        if self.logit_cap:
            logits.div_(self.logit_cap).tanh_().mul_(self.logit_cap)
        return logits if self.logit_gain == 1 else logits.mul_(self.logit_gain)

    def _finish_sandwich(
        self, layer: SandwichLayer, hidden: Tensor, mixed: Operand, vectors: Tensor | None
    ) -> None:
        add_normed = self.kernels.add_normed
        add_normed(hidden, layer.mixer.output.multiply(mixed), layer.after_mixer)
        last = layer.feed_forward.compute(Operand(hidden, layer.before_feed_forward))
        norm = layer.after_feed_forward
        if layer.layer_input and vectors is not None:
            add_normed(hidden, last, norm)
            last, norm = layer.layer_input.compute(hidden, vectors), layer.layer_input.norm
        add_normed(hidden, last, norm, layer.gain)
