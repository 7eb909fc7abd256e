# pyright: reportMissingImports=false
"""Token ids go straight back to the adapter, since the core detokenizes.

SGLang's `skip_tokenizer_init` does that too, but it also turns off grammars. So the flag is set
only while the scheduler wires up its outputs.
"""

from collections.abc import Callable
from typing import Any

from sglang.srt.managers.scheduler import Scheduler

from .hooks import around


def install() -> None:
    around(Scheduler, "init_ipc_channels")(_without_a_tokenizer)
    around(Scheduler, "init_output_streamer")(_without_a_tokenizer)


def _without_a_tokenizer(init: Callable[..., None], self: Scheduler, *args: Any) -> None:
    self.skip_tokenizer_init = True
    init(self, *args)
    self.skip_tokenizer_init = False
