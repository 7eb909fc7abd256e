"""Nemotron-H: each layer is one of Mamba-2, attention without RoPE, an MLP and a mixture."""

import math

from msgspec import field

from ...weights.module import Module
from ..ops import Rope, Value, linear
from .feed_forward import mix, mlp, read_experts
from .glm4_moe import Glm4Moe
from .mamba2 import mamba2


class NemotronH(Glm4Moe, frozen=True, kw_only=True):
    hidden_act: str = field(default="relu2", name="mlp_hidden_act")
    rms_norm_eps: float = field(default=1e-5, name="layer_norm_epsilon")
    mamba_hidden_act: str = "silu"
    n_groups: int
    ssm_state_size: int
    time_step_limit: tuple[float, float] = (0, math.inf)

    def forward(self, x: Value, w: Module) -> Value:
        for index, layer in self.layers(w):
            x += self.mixer(self.norm(x, layer["norm"]), layer["mixer"], index)
        return self.norm(x, w["norm_f"])

    def mixer(self, x: Value, w: Module, index: int) -> Value:
        if "q_proj" in w:
            return self.attention(x, w, index)
        if "fc1_latent_proj" in w:
            narrow, widen = w.linears("fc1_latent_proj", "fc2_latent_proj")
            routing = self.route(x, w["gate"])
            routed = mix(linear(x, narrow), routing, read_experts(w), self.hidden_act)
            return linear(routed, widen) + mlp(x, w["shared_experts"], self.hidden_act)
        if "conv1d" not in w:
            return self.feed_forward(x, w)
        return mamba2(
            x,
            w,
            num_groups=self.n_groups,
            state_size=self.ssm_state_size,
            step_limits=self.time_step_limit,
            activation=self.mamba_hidden_act,
            eps=self.rms_norm_eps,
        )

    def rope(self, index: int) -> Rope | None:
        return None

    def window(self, index: int) -> int:
        """Its config has a `sliding_window`, which its attention never reads."""
        return 0
