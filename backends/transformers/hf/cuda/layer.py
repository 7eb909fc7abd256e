"""The fused decoder layer on a GPU, with a Triton kernel for each of its parts."""

from torch import Tensor, nn

from ..paged.fused_layer import Angles, FusedLayer
from .layer_kernels import gate, project_token, rotate_heads


class TritonLayer(FusedLayer):
    """The products of several tokens stay with torch, whose library uses the matrix units."""

    def _project(self, x: Tensor) -> Tensor:
        if x.shape[1] > 1:
            return super()._project(x)
        return project_token(x, self.qkv, norm=self.attention_norm)

    def _rotate(self, heads: Tensor, angles: Angles | None) -> Tensor:
        rotate_heads(heads, self._num_heads, (self.q_norm, self.k_norm), angles)
        return heads[:, :, : sum(self._num_heads)].transpose(1, 2)

    def _gate(self, x: Tensor) -> Tensor:
        if x.shape[1] > 1:
            return gate(self.gate_up(self.mlp_norm(x)))
        return project_token(x, self.gate_up, norm=self.mlp_norm, is_gated=True)

    def _add(self, residual: Tensor, linear: nn.Linear, x: Tensor) -> Tensor:
        if x.shape[1] > 1:
            return super()._add(residual, linear, x)
        return project_token(x, linear, residual=residual, scale=self._residual_scale)
