"""BERT, and RoBERTa and XLM-R, which differ from it in their positions and their classifier."""

import numpy as np

from ...weights.module import Module
from ...weights.tensor import Array
from ..ops import Graph, Tokens, Value, activate, linear, look_up, tanh
from .encoder import Encoder


class Bert(Encoder, frozen=True, kw_only=True):
    hidden_act: str = "gelu"

    def forward(self, graph: Graph, w: Module) -> Value:
        tables = w["embeddings"]
        x = look_up(graph, tables["word_embeddings"].tensor(), lambda tokens: tokens.ids)
        if "token_type_embeddings" in tables:
            x += look_up(graph, tables["token_type_embeddings"].tensor(), Tokens.segment_ids)
        x += look_up(graph, tables["position_embeddings"].tensor(), self.positions)
        x = self.norm(x, tables["LayerNorm"])
        for index in range(self.num_hidden_layers):
            layer = w[f"encoder.layer.{index}"]
            mixed = self.attend(*self.project(x, layer["attention.self"]))
            x = self.add_and_norm(x, mixed, layer["attention.output"])
            inner = activate(linear(x, layer["intermediate.dense"].linear()), self.hidden_act)
            x = self.add_and_norm(x, inner, layer["output"])
        return x

    def add_and_norm(self, x: Value, update: Value, w: Module) -> Value:
        return self.norm(x + linear(update, w["dense"].linear()), w["LayerNorm"])

    def positions(self, tokens: Tokens) -> Array:
        return tokens.positions

    def classify(self, x: Value, checkpoint: Module, *, per_token: bool) -> Value:
        is_roberta = "classifier.dense" in checkpoint
        pooler = checkpoint["classifier"] if is_roberta else self.body(checkpoint)["pooler"]
        if "dense" in pooler and not per_token:
            x = tanh(linear(x, pooler["dense"].linear()))
        return linear(x, checkpoint["classifier.out_proj", "classifier"].linear())


class Roberta(Bert, frozen=True, kw_only=True):
    pad_token_id: int

    def positions(self, tokens: Tokens) -> Array:
        """They count on from the padding id, and a padding token in the text is not counted."""
        texts = (np.not_equal(span.token_ids, self.pad_token_id) for span in tokens.spans)
        return np.concatenate([counts.cumsum() * counts for counts in texts]) + self.pad_token_id
