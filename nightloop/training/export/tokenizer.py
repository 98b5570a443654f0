"""A codec as transformers wants a tokenizer: its marks are special tokens, and a template lays out a chat."""

import json
from typing import Any

from tokenizers import Tokenizer, processors

from nightloop.training.data.chat import ROLES
from nightloop.training.data.tokenizer import Codec

_USUAL_SPELLINGS = {"end": "<|endoftext|>", "user": "<|user|>", "assistant": "<|assistant|>"}
_CHAT_TEMPLATE = """\
{{- bos_token -}}
{%%- for message in messages -%%}
    {%%- if message['role'] in %(assistant_roles)s -%%}
        {{- '%(assistant)s' -}}
    {%%- elif message['role'] in %(user_roles)s -%%}
        {{- '%(user)s' -}}
    {%%- else -%%}
        {{- raise_exception('A role must be system, user or assistant.') -}}
    {%%- endif -%%}
    {{- message['content'] + eos_token -}}
{%%- endfor -%%}
{%%- if add_generation_prompt -%%}
    {{- '%(assistant)s' -}}
{%%- endif -%%}
"""


def mark_spellings(codec: Codec) -> dict[str, str]:
    """How each mark is written. A borrowed tokenizer may have the usual spelling for another token."""
    spellings = {}
    for name, index in codec.marks.items():
        spelling = _USUAL_SPELLINGS[name]
        while codec.tokenizer.token_to_id(spelling) not in (None, index):
            spelling = spelling.replace("|>", "_|>")
        spellings[name] = spelling
    return spellings


def standalone_tokenizer(codec: Codec) -> Tokenizer:
    """The codec's tokenizer, with a token for each of the model's ids. It begins a text with the end mark."""
    spellings = mark_spellings(codec)
    vocabulary = codec.tokenizer.get_vocab() | {spellings[name]: index for name, index in codec.marks.items()}
    # Without gaps, or the library would give an added token another id.
    spare_ids = set(range(codec.vocab_size)) - set(vocabulary.values())
    vocabulary |= {f"<|spare_{index}|>": index for index in spare_ids}

    parts = json.loads(codec.tokenizer.to_str())
    parts["model"]["vocab"] = vocabulary
    tokenizer = Tokenizer.from_str(json.dumps(parts))
    tokenizer.add_special_tokens(list(spellings.values()))
    end = spellings["end"]
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{end} $A", pair=f"{end} $A {end} $B", special_tokens=[(end, codec.marks["end"])]
    )
    return tokenizer


def tokenizer_config(codec: Codec, context: int) -> dict[str, Any]:
    """The contents of tokenizer_config.json."""
    spellings = mark_spellings(codec)
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": spellings["end"],
        "eos_token": spellings["end"],
        "pad_token": spellings["end"],
        "padding_side": "left",
        "model_max_length": context,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }
    if "user" in spellings:
        roles = {f"{speaker}_roles": [role for role in ROLES if ROLES[role] == speaker] for speaker in ROLES.values()}
        config["chat_template"] = _CHAT_TEMPLATE % (spellings | roles)
    return config
