# pyright: reportMissingImports=false
"""Only the request's own stop ids end it.

SGLang adds the checkpoint's end-of-sequence ids, and its `ignore_eos` ignores all stop ids.
"""

from collections.abc import Callable

from sglang.srt.managers.req import FINISH_MATCHED_TOKEN, Req

from .hooks import around


def install() -> None:
    around(Req, "_check_token_based_finish")(_check_finish)


def _check_finish(_: Callable[..., bool], self: Req, new_accepted_tokens: list[int]) -> bool:
    stop_ids = self.sampling_params.stop_token_ids or ()
    for index, token_id in enumerate(new_accepted_tokens):
        if token_id in stop_ids:
            self.finished_reason = FINISH_MATCHED_TOKEN(matched=token_id)
            self.finished_len = len(self.output_ids) - len(new_accepted_tokens) + index + 1
            return True
    return False
