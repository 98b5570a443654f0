"""The peer for time to a score: transformers' NanoChat, trained by torch's Muon at every position of our windows."""

import time
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from transformers import NanoChatConfig, NanoChatForCausalLM

from nightloop.training.data.corpus import Corpus, WindowShape, windows_at
from nightloop.training.device import Hardware
from nightloop.training.scoring import score_batches

WIDTH = 128
HEAD_WIDTH = 64
EMBEDDING_RATE = 0.02
HEAD_RATE = 0.004
WARMUP = 0.02
COOLDOWN = 0.6


@dataclass(frozen=True, kw_only=True)
class Peer:
    """One way to size and train NanoChat."""

    depth: int
    rate: float
    batch: int

    def score(self, corpus: Corpus, window_shape: WindowShape, seconds: float, hardware: Hardware) -> float:
        """Train for so much CPU time, and return the validation bits per byte."""
        torch.manual_seed(0)
        model = self._model(corpus.vocab_size)
        self._train(model, corpus, window_shape, seconds, hardware)

        def predict(ids: torch.Tensor, count: int) -> torch.Tensor:
            return model(ids, use_cache=False, logits_to_keep=count).logits

        with torch.no_grad():
            *_, scored = score_batches(predict, corpus, window_shape)
        return scored.total

    def _model(self, vocab_size: int) -> NanoChatForCausalLM:
        config = NanoChatConfig(
            vocab_size=vocab_size,
            hidden_size=WIDTH,
            intermediate_size=4 * WIDTH,
            num_hidden_layers=self.depth,
            num_attention_heads=WIDTH // HEAD_WIDTH,
        )
        return NanoChatForCausalLM(config)

    def _optimizers(self, model: NanoChatForCausalLM) -> list[torch.optim.Optimizer]:
        tables = [
            {"params": model.model.embed_tokens.parameters(), "lr": EMBEDDING_RATE},
            {"params": model.lm_head.parameters(), "lr": HEAD_RATE},
        ]
        return [
            torch.optim.Muon(model.model.layers.parameters(), lr=self.rate, weight_decay=0),
            torch.optim.AdamW(tables, betas=(0.8, 0.95), weight_decay=0, fused=True),
        ]

    def _train(
        self,
        model: NanoChatForCausalLM,
        corpus: Corpus,
        window_shape: WindowShape,
        seconds: float,
        hardware: Hardware,
    ) -> None:
        rng = np.random.default_rng(0)
        stream = corpus.tokens("train")
        optimizers = self._optimizers(model)
        peaks = [(group, group["lr"]) for optimizer in optimizers for group in optimizer.param_groups]
        began = time.process_time()
        while (progress := (time.process_time() - began) / seconds) < 1:
            for group, peak in peaks:
                group["lr"] = peak * min(progress / WARMUP, 1, (1 - progress) / COOLDOWN)
            starts = rng.integers(len(stream) - window_shape.window + 1, size=self.batch)
            windows = torch.from_numpy(windows_at(stream, starts, window_shape.window))
            with hardware.autocast():
                logits = model(windows[:, :-1], use_cache=False).logits
            F.cross_entropy(logits.flatten(0, 1).float(), windows[:, 1:].flatten()).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
