import huggingface_hub
import pytest
import tokenizers

from adv_core import UserError
from adv_lm.hub.source import Pretrained
from adv_lm.tokenizers.byte_pairs import BytePairs
from adv_lm.tokenizers.chat_template import PLAIN, ChatTemplate
from tests.adv_lm.llama import reference

ENDS = {"bos_token": "<s>", "eos_token": "</s>"}
CHAT = [
    {"role": "system", "content": "Count."},
    {"role": "user", "content": "the tide {{ 7 * 7 }}"},
    {"role": "assistant", "content": " the tide\n"},
    {"role": "user", "content": "a façade"},
    {"role": "assistant", "content": "a façade"},
]
# Each has a habit of real templates: trimming, moving the system prompt, or rewriting old turns.
TRIMS = (
    "{% for m in messages %}<s>{{ m.role }}\n{% generation %}{{ m.content | trim }}</s>"
    "{%- endgeneration %}{{ '\\n' }}{% endfor %}"
)
MOVES = (
    "<s>{% for m in messages[1:] %}{% if m.role == 'user' %}[{% if loop.revindex <= 2 %}"
    "{{ messages[0].content }} {% endif %}{{ m.content }}]{% else %} {{ m.content | trim }} </s>"
    "{% endif %}{% endfor %}"
)
THINKS = (
    "{% for m in messages %}<s>{{ m.role }}:{% if loop.last and m.role == 'assistant' %}(none)\n\n"
    "{% endif %}{{ '\\n' + m.content }}</s>{% endfor %}"
)


@pytest.fixture(scope="module", params=["bytes", "pieces"])
def tokenizer(request):
    if request.param == "pieces":
        return BytePairs(reference.sentencepiece(), 1, 2)
    backend = tokenizers.Tokenizer.from_str(BytePairs.fit(["the tide a façade"], 270).definition)
    backend.add_special_tokens(["<s>", "</s>"])
    return BytePairs(backend, *map(backend.token_to_id, ["<s>", "</s>"]))


@pytest.mark.parametrize(
    ("source", "answers"),
    [
        (PLAIN, " the tide\n</s>a façade</s>"),
        (TRIMS, "the tide</s>a façade</s>"),
        (MOVES, " the tide </s> a façade </s>"),
        (THINKS, " the tide\n</s>a façade</s>"),
    ],
    ids=["plain", "trims", "moves", "thinks"],
)
def test_the_answers_are_the_assistants_words_and_one_end_each(source, answers, tokenizer):
    template = ChatTemplate(source, ENDS, tokenizer)
    ((ids, is_answer),) = template.encode([CHAT])
    assert "{{ 7 * 7 }}" in template.render(CHAT)
    assert ids.tolist() == tokenizer.encode_open([template.render(CHAT)])[0]
    found = b"".join(tokenizer.spellings[token] for token in ids[is_answer]).decode()
    assert found == answers


def test_a_prompt_is_the_start_of_its_chat_up_to_the_answer(tokenizer):
    template = ChatTemplate(PLAIN, ENDS, tokenizer)
    ((ids, is_answer),) = template.encode([CHAT[3:]])
    assert template.encode_prompts([CHAT[3:4]]) == [ids[~is_answer].tolist()]
    assert template.end_of_turn_id() == tokenizer.end_id


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ raise_exception('No system role.') }}", r"refuses the chat 'Count.': No system role"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{% for %}", "cannot be read"),
        ("{{ messages[0].content }}</s>", "leaves out"),
        ("{% for m in messages %}{{ m.content }}{% endfor %}", "no token that ends"),
        ("{% for m in messages %}{{ m.content }}\n{% endfor %}</s>", "no token that ends"),
    ],
)
def test_a_template_that_cannot_be_used_is_refused(source, message, tokenizer):
    with pytest.raises(UserError, match=message):
        ChatTemplate(source, ENDS, tokenizer).encode([CHAT])


def test_smollm2s_ids_are_those_of_apply_chat_template():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    if not isinstance(huggingface_hub.try_to_load_from_cache(name, "model.safetensors"), str):
        pytest.skip(f"needs {name}, which `make pretrained` downloads")
    model = Pretrained(name)
    template = ChatTemplate(model.extras().tokenizer["chat_template"], {}, model.tokenizer())
    ((ids, is_answer),) = template.encode([CHAT])
    assert " ".join(map(str, ids)) == (  # from transformers 4.57 and 5.27
        "1 9690 198 9825 30 2 198 1 4093 198 1195 17662 42222 216 39 1672 216 39 4029 109 2 198 "
        "1 520 9531 198 260 17662 198 2 198 1 4093 198 81 40852 2 198 1 520 9531 198 81 40852 2 "
        "198"
    )
    assert template.tokenizer.decode(ids[is_answer]) == " the tide\n<|im_end|>a façade<|im_end|>"
