"""A small GPT, and its corpus: the top-level modules of Python's standard library."""

import tokenize
from collections import Counter
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

BATCH = 12  # the global batch
_VOCABULARY, _LENGTH, _CHANNELS, _HEADS, _LAYERS = 4096, 64, 192, 4, 4


def corpus() -> torch.Tensor:
    """Tokenizes the text. Each row has a sample's tokens and the token that follows them."""
    tokens: list[str] = []
    for module in sorted(Path(tokenize.__file__).parent.glob("*.py")):
        with tokenize.open(module) as source:
            tokens += (token.string for token in tokenize.generate_tokens(source.readline))
    ids = {token: at for at, (token, _) in enumerate(Counter(tokens).most_common())}
    text = torch.tensor([ids[token] for token in tokens]).clamp(max=_VOCABULARY - 1)
    whole_batches = len(text) - len(text) % (BATCH * (_LENGTH + 1))
    return text[:whole_batches].view(-1, _LENGTH + 1)


class _Block(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.attention_in = nn.Sequential(
            nn.LayerNorm(_CHANNELS), nn.Linear(_CHANNELS, 3 * _CHANNELS)
        )
        self.attention_out = nn.Linear(_CHANNELS, _CHANNELS)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(_CHANNELS),
            nn.Linear(_CHANNELS, 4 * _CHANNELS),
            nn.GELU(),
            nn.Linear(4 * _CHANNELS, _CHANNELS),
        )

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        heads = self.attention_in(hidden).unflatten(2, (3, _HEADS, -1)).permute(2, 0, 3, 1, 4)
        query, key, value = heads.unbind()
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = hidden + self.attention_out(attended.transpose(1, 2).flatten(2))
        return hidden + self.feed_forward(hidden)


class LanguageModel(nn.Module):  # type: ignore[misc]
    """Returns the loss of predicting each next token."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(_VOCABULARY, _CHANNELS)
        self.positions = nn.Parameter(0.02 * torch.randn(_LENGTH, _CHANNELS))
        blocks = [_Block() for _ in range(_LAYERS)]
        self.layers = nn.Sequential(
            *blocks, nn.LayerNorm(_CHANNELS), nn.Linear(_CHANNELS, _VOCABULARY)
        )

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        logits = self.layers(self.tokens(rows[:, :_LENGTH]) + self.positions)
        return functional.cross_entropy(logits.reshape(-1, _VOCABULARY), rows[:, 1:].reshape(-1))


def build() -> tuple[nn.Module, torch.optim.Optimizer]:
    """Returns the compiled model and its optimizer. A rank's share of the batch may change."""
    torch.manual_seed(1)
    model = torch.compile(LanguageModel(), dynamic=True)
    return model, torch.optim.AdamW(model.parameters(), lr=5e-4)


def share(rows: torch.Tensor, step: int, rank: int, ranks: int) -> torch.Tensor:
    """Returns a rank's part of the batch that follows `step` finished steps."""
    batches = rows.view(-1, BATCH, _LENGTH + 1)
    return batches[step % len(batches)].tensor_split(ranks)[rank].clone()
