"""Uses exports as somebody without nightloop would. python outside.py EXPORT...

Beside each export, EXPORT.pt holds what nightloop itself gives.
"""

import re
import sys
from pathlib import Path

sys.modules["nightloop"] = None

import torch  # noqa: E402
import torch.nn.functional as F  # noqa: E402
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline  # noqa: E402


def same(one, other):
    torch.testing.assert_close(one, other, atol=2e-4, rtol=1e-4)


def load(folder):
    model, loading = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, output_loading_info=True)
    assert not any(loading.values()), loading
    return model, AutoTokenizer.from_pretrained(folder, trust_remote_code=True)


def check_logits(model, ours):
    ids = ours["ids"]
    output = model(ids, labels=ids)
    same(output.logits, ours["logits"])
    same(output.loss, F.cross_entropy(ours["logits"][:, :-1].mT, ids[:, 1:]))
    assert sum(weight.numel() for weight in model.parameters()) == ours["parameters"]

    left = [F.pad(rows, (3, 0))[:, :-2] for rows in (ids, torch.ones_like(ids))]
    right = [F.pad(rows[:, :-2], (0, 3)) for rows in (ids, torch.ones_like(ids))]
    padded, mask = (torch.stack([one[0], other[1]]) for one, other in zip(left, right, strict=True))
    output = model(padded, attention_mask=mask, position_ids=mask.cumsum(1) - 1, labels=padded)
    same(output.logits[mask.bool()], ours["logits"][:, :-2].flatten(0, 1))
    same(output.loss, F.cross_entropy(ours["logits"][:, :-3].mT, ids[:, 1:-2]))


def check_generation(model, tokenizer, ours):
    assert tokenizer.eos_token_id == tokenizer.pad_token_id == ours["end"]
    prompts = tokenizer(ours["prompts"], padding=True, return_tensors="pt")
    rows = model.generate(**prompts, do_sample=False, max_new_tokens=ours["new_tokens"])
    for row, mask, greedy in zip(rows, prompts["attention_mask"], ours["greedy"], strict=True):
        assert row[len(mask) - mask.sum() :][: len(greedy)].tolist() == greedy


def check_penalties(model, ours):
    """It is made to write a loop, so that the cost of a copy counts too."""
    forced = [*ours["loop"], ours["end"]]
    output = model.generate(
        torch.tensor([[ours["end"]]]),
        prefix_allowed_tokens_fn=lambda row, ids: [forced[len(ids) - 1]],
        max_new_tokens=len(forced),
        return_dict_in_generate=True,
        output_logits=True,
    )
    logits = output.logits[-1][0]
    shares = ours["shares_after_loop"] * logits.isfinite()
    same(logits.softmax(0), shares / shares.sum())


def check_other_ways_to_generate(folder, model, tokenizer, ours):
    prompt = ours["prompts"][0]
    generator = pipeline("text-generation", model=str(folder), trust_remote_code=True)
    [result] = generator(prompt, do_sample=False, max_new_tokens=ours["new_tokens"])
    assert result["generated_text"] == tokenizer.decode(ours["greedy"][0], skip_special_tokens=True)

    inputs = tokenizer(prompt, return_tensors="pt")
    assert model.generate(**inputs, max_new_tokens=3, num_return_sequences=2).shape[0] == 2
    options = {"do_sample": False, "return_dict_in_generate": True, "output_logits": True, "repetition_penalty": 1.0}
    beams = model.generate(**inputs, num_beams=2, min_new_tokens=4, max_new_tokens=4, **options)
    *_, last_beam = beams.beam_indices[0]
    last = beams.logits[-1][last_beam]
    same(last[last.isfinite()], model(beams.sequences[:, :-1]).logits[0, -1][last.isfinite()])


def check_chat(model, tokenizer, ours):
    inputs = tokenizer.apply_chat_template(ours["messages"], add_generation_prompt=True, return_tensors="pt")
    assert model.generate(**inputs, do_sample=False, max_new_tokens=ours["new_tokens"])[0].tolist() == ours["reply"]


def check_the_cards_code(folder, ours):
    with_transformers, without = re.findall(r"```python\n(.*?)```", (folder / "README.md").read_text("utf-8"), re.S)
    exec(with_transformers.replace('"."', repr(str(folder))).replace("=100", "=2"), {})
    sys.path.insert(0, str(folder))
    sys.modules.pop("model", None)
    names = {}
    exec(without.replace('"model.safetensors"', repr(str(folder / "model.safetensors"))), names)
    same(names["network"](ours["ids"]), ours["logits"])


@torch.no_grad()
def check(folder):
    ours = torch.load(folder.with_suffix(".pt"))
    model, tokenizer = load(folder)
    check_logits(model, ours)
    check_generation(model, tokenizer, ours)
    check_penalties(model, ours)
    assert bool(tokenizer.chat_template) == ("reply" in ours)
    if tokenizer.chat_template:
        check_chat(model, tokenizer, ours)
        check_other_ways_to_generate(folder, model, tokenizer, ours)
    check_the_cards_code(folder, ours)

    again = folder.with_suffix(".again")
    model.save_pretrained(again)
    tokenizer.save_pretrained(again)
    folder.rename(folder.with_suffix(".gone"))
    model, tokenizer = load(again)
    same(model(ours["ids"]).logits, ours["logits"])
    assert tokenizer(ours["prompts"][0]).input_ids == ours["greedy"][0][: len(tokenizer(ours["prompts"][0]).input_ids)]


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name in sys.argv[1:]:
        print("checking", name, flush=True)
        check(Path(name))
