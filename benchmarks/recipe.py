"""`llama` with the default recipe, against transformers' Llama with plain AdamW and four times as long.

The peer gets all else that we do: the data, the schedule, clipping, the precision, and logits only where they are
scored. 11 minutes on two cores.
"""

import argparse
from functools import partial
from statistics import fmean

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.common import Result, anchor_trial, cells, q_task, run_interleaved
from nightloop.orchestrator.task import ReadyLm
from nightloop.runs.recipe import Recipe
from nightloop.training.hardware import Hardware
from nightloop.training.job import TrialBudget
from nightloop.training.learner import LocalLearner
from nightloop.training.scoring import score_batches
from nightloop.training.trainer import train

PEER_RATES = (2e-3, 1e-3, 5e-4)


class Peer(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        size = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 4, "num_attention_heads": 4}
        config = LlamaConfig(vocab_size=1024, rms_norm_eps=1e-5, tie_word_embeddings=True, use_cache=False, **size)
        self.llama = LlamaForCausalLM(config)

    def forward(self, ids: torch.Tensor, last: int) -> torch.Tensor:
        return self.llama(ids, logits_to_keep=last).logits


def peer_trial(task: ReadyLm, rate: float, seconds: float, seed: int) -> Result:
    torch.manual_seed(seed)
    model, hardware, stream = Peer(), Hardware.take(threads=1), task.corpus.tokens("train")
    learner = LocalLearner(model, [torch.optim.AdamW(model.parameters(), rate, fused=True)], hardware, 1024)
    *_, last = train(learner, stream, task.protocol, Recipe(batch=1), TrialBudget(seconds), seed)
    *_, scored = score_batches(learner.logits, task.corpus, task.protocol)
    return scored.total, last.tokens / last.seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    ours, theirs = options.seconds, 4 * options.seconds
    with q_task() as task:
        trials = {f"`llama`, default recipe, {ours:g} s": partial(anchor_trial, task, "llama", ours)}
        for rate in PEER_RATES:
            trials[f"transformers, AdamW at {rate:g}, {theirs:g} s"] = partial(peer_trial, task, rate, theirs)
        results = run_interleaved(list(trials.values()), options.seeds)
    means = [fmean(score for score, _ in own) for own in results]
    print("| Model and recipe | Bits per byte | Tokens/s | Ours / theirs |\n|---|--:|--:|--:|")
    for name, own, mean in zip(trials, results, means, strict=True):
        print(f"| {name} | {cells(own)} | {means[0] / mean:.2f} |")


if __name__ == "__main__":
    main()
