"""Each token's preceding ids. The torch operations never wait for the device, so a CUDA graph can hold them."""

from modeling.attention import Capture
from modeling.attention.backends.reference import token_history
from modeling.attention.specs.token_history import TokenHistorySpec


class TokenHistory(token_history.TokenHistory):
    def capture(self, spec: TokenHistorySpec) -> Capture:
        return Capture.ALWAYS
