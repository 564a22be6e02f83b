"""What a language model trains and validates on: a stream of text, or chats."""

import numpy as np
from ml_collections import ConfigDict

from adv_core.errors import UserError
from adv_core.loop import Check
from adv_core.state import Params
from adv_lm.language.chatting import ChatModel
from adv_lm.language.config import SHORTEST_WINDOW
from adv_lm.language.data.chat_corpus import ChatCorpus
from adv_lm.language.data.text import Text, TextTokenizer
from adv_lm.language.data.windows import TrainingWindows
from adv_lm.language.evaluation import batches_of, bits_per_byte, evaluate
from adv_lm.language.model import LanguageModel
from adv_lm.softmax import validation_of


class TextMaterial:
    """A text's tokens, in windows. Every token is a target.

    Attributes:
      windows: the training batches.
      notes: sentences for the user, the first of which gives the sizes.
    """

    def __init__(
        self, text: Text, tokenizer: TextTokenizer, model: LanguageModel, config: ConfigDict
    ) -> None:
        if config.evaluation.generate:
            raise UserError("evaluation.generate needs prompts with answers, and this is a text.")
        self._model, self._config, self._vocab_size = model, config, len(tokenizer)
        self._train = train = text.stream("train", tokenizer).head(config.data.max_train_tokens)
        check_length(len(train), "tokens", config)
        self._valid = valid = text.stream("valid", tokenizer)
        limit, length = model.max_length, config.window.length
        self.windows = TrainingWindows(
            train,
            columns=config.batch_size,
            length=min(length, limit or length),
            variable=config.window.variable and not limit,
            shuffle=config.data.partial_shuffle,
            seed=config.seed,
        )

        test = text.stream("test", tokenizer)
        sizes = f"{len(train):,} training, {len(valid):,} validation and {len(test):,} test tokens"
        if text.has_records:
            sizes += f", in {sum(map(len, text.splits.values())):,} records"
        self.notes = [f"{sizes}; {text.describe_vocabulary(valid, len(tokenizer))}.", *text.notes]
        if limit and limit < length:
            self.notes.append(f"The model has {limit:,} positions, so windows are cut to that.")
        is_untrained = not (config.model.pretrained or config.init_from)
        if limit and is_untrained and len(train) < limit * config.batch_size:
            self.notes.append(
                f"Warning: the text is too short to train all {limit:,} positions. Lower "
                "batch_size or window.length."
            )

    def target_counts(self) -> np.ndarray:
        """[V] how often each token is a target in training."""
        return self._train.counts(self._vocab_size)

    def validate(self, params: Params) -> Check:
        """Scores weights on the validation text."""
        columns, cap = self._config.evaluation.valid_columns, self._config.max_eval_batches
        score = evaluate(self._model, params, self._valid, columns, cap)
        batches = batches_of(self._model, self._valid, columns, cap)
        return validation_of(score, **bits_per_byte(score, self._valid.sizes, batches))


class ChatMaterial:
    """Chats, with the interface of `TextMaterial`. Only the answers' tokens are targets."""

    def __init__(self, corpus: ChatCorpus, chat_model: ChatModel, config: ConfigDict) -> None:
        self._chat_model, limit = chat_model, chat_model.model.max_length
        splits = {x: corpus.windows(x, chat_model.template, limit) for x in corpus.splits}
        self._train = splits["train"].head(config.data.max_train_tokens)
        self._valid = chat_model.evaluated_batches(splits["valid"], config)
        self.windows = chat_model.batches(self._train, config, config.seed)

        counts = [len(store) for store in corpus.splits.values()]
        self.notes = [
            "{:,} training, {:,} validation and {:,} test chats; ".format(*counts)
            + f"{self._train.answer_lengths.sum():,} of the {len(self._train.inputs.values):,} "
            "training tokens are answers.",
            *corpus.notes,
            *chat_model.describe_long(np.concatenate([x.chat_lengths for x in splits.values()])),
        ]

    def target_counts(self) -> np.ndarray:
        """[V] how often each token is a target in training."""
        return self._train.answer_counts(self._chat_model.model.vocab_size)

    def validate(self, params: Params) -> Check:
        """Scores weights on the validation answers."""
        score, more = self._chat_model.evaluate(params, self._valid)
        return validation_of(score, **more)


def check_length(length: int, unit: str, config: ConfigDict) -> None:
    """Refuses a training text that cannot fill one batch."""
    needed = config.batch_size * SHORTEST_WINDOW
    if length < needed:
        raise UserError(
            f"The training text is too short: it has {length:,} {unit}, and batch_size="
            f"{config.batch_size} needs {needed:,} tokens. Give more text, or lower batch_size."
        )
